"""One tuned run beside no decay and a six-point grid picked on the test set."""

import argparse
import re
from collections.abc import Callable
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

import lightning as L
import torch

from benchmarks import data, models, runs
from lightning_marglik import MarginalLikelihoodTuner
from lightning_marglik.estimators import KFAC

GRID = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
EPOCHS = 60
_KFAC = {"estimator": KFAC(curvature="fisher"), "every_n_epochs": 3}
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "layerwise": {"prior": "layerwise"},
    "kfac": _KFAC,
    "kfac-layerwise": _KFAC | {"prior": "layerwise"},
    "from-0.01": {"prior_precision": 0.01},
    "from-100": {"prior_precision": 100.0},
}


class Task(NamedTuple):
    data: str
    labels: int
    network: str
    optimizer: str


TASKS = [
    Task(*dataset, network, optimizer)
    for dataset, network, optimizer in product(
        [("digits", 1000), ("fashion", 1000), ("fashion", 2000)],
        ["mlp", "cnn", "mlp-bn", "cnn-bn"],
        ["adam", "sgd"],
    )
]
UNSEEN = [
    Task("mnist", 500, network, optimizer)
    for network, optimizer in product(["mlp", "cnn", "cnn-bn"], ["adam", "sgd"])
]


def train(
    task: Task, seed: int, args: argparse.Namespace, decay: float, *callbacks: L.Callback
) -> dict[str, Any]:
    split = data.images(task.data, task.labels, seed, args.data_dir)
    torch.manual_seed(seed)
    build = models.mlp if task.network.startswith("mlp") else models.cnn
    net = build(split.train[0][0].shape[-1], batch_norm=task.network.endswith("bn"))
    module = models.Classifier(net, task.optimizer, decay)
    models.fit(module, split.train, EPOCHS, *callbacks)
    return models.score(module, split.test)


def fixed(task: Task, seed: int, args: argparse.Namespace, decay: float) -> dict[str, Any]:
    return runs.remembered(
        args.results_dir, (*task, decay, seed), lambda: train(task, seed, args, decay)
    )


def tuned(task: Task, seed: int, args: argparse.Namespace, variant: str) -> dict[str, Any]:
    def run() -> dict[str, Any]:
        tuner = MarginalLikelihoodTuner(likelihood="categorical", **VARIANTS[variant])
        scores = train(task, seed, args, 0.0, tuner)
        return scores | {"precision": max(tuner.history[-1]["hyperparameters"].values())}

    return runs.remembered(args.results_dir, (*task, variant, seed), run)


def row(task: Task, args: argparse.Namespace) -> list[str]:
    def mean(run: Callable[..., dict[str, Any]], setting: object) -> dict[str, float]:
        results = [run(task, seed, args, setting) for seed in args.seeds]
        return {key: fmean(result[key] for result in results) for key in ("nll", "error")}

    def show(scores: dict[str, float]) -> str:
        return f"{scores['nll']:.3f} ({scores['error']:.1f})"

    decay = min(GRID, key=lambda decay: mean(fixed, decay)["nll"])
    best = mean(fixed, decay)
    cells = [" ".join(map(str, task)), show(mean(fixed, 0.0)), f"{show(best)} at {decay:g}"]
    for variant in args.variants:
        scores = mean(tuned, variant)
        ratio, gap = scores["nll"] / best["nll"], scores["error"] - best["error"]
        missed = "" if ratio <= 1.05 and gap <= 1 else " ✗"
        cells.append(f"{show(scores)}: {ratio:.2f}×, {gap:+.1f}{missed}")
    return cells


def main() -> None:
    options = runs.parser(__doc__)
    options.add_argument("--variants", nargs="+", choices=VARIANTS, default=["default"])
    options.add_argument("--unseen", action="store_true", help="tasks that chose no default")
    options.add_argument("--only", default="", help="a regular expression for the tasks' names")
    args = options.parse_args()
    tasks = [
        t for t in (UNSEEN if args.unseen else TASKS) if re.search(args.only, " ".join(map(str, t)))
    ]
    header = ["Task", "No decay", "Best of the grid", *args.variants]
    runs.print_table(header, (row(task, args) for task in tasks))


if __name__ == "__main__":
    main()
