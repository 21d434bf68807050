"""An estimate at a few of a run's updates, carried over to the others."""

import math
from dataclasses import asdict, dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from lightning_marglik.curvature import Curvature
from lightning_marglik.estimators.base import LogDet, LogDetEstimator, Plan, count_ratio
from lightning_marglik.estimators.exact import Exact
from lightning_marglik.estimators.kfac import KFAC
from lightning_marglik.priors import Precision

CARRIED = "carried"
"""The key of the memory. Without it, the next update measures."""

_GROWTH = 4


@dataclass(frozen=True)
class Carried:
    """An estimate, in plain values that a checkpoint can hold.

    Attributes:
        update: The number of the run's latest update.
        expires: The update at which to measure again.
        n_weights: How many weights it was measured on.
        strengths: Each group's precision then, over the scale of the curvature.
        value: The log determinant.
        counts: Each group's effective parameters.
        fallbacks: As in ``LogDet``.
    """

    update: int
    expires: int
    n_weights: int
    strengths: list[float]
    value: float
    counts: list[float]
    fallbacks: dict[str, str]

    def holds_for(self, strengths: Tensor, n_weights: int, most_drift: float) -> bool:
        """Whether it is recent, and the prior has stayed within reach."""
        if self.update >= self.expires or n_weights != self.n_weights:
            return False
        ratios = strengths / strengths.new_tensor(self.strengths)
        return bool(torch.maximum(ratios, 1 / ratios).max() <= most_drift)

    def at(self, strengths: Tensor) -> LogDet:
        """Under another prior, if the curvature's spectrum follows a power law."""
        total = max(sum(self.counts), 1e-30)
        ratios = count_ratio(strengths / strengths.new_tensor(self.strengths), total, self.value)
        counts = strengths.new_tensor(self.counts) * ratios
        value = self.value * counts.sum().item() / total
        return LogDet(value, counts, fallbacks=self.fallbacks, memory={CARRIED: asdict(self)})


@dataclass(kw_only=True)
class Occasional(LogDetEstimator):
    """Measures at updates 1 and 4, then after ``most_uses``, or once a precision has moved far.

    The effective parameters change slowly, and the decay depends far more on the weights' norm and
    the residuals. An estimate that owes a gradient is always measured, on the whole sample.
    """

    measures: ClassVar[type[LogDetEstimator]]
    most_uses: ClassVar[int]
    most_drift: ClassVar[float]

    @property
    def name(self) -> str:
        return f"{self._inner().name} now and then"

    def prepare(self, curvature: Curvature, growth: float = 1.0) -> Plan:
        return replace(self._inner().prepare(curvature, growth), estimator=self)

    def estimate(self, curvature: Curvature, precision: Precision) -> LogDet:
        if curvature.hyperparameters or precision.ratios:
            return self._inner().estimate(curvature, precision)
        factor = curvature.objective.common_factor()
        strengths = precision.values if factor is None else precision.values / factor.item()
        last = curvature.memory.get(CARRIED)
        update = last["update"] + 1 if last else 1
        carried = last and Carried(**last | {"update": update})
        if not (carried and carried.holds_for(strengths, curvature.n_weights, self.most_drift)):
            found = self._measure(curvature, precision)
            expires = min(_GROWTH * update, update + self.most_uses)
            measured = found.value, found.effective_parameters.tolist(), found.fallbacks
            carried = Carried(update, expires, curvature.n_weights, strengths.tolist(), *measured)
        return carried.at(strengths)

    def _inner(self) -> LogDetEstimator:
        return self.measures(curvature=self.curvature, max_memory=self.max_memory)

    def _measure(self, curvature: Curvature, precision: Precision) -> LogDet:
        return self._inner().estimate(curvature, precision)


class OccasionalExact(Occasional):
    """Its count levels off at the rank, which a power law misses, so it is not carried far."""

    measures = Exact
    most_uses = 3
    most_drift = 3.0
    sees_rank = True


@dataclass(kw_only=True)
class OccasionalKFAC(Occasional):
    """On a part of the sample.

    Attributes:
        examples: The most to measure on. 256 give about the count of 2,048 where weights are
            shared over positions, and a sixth less in wide dense layers.
    """

    examples: float = math.inf

    measures = KFAC
    most_uses = 6
    most_drift = 30.0
    errs_high = True

    def _measure(self, curvature: Curvature, precision: Precision) -> LogDet:
        thinned, share = curvature.thinned(self.examples)
        return super()._measure(thinned, replace(precision, values=share * precision.values))
