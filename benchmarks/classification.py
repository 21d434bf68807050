"""One tuned run beside a cross-validated grid, on scikit-learn's tables (Immer et al., 2021)."""

import argparse
from collections.abc import Iterator
from functools import partial
from statistics import fmean

import torch
from sklearn import datasets
from torch import Tensor, nn
from torch.optim import Adam
from torch.utils.data import TensorDataset

from benchmarks import models, recipes, runs
from benchmarks.weight_decay import Result, cell, mean, scores
from lightning_marglik import MarginalLikelihoodTuner

TABLES = ("breast_cancer", "wine", "digits")
DECAYS, FOLDS = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1), 3
METHODS = ("plain", "tuned", "grid")


def fit_and_score(x: Tensor, y: Tensor, is_held: Tensor, decay: float, *tuners: object) -> Result:
    """One hidden layer of 50 ReLUs, on columns that are standardised by the training rows."""
    std, centre = torch.std_mean(x[~is_held], 0)
    x = (x - centre) / std.where(std > 0, 1)
    net = nn.Sequential(nn.Linear(x.shape[1], 50), nn.ReLU(), nn.Linear(50, int(y.max()) + 1))
    module = recipes.Module(recipes.Recipe(None, lambda: net, Adam, 1e-2, 60, cosine=True), decay)
    models.fit(module, TensorDataset(x[~is_held], y[~is_held]), 60, *tuners, batch_size=128)
    return scores("categorical", models.outputs(module, x[is_held]), y[is_held])


def run(name: str, method: str, seed: int) -> Result:
    x, y = map(torch.tensor, getattr(datasets, f"load_{name}")(return_X_y=True))
    torch.manual_seed(seed)
    x, places = x.float(), torch.randperm(len(x))
    is_test = places < 0.3 * len(x)

    def held_out_loss(decay: float) -> float:
        folds = [places[~is_test] % FOLDS == fold for fold in range(FOLDS)]
        return fmean(fit_and_score(x[~is_test], y[~is_test], f, decay)["loss"] for f in folds)

    decay = min(DECAYS, key=held_out_loss) if method == "grid" else 0.0
    return fit_and_score(x, y, is_test, decay, *[MarginalLikelihoodTuner()] * (method == "tuned"))


def rows(args: argparse.Namespace) -> Iterator[list[str]]:
    for name in TABLES:
        found = [runs.for_seeds(args, ("table", name, m), partial(run, name, m)) for m in METHODS]
        yield [name, *(f"{cell(each)}, {mean(each, 'seconds'):.1f} s" for each in found)]


def main() -> None:
    runs.print_table(["Test NLL (error %)", *METHODS], rows(runs.parser(__doc__).parse_args()))


if __name__ == "__main__":
    main()
