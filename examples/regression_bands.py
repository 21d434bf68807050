"""A deep and a shallow network on one input, with their error bands and their evidences.

After the picture in Immer et al. (2021).
"""

import lightning as L
import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from examples.demo import quiet_trainer
from lightning_marglik import MarginalLikelihoodTuner, Posterior


class Regressor(L.LightningModule):
    def __init__(self, depth: int) -> None:
        super().__init__()
        hidden = [layer for _ in range(depth - 1) for layer in (nn.Linear(25, 25), nn.Tanh())]
        self.net = nn.Sequential(nn.Linear(1, 25), nn.Tanh(), *hidden, nn.Linear(25, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        return F.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self) -> tuple[list, list]:
        adam = torch.optim.Adam(self.parameters(), lr=0.02)
        return [adam], [torch.optim.lr_scheduler.CosineAnnealingLR(adam, self.trainer.max_epochs)]


def draw(n: int) -> tuple[Tensor, Tensor]:
    """Noisy points on a curve, with a gap in the middle."""
    x = (0.4 + 1.6 * torch.rand(n, 1)) * torch.randn(n, 1).sign()
    return x, (3 * x).sin() + 0.5 * (x > 1) + 0.2 * torch.randn(n, 1)


def fit(depth: int, x: Tensor, y: Tensor, epochs: int) -> tuple[Posterior, float]:
    model, loader = Regressor(depth), DataLoader(TensorDataset(x, y), len(x))
    tuner = MarginalLikelihoodTuner()
    quiet_trainer(epochs, tuner).fit(model, loader)
    evidence = tuner.evidence(model, loader, cross_validate=False)
    return tuner.posterior(model, loader), evidence.value


def coverage(posterior: Posterior) -> float:
    """The share of new points within their 95% interval."""
    x, y = draw(4000)
    predictive = posterior.predict(x)
    return ((y - predictive.mean).abs() < 1.96 * predictive.stddev).float().mean().item()


def main(epochs: int = 1000) -> None:
    L.seed_everything(0)
    (x, y), grid = draw(150), torch.linspace(-3, 3, 300)[:, None]
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.2), sharey=True, layout="constrained")
    for depth, ax in zip((3, 1), axes, strict=True):
        posterior, evidence = fit(depth, x, y, epochs)
        predictive = posterior.predict(grid)
        mean, band = predictive.mean[:, 0], 1.96 * predictive.stddev[:, 0]
        ax.fill_between(grid[:, 0], mean - band, mean + band, alpha=0.25, linewidth=0)
        ax.plot(grid, mean)
        ax.scatter(x, y, s=6, color="black")
        ax.set(title=f"Depth {depth}: log evidence {evidence:.0f}", ylim=(-3, 3), xlabel="x")
        print(f"Depth {depth}: the 95% band covers {coverage(posterior):.1%} of new points")
    figure.savefig("regression_bands.png", dpi=110)


if __name__ == "__main__":
    main()
