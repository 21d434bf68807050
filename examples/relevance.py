"""Find the five columns that matter among 25, in Friedman's regression problem."""

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import make_friedman1
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from examples.demo import quiet_trainer
from lightning_marglik import MarginalLikelihoodTuner
from lightning_marglik.plotting import plot_relevance

COLUMNS = [f"real {i}" for i in range(1, 6)] + [f"junk {i}" for i in range(1, 21)]


class Regressor(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(len(COLUMNS), 64), nn.GELU(), nn.Linear(64, 1))

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        return F.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> tuple[list, list]:
        adamw = torch.optim.AdamW(self.parameters(), lr=1e-2)
        return [adamw], [torch.optim.lr_scheduler.CosineAnnealingLR(adamw, self.trainer.max_epochs)]


def main(epochs: int = 150) -> None:
    x, y = make_friedman1(2400, len(COLUMNS), noise=1.0, random_state=0)
    x, y = torch.tensor(x - 0.5).float() * 12**0.5, (torch.tensor(y).float()[:, None] - 14) / 5
    loader = DataLoader(TensorDataset(x[:400], y[:400]), 50, shuffle=True)
    for prior in "scalar", "inputwise":
        L.seed_everything(0)
        model, tuner = Regressor(), MarginalLikelihoodTuner(prior=prior)
        quiet_trainer(epochs, tuner).fit(model, loader)
        error = 5 * F.mse_loss(model.net(x[400:]), y[400:]).sqrt()
        print(f'prior="{prior}": test RMSE {error:.2f}, of which 1 is noise')
    plot_relevance(tuner.relevance()["net.0"], COLUMNS).figure.savefig("relevance.png", dpi=90)


if __name__ == "__main__":
    main()
