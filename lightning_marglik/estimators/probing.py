"""Hutchinson's estimator: a trace is the mean of ``vᵀ f(S) v`` over random probes ``v``."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from lightning_marglik.curvature import Curvature
from lightning_marglik.curvature.products import Products
from lightning_marglik.devices import generator
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators.base import LogDet, LogDetEstimator, Plan, Statistics, add_to
from lightning_marglik.priors import Precision

_TOLERANCE = 0.012
_ROUGH = 0.05
_FEWEST_PROBES = 24  # With fewer, the spread between probes is too rough to stop on.
_ROUGH_PROBES = 8
_STOPPING = 1.15  # Runs stop when their spread happens to be low, so the reported error is widened.


class Quadrature(NamedTuple):
    """What a block of probes gave.

    Attributes:
        traces: ``vᵀ log(I + S) v`` and ``vᵀ S (I + S)⁻¹ v`` for each probe, as ``(probes, 2)``.
        errors: Half the widths of intervals that hold their true values.
        correction: ``v - (I + S)^-1/2 v`` for each probe.
    """

    traces: Tensor
    errors: Tensor
    correction: Tensor


@dataclass(kw_only=True)
class ProbingEstimator(LogDetEstimator):
    """What the matrix-free estimators share. A subclass applies functions of ``S`` to probes.

    Attributes:
        probes: How many to use. By default, enough to meet ``tolerance``.
        tolerance: The relative standard error to reach, in the log determinant and in the
            effective parameters. A third of it is allowed for the error of each probe's value.
            By default 0.012, and 0.05 in a tuner's updates, which cannot use more.
        max_probes: The most that ``tolerance`` may ask for.
        distribution: ``"rademacher"`` (random signs, which vary less) or ``"gaussian"``.
    """

    probes: int | None = None
    tolerance: float | None = None
    max_probes: int = 1024
    distribution: str = "rademacher"

    sees_rank = True
    widest_block: ClassVar[int] = _ROUGH_PROBES

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.distribution not in ("rademacher", "gaussian"):
            raise SetupError(
                f'`distribution` must be "rademacher" or "gaussian", got {self.distribution!r}.'
            )
        require_positive(probes=self.probes, tolerance=self.tolerance, max_probes=self.max_probes)

    @property
    def aim(self) -> float:
        """The tolerance in force."""
        return self.tolerance or _TOLERANCE

    def for_updates(self) -> "ProbingEstimator":
        """The same, with the default tolerance of a tuner's updates."""
        return replace(self, tolerance=self.tolerance or _ROUGH)

    @abstractmethod
    def evaluator(self, products: Products) -> Callable[[Tensor], Quadrature]:
        """A function that evaluates a block of probes."""

    @abstractmethod
    def vectors_per_probe(self) -> int:
        """How many vectors the evaluation of one probe may hold."""

    def prepare(self, curvature: Curvature, growth: float = 1.0) -> Plan:
        self._block_size(curvature, growth)
        return Plan(self)

    def estimate(self, curvature: Curvature, precision: Precision) -> LogDet:
        block = self._block_size(curvature)
        products = Products(curvature, precision, self.curvature, self.max_memory / 2)
        evaluate = self.evaluator(products)
        stream = generator(products.like.device, curvature.sample.seed)
        limit = self.probes or self.max_probes
        fewest = _FEWEST_PROBES if self.aim < _ROUGH else _ROUGH_PROBES
        traces = errors = torch.empty(0, 2, dtype=torch.float64)
        shares: Statistics = {}
        gradient: Statistics = {}
        while len(traces) < limit:
            probes = self._draw((min(block, limit - len(traces)), products.size), stream)
            probes = curvature.ranks.first_ranks(probes.to(products.like))
            result = evaluate(probes)
            traces = torch.cat([traces, result.traces])
            errors = torch.cat([errors, result.errors])
            for name, share in products.effective_parameters(probes, result.correction).items():
                add_to(shares, name, share)
            for name, slope in products.hypergradient(probes - result.correction).items():
                add_to(gradient, name, slope)
            mean = traces.mean(0)
            widening = 1 if self.probes else _STOPPING
            stderr = torch.hypot(widening * _sampling_error(traces), errors.mean(0))
            enough = (_sampling_error(traces) <= self.aim * mean + 1e-9).all()
            if curvature.ranks.agree(not self.probes and len(traces) >= fewest and bool(enough)):
                break

        # The split over groups and the gradient come from `correction`. Their common scale comes
        # from the trace, which is known more closely.
        split = precision.per_group(shares).clamp(min=0)
        scale = mean[1].item() / max(split.sum().item(), 1e-300)
        return LogDet(
            value=mean[0].item(),
            effective_parameters=split * scale,
            by_input={name: shares[name] * scale for name in shares if name in precision.ratios},
            gradient={name: slope * scale for name, slope in gradient.items()},
            stderr=stderr[0].item(),
            effective_parameters_stderr=stderr[1].item(),
            products=products.count,
            converged=bool(enough and self.is_resolved(traces, errors)),
        )

    def is_resolved(self, traces: Tensor, errors: Tensor) -> bool:
        """Whether the probes' own errors are within their part of the tolerance."""
        return bool((errors.mean(0) <= self.aim / 3 * traces.mean(0) + 1e-9).all())

    def _block_size(self, curvature: Curvature, growth: float = 1.0) -> int:
        size = min(curvature.n_weights, growth * curvature.n_rows(self.curvature))
        element = next(iter(curvature.weights.values())).element_size()
        per_probe = 2 * element * size * min(size, self.vectors_per_probe())
        self.require_memory(per_probe, '`KFAC()`, `subset="last_layer"` or fewer `max_examples`')
        widest = self.widest_block if self.aim < _ROUGH else _ROUGH_PROBES
        return min(widest, int(self.max_memory / per_probe))

    def _draw(self, shape: tuple[int, int], stream: torch.Generator) -> Tensor:
        if self.distribution == "gaussian":
            return torch.randn(shape, generator=stream, device=stream.device)
        return (
            torch.randint(2, shape, generator=stream, device=stream.device, dtype=torch.int8) * 2
            - 1
        )


def require_positive(**settings: float | None) -> None:
    """Refuse a setting that is given and is not above zero."""
    for name, value in settings.items():
        if value is not None and not value > 0:
            raise SetupError(f"`{name}` must be above 0, got {value}.")


def _sampling_error(traces: Tensor) -> Tensor:
    """The mean's standard error, widened so that ±1.96 of it is Student's 95% interval."""
    n = len(traces)
    if n == 1:  # The variance of vᵀ F v is at most 2 tr(F²); this takes F's eigenvalues as 1.
        return (2 * traces[0] * (traces[0] / traces[0, 1].clamp(min=1e-300))).sqrt()
    widening = 1 + 1.21 / (n - 1) + 1.44 / (n - 1) ** 2 + 1.3 / (n - 1) ** 3
    return widening * traces.std(0) / math.sqrt(n)
