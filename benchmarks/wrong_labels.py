"""NoisyLabels beside cross-entropy, fixed and tuned q, cleanlab, and only the correct labels."""

import argparse
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import AdamW
from torch.utils.data import TensorDataset

from benchmarks import data, drawn, models, recipes, rivals, runs
from lightning_marglik import MarginalLikelihoodTuner
from lightning_marglik.likelihoods import GeneralizedCrossEntropy, NoisyLabels

FIXED = "q=0.4", "q=0.7", "q=1"
METHODS = "plain", "NoisyLabels", *FIXED, "tuned q", "cleanlab", "correct only"
MADE = "clean", "random", "pairs"
CROWDS = "human_aggregate", "human_single", "human_worst"
HEAD_LABELS = 2000
HEAD = recipes.Recipe(
    partial(drawn.by_people, "features", "label", HEAD_LABELS),
    partial(nn.Linear, 512, 10),
    AdamW,
    1e-2,
    40,
    cosine=True,
)
# Each has a recipe and, if it draws from CIFAR-10, among how many of the first images.
NAMED = {
    "head on ResNet-18": (HEAD, 6000),
    "small CIFAR-10 network": (recipes.SUITE["CIFAR-10, BatchNorm"], 50_000),
    "MiniLM with LoRA": (recipes.SUITE["MiniLM, LoRA"], 0),
}


class Task(NamedTuple):
    case: drawn.Drawn
    seed: int
    errors: str
    among: int = 0

    def labels(self, true: Tensor, data_dir: Path) -> Tensor:
        """With 20 to 40% changed at random, or a quarter moved to the next class, or a crowd's."""
        stream, classes = torch.Generator().manual_seed(self.seed), int(true.max()) + 1
        if self.errors in CROWDS:
            order = torch.randperm(self.among, generator=stream)[: len(true)]
            assert drawn.crowd_labels("label", data_dir)[order].equal(true)
            return drawn.crowd_labels(self.errors, data_dir)[order]
        share = {"clean": 0, "random": (0.3, 0.2, 0.4)[self.seed % 3], "pairs": 0.25}[self.errors]
        shifts = torch.randint(
            1, 2 if self.errors == "pairs" else classes, true.shape, generator=stream
        )
        return (true + shifts * (torch.arange(len(true)) < share * len(true))) % classes


def trained(task: Task, method: str, split: data.Split, given: Tensor) -> tuple[Any, list[Any]]:
    """The module, and its tuner if it had one."""
    (x, true), case, seed = split.train.tensors, task.case, task.seed
    kept, loss = torch.ones_like(true).bool(), None
    if method == "correct only":
        kept = given == true
    elif method == "cleanlab":
        from cleanlab.filter import find_label_issues

        probabilities = rivals.out_of_fold(case, seed, TensorDataset(x, given)).numpy()
        kept = ~torch.tensor(find_label_issues(given.numpy(), probabilities, n_jobs=1))
    elif method == "NoisyLabels":
        loss = partial(NoisyLabels, label_smoothing=case.recipe.smoothing)
    elif method != "plain":
        loss = partial(GeneralizedCrossEntropy, float(method[2:]) if method in FIXED else None)
    tuners = [MarginalLikelihoodTuner()] * (method in ("NoisyLabels", "tuned q"))
    case = replace(case, recipe=replace(case.recipe, loss=loss))
    rows = kept.nonzero()[:, 0]  # BatchNorm cannot train on a last batch of one.
    rows = rows[:-1] if len(rows) % case.recipe.batch_size == 1 else rows
    return case.trained(seed, TensorDataset(x[rows], given[rows]), *tuners), tuners


def run(task: Task, method: str, data_dir: Path) -> dict[str, float]:
    split = task.case.recipe.load(task.seed, data_dir)
    true, (x, y) = split.train.tensors[1], split.test.tensors
    given, start = task.labels(true, data_dir), time.process_time()
    module, tuners = trained(task, method, split, given)
    result = {
        "training": time.process_time() - start,
        "wrong": (given != true).float().mean().item(),
    }
    is_right = (models.outputs(module, x).argmax(1) == y).float()
    result["error"] = 100 * (1 - is_right.mean().item())
    result["recall"] = 100 * is_right[y == y.bincount().argmin()].mean().item()  # Of the rarest.
    shares = (tuner.hyperparameters.get("loss.share", 0.0) for tuner in tuners)
    return result | {"share": float(next(shares, 0.0))}


def groups(args: argparse.Namespace) -> Iterator[tuple[str, list[Task]]]:
    cases = [(drawn.draw(seed, is_clean=True), seed) for seed in args.seeds]
    cases = [each for each in cases if each[0].recipe.likelihood == "categorical"]
    for errors in MADE:
        yield f"drawn recipes, {errors}", [Task(*each, errors) for each in cases]
    rare = [Task(*each, "clean") for each in cases if "imbalanced" in each[0].name]
    yield "drawn and imbalanced, clean", rare
    for name, (recipe, among) in NAMED.items():
        case = drawn.Drawn(name, recipe, recipe.decay)
        for errors in MADE + CROWDS * bool(among):
            yield f"{name}, {errors}", [Task(case, args.seeds[0], errors, among)]


def row(name: str, tasks: list[Task], args: argparse.Namespace) -> list[object]:
    def results(method: str) -> Iterator[dict[str, float]]:
        for task in tasks:
            key = method, re.sub(r"\W+", "-", task.case.name), task.errors, task.seed
            yield runs.remembered(args.results_dir, key, partial(run, task, method, args.data_dir))

    def mean(method: str, key: str = "error") -> float:
        return fmean(result[key] for result in found[method])

    methods = args.methods[:2] if tasks[0].errors == "clean" else args.methods
    found = {method: list(results(method)) for method in methods}
    errors = {method: mean(method) for method in found}
    if fixed := [errors[method] for method in FIXED if method in errors]:
        errors["fixed"] = min(fixed)
    shown = "plain", "NoisyLabels", "fixed", "tuned q", "cleanlab", "correct only"
    cells = [f"{errors[method]:.1f}" if method in errors else "" for method in shown]
    room = errors["plain"] - errors.get("correct only", errors["plain"])
    won = f"{(errors['plain'] - errors['NoisyLabels']) / room:.0%}" if room > 0 else ""
    pairs = zip(found["NoisyLabels"], found["plain"], strict=True)
    cost = median(own["training"] / plain["training"] for own, plain in pairs)
    shares = f"{mean('NoisyLabels', 'share'):.0%} of {mean('plain', 'wrong'):.0%}"
    recall = f"{mean('plain', 'recall'):.1f} → {mean('NoisyLabels', 'recall'):.1f}"
    return [name, len(tasks), *cells, won, shares, f"{cost:.1f}", recall]


def main() -> None:
    options = runs.parser(__doc__)
    options.add_argument("--only", default="", help="a regular expression for the rows")
    options.add_argument("--rivals", nargs="*", choices=METHODS[2:], default=METHODS[2:])
    options.set_defaults(seeds=range(7000, 7036))
    args = options.parse_args()
    args.methods = [*METHODS[:2], *args.rivals]
    header = ["Test error %", "Runs", *METHODS[:2], "Best fixed q", *METHODS[-3:], "Won"]
    header += ["Share found", "Cost", "Rarest class's recall"]
    chosen = (each for each in groups(args) if each[1] and re.search(args.only, each[0]))
    runs.print_table(header, (row(*each, args) for each in chosen))


if __name__ == "__main__":
    main()
