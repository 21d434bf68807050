"""K-FAC's speed with SLQ's accuracy, over a run's updates."""

import math
from dataclasses import asdict, dataclass, replace

from lightning_marglik.curvature import Curvature
from lightning_marglik.estimators.base import LogDet, LogDetEstimator, Plan
from lightning_marglik.estimators.kfac import KFAC
from lightning_marglik.estimators.slq import SLQ
from lightning_marglik.priors import Precision

_COUNT_FOR_ONE_PROBE = 600  # A probe's relative variance is up to 2 / effective parameters.
_MOST_PROBES = 8
_MOST_USES = 16
_MOST_DRIFT = 2.5


@dataclass(frozen=True)
class Calibration:
    """How SLQ's estimate compared with K-FAC's, in plain values that a checkpoint can hold.

    Attributes:
        update: The number of the run's latest update.
        expires: The update at which to measure again.
        n_weights: How many weights it was measured on.
        rough: K-FAC's log determinant then, plus 1.
        value_ratio: SLQ's log determinant over K-FAC's.
        count_ratios: The same for each group's effective parameters.
        power: The slope of SLQ's log determinant in K-FAC's, on logarithmic scales.
        error: SLQ's relative standard error.
        converged: Whether SLQ met its tolerance.
    """

    update: int
    expires: int
    n_weights: int
    rough: float
    value_ratio: float
    count_ratios: list[float]
    power: float
    error: float
    converged: bool

    def holds_for(self, rough: LogDet, n_weights: int) -> bool:
        """Whether it is recent, and K-FAC's new estimate is near the one that it measured."""
        is_near = abs(math.log((rough.value + 1) / self.rough)) <= math.log(_MOST_DRIFT)
        return is_near and self.update < self.expires and n_weights == self.n_weights

    def correct(self, rough: LogDet) -> LogDet:
        """What SLQ would find, given K-FAC's estimate."""
        drift = ((rough.value + 1) / self.rough) ** (self.power - 1)
        value = rough.value * self.value_ratio * drift
        counts = rough.effective_parameters
        corrected = counts * counts.new_tensor(self.count_ratios) * drift
        overall = corrected.sum() / counts.sum().clamp(min=1e-30)
        return replace(
            rough,
            value=value,
            effective_parameters=corrected,
            gradient={name: slope * overall for name, slope in rough.gradient.items()},
            by_input={name: each * overall for name, each in rough.by_input.items()},
            stderr=value * self.error,
            effective_parameters_stderr=corrected.sum().item() * self.error,
            converged=self.converged,
            memory=asdict(self),
        )


@dataclass(kw_only=True)
class Calibrated(LogDetEstimator):
    """K-FAC, corrected by its ratio to a quick SLQ estimate.

    K-FAC is two or more times too high, but the ratio changes slowly, and most in a run's first
    updates. It is measured again when the number of updates has tripled, after 16 at the latest, or
    when K-FAC's estimate has moved by a factor of 2.5.
    """

    @property
    def name(self) -> str:
        return f"KFAC({self.curvature}) calibrated by SLQ"

    def prepare(self, curvature: Curvature, growth: float = 1.0) -> Plan:
        return replace(self._kfac().prepare(curvature, growth), estimator=self)

    def estimate(self, curvature: Curvature, precision: Precision) -> LogDet:
        rough = self._kfac().estimate(curvature, precision)
        update = curvature.memory.get("update", 0) + 1
        if "rough" in curvature.memory:
            calibration = replace(Calibration(**curvature.memory), update=update)
            if curvature.ranks.agree(calibration.holds_for(rough, curvature.n_weights)):
                return calibration.correct(rough)
        probes = curvature.ranks.agree(
            min(_MOST_PROBES, math.ceil(_COUNT_FOR_ONE_PROBE / (rough.count + 1)))
        )
        quick = SLQ(probes=probes, tolerance=0.9, max_steps=24, max_memory=self.max_memory)
        accurate = quick.estimate(curvature.without_hyperparameters(), precision)
        calibration = _compared(accurate, rough, update, curvature.n_weights)
        return replace(calibration.correct(rough), products=accurate.products)

    def _kfac(self) -> KFAC:
        return KFAC(curvature=self.curvature, max_memory=self.max_memory)


def _compared(accurate: LogDet, rough: LogDet, update: int, n_weights: int) -> Calibration:
    value_ratio = (accurate.value + 1) / (rough.value + 1)
    counts = accurate.effective_parameters
    rough_counts = rough.effective_parameters
    # One probe says little about a group of a few parameters, which gets the overall ratio.
    overall = (counts.sum() + 1) / (rough_counts.sum() + 1)
    return Calibration(
        update=update,
        expires=min(3 * update, update + _MOST_USES),
        n_weights=n_weights,
        rough=rough.value + 1,
        value_ratio=value_ratio,
        count_ratios=((counts + overall) / (rough_counts + 1)).tolist(),
        power=min(1.0, overall.item() / value_ratio),
        error=accurate.stderr / (accurate.value + 1),
        converged=accurate.converged,
    )
