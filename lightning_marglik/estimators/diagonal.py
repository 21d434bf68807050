"""The diagonal of the curvature."""

from functools import partial
from typing import cast

import torch
from torch import Tensor

from lightning_marglik.curvature import Curvature, Linearization
from lightning_marglik.curvature.autograd.layers import is_fused_bias
from lightning_marglik.curvature.autograd.rules import Product
from lightning_marglik.curvature.autograd.sites import plain_linear
from lightning_marglik.estimators.base import AdditiveEstimator, Plan, Statistics, add_to
from lightning_marglik.estimators.checks import require_right_gradients
from lightning_marglik.priors import Precision


class Diagonal(AdditiveEstimator):
    """``Σᵢ log(1 + Gᵢᵢ / λᵢ)``: an upper bound on the log determinant (Hadamard's inequality).

    It needs as much memory as the weights. It counts correlated weights once each, so it
    overstates the effective parameters many times over, and leads to too much decay.

    Example:
        >>> import math, torch
        >>> from lightning_marglik import log_evidence
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> batch = torch.tensor([[3.0, 0.0], [3.0, 1.0]]), torch.zeros(2)  # I + G = [19 3; 3 2]
        >>> found = log_evidence(model, [batch], likelihood="gaussian", estimator=Diagonal())
        >>> round(math.exp(found.log_det))  # 19 × 2
        38
    """

    needs_only_ratio = True
    errs_high = True

    def prepare(self, curvature: Curvature, growth: float = 1.0) -> Plan:
        require_right_gradients(curvature)
        return Plan(self)

    def statistics(self, batch: Linearization) -> Statistics:
        """A plain Linear has the same inputs in every column, and its bias the same gradients."""
        diagonals: Statistics = {}
        outputs: Statistics = {}
        linear = {name: site for name, uses in batch.sites.items() if (site := plain_linear(uses))}
        at_node = {site.rule.node: name for name, site in linear.items()}
        biases = {
            name: matrix
            for name, uses in batch.sites.items()
            if uses and (matrix := at_node.get(uses[0].rule.node))
            if is_fused_bias(uses, linear[matrix])
        }
        others = [name for name in batch.sites if name not in linear and name not in biases]
        visitors = {site: partial(_add_square, outputs, name) for name, site in linear.items()}
        for column in batch.columns(others, visitors):
            for name in others:
                add_to(diagonals, name, column.squares(name))
        for name, site in linear.items():
            squares = outputs[name].flatten(1).T @ site.inputs().flatten(1).square()
            operand = cast(Product, site.rule).as_operand(squares[None, None])
            diagonals[name] = site.to_weight(operand)[0]
        return diagonals | {name: outputs[of].flatten(1).sum(0) for name, of in biases.items()}

    def log_det(self, statistics: Statistics, precision: Precision) -> Tensor:
        parts = [
            (diagonal / precision[name]).log1p().sum() for name, diagonal in statistics.items()
        ]
        return torch.stack(parts).sum()


def _add_square(sums: Statistics, name: str, delta: Tensor) -> None:
    sums[name] = sums[name].addcmul(delta, delta) if name in sums else delta * delta
