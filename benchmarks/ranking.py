"""How well each score ranks networks by their test log likelihood."""

import argparse
import re
import time
from collections.abc import Iterator
from functools import partial
from math import hypot
from statistics import median

import torch
from scipy.stats import spearmanr
from torch.utils.data import TensorDataset

from benchmarks import families, models, recipes, runs
from benchmarks.trained import Run, built, trained
from lightning_marglik import log_evidence
from lightning_marglik.estimators import KFAC, Diagonal
from lightning_marglik.likelihoods import as_likelihood

SCORES = {
    "cross_validated": "`compare`",
    "log_likelihood": "Training loss",
    "information": "Fit − effective parameters",
    "value": "Evidence",
}
TESTS = 2000


def scores(run: Run, args: argparse.Namespace) -> dict[str, float]:
    """A regression's noise is 1. The evidence is K-FAC's, or if pretrained the diagonal's."""
    module, recipe = run.module, run.module.recipe
    precision = run.tuner.hyperparameters["prior_precision"] if run.tuner else None
    evidence = partial(
        log_evidence,
        module.net,
        list(run.loader),
        likelihood=recipe.likelihood,
        prior_precision=precision or len(run.split.train) * module.decay,
        estimator=(Diagonal if recipe.is_pretrained else KFAC)(curvature="fisher"),
    )
    initial = built(recipe, module.decay, args.seeds[0]).net if recipe.is_pretrained else None
    times = [time.process_time()]
    for cross_validate in False, True:
        found = evidence(cross_validate=cross_validate, initial=initial)
        times.append(time.process_time())
    test = TensorDataset(*run.split.test[:TESTS]).tensors
    with torch.no_grad():
        loss = as_likelihood(recipe.likelihood)(models.outputs(module, test[0]), test[1])
    return {key: getattr(found, key) for key in SCORES} | {
        "test": loss.item(),
        "stderr": found.cross_validated_stderr,
        "cost": times[2] - 2 * times[1] + times[0],
        "epoch": run.epoch,
    }


def result(
    name: str, recipe: recipes.Recipe, decay: float, is_tuned: bool, args: argparse.Namespace
) -> dict[str, float]:
    key = "ranking", re.sub(r"\W+", "-", name), is_tuned, args.seeds[0]
    return runs.remembered(
        args.results_dir, key, lambda: scores(trained(name, recipe, decay, is_tuned, args), args)
    )


def of_families(chosen: dict[str, families.Family], args: argparse.Namespace) -> Iterator[list]:
    for name, family in chosen.items():
        members = list(families.members(name, family))
        found = [result(f"{name} {m.name}", m.recipe, m.decay, m.is_tuned, args) for m in members]
        truth = [-each["test"] for each in found]
        correlations = (spearmanr([each[key] for each in found], truth)[0] for key in SCORES)
        costs = [
            x["cost"] / x["epoch"] for x, m in zip(found, members, strict=True) if not m.is_tuned
        ]
        yield [name, *(f"{r:.2f}" for r in correlations), f"{median(costs):.0f} ({max(costs):.0f})"]


def of_twins(args: argparse.Namespace) -> Iterator[list]:
    """The suite's classifiers whose plain and tuned runs differ by over 10% in test NLL."""
    for name, recipe in (recipes.SUITE | recipes.UNSEEN).items():
        if recipe.likelihood in ("categorical", "bernoulli") and re.search(args.only, name):
            plain, tuned = (result(name, recipe, recipe.decay, x, args) for x in (False, True))
            if max(plain["test"], tuned["test"]) > 1.1 * min(plain["test"], tuned["test"]):
                is_better = tuned["test"] < plain["test"]
                picks = ["right" if (tuned[k] > plain[k]) == is_better else "wrong" for k in SCORES]
                difference = abs(tuned["cross_validated"] - plain["cross_validated"])
                picks[0] += ", a tie" * (
                    difference <= 1.96 * hypot(tuned["stderr"], plain["stderr"])
                )
                cost = f"{plain['cost'] / plain['epoch']:.0f}"
                yield [f"{name}: {plain['test']:.3f}, {tuned['test']:.3f}", *picks, cost]


def main() -> None:
    options = runs.parser(__doc__)
    options.add_argument("part", choices=["families", "unseen", "twins"])
    options.add_argument("--only", default="", help="a regular expression for the twins' names")
    args = options.parse_args()
    if args.part == "twins":
        runs.print_table(["Plain and tuned NLL", *SCORES.values(), "Epochs"], of_twins(args))
    else:
        chosen = families.UNSEEN if args.part == "unseen" else families.FAMILIES
        header = ["Rank correlation", *SCORES.values(), "Epochs, median (most)"]
        runs.print_table(header, of_families(chosen, args))


if __name__ == "__main__":
    main()
