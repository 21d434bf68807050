"""Cross-validation without retraining the network.

A linearised copy that has forgotten the labels is fitted without each fold, until it fits the other
examples just as well as the network does. How much worse it then fits the fold is taken for the
network's own gap. That asks nothing of the optimizer, the decay, or how far training has converged.
"""

import math
import statistics
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_marglik.cross_validation.forgetting import Origin, forget
from lightning_marglik.cross_validation.kernels import (
    Kernel,
    by_matrix,
    by_products,
    normalised,
    table_gram,
)
from lightning_marglik.cross_validation.outputs import FOLDS, TrainingOutputs
from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.curvature.survey import Survey
from lightning_marglik.errors import NonFiniteError, SetupError, TooLargeError, numerical_failures
from lightning_marglik.objective import Objective

MOST_ROWS = 10_000
SHRINKAGE = (FOLDS - 1) / FOLDS
"""A gap shrinks as one over the number of examples, and the copy lacks a fold of them."""

_REPEATS = 3
_DRAWS = 2  # Of the weights, in one repeat's matrix.
_PATIENCE = 2
_SCALES = 1.0, 0.4  # Of left-out outputs, which may be right and yet too confident.
_MOST_STEPS = 150
_HALVINGS = 8
_BYTES_PER_OUTPUT = 160


@dataclass(frozen=True)
class StandIn:
    """A network's linearised copy, at weights that have not seen the labels.

    Attributes:
        outputs: The trained network's.
        survey: Of the trained network.
        drawn: From a seed, the curvature at fresh weights.
        seed: The first one.
        memory: The most bytes to hold.
    """

    outputs: TrainingOutputs
    survey: Survey
    drawn: Callable[[int], Curvature]
    seed: int
    memory: int

    def fitted(self, repeat: int, draws: int, *, is_searched: bool = False) -> "Refit":
        """On one random split, with a kernel from so many ``draws`` of the weights."""
        left_out = self.outputs.left_out(self.seed + repeat)
        seeds = [self.seed + 1009 * (repeat * draws + draw) for draw in range(draws)]
        with numerical_failures():  # Outputs may leave the likelihood's domain.
            if self.outputs.is_table and self.outputs.rows <= MOST_ROWS:
                kernel = by_matrix(normalised(table_gram(self.drawn(x), x) for x in seeds))
            else:
                kernel, left_out = by_products(self.drawn(seeds[0]), self.memory / 2), left_out[:1]
            return refit(self.outputs, kernel, left_out, is_searched)


@contextmanager
def stand_in(
    objective: Objective, names: Collection[str], origin: Origin, sample: Sample, memory: int
) -> Iterator[StandIn]:
    """For the weights with these ``names``, which began at ``origin``."""
    if sample.ranks.size > 1:
        raise SetupError("Cross-validation needs all the data on each rank, and not a shard.")
    with guarded(objective, names, sample.ranks) as weights:
        shuffled = origin.to_shuffle(weights)
        trained = Curvature(objective, weights, sample)
        _require_room(trained, memory)

        def drawn(seed: int) -> Curvature:
            return forget(objective, weights, origin, shuffled, sample, seed)

        yield StandIn(TrainingOutputs(trained), trained.survey(), drawn, sample.seed, memory)


def cross_validated(
    objective: Objective,
    names: Collection[str],
    origin: Origin,
    sample: Sample,
    memory: int,
) -> tuple[float, float, float | None]:
    """The log likelihood of as many new examples, its standard error, and the targets' spread.

    Args:
        objective: With the trained model.
        names: The weights that training has moved.
        origin: Where they began.
        sample: All the data.
        memory: The most bytes to hold.
    """
    with stand_in(objective, names, origin, sample, memory) as copy:
        _require_all(copy.survey)
        refits = [copy.fitted(repeat, _DRAWS) for repeat in range(_REPEATS)]
    gaps, shortfalls = [x.gap for x in refits], [x.shortfall for x in refits]
    if not math.isfinite(sum(gaps)):
        raise NonFiniteError("The cross-validated log likelihood is not finite.")
    # What the copy could not fit, the network may have understood or memorised.
    stderr = math.hypot(statistics.stdev(gaps) / _REPEATS**0.5, statistics.fmean(shortfalls) / 2)
    return copy.survey.log_likelihood - statistics.fmean(gaps), stderr, copy.outputs.spread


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


@dataclass(frozen=True)
class Refit:
    """The copy, fitted without each fold. Its outputs are in the order of ``TrainingOutputs``.

    Attributes:
        gap: How much worse it fits new examples than its own, in nats for the whole data set.
        shortfall: How much worse it fits its own examples than the network does.
        outside: Its outputs for each example when that was left out.
        inside: The mean of those when it was not.
        best: As ``outside``, but where the fit of the left-out examples was best.
    """

    gap: float
    shortfall: float
    outside: Tensor
    inside: Tensor
    best: Tensor


def refit(outputs: TrainingOutputs, kernel: Kernel, left_out: Tensor, is_searched: bool) -> Refit:
    """Fit until the copy is as close as the network, or if ``is_searched`` until it overfits."""
    kept, goal = ~left_out, outputs.fit(outputs.own.expand(left_out.shape), left_out)[0]
    matched, best, most, worse = None, outputs.constant, -math.inf, 0
    previous = None
    for point, value in _path(outputs, kernel, kept):
        if matched is None and value >= goal:
            matched = point if previous is None else _crossing(outputs, kept, goal, previous, point)
        if is_searched and worse < _PATIENCE:
            outside = (point * left_out).sum(0, keepdim=True)
            scaled = (outputs.constant.lerp(outside, scale) for scale in _SCALES)
            score, worse = max(outputs.fit(x, left_out.any(0))[0] for x in scaled), worse + 1
            if score > most:
                best, most, worse = outside[0], score, 0
        if matched is not None and not (is_searched and worse < _PATIENCE):
            break
        previous = point
    matched = point if matched is None else matched
    without, within = (
        (goal - outputs.fit(matched, counted)[0]) / counted.float().sum(0).mean().item()
        for counted in (left_out, kept)
    )
    means = (
        (matched * counted).sum(0) / counted.sum(0).clamp(min=1) for counted in (left_out, kept)
    )
    return Refit((without - within) * SHRINKAGE, max(0.0, within), next(means), next(means), best)


def _path(outputs: TrainingOutputs, kernel: Kernel, kept: Tensor) -> Iterator[tuple[Tensor, float]]:
    """Conjugate gradients in the weights (Polak and Ribière): the outputs, and their fit."""
    point = outputs.constant.expand(kept.shape)
    value, slopes = outputs.fit(point, kept)
    yield point, value
    direction = previous = torch.zeros_like(slopes)
    size = slopes.new_ones(1)
    for _ in range(_MOST_STEPS):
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
            return
        point, value = point + step, reached
        yield point, value


def _crossing(
    outputs: TrainingOutputs, kept: Tensor, goal: float, below: Tensor, above: Tensor
) -> Tensor:
    for _ in range(_HALVINGS):
        middle = (below + above) / 2
        below, above = (middle, above) if outputs.fit(middle, kept)[0] < goal else (below, middle)
    return above


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1, keepdim=True)
