"""Chebyshev expansion of the logarithm (Han, Malioutov and Shin, 2015)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_marglik.curvature.products import Products
from lightning_marglik.devices import normal_like
from lightning_marglik.estimators.base import require_finite
from lightning_marglik.estimators.lanczos import Krylov
from lightning_marglik.estimators.probing import ProbingEstimator, Quadrature, require_positive


@dataclass(kw_only=True)
class Chebyshev(ProbingEstimator):
    """``log det = E[vᵀ p(S) v]``, for a polynomial ``p`` close to ``log(1 + x)`` on the spectrum.

    The spectrum starts at zero, and a short Lanczos run finds where it ends. The degree must
    grow as the square root of that end, so this takes more products than :class:`SLQ`; in return
    it holds five vectors for each probe, whatever the degree.

    Attributes:
        degree: The polynomial's. By default, enough for the spectrum that was found.
        max_degree: The most that the default may be.

    Example:
        >>> import math, torch
        >>> from lightning_marglik import log_evidence
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> batch = torch.tensor([[3.0, 0.0], [3.0, 1.0]]), torch.zeros(2)  # I + G = [19 3; 3 2]
        >>> papers = Chebyshev(degree=8, probes=100, distribution="gaussian")
        >>> found = log_evidence(model, [batch], likelihood="gaussian", estimator=papers)
        >>> abs(found.log_det - math.log(29)) < 3 * found.stderr
        True
    """

    degree: int | None = None
    max_degree: int = 2000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(degree=self.degree, max_degree=self.max_degree)

    def vectors_per_probe(self) -> int:
        return 20  # The Lanczos run needs more than the expansion.

    def evaluator(self, products: Products) -> Callable[[Tensor], Quadrature]:
        top = products.curvature.ranks.agree(_largest_eigenvalue(products))
        # The coefficients shrink by a factor of e every √top / 2 terms.
        enough = math.ceil(math.sqrt(1 + top) / 2 * math.log(30 / self.aim)) + 2
        return partial(_evaluate, products, top, self.degree or min(enough, self.max_degree))


def _largest_eigenvalue(products: Products) -> float:
    """A safe bound: the polynomial explodes just past the end of its interval."""
    curvature = products.curvature
    start = normal_like((1, products.size), products.like, curvature.sample.seed + 1)
    krylov = Krylov(products, curvature.ranks.first_ranks(start))
    while krylov.steps < 16 and not krylov.is_exhausted:
        krylov.step()
    return 1.05 * krylov.gauss()[0][-1].item() + krylov.residual_norm() + 1e-6


def _evaluate(products: Products, top: float, degree: int, probes: Tensor) -> Quadrature:
    coefficients = _interpolate(top, degree)
    # Each polynomial is 0 at 0, so the recurrence may follow Tₖ(S) v - Tₖ(0) v. That has no part
    # in the null space of S, which is most of v, and whose rounding would swamp the rest.
    previous = torch.zeros_like(probes)
    current = products(probes) * (2 / top)
    first = current
    correction = torch.zeros_like(probes)
    moments = [probes.new_zeros(len(probes))]
    for k, coefficient in enumerate(coefficients[1:, 2].tolist(), start=1):
        moments.append((probes * current).sum(1))
        correction.add_(current, alpha=coefficient)
        if k < degree:
            shifted = products(current) * (2 / top) - current + (-1) ** k * first
            previous, current = current, 2 * shifted - previous
    require_finite(correction)
    by_probe = torch.stack(moments, 1).cpu().double()
    traces = by_probe @ coefficients[:, :2]
    return Quadrature(traces, _errors(by_probe, traces, top), correction)


def _errors(moments: Tensor, traces: Tensor, top: float) -> Tensor:
    """The distance from a coarser expansion, as a stand-in for the distance from the limit."""
    coarse = _interpolate(top, max(1, 3 * (moments.shape[1] - 1) // 4))
    return (traces - moments[:, : len(coarse)] @ coarse[:, :2]).abs()


def _interpolate(top: float, degree: int) -> Tensor:
    """Coefficients of ``log(1 + x)``, ``x / (1 + x)`` and ``1 - (1 + x)^-1/2`` on ``[0, top]``.

    The nodes include both ends, so that each polynomial is exactly 0 at 0.
    """
    order = torch.arange(degree + 1, dtype=torch.float64)
    x = top * (1 + torch.cos(math.pi * order / degree)) / 2
    values = torch.stack([x.log1p(), x / (1 + x), -torch.expm1(-x.log1p() / 2)], 1)
    halved = torch.where((order == 0) | (order == degree), 0.5, 1.0).double()[:, None]
    return (
        2
        / degree
        * halved
        * (torch.cos(math.pi * torch.outer(order, order) / degree) @ (halved * values))
    )
