"""From a trained model and its data to a posterior."""

import math
from typing import Any

import torch

from lightning_marglik.curvature import Curvature
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.estimators import KFAC, Exact, LogDetEstimator
from lightning_marglik.posterior.covariances import Block, covariance
from lightning_marglik.posterior.inputs import Forward
from lightning_marglik.posterior.matching import matched
from lightning_marglik.posterior.predictive import Posterior, copy_of
from lightning_marglik.posterior.targets import is_over_labels, rescaled, variances
from lightning_marglik.trained import Trained

_EXACT_SIDE = 4000
_EXACT_WORK = 1e8  # Multiplications, to predict for one example.
_FAMILIAR_EXAMPLES = 512
_FAMILIAR_ROWS = 2**14  # Each output of an example takes a backward pass.
_FAMILIAR_SHARE = 0.98


def fitted(
    trained: Trained, estimator: LogDetEstimator | None, forward: Forward | None
) -> Posterior:
    """By default exact while that is small, and K-FAC beyond."""
    objective, ranks = trained.laplace.objective, trained.sample.ranks
    with guarded(objective, trained.run.moved, ranks) as weights:
        match = matched(objective, weights, trained.sample.batches[0], trained.first_batch, forward)
    target = match.described
    with trained.open() as (curvature, prior):
        rows, examples = (curvature.n_rows(kind) for kind in ("ggn", "fisher"))
        side = min(rows, curvature.n_weights)
        is_small = (
            side <= _EXACT_SIDE and side * curvature.n_weights * rows / examples <= _EXACT_WORK
        )
        estimator = estimator or (Exact() if is_small else KFAC(curvature="fisher"))
        blocks, names = covariance(curvature, prior.precision, estimator), list(curvature.weights)
        if is_over_labels(target):
            target["familiar"] = _familiar_variance(curvature, match.term, target, blocks)
    target = rescaled(target, match.scale) | match.target | {"nested": dict(objective.modes.nested)}
    return Posterior(copy_of(objective.model), names, blocks, target, forward)


def _familiar_variance(
    curvature: Curvature, index: int, target: dict[str, Any], blocks: list[Block]
) -> float:
    """One that nearly all of a term's training outputs stay below. The data may be sorted."""
    rows, examples = (curvature.n_rows(kind) for kind in ("ggn", "fisher"))
    every = math.ceil(max(examples / _FAMILIAR_EXAMPLES, rows / _FAMILIAR_ROWS))
    batches = curvature.of_term(index, range(0, len(curvature.sample.batches), every))
    found = [variances(target, blocks, batch).flatten().cpu() for batch in batches]
    pooled = torch.cat([each for rank in curvature.ranks.gather(found) for each in rank])
    return pooled.kthvalue(math.ceil(_FAMILIAR_SHARE * len(pooled))).values.item()
