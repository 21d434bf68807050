"""K-FAC at a few of a run's updates, carried over to the others."""

import math
from dataclasses import asdict, dataclass, replace

import torch
from torch import Tensor

from lightning_marglik.curvature import Curvature
from lightning_marglik.estimators.base import LogDet
from lightning_marglik.estimators.calibrated import AroundKFAC
from lightning_marglik.priors import Precision

CARRIED = "carried"
"""The key of the memory. Without it, the next update measures."""

_GROWTH = 4
_MOST_USES = 6
_MOST_DRIFT = 30.0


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

    def holds_for(self, strengths: Tensor, n_weights: int) -> bool:
        """Whether it is recent, and the prior has stayed within reach."""
        if self.update >= self.expires or n_weights != self.n_weights:
            return False
        ratios = strengths / strengths.new_tensor(self.strengths)
        return bool(torch.maximum(ratios, 1 / ratios).max() <= _MOST_DRIFT)

    def at(self, strengths: Tensor) -> LogDet:
        """Under another prior, if the curvature's spectrum follows a power law."""
        counts = strengths.new_tensor(self.counts)
        total = max(sum(self.counts), 1e-30)
        power = min(1.0, total / max(self.value, 1e-30))
        counts = counts * (strengths.new_tensor(self.strengths) / strengths) ** power
        value = self.value * counts.sum().item() / total
        return LogDet(value, counts, fallbacks=self.fallbacks, memory={CARRIED: asdict(self)})


@dataclass(kw_only=True)
class Occasional(AroundKFAC):
    """K-FAC at updates 1 and 4 and then at every sixth, or once a precision has moved thirtyfold.

    The effective parameters change slowly, and the decay depends far more on the weights' norm and
    the residuals. An estimate that owes a gradient is always measured.

    Attributes:
        examples: The most of the sample to measure on. 256 give about the count of 2,048 where
            weights are shared over positions, and a sixth less in wide dense layers.
    """

    examples: float = math.inf

    errs_high = True

    @property
    def name(self) -> str:
        return f"KFAC({self.curvature}) now and then"

    def estimate(self, curvature: Curvature, precision: Precision) -> LogDet:
        if curvature.hyperparameters or precision.ratios:
            return self._kfac().estimate(curvature, precision)
        strengths = precision.values
        for noise in curvature.objective.values.values():  # Only a sole one owes no gradient.
            strengths = strengths * noise.item() ** 2
        last = curvature.memory.get(CARRIED)
        update = last["update"] + 1 if last else 1
        if last and (carried := Carried(**last | {"update": update})).holds_for(
            strengths, curvature.n_weights
        ):
            return carried.at(strengths)
        thinned, share = curvature.thinned(self.examples)
        found = self._kfac().estimate(thinned, replace(precision, values=share * precision.values))
        expires = min(_GROWTH * update, update + _MOST_USES)
        measured = found.value, found.effective_parameters.tolist(), found.fallbacks
        return Carried(update, expires, curvature.n_weights, strengths.tolist(), *measured).at(
            strengths
        )
