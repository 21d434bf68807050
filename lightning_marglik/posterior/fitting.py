"""From a trained model and its data to a posterior."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_marglik.assessment.making import of_table
from lightning_marglik.assessment.result import Assessment
from lightning_marglik.assessment.table import Table, read_table
from lightning_marglik.curvature import Curvature
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.errors import MarglikError
from lightning_marglik.estimators import KFAC, Exact, LogDetEstimator
from lightning_marglik.posterior.covariances import Block, covariance
from lightning_marglik.posterior.inputs import Forward
from lightning_marglik.posterior.matching import matched
from lightning_marglik.posterior.predictive import Posterior, copy_of
from lightning_marglik.posterior.targets import is_over_labels, noise_of, rescaled, variances
from lightning_marglik.trained import Trained

_EXACT_SIDE = 4000
_EXACT_WORK = 1e8  # Multiplications, to predict for one example.
_FAMILIAR_EXAMPLES = 512
_FAMILIAR_ROWS = 2**14  # Each output of an example takes a backward pass.
_FAMILIAR_SHARE = 0.98


def fitted(
    trained: Trained, estimator: LogDetEstimator | None, forward: Forward | None, calibrate: bool
) -> Posterior:
    """By default exact while that is small, and K-FAC beyond."""
    objective, ranks = trained.laplace.objective, trained.sample.ranks
    with guarded(objective, trained.run.moved, ranks) as weights:
        match = matched(objective, weights, trained.sample.batches[0], trained.first_batch, forward)
    target = match.described
    is_assessed = calibrate and target["kind"] != "poisson" and not trained.has_repeats
    if is_over_labels(target):  # Distillation's loss does not say how sure `forward` should be.
        is_assessed &= bool(((match.scale - 1).abs() < 1e-3).all())
    with trained.open() as (curvature, prior):
        rows, examples = (curvature.n_rows(kind) for kind in ("ggn", "fisher"))
        side = min(rows, curvature.n_weights)
        is_small = (
            side <= _EXACT_SIDE and side * curvature.n_weights * rows / examples <= _EXACT_WORK
        )
        estimator = estimator or (Exact() if is_small else KFAC(curvature="fisher"))
        blocks, names = covariance(curvature, prior.precision, estimator), list(curvature.weights)
        if is_over_labels(target) or is_assessed:
            seen = _training_variances(curvature, match.term, target, blocks)
    if is_over_labels(target):
        target["familiar"] = seen.kthvalue(math.ceil(_FAMILIAR_SHARE * len(seen))).values.item()
    if is_assessed and (check := _assessment(trained)):
        target |= _calibration(check, target, seen, isinstance(estimator, Exact))
    target = rescaled(target, match.scale) | match.target | {"nested": dict(objective.modes.nested)}
    return Posterior(copy_of(objective.model), names, blocks, target, forward)


def _training_variances(
    curvature: Curvature, index: int, target: dict[str, Any], blocks: list[Block]
) -> Tensor:
    """Of a term's outputs, on batches from all over the data, which may be sorted."""
    rows, examples = (curvature.n_rows(kind) for kind in ("ggn", "fisher"))
    every = math.ceil(max(examples / _FAMILIAR_EXAMPLES, rows / _FAMILIAR_ROWS))
    batches = curvature.of_term(index, range(0, len(curvature.sample.batches), every))
    found = [variances(target, blocks, batch).flatten().cpu() for batch in batches]
    return torch.cat([each for rank in curvature.ranks.gather(found) for each in rank])


def _assessment(trained: Trained) -> Assessment | None:
    """If one can be made."""
    run, sample = trained.run, trained.sample
    try:
        is_shard = sample.ranks.size > 1
        table = (
            read_table(run, trained.loader, sample.tick)
            if is_shard
            else Table.among(sample.batches)
        )
        return of_table(run, table, None, sample.tick)
    except MarglikError:
        return None


def _calibration(
    check: Assessment, target: dict[str, Any], seen: Tensor, is_exact: bool
) -> dict[str, Tensor]:
    """The temperature, or else the error on new examples and the deviation that they would get."""
    if check.temperature is not None:
        return {"temperature": torch.tensor(check.temperature)}
    noise = noise_of(target).mean().item()
    seen = seen[::2] if target["kind"] == "heteroscedastic" else seen  # The means' variances.
    # An exact posterior has fitted each example, whose variance without it is known.
    is_known = is_exact and target["kind"] == "gaussian"
    unseen = noise / (1 - seen / noise).clamp(min=1e-5) if is_known else noise + seen
    return {"error": torch.tensor(check.error), "typical": unseen.median().sqrt()}
