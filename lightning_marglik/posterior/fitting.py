"""From a trained model and its data to a posterior."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from lightning_marglik.batches import has_forward, logits_of
from lightning_marglik.curvature import Curvature
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, Exact, LogDetEstimator
from lightning_marglik.objective import Objective
from lightning_marglik.posterior.covariances import Block, covariance
from lightning_marglik.posterior.inputs import form_of
from lightning_marglik.posterior.predictive import Posterior, copy_of
from lightning_marglik.posterior.targets import described, is_over_labels, variances
from lightning_marglik.reading.route import Route, route_to
from lightning_marglik.reading.tape import Tape
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.trained import Trained
from lightning_marglik.watching.first_step import forward_gives
from lightning_marglik.watching.recorder import Recorder

_EXACT_SIDE = 4000
_EXACT_WORK = 1e8  # Multiplications, to predict for one example.
_FAMILIAR_EXAMPLES = 512
_FAMILIAR_ROWS = 2**14  # Each output of an example takes a backward pass.
_FAMILIAR_SHARE = 0.98


def fitted(trained: Trained, estimator: LogDetEstimator | None) -> Posterior:
    """By default exact while that is small, and K-FAC beyond."""
    model = copy_of(trained.laplace.objective.model)
    with trained.open() as (curvature, prior):
        rows, examples = (curvature.n_rows(kind) for kind in ("ggn", "fisher"))
        side = min(rows, curvature.n_weights)
        is_small = (
            side <= _EXACT_SIDE and side * curvature.n_weights * rows / examples <= _EXACT_WORK
        )
        estimator = estimator or (Exact() if is_small else KFAC(curvature="fisher"))
        target = described(curvature.survey().terms[0][0])
        blocks = covariance(curvature, prior.precision, estimator)
        if is_over_labels(target):
            target["familiar"] = _familiar_variance(curvature, target, blocks)
        form = form_of(trained.first_batch.tree.build())
        return Posterior(model, list(curvature.weights), blocks, target, _route(trained), form)


def _familiar_variance(curvature: Curvature, target: dict[str, Any], blocks: list[Block]) -> float:
    """One that nearly all training outputs stay below. The data may be sorted."""
    rows, examples = (curvature.n_rows(kind) for kind in ("ggn", "fisher"))
    every = math.ceil(max(examples / _FAMILIAR_EXAMPLES, rows / _FAMILIAR_ROWS))
    sample = replace(curvature.sample, batches=curvature.sample.batches[::every])
    some = Curvature(curvature.objective, curvature.weights, sample)
    found = [variances(target, blocks, batch).flatten().cpu() for batch in some.leading("jacobian")]
    pooled = torch.cat([each for rank in curvature.ranks.gather(found) for each in rank])
    return pooled.kthvalue(math.ceil(_FAMILIAR_SHARE * len(pooled))).values.item()


def _route(trained: Trained) -> Route | None:
    """From an input to the likelihood's output, unless ``forward`` is that."""
    objective, first = trained.laplace.objective, trained.whole.batches[0]
    if forward_gives(trained.whole.run(objective, 0)[0], objective.model, trained.first_batch):
        return None
    if objective.reader and isinstance(first, Tape):
        return objective.reader.route(objective.model, first)
    with suppress(SetupError):
        return _declared_route(objective, first)
    return None


@torch.enable_grad()
def _declared_route(objective: Objective, first: Snapshot) -> Route | None:
    """What ``marglik_step`` does to the network's result, if ``forward`` cannot stand for it."""
    model = objective.model
    batch = first.restored(model)
    recorder = Recorder(model, batch, objective.likelihood)
    if not (tape := recorder.tape_of(lambda: logits_of(objective.declared_terms(batch)[0].output))):
        return None
    values = tape.run(model)
    route = route_to([tape.loss], "identity", tape, values)
    results = [values[slot] for slot in tape.operations[0].results.values() if values[slot].ndim]
    keeps_rows = any(len(values[tape.loss]) in x.shape[:2] for x in results)
    is_forward = route["entry"] in ("", ".forward") or not has_forward(model)
    return route if keeps_rows and (is_forward or len(results) > 1) else None
