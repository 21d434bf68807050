"""Each recipe as it is, with the tuner, and with its weight decay searched for in two ways."""

import argparse
import json
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, geometric_mean, median, stdev
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import TensorDataset

from benchmarks import models, recipes, runs
from lightning_marglik import MarginalLikelihoodTuner

Result = dict[str, Any]
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "initial": {"prior_mean": "initial"},
    "all": {"apply": "all"},
    **{prior: {"prior": prior} for prior in ("layerwise", "inputwise", "unitwise")},
}
SEARCHES = Path(__file__).with_name("searches.json")
_OVER_LABELS = ("categorical", "bernoulli")
_TEMPERATURES = torch.logspace(-0.7, 1.3, 101).tolist()


@dataclass
class Trials:
    """The runs of one recipe. Each method returns a result for each seed."""

    name: str
    recipe: recipes.Recipe
    args: argparse.Namespace

    def fixed(self, decay: float) -> list[Result]:
        return self._each("fixed", decay, lambda seed: self._train(seed, decay))

    def tuned(self, variant: str) -> list[Result]:
        def run(seed: int) -> Result:
            tuner = MarginalLikelihoodTuner(**VARIANTS[variant])
            return self._train(seed, self.recipe.decay, tuner) | {"report": str(tuner.report())}

        return self._each("tuned", variant, run)

    def searches(self) -> Result:
        """The grid's best ``decay`` with its results, and the ``held_out`` rival's.

        They take most of the time and do not involve the tuner, so ``searches.json`` keeps them.
        Delete a recipe's entry after changing it.
        """
        known = json.loads(SEARCHES.read_text())
        key = f"{self.name}; seeds {self.args.seeds}"
        if key not in known:
            decays, best = self._grid()
            found = {"decay": best, "grid": self.fixed(best), "held_out": self._held_out(decays)}
            known[key] = found
            lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in known.items())
            SEARCHES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        return known[key]

    def _grid(self) -> tuple[list[float], float]:
        """The decays, widened until the best on the test set is not the largest, and that best."""
        decays = self.recipe.grid
        while (best := min(decays, key=lambda d: mean(self.fixed(d), "loss"))) == decays[-1]:
            decays = [*decays, float(f"{3.2 * best:.1g}")]
        return decays, best

    def _held_out(self, decays: list[float]) -> list[Result]:
        """Train on 80%, and pick the decay and a temperature on the other 20%."""
        by_decay = [
            self._each("held-out", d, lambda seed, d=d: self._train(seed, d, holds_out=True))
            for d in decays
        ]
        return [min(seed, key=lambda r: r["held_out"]) for seed in zip(*by_decay, strict=True)]

    def _each(self, kind: str, setting: object, run: Callable[[int], Result]) -> list[Result]:
        label = re.sub(r"\W+", "-", self.name)
        most = 1 if self.recipe.is_pretrained else None
        return runs.for_seeds(self.args, (kind, label, setting), run, most)

    def _train(
        self, seed: int, decay: float, *callbacks: L.Callback, holds_out: bool = False
    ) -> Result:
        recipe = self.recipe
        train, test = recipe.load(seed, self.args.data_dir)
        torch.manual_seed(seed)
        kept = torch.randperm(len(train)) < (0.8 if holds_out else 1) * len(train)
        module = recipes.Module(recipe, decay)
        data = TensorDataset(*train[kept])
        start = time.process_time()
        models.fit(module, data, recipe.epochs, *callbacks, batch_size=recipe.batch_size)
        training = time.process_time() - start
        output, y = models.outputs(module, test.tensors[0]), test.tensors[1]
        if not holds_out:
            return scores(recipe.likelihood, output, y) | {"training": training}
        held = models.outputs(module, train[~kept][0]), train[~kept][1]
        loss, temperature = min(
            (scores(recipe.likelihood, held[0] / t, held[1])["loss"], t)
            for t in (_TEMPERATURES if recipe.likelihood in _OVER_LABELS else [1.0])
        )
        return scores(recipe.likelihood, output / temperature, y) | {"held_out": loss}


def scores(likelihood: str, output: Tensor, y: Tensor) -> Result:
    """The NLL as ``loss`` and the error in percent; for a regression, the RMSE alone."""
    if likelihood not in _OVER_LABELS:
        mean = output.exp() if likelihood == "poisson" else output[:, :1]
        return {"loss": F.mse_loss(mean, y).sqrt().item()}
    if likelihood == "bernoulli":
        loss, wrong = F.binary_cross_entropy_with_logits(output, y), (output > 0) != y
    else:
        loss, wrong = F.cross_entropy(output, y), output.argmax(1) != y
    return {"loss": loss.nan_to_num(1e9).item(), "error": 100 * wrong.float().mean().item()}


