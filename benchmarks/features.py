"""What each feature costs through the call that users make, on few labels and on ten times more.

The networks and the data are those of the recipes that chose no default.
"""

import argparse
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import data, models, recipes, runs
from lightning_marglik import MarginalLikelihoodTuner, compare, log_evidence
from lightning_marglik.augmentation import Affine, Averaged
from lightning_marglik.estimators import KFAC, SLQ, Chebyshev, Diagonal, Exact

LABELS = 200, 2000
EPOCHS = 20
IMAGES = replace(recipes.UNSEEN["MNIST, LeNet, NAdam"], epochs=EPOCHS)
RUNS: dict[str, dict[str, Any]] = {
    "The defaults": {},
    "`every_n_epochs=5`": {"every_n_epochs": 5},
    "`KFAC()`": {"estimator": KFAC()},
    '`KFAC(curvature="fisher")`': {"estimator": KFAC(curvature="fisher")},
    '`Diagonal(curvature="fisher")`': {"estimator": Diagonal(curvature="fisher")},
    **{
        f"`{kind.__name__}()`, last layer": {"estimator": kind(), "subset": "last_layer"}
        for kind in (Exact, SLQ, Chebyshev)
    },
    **{f'`prior="{name}"`': {"prior": name} for name in ("layerwise", "unitwise", "fixed")},
    '`prior_mean="initial"`': {"prior_mean": "initial"},
    '`apply="all"`': {"apply": "all"},
}
LIKELIHOODS = "gaussian", "laplace", "huber", "student_t", "heteroscedastic", "poisson", "bernoulli"


def seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def fit(recipe: recipes.Recipe, train: TensorDataset, *tuners: Any) -> recipes.Module:
    torch.manual_seed(0)
    module = recipes.Module(recipe, recipe.decay)
    models.fit(module, train, recipe.epochs, *tuners, batch_size=recipe.batch_size)
    return module


@cache
def plain_seconds(recipe: recipes.Recipe, train: TensorDataset) -> float:
    return seconds(partial(fit, recipe, train))


def counts(likelihood: str, labels: int) -> tuple[recipes.Recipe, TensorDataset]:
    """One table for every loss: its counts, their centred roots, or whether they are over 2."""
    x, y = data.counts(labels, 0, Path()).train.tensors
    y = {"poisson": y, "bernoulli": (y > 2).float()}.get(likelihood, y.sqrt() - y.sqrt().mean())
    outputs = 2 if likelihood == "heteroscedastic" else 1
    recipe = replace(
        IMAGES,
        network=lambda: nn.Sequential(nn.Linear(8, 80), nn.SiLU(), nn.Linear(80, outputs)),
        likelihood=likelihood,
    )
    return recipe, TensorDataset(x, y)


def whole_runs(labels: int, args: argparse.Namespace) -> Iterator[tuple[str, Callable[[], float]]]:
    """Each feature's name, and a way to time its run over a plain one."""

    def cost(recipe: recipes.Recipe, train: TensorDataset, **options: Any) -> float:
        tuned = seconds(partial(fit, recipe, train, MarginalLikelihoodTuner(**options)))
        return tuned / plain_seconds(recipe, train)

    images = data.images("mnist", labels, 0, args.data_dir).train
    for name, options in RUNS.items():
        yield name, partial(cost, IMAGES, images, **options)
    viewed = replace(IMAGES, network=lambda: Averaged(models.lenet(), Affine(), views=4))
    yield "Learned augmentation, over fixed views", partial(cost, viewed, images)
    yield (
        '`prior="inputwise"`, table',
        partial(cost, *counts("gaussian", labels), prior="inputwise"),
    )
    for likelihood in LIKELIHOODS:
        yield f"`{likelihood}`, table", partial(cost, *counts(likelihood, labels))


def afterwards(labels: int, args: argparse.Namespace) -> Iterator[tuple[str, Callable[[], float]]]:
    """Each call's name, and a way to time it in plain epochs."""
    train, test = data.images("mnist", labels, 0, args.data_dir)
    epoch = plain_seconds(IMAGES, train) / EPOCHS
    module = fit(IMAGES, train, tuner := MarginalLikelihoodTuner())
    loader = DataLoader(train, IMAGES.batch_size)
    posterior = tuner.posterior(module, loader)
    plain = partial(log_evidence, module.net, loader, likelihood="categorical")
    calls = {
        "`log_evidence`, `KFAC()`": partial(plain, estimator=KFAC()),
        "`log_evidence`, `Diagonal()`": partial(plain, estimator=Diagonal()),
        "`tuner.evidence`, not cross-validated": partial(
            tuner.evidence, module, loader, cross_validate=False
        ),
        "The same with `SLQ(tolerance=0.05)`": partial(
            tuner.evidence, module, loader, estimator=SLQ(tolerance=0.05), cross_validate=False
        ),
        "`compare`'s score, with `KFAC()`": lambda: compare(
            {"only": tuner.evidence(module, loader, estimator=KFAC(), cross_validate=True)}
        ),
        "`tuner.posterior`": partial(tuner.posterior, module, loader),
        "`predict`, a third as many inputs": partial(posterior.predict, test[: labels // 3][0]),
    }
    for name, call in calls.items():
        yield name, lambda call=call: seconds(call) / epoch


def main() -> None:
    options = runs.parser(__doc__)
    options.add_argument("--only", default="", help="a regular expression for the features' names")
    args = options.parse_args()
    runs.quiet_single_thread()
    fit(*counts("gaussian", 100), MarginalLikelihoodTuner())  # Imports are paid for first.
    for table, unit in (whole_runs, "Tuned over plain"), (afterwards, "In plain epochs"):
        rows = (
            [sizes[0][0], *(f"{cost():.1f}" for _, cost in sizes)]
            for sizes in zip(*(table(labels, args) for labels in LABELS), strict=True)
            if re.search(args.only, sizes[0][0])
        )
        runs.print_table([unit, *(f"{labels:,} labels" for labels in LABELS)], rows)
        print()


if __name__ == "__main__":
    main()
