"""Stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_marglik.curvature.products import Products
from lightning_marglik.estimators.lanczos import Krylov
from lightning_marglik.estimators.probing import ProbingEstimator, Quadrature, require_positive


@dataclass(kw_only=True)
class SLQ(ProbingEstimator):
    """``log det = E[vᵀ log(I + S) v]``, by quadrature on a Krylov basis, for any network.

    Two quadrature rules bracket each probe's value. Steps are added until the bracket closes,
    and probes until their mean is within ``tolerance``. Each step costs a little more than one
    epoch over the sample for each probe. Memory is ``steps`` vectors for each of up to 32 probes.

    Attributes:
        steps: How many Lanczos steps to take. By default, until the bracket closes.
        max_steps: The most that the bracket may ask for.

    Example:
        >>> import math, torch
        >>> from lightning_marglik import log_evidence
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> batch = torch.tensor([[3.0, 0.0], [3.0, 1.0]]), torch.zeros(2)  # I + G = [19 3; 3 2]
        >>> found = log_evidence(model, [batch], likelihood="gaussian", estimator=SLQ())
        >>> abs(found.log_det - math.log(29)) < 3 * found.stderr
        True
    """

    steps: int | None = None
    max_steps: int = 300

    widest_block = 32  # Probes that share a basis need fewer steps each.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(steps=self.steps, max_steps=self.max_steps)

    def vectors_per_probe(self) -> int:
        return (self.steps or self.max_steps) + 4

    def evaluator(self, products: Products) -> Callable[[Tensor], Quadrature]:
        return partial(self._evaluate, products)

    def _evaluate(self, products: Products, probes: Tensor) -> Quadrature:
        krylov = Krylov(products, probes)
        agree = products.curvature.ranks.agree
        limit = self.steps or self.max_steps
        while True:
            target = min(limit, self.steps or math.ceil(1.15 * krylov.steps) + 1)
            while krylov.steps < target and not krylov.is_exhausted:
                krylov.step()
            values, vectors, weights = krylov.gauss()
            low_values, _, low_weights = krylov.radau(values, vectors)
            upper = _traces(values, weights)
            lower = _traces(low_values, low_weights)
            # The bracket is lopsided, and its middle on a log scale is close long before it shuts.
            traces = (upper * lower).clamp(min=0).sqrt()
            errors = (upper - lower).abs() / 2
            if agree(
                krylov.steps == limit or krylov.is_exhausted or self.is_resolved(traces, errors)
            ):
                correction = -torch.expm1(-values.log1p() / 2)
                return Quadrature(
                    traces, errors, krylov.expand(vectors @ (correction[:, None] * weights))
                )


def _traces(nodes: Tensor, weights: Tensor) -> Tensor:
    return weights.square().T @ torch.stack([nodes.log1p(), nodes / (1 + nodes)], 1)
