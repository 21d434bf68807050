"""An estimate from earlier in a run, carried over to another prior."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_marglik.estimators.base import LogDet, count_ratio


@dataclass(frozen=True)
class Earlier:
    """An estimate, in plain values that a checkpoint can hold.

    The effective parameters change slowly, so one pass for the curvature can serve several updates.

    Attributes:
        n_weights: How many weights it was measured on.
        strengths: Each group's precision then, over the scale of the curvature.
        value: The log determinant.
        counts: Each group's effective parameters.
        fallbacks: As in ``LogDet``.
        scaling: As in ``Evidence``.
    """

    n_weights: int
    strengths: list[float]
    value: float
    counts: list[float]
    fallbacks: dict[str, str]
    scaling: str | None

    def drift(self, strengths: Tensor) -> float:
        """The largest factor by which a group's strength has moved since."""
        ratios = strengths / strengths.new_tensor(self.strengths)
        return torch.maximum(ratios, 1 / ratios).max().item()

    def at(self, strengths: Tensor) -> LogDet:
        """Under another prior, if the curvature's spectrum follows a power law."""
        total = max(sum(self.counts), 1e-30)
        ratios = count_ratio(strengths / strengths.new_tensor(self.strengths), total, self.value)
        counts = strengths.new_tensor(self.counts) * ratios
        return LogDet(self.value * counts.sum().item() / total, counts, fallbacks=self.fallbacks)