def mean(results: list[Result], key: str) -> float:
    return fmean(result[key] for result in results)


def is_harmed(tuned: list[Result], plain: list[Result]) -> bool:
    """RMSE up by 2%, NLL by 3% and 0.04 nats, or error by 1 point and the seeds' deviation."""
    loss, plain_loss = mean(tuned, "loss"), mean(plain, "loss")
    if "error" not in plain[0]:
        return loss > 1.02 * plain_loss
    deviation = stdev(result["error"] for result in plain) if len(plain) > 1 else 0
    more_errors = mean(tuned, "error") - mean(plain, "error") > max(1, deviation)
    return more_errors or loss > max(1.03 * plain_loss, plain_loss + 0.04)


def gain(tuned: list[Result], plain: list[Result], best: list[Result]) -> float | None:
    """The least share of the grid's gains that the tuner gets. Small gains do not count."""
    least = {"loss": 0.1 * mean(plain, "loss"), "error": 3}
    gains = {key: mean(plain, key) - mean(best, key) for key in least if key in plain[0]}
    shares = [(mean(plain, k) - mean(tuned, k)) / g for k, g in gains.items() if g > least[k]]
    return min(shares, default=None)


def cell(results: list[Result]) -> str:
    error = f" ({mean(results, 'error'):.1f})" if "error" in results[0] else ""
    return f"{mean(results, 'loss'):.3f}{error}"


def row(trials: Trials) -> list[str]:
    plain = trials.fixed(trials.recipe.decay)
    tuned = [trials.tuned(variant) for variant in trials.args.variants]
    cells = [trials.name, cell(plain), *(cell(t) + " harmed" * is_harmed(t, plain) for t in tuned)]
    cost = f"{mean(tuned[0], 'training') / mean(plain, 'training'):.2f}×"
    if trials.args.no_search:
        return [*cells, cost]
    found = trials.searches()
    share = gain(tuned[0], plain, found["grid"])
    searches = [f"{cell(found['grid'])} at {found['decay']:g}", cell(found["held_out"])]
    return [*cells, *searches, "" if share is None else f"{share:.0%}", cost]


def summary(suite: list[Trials]) -> str:
    """The figures for the whole suite, of the first variant."""
    tuned = [trials.tuned(trials.args.variants[0]) for trials in suite]
    columns = {
        "plain": [trials.fixed(trials.recipe.decay) for trials in suite],
        "tuned": tuned,
        "grid": [trials.searches()["grid"] for trials in suite],
        "held out": [trials.searches()["held_out"] for trials in suite],
    }
    lines = []
    for name, column in columns.items():
        pairs = list(zip(column, columns["grid"], strict=True))
        ratios = [mean(own, "loss") / mean(best, "loss") for own, best in pairs]
        error = fmean([mean(own, "error") for own in column if "error" in own[0]] or [math.nan])
        lines.append(
            f"{name}: mean error {error:.1f}%; loss {geometric_mean(ratios):.2f} times the grid's, "
            f"and within 5% of it on {sum(r <= 1.05 for r in ratios)} of {len(suite)}"
        )
    costs = {
        trials.name: mean(own, "training") / mean(plain, "training")
        for trials, own, plain in zip(suite, tuned, columns["plain"], strict=True)
    }
    worst = max(costs, key=costs.__getitem__)
    lines.append(
        f"A tuned run over a plain one, in CPU time: median {median(costs.values()):.1f}, "
        f"at least {min(costs.values()):.1f}, and at most {costs[worst]:.1f} ({worst})"
    )
    minutes = sum(result["seconds"] for results in tuned for result in results) / 60
    return "\n".join([*lines, f"The tuned runs took {minutes:.0f} minutes."])


def main() -> None:
    options = runs.parser(__doc__)
    options.add_argument("--variants", nargs="+", choices=VARIANTS, default=["default"])
    options.add_argument("--unseen", action="store_true", help="recipes that chose no default")
    options.add_argument("--only", default="", help="a regular expression for the recipes' names")
    options.add_argument("--no-search", action="store_true", help="leave out both searches")
    args = options.parse_args()
    chosen = (recipes.UNSEEN if args.unseen else recipes.SUITE).items()
    suite = [Trials(name, recipe, args) for name, recipe in chosen if re.search(args.only, name)]
    searches = [] if args.no_search else ["Grid on test data", "Held out", "Share of the gain"]
    runs.print_table(["Recipe", "Plain", *args.variants, *searches, "Cost"], map(row, suite))
    if searches:
        print(f"\n{summary(suite)}")


if __name__ == "__main__":
    main()
