"""A precision for each input on tables with junk columns, and for each unit in a wide network."""

import argparse
from collections.abc import Iterator
from functools import partial

import torch
from sklearn.ensemble import HistGradientBoostingRegressor
from torch import nn
from torch.optim import AdamW
from torch.utils.data import TensorDataset

from benchmarks import data, models, recipes, runs
from benchmarks.weight_decay import Result, mean, scores
from lightning_marglik import MarginalLikelihoodTuner
from lightning_marglik.estimators import KFAC, SLQ, Diagonal, Exact

TABLES = {"concrete": 820, "energy": 610, "yacht": 250, "wine": 1280}  # Four fifths of each.
METHODS = ("plain", "scalar", "inputwise", "boosting")
JUNK = 3


def with_junk(name: str, junk: int, seed: int, args: argparse.Namespace) -> data.Split:
    """The real columns, and then ``junk`` times as many of normal noise."""
    stream = torch.Generator().manual_seed(seed)
    parts = [part.tensors for part in data.table(name, TABLES[name], seed, args.data_dir)]
    noises = [torch.randn(len(x), junk * x.shape[1], generator=stream) for x, _ in parts]
    pairs = zip(parts, noises, strict=True)
    return data.Split(*(TensorDataset(torch.cat([x, noise], 1), y) for (x, y), noise in pairs))


def fitted(
    recipe: recipes.Recipe, train: TensorDataset, seed: int, prior: str, **options: object
) -> tuple[recipes.Module, MarginalLikelihoodTuner | None]:
    torch.manual_seed(seed)
    module = recipes.Module(recipe, recipe.decay)
    tuners = [] if prior == "plain" else [MarginalLikelihoodTuner(prior=prior, **options)]
    models.fit(module, train, recipe.epochs, *tuners, batch_size=recipe.batch_size)
    return module, next(iter(tuners), None)


def regression(
    name: str, junk: int, method: str, seed: int, args: argparse.Namespace, **options: object
) -> Result:
    train, test = with_junk(name, junk, seed, args)
    (x, y), (test_x, test_y) = train.tensors, test.tensors
    if method == "boosting":
        trees = HistGradientBoostingRegressor(random_state=seed).fit(x, y[:, 0])
        return scores("gaussian", torch.tensor(trees.predict(test_x)).float()[:, None], test_y)
    network = partial(recipes.table_mlp, x.shape[1])
    recipe = recipes.Recipe(None, network, AdamW, 3e-3, 100, likelihood="gaussian", cosine=True)
    module, tuner = fitted(recipe, train, seed, method, **options)
    result = scores("gaussian", models.outputs(module, test_x), test_y)
    if method == "inputwise":
        real = x.shape[1] // (junk + 1)
        is_real = tuner.relevance()["net.0"].argsort(descending=True) < real
        result |= {"first": is_real.cumprod(0).sum().item(), "top": is_real[:real].sum().item()}
    return result


def tables(args: argparse.Namespace) -> Iterator[list[str]]:
    for name in TABLES:
        found = {
            (junk, method): runs.for_seeds(
                args,
                ("relevance", name, junk, method),
                partial(regression, name, junk, method, args=args),
            )
            for junk in (0, JUNK)
            for method in METHODS
        }
        loss = {key: mean(results, "loss") for key, results in found.items()}
        cost = loss[JUNK, "scalar"] - loss[0, "scalar"]
        won = (loss[JUNK, "scalar"] - loss[JUNK, "inputwise"]) / cost
        ranks = (f"{mean(found[JUNK, 'inputwise'], key):.1f}" for key in ("first", "top"))
        yield [name, *(f"{value:.3f}" for value in loss.values()), f"{won:.0%}", *ranks]


def pruning(name: str, prior: str, seed: int, args: argparse.Namespace) -> Result:
    """The error before and after half of each hidden layer's units are dropped."""
    train, test = data.images(name, 1000, seed, args.data_dir)
    network = partial(models.mlp, train.tensors[0].shape[-1], width=256)
    module, tuner = fitted(recipes.Recipe(None, network, AdamW, 1e-3, 60), train, seed, prior)
    before = models.score(module, test)["error"]
    later = [(n, layer) for n, layer in module.named_modules() if isinstance(layer, nn.Linear)][1:]
    for path, layer in later:
        worth = tuner.relevance()[path] if prior == "unitwise" else layer.weight.norm(dim=0)
        layer.weight.data[:, worth.argsort()[: len(worth) // 2]] = 0
    return {"before": before, "after": models.score(module, test)["error"]}


def units(args: argparse.Namespace) -> Iterator[list[str]]:
    for name in ("digits", "mnist", "fashion"):
        cells = [name]
        for prior in ("plain", "scalar", "unitwise"):
            run = partial(pruning, name, prior, args=args)
            results = runs.for_seeds(args, ("pruning", name, prior), run)
            cells.append(" → ".join(f"{mean(results, key):.1f}" for key in ("before", "after")))
        yield cells


def costs(args: argparse.Namespace) -> Iterator[list[str]]:
    """A whole run's CPU time over that with ``prior="scalar"``, at the same updates."""
    for estimator in Exact(), KFAC(), Diagonal(), SLQ(probes=2, steps=16):
        options = {"estimator": estimator, "every_n_epochs": 5}
        seconds = []
        for prior in "scalar", "inputwise", "unitwise":
            run = partial(regression, "concrete", JUNK, prior, args=args, **options)
            results = runs.for_seeds(args, ("relevance-cost", estimator.name, prior), run)
            seconds.append(mean(results, "seconds"))
        scalar, *others = seconds
        yield [estimator.name, f"{scalar:.1f} s", *(f"{each / scalar:.2f}×" for each in others)]


def main() -> None:
    columns = [f"{method}{suffix}" for suffix in ("", ", junk") for method in METHODS]
    parts = {
        "tables": (tables, ["RMSE", *columns, "Won back", "Real before any junk", "Real on top"]),
        "units": (units, ["Error %, whole → half", "plain", "scalar", "unitwise"]),
        "costs": (costs, ["Estimator", "scalar", "inputwise", "unitwise"]),
    }
    options = runs.parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = options.parse_args()
    for part in args.parts:
        rows, header = parts[part]
        runs.print_table(header, rows(args))


if __name__ == "__main__":
    main()
