"""Predictions of the suite's tuned classifiers: their NLL, and how they tell foreign inputs."""

import argparse
import re
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Distribution

from benchmarks import data, models, pretrained, recipes, runs
from benchmarks.trained import Run, trained

METHODS = {
    "network": "The network",
    "relative": "`predict`",
    "laplace": '`method="laplace"`',
    "peer": "laplace-torch",
}
TESTS, TESTS_IF_LARGE = 1000, 200


def foreign(name: str, like: Tensor, args: argparse.Namespace) -> Tensor:
    """Images of another data set, with the size, mean and spread of these; or random words."""
    if not like.is_floating_point():
        words = torch.randint(2000, 30000, like.shape, generator=torch.Generator().manual_seed(0))
        return words.where(like > 999, like)  # Lower numbers are marks and padding.
    other = "mnist" if "Fashion" in name else "fashion"
    x = data.images(other, len(like), 0, args.data_dir).train.tensors[0]
    if like.ndim == 2:
        return pretrained.features(F.interpolate(x, 64, mode="bilinear").expand(-1, 3, -1, -1))
    x = F.interpolate(x, like.shape[2:], mode="bilinear", antialias=True).expand_as(like)
    return (x - x.mean()) / x.std() * like.std() + like.mean()


def by_peer(run: Run, x: Tensor) -> Distribution:
    """Its defaults: the last layer, K-FAC, a precision by its evidence, and the probit."""
    from laplace import Laplace

    laplace = Laplace(nn.Sequential(nn.Identity(), run.module.net), "classification")
    laplace.fit(run.loader)
    laplace.optimize_prior_precision(pred_type="glm")
    return Categorical(torch.cat([laplace(part) for part in x.split(100)]))


def measure(name: str, recipe: recipes.Recipe, args: argparse.Namespace) -> dict[str, list[float]]:
    run = trained(name, recipe, recipe.decay, True, args)
    is_large = recipe.is_pretrained and "probe" not in name
    x, y = run.split.test[: TESTS_IF_LARGE if is_large else TESTS]
    both = torch.cat([x, foreign(name, x, args)])
    posterior = run.tuner.posterior(run.module, run.loader)
    kind = Categorical if recipe.likelihood == "categorical" else Bernoulli
    found = {"network": kind(logits=models.outputs(run.module, both))}
    for method in ("relative", "laplace")[: 1 if is_large else 2]:
        found[method] = posterior.predict(both, method=method)
    if kind is Categorical:
        found["peer"] = by_peer(run, both)
    is_foreign = torch.arange(len(both)) >= len(x)
    return {
        method: [
            -each.log_prob(torch.cat([y, y]))[: len(x)].mean().item(),
            roc_auc_score(is_foreign, each.entropy().detach().reshape(len(both), -1).sum(1)),
        ]
        for method, each in found.items()
    }


def rows(args: argparse.Namespace) -> Iterator[list[str]]:
    for name, recipe in (recipes.UNSEEN if args.unseen else recipes.SUITE).items():
        is_of_images = recipe.likelihood == "categorical" or "Fashion" in name
        has_one_label = not re.search("U-Net|GPT", name)
        if is_of_images and has_one_label and re.search(args.only, name):
            key = "predictive", re.sub(r"\W+", "-", name), args.seeds[0]
            found = runs.remembered(args.results_dir, key, partial(measure, name, recipe, args))
            cells = ("{:.3f} / {:.2f}".format(*found[m]) if m in found else "" for m in METHODS)
            yield [name, *cells, f"{found['relative'][0] / found['network'][0]:.3f}"]


def main() -> None:
    options = runs.parser(__doc__)
    options.add_argument("--unseen", action="store_true", help="recipes that chose no default")
    options.add_argument("--only", default="", help="a regular expression for the recipes' names")
    header = ["Test NLL / AUROC", *METHODS.values(), "NLL of `predict` over the network's"]
    runs.print_table(header, rows(options.parse_args()))


if __name__ == "__main__":
    main()
