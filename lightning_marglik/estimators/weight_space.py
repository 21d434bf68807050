"""The dense curvature, with a row for each weight."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_marglik.curvature import Linearization
from lightning_marglik.curvature.last_layer import Features
from lightning_marglik.devices import widest_float
from lightning_marglik.estimators.base import AdditiveEstimator, Statistics, add_to, require_finite
from lightning_marglik.priors import Precision


@dataclass(kw_only=True)
class WeightSpace(AdditiveEstimator):
    """Sums ``G`` itself, in float64."""

    weights: dict[str, Tensor]

    def statistics(self, batch: Linearization) -> Statistics:
        dtype = widest_float(batch.term.output.device)
        if layer := Features.of([batch]):
            # G = Σ Hₙ ⊗ aₙ aₙᵀ, which is one small matrix for each pair of the layer's outputs.
            deltas, inputs = layer.deltas.to(dtype), layer.inputs.to(dtype)
            first, second = torch.triu_indices(deltas.shape[2], deltas.shape[2])
            pairs = (deltas.mT @ deltas)[:, first, second]
            return {"pairs": (pairs[:, :, None] * inputs[:, None]).flatten(1).T @ inputs}
        sums: Statistics = {}
        for column in batch.columns():
            rows = column.joined(self.weights).to(dtype)
            add_to(sums, "ggn", rows.T @ rows)
        return sums

    def matrix(self, statistics: Statistics) -> Tensor:
        """``G``, with the weights flattened and joined in order."""
        if "pairs" not in statistics:
            return statistics["ggn"]
        outputs, inputs = next(iter(self.weights.values())).shape
        side = statistics["pairs"].shape[1]
        first, second = torch.triu_indices(outputs, outputs)
        pair = torch.empty(outputs, outputs, dtype=torch.long)
        pair[first, second] = pair[second, first] = torch.arange(len(first))
        blocks = statistics["pairs"].view(-1, side, side)[pair].transpose(1, 2)
        places = torch.arange(outputs * side).view(outputs, side)
        order = torch.cat([places[:, :inputs].flatten(), places[:, inputs:].flatten()])
        return blocks.reshape(len(order), -1)[order][:, order] + statistics.get("ggn", 0)

    def log_det(self, statistics: Statistics, precision: Precision) -> Tensor:
        std = precision.per_element(self.weights).rsqrt()
        return _LogDetPlusIdentity.apply(self.matrix(statistics) * torch.outer(std, std))


def log_det_and_inverse(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Of ``I + matrix``, which overwrites ``matrix``."""
    matrix.diagonal().add_(1)
    factor, failed = torch.linalg.cholesky_ex(matrix)
    value = torch.where(failed == 0, 2 * factor.diagonal().log().sum(), torch.nan)
    require_finite(value)
    return value, torch.cholesky_inverse(factor)


class _LogDetPlusIdentity(torch.autograd.Function):
    """Its gradient is one inverse, which costs a third of differentiating the factorisation."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        value, inverse = log_det_and_inverse(matrix.clone())
        ctx.save_for_backward(inverse)
        return value

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Tensor:
        return slope * ctx.saved_tensors[0]
