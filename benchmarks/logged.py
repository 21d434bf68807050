"""The log determinant that the default logs at each update, over an accurate one."""

import argparse
from functools import partial

import lightning as L
import torch

from benchmarks import models, recipes, runs
from lightning_marglik import MarginalLikelihoodTuner, log_evidence
from lightning_marglik.estimators import SLQ

RECIPES = (
    "digits, 6 narrow layers",
    "digits, CNN with BatchNorm, SGD",
    "Fashion, MLP, SGD",
    "Fashion, MLP with BatchNorm, Adam",
    "Fashion, 20% wrong, Adam",  # Too many labels to calibrate on.
)


class Compare(L.Callback):
    """Listed after the tuner, it repeats every other update's estimate on all the data."""

    def __init__(self, tuner: MarginalLikelihoodTuner, batches: list) -> None:
        self.tuner, self.batches = tuner, batches
        self.ratios: list[float] = []

    def on_train_batch_end(self, *_: object) -> None:
        self.precision, self.updates = self.tuner.hyperparameters, len(self.tuner.history)

    def on_train_epoch_end(self, _: L.Trainer, module: L.LightningModule) -> None:
        if len(self.tuner.history) > self.updates and self.updates % 2 == 0:
            accurate = log_evidence(
                module,
                self.batches,
                likelihood="categorical",
                prior_precision=self.precision,
                estimator=SLQ(probes=4, tolerance=0.15),
            )
            self.ratios.append(self.tuner.history[-1]["log_det"] / accurate.log_det)


def run(recipe: recipes.Recipe, args: argparse.Namespace) -> dict[str, list[float]]:
    train, _ = recipe.load(0, args.data_dir)
    torch.manual_seed(0)
    module, tuner = (
        recipes.Module(recipe, recipe.decay),
        MarginalLikelihoodTuner(every_n_epochs=3),  # Left to itself, it would not calibrate.
    )
    compare = Compare(tuner, list(zip(*(t.split(500) for t in train.tensors), strict=True)))
    models.fit(module, train, recipe.epochs, tuner, compare, batch_size=recipe.batch_size)
    return {"ratios": compare.ratios}


def main() -> None:
    args = runs.parser(__doc__).parse_args()

    def row(name: str) -> list[object]:
        work = partial(run, recipes.SUITE[name], args)
        ratios = runs.remembered(args.results_dir, ("logged", name), work)["ratios"]
        return [name, len(ratios), f"{min(ratios):.2f}", f"{max(ratios):.2f}"]

    runs.print_table(["Recipe", "Updates compared", "Lowest ratio", "Highest"], map(row, RECIPES))


if __name__ == "__main__":
    main()
