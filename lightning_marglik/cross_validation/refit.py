"""Cross-validation without retraining the network.

A linearised copy that has forgotten the labels is fitted without each fold, until it fits the other
examples just as well as the network does. How much worse it then fits the fold is taken for the
network's own gap. That asks nothing of the optimizer, the decay, or how far training has converged.
"""

import math
import statistics
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from lightning_marglik.cross_validation.forgetting import Origin, forget
from lightning_marglik.cross_validation.kernels import Kernel, by_matrix, by_products
from lightning_marglik.cross_validation.outputs import FOLDS, TrainingOutputs
from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.curvature.survey import Survey
from lightning_marglik.errors import NonFiniteError, SetupError, TooLargeError, numerical_failures
from lightning_marglik.objective import Objective

_REPEATS = 3
_DRAWS = 2  # Of the weights, in one repeat's matrix.
_MOST_ROWS = 4096
_MOST_STEPS = 150
_HALVINGS = 8
_BYTES_PER_OUTPUT = 160


def cross_validated(
    objective: Objective,
    names: Collection[str],
    origin: Origin,
    sample: Sample,
    memory: int,
) -> tuple[float, float]:
    """The log likelihood of as many new examples as the data has, and its standard error.

    Args:
        objective: With the trained model.
        names: The weights that training has moved.
        origin: Where they began.
        sample: All the data.
        memory: The most bytes to hold.
    """
    if sample.ranks.size > 1:
        raise SetupError("Cross-validation needs all the data on each rank, and not a shard.")
    with guarded(objective, names, sample.ranks) as weights:
        shuffled = origin.to_shuffle(weights)
        trained = Curvature(objective, weights, sample)
        _require_room(trained, memory)
        outputs, survey = TrainingOutputs(trained), trained.survey()
        _require_all(survey)

        def draws(repeat: int) -> Iterator[tuple[Curvature, int]]:
            for draw in range(repeat * _DRAWS, (repeat + 1) * _DRAWS):
                seed = sample.seed + 1009 * draw
                forget(objective, weights, origin, shuffled, sample, seed)
                yield Curvature(objective, weights, sample), seed

        found = []
        for repeat in range(_REPEATS):
            left_out = outputs.left_out(sample.seed + repeat)
            with numerical_failures():  # Outputs may leave the likelihood's domain.
                if outputs.is_table and outputs.rows <= _MOST_ROWS:
                    kernel = by_matrix(draws(repeat))
                else:
                    kernel = by_products(next(draws(repeat))[0], memory / 2)
                    left_out = left_out[:1]
                found.append(_gap(outputs, kernel, left_out))
        gaps, shortfalls = zip(*found, strict=True)
    if not math.isfinite(sum(gaps)):
        raise NonFiniteError("The cross-validated log likelihood is not finite.")
    # What the copy could not fit, the network may have understood or memorised.
    stderr = math.hypot(statistics.stdev(gaps) / _REPEATS**0.5, statistics.fmean(shortfalls) / 2)
    return survey.log_likelihood - statistics.fmean(gaps), stderr


def _require_room(curvature: Curvature, memory: int) -> None:
    """By the first batch, so that a refusal is quick."""
    outputs = sum(term.output.numel() for term in curvature.passes.first())
    size = _BYTES_PER_OUTPUT * FOLDS * outputs * len(curvature.sample.batches)
    if size > memory:
        raise TooLargeError(
            f"Cross-validation would need {size / 2**30:.3g} GiB for so many outputs, and the "
            f"estimator's `max_memory` is {memory / 2**30:.3g} GiB. Raise that, or pass "
            "`cross_validate=False`."
        )


def _require_all(survey: Survey) -> None:
    if survey.n_data > 1.1 * survey.n_examples or survey.n_examples < 2:
        raise SetupError(
            f"Cross-validation needs all {survey.n_data} examples, and at least 2. The batches "
            f"hold {survey.n_examples}."
        )


def _gap(outputs: TrainingOutputs, kernel: Kernel, left_out: Tensor) -> tuple[float, float]:
    """How much worse the copy fits new examples than its own, and its own than the network."""
    goal = outputs.fit(outputs.own.expand(left_out.shape), left_out)[0]
    refitted = _refitted(outputs, kernel, ~left_out, goal)
    outside, inside = (
        (goal - outputs.fit(refitted, counted)[0]) / counted.float().sum(0).mean().item()
        for counted in (left_out, ~left_out)
    )
    # A gap shrinks as one over the number of examples, and the copy lacks a fold of them.
    return (outside - inside) * (FOLDS - 1) / FOLDS, max(0.0, inside)


def _refitted(outputs: TrainingOutputs, kernel: Kernel, kept: Tensor, goal: float) -> Tensor:
    """Conjugate gradients in the weights (Polak and Ribière), seen through the outputs."""
    point = outputs.constant.expand(kept.shape)
    value, slopes = outputs.fit(point, kept)
    direction = previous = torch.zeros_like(slopes)
    size = slopes.new_ones(1)
    for _ in range(_MOST_STEPS if value < goal else 0):
        ascent = kernel(slopes)
        memory = (_dot(ascent, slopes - previous) / size).nan_to_num(0, 0, 0).clamp(min=0)
        direction, previous, size = ascent + memory * direction, slopes, _dot(ascent, slopes)
        length = _dot(direction, slopes) / outputs.curvature(point, kept, direction)
        step = (length * direction).nan_to_num(0, 0, 0)
        for _ in range(3 * _HALVINGS):
            reached, slopes = outputs.fit(point + step, kept)
            if reached > value:
                break
            step = step / 2
        else:
            break
        if reached >= goal:
            return _crossing(outputs, kept, goal, point, point + step)
        point, value = point + step, reached
    return point


def _crossing(
    outputs: TrainingOutputs, kept: Tensor, goal: float, below: Tensor, above: Tensor
) -> Tensor:
    for _ in range(_HALVINGS):
        middle = (below + above) / 2
        below, above = (middle, above) if outputs.fit(middle, kept)[0] < goal else (below, middle)
    return above


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1, keepdim=True)
