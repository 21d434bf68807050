"""Choose which examples to label by the posterior's uncertainty, beside choosing them at random."""

import logging

import lightning as L
import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from examples import demo
from lightning_marglik import MarginalLikelihoodTuner, Posterior
from lightning_marglik.estimators import KFAC


def most_informative(posterior: Posterior, pool: Tensor, count: int) -> Tensor:
    """Where the posterior's networks disagree most, and on different questions."""
    doubtful = posterior.predict(pool).entropy().topk(8 * count).indices
    votes = posterior.outputs(pool[doubtful], joint=True).sample((2000,)).softmax(2)
    votes, chosen = votes - votes.mean(0), []
    for _ in range(count):
        chosen.append(votes.square().sum((0, 2)).argmax())
        told = torch.linalg.svd(votes[:, chosen[-1]], full_matrices=False).U[:, :2]
        votes = votes - (told @ (told.T @ votes.flatten(1))).view_as(
            votes
        )  # Its label settles that.
    return doubtful[torch.stack(chosen)]


def errors(is_active: bool, seed: int, rounds: int, epochs: int) -> list[float]:
    """The test error after each round of 20 more labels."""
    L.seed_everything(seed, verbose=False)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x = x.float() / 8 - 0.6
    labelled, pool, test = torch.randperm(len(x)).tensor_split([20, 1000])
    found = []
    for _ in range(rounds):
        model, tuner = demo.Classifier(), MarginalLikelihoodTuner()
        loader = DataLoader(TensorDataset(x[labelled], y[labelled]), 32, shuffle=True)
        demo.quiet_trainer(epochs, tuner).fit(model, loader)
        found.append(100 * (model(x[test]).argmax(1) != y[test]).float().mean().item())
        chosen = torch.arange(20)
        if is_active:
            chosen = most_informative(tuner.posterior(model, loader, estimator=KFAC()), x[pool], 20)
        labelled = torch.cat([labelled, pool[chosen]])
        pool = pool[~torch.isin(pool, labelled)]
    return found


def main(rounds: int = 7, epochs: int = 60, seeds: int = 3) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    figure, ax = plt.subplots(figsize=(5, 3.2), layout="constrained")
    for name, is_active in ("At random", False), ("By disagreement", True):
        mean = torch.tensor([errors(is_active, s, rounds, epochs) for s in range(seeds)]).mean(0)
        ax.plot(range(20, 20 * rounds + 1, 20), mean, "o-", label=name)
        print(f"{name}: {mean[-1]:.1f}% test error with {20 * rounds} labels")
    ax.set(xlabel="Labels", ylabel="Test error, %")
    ax.legend(frameon=False)
    figure.savefig("active_learning.png", dpi=110)


if __name__ == "__main__":
    main()
