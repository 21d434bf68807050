"""Recipes as they are, with the tuner, and with a held-out fifth that stops and calibrates them."""

import argparse
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from benchmarks import drawn, models, rivals, runs
from lightning_marglik import MarginalLikelihoodTuner

Result = dict[str, Any]
_MORE_SEEDS = 4
_DIVERGED = 1e9


def scores(likelihood: str, output: Tensor, y: Tensor) -> Result:
    """The NLL as ``loss`` and the error in percent; for a regression, the RMSE alone."""
    if likelihood not in ("categorical", "bernoulli"):
        mean = output.exp() if likelihood == "poisson" else output[:, :1]
        return {"loss": F.mse_loss(mean, y).sqrt().item()}
    if likelihood == "bernoulli":
        loss, wrong = F.binary_cross_entropy_with_logits(output, y), (output > 0) != y
    else:
        loss, wrong = F.cross_entropy(output, y), output.argmax(1) != y
    return {"loss": loss.nan_to_num(_DIVERGED).item(), "error": 100 * wrong.float().mean().item()}


def mean(results: list[Result], key: str) -> float:
    return fmean(result[key] for result in results)


def cell(results: list[Result]) -> str:
    error = f" ({mean(results, 'error'):.1f})" if "error" in results[0] else ""
    return f"{mean(results, 'loss'):.3f}{error}"


def plain(case: drawn.Drawn, seed: int, data_dir: Path, *callbacks: Any) -> Result:
    train, test = case.recipe.load(seed, data_dir)
    start = time.process_time()
    module = case.trained(seed, train, *callbacks)
    timing = {"training": time.process_time() - start}
    x, y = test.tensors
    return scores(case.recipe.likelihood, models.outputs(module, x), y) | timing


def tuned(case: drawn.Drawn, seed: int, data_dir: Path) -> Result:
    result = plain(case, seed, data_dir, tuner := MarginalLikelihoodTuner())
    return result | {"decay": tuner.weight_decay["weight_decay"], "report": str(tuner.report())}


def held_out(case: drawn.Drawn, seed: int, data_dir: Path) -> Result:
    train, test = case.recipe.load(seed, data_dir)
    module, _, temperature = rivals.held_out(case, seed, train)
    x, y = test.tensors
    return scores(case.recipe.likelihood, models.outputs(module, x) / temperature, y)


def raises_the_loss(own: Result, reference: Result) -> bool:
    """Whether the RMSE is up by over 2%, or the NLL by over 3% and 0.04."""
    if "error" not in own:
        return own["loss"] > 1.02 * reference["loss"]
    return own["loss"] > max(1.03 * reference["loss"], reference["loss"] + 0.04)


def result(
    method: Callable[..., Result], case: drawn.Drawn, seed: int, args: argparse.Namespace
) -> Result:
    name = args.label if method is tuned else method.__name__
    key = name, re.sub(r"\W+", "-", case.name), seed
    return runs.remembered(args.results_dir, key, partial(method, case, seed, args.data_dir))


def summary(name: str, cases: list[tuple[drawn.Drawn, int]], args: argparse.Namespace) -> list[Any]:
    """Each method's loss over the plain run's, and its change in error."""
    base, *others = ([result(method, *each, args) for each in cases] for method in args.methods)
    cells = [name, len(cases), cell(base)]
    for column in others:
        pairs = list(zip(column, base, strict=True))
        ratios = [own["loss"] / reference["loss"] for own, reference in pairs]
        cells.append(f"{geometric_mean(ratios):.3f}, at worst {max(ratios):.2f}")
        if "error" in base[0]:
            cells[-1] += f" ({mean(column, 'error') - mean(base, 'error'):+.2f})"
    costs = [a["training"] / b["training"] for a, b in zip(others[0], base, strict=True)]
    return [*cells, f"{median(costs):.2f} ({max(costs):.1f})"]


def harm(cases: list[tuple[drawn.Drawn, int]], args: argparse.Namespace) -> Iterator[list[str]]:
    """The runs with a higher loss or two more points of error, each again on further seeds."""
    for case, seed in cases:
        reference, own = (result(method, case, seed, args) for method in (plain, tuned))
        if raises_the_loss(own, reference) or own.get("error", 0) > reference.get("error", 0) + 2:
            seeds = [seed + 10_000 * k for k in range(1, _MORE_SEEDS + 1)]
            again = ([result(method, case, s, args) for s in seeds] for method in (plain, tuned))
            yield [case.name, cell([reference]), cell([own]), *map(cell, again)]


def main() -> None:
    options = runs.parser(__doc__)
    options.add_argument("--named", help="a regular expression for recipes that are not drawn")
    options.add_argument("--no-rival", action="store_true", help="leave out the held-out fifth")
    options.add_argument("--label", default="tuned", help="what to file the tuned runs under")
    options.set_defaults(seeds=None)
    args = options.parse_args()
    args.methods = [plain, tuned] if args.no_rival else [plain, tuned, held_out]
    if args.named is None:
        cases = [(drawn.draw(seed), seed) for seed in args.seeds or range(5000, 5100)]
    else:
        named = [case for case in drawn.named() if re.search(args.named, case.name)]
        cases = [(case, seed) for case in named for seed in args.seeds or range(3)]
    runs.quiet_single_thread()
    tuned(drawn.draw(0), 0, args.data_dir)  # Imports are paid for before any run is timed.
    groups: dict[str, list[tuple[drawn.Drawn, int]]] = {}
    for case, seed in cases:
        if not result(plain, case, seed, args)["loss"] < _DIVERGED:
            print(f"Left out, since its plain run diverged: {case.name}")
            continue
        groups.setdefault(case.group if args.named is None else case.name, []).append((case, seed))
    header = ["", "Runs", "Plain", "Tuned", *["Held out"] * (not args.no_rival), "Cost (worst)"]
    runs.print_table(header, (summary(name, groups[name], args) for name in sorted(groups)))
    print()
    more = f"{_MORE_SEEDS} more seeds"
    runs.print_table(["Worse", "Plain", "Tuned", f"Plain, {more}", "Tuned"], harm(cases, args))


if __name__ == "__main__":
    main()
