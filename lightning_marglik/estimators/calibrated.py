"""K-FAC's speed with SLQ's accuracy, over a sequence of updates."""

import copy
import math
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_marglik.curvature import Curvature
from lightning_marglik.estimators.base import LogDet
from lightning_marglik.estimators.kfac import KFAC
from lightning_marglik.estimators.slq import SLQ
from lightning_marglik.priors import Precision

_MOST_USES, _MOST_DRIFT = 9, 2.5


@dataclass(kw_only=True)
class Calibrated(KFAC):
    """K-FAC, corrected by its ratio to a quick SLQ estimate."""

    ratios: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"KFAC({self.curvature}) calibrated by SLQ"

    def remembering(self, memory: dict[str, Any]) -> "Calibrated":
        return replace(self, ratios=memory)

    def estimate(self, curvature: Curvature, precision: Precision) -> LogDet:
        rough, ratios = super().estimate(curvature, precision), self.ratios
        age = ratios.get("age", 0) + 1
        products = (
            self._measure(curvature, precision, rough) if self._is_stale(curvature, rough) else 0
        )
        ratios["age"] = age
        drift = ((rough.value + 1) / ratios["rough"]) ** (ratios["power"] - 1)
        value = rough.value * ratios["value"] * drift
        effective = (
            rough.effective_parameters * precision.values.new_tensor(ratios["effective"]) * drift
        )
        overall = effective.sum() / rough.effective_parameters.sum().clamp(min=1e-30)
        return LogDet(
            value=value,
            effective_parameters=effective,
            gradient={name: slope * overall for name, slope in rough.gradient.items()},
            stderr=value * ratios["error"],
            effective_parameters_stderr=effective.sum().item() * ratios["error"],
            products=products,
            converged=ratios["converged"],
        )

    def _is_stale(self, curvature: Curvature, rough: LogDet) -> bool:
        ratios = self.ratios
        if (
            "rough" not in ratios
            or ratios["age"] + 1 >= ratios["due"]
            or ratios["weights"] != curvature.n_weights
        ):
            return True
        return abs(math.log((rough.value + 1) / ratios["rough"])) > math.log(_MOST_DRIFT)

    def _measure(self, curvature: Curvature, precision: Precision, rough: LogDet) -> int:
        values_only = copy.copy(curvature)
        values_only.hyperparameters = {}
        quick = SLQ(probes=1, tolerance=0.9, max_steps=24, max_memory=self.max_memory)
        accurate = quick.estimate(values_only, precision)
        counts = accurate.effective_parameters, rough.effective_parameters
        # One probe says little about a group of a few parameters, which gets the overall ratio.
        overall = (counts[0].sum() + 1) / (counts[1].sum() + 1)
        value = (accurate.value + 1) / (rough.value + 1)
        self.ratios.update(
            due=min(3 * (age := self.ratios.get("age", 0) + 1), age + 16),
            weights=curvature.n_weights,
            rough=rough.value + 1,
            power=min(1.0, overall.item() / value),
            value=value,
            effective=((counts[0] + overall) / (counts[1] + 1)).tolist(),
            error=accurate.stderr / (accurate.value + 1),
            converged=accurate.converged,
        )
        return accurate.products
