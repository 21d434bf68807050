"""Drawn recipes with their loss replaced by the pinball loss, or by one of the general route."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, geometric_mean, median

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import drawn, models, runs
from benchmarks.weight_decay import Result
from lightning_marglik import MarginalLikelihoodTuner


def focal(logits: Tensor, y: Tensor) -> Tensor:
    each = F.cross_entropy(logits, y, reduction="none")
    return ((1 - torch.exp(-each)) ** 2 * each).mean()


def dice(logits: Tensor, y: Tensor) -> Tensor:
    p, hot = logits.softmax(1), F.one_hot(y, drawn.CLASSES)
    return 1 - ((2 * (p * hot).sum(0) + 1) / ((p + hot).sum(0) + 1)).mean()


def pinball(output: Tensor, y: Tensor) -> Tensor:
    return torch.maximum(0.8 * (y - output), 0.2 * (output - y)).mean()


def student(output: Tensor, y: Tensor) -> Tensor:
    """Minus `log_prob`, from its least value."""
    peak = torch.distributions.StudentT(4.0, 0.0, 0.5).log_prob(torch.zeros(()))
    return peak - torch.distributions.StudentT(4.0, output, 0.5).log_prob(y).mean()


def ranking(output: Tensor, y: Tensor) -> Tensor:
    return (F.softplus(output.T - output) * (y > y.T)).mean()


LOSSES: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "focal": ("categorical", focal),
    "hinge": ("categorical", F.multi_margin_loss),
    "Dice": ("categorical", dice),
    "pinball": ("gaussian", pinball),
    "Student's t": ("gaussian", student),
    "ranking": ("gaussian", ranking),
}


def run(name: str, seed: int, is_tuned: bool, data_dir: Path) -> Result:
    case, loss = drawn.draw(seed), LOSSES[name][1]
    case = replace(case, recipe=replace(case.recipe, loss=lambda: loss))
    train, test = case.recipe.load(seed, data_dir)
    module = case.trained(seed, train, *[MarginalLikelihoodTuner()] * is_tuned)
    output, y = models.outputs(module, test.tensors[0]), test.tensors[1]
    error = 0 if y.is_floating_point() else 100 * (output.argmax(1) != y).float().mean().item()
    return {"loss": loss(output, y).item(), "error": error}


def rows(args: argparse.Namespace) -> Iterator[list[object]]:
    """The classifiers take their three losses in turn, and each regression takes all of its own."""
    for place, (name, (likelihood, _)) in enumerate(LOSSES.items()):
        seeds = [seed for seed in args.seeds if drawn.draw(seed).recipe.likelihood == likelihood]
        pairs = [
            [
                runs.remembered(
                    args.results_dir, (name, seed, x), partial(run, name, seed, x, args.data_dir)
                )
                for x in (False, True)
            ]
            for seed in (seeds[place::3] if likelihood == "categorical" else seeds)
        ]
        ratios = [tuned["loss"] / plain["loss"] for plain, tuned in pairs]
        changes = [tuned["error"] - plain["error"] for plain, tuned in pairs]
        loss = f"{geometric_mean(ratios):.3f} ({max(ratios):.2f})"
        error = f"{fmean(changes):+.1f} ({max(changes):+.1f})" * (likelihood == "categorical")
        cost = median(tuned["seconds"] / plain["seconds"] for plain, tuned in pairs)
        yield [name, len(pairs), loss, error, f"{cost:.1f}"]


def main() -> None:
    options = runs.parser(__doc__)
    options.set_defaults(seeds=range(8000, 8048))
    header = ["Loss", "Recipes", "Test loss over plain (worst)", "Change in error (worst)", "Cost"]
    runs.print_table(header, rows(options.parse_args()))


if __name__ == "__main__":
    main()
