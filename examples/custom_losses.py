"""Two objectives of one's own: a focal loss, and two tasks whose weights are tuned."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from examples import demo
from lightning_marglik import Hyperparameter, MarginalLikelihoodTuner, Term
from lightning_marglik.likelihoods import FromLoss, Gaussian


def focal(logits: Tensor, labels: Tensor, gamma: Tensor) -> Tensor:
    nll = F.cross_entropy(logits, labels, reduction="none")
    return (1 - torch.exp(-nll)).clamp(min=1e-6) ** gamma * nll


class Focal(demo.Classifier):
    def __init__(self) -> None:
        super().__init__()
        self.loss = FromLoss(focal, gamma=Hyperparameter(2.0, bounds=(0.0, 5.0)))

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        return self.loss(self(batch[0]), batch[1])


class TwoTasks(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
        self.loss = Gaussian(noise=1.0)
        self.clean = Hyperparameter(1.0, positive=True)
        self.noisy = Hyperparameter(1.0, positive=True)

    def marglik_step(self, batch: list[Tensor]) -> list[Term]:
        output, y = self.net(batch[0]), batch[1]
        weights = enumerate([self.clean, self.noisy])
        return [Term(output[:, i], y[:, i], self.loss, weight=weight) for i, weight in weights]

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        return sum(t.weight() * self.loss(t.output, t.target) for t in self.marglik_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main(epochs: int = 40) -> None:
    L.seed_everything(0)
    x = torch.randn(400, 2)
    y = x.sin() + torch.tensor([0.5, 2.0]) * torch.randn(400, 2)  # The best weights are 1 / noise².
    tasks = DataLoader(TensorDataset(x, y), 100, shuffle=True)
    for model, loader in ((Focal(), demo.loaders()[0]), (TwoTasks(), tasks)):
        tuner = MarginalLikelihoodTuner()
        demo.quiet_trainer(epochs, tuner).fit(model, loader)
        print({name: round(value.item(), 2) for name, value in tuner.hyperparameters.items()})


if __name__ == "__main__":
    main()
