"""The dense curvature, with a row for each weight."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_marglik.curvature import Linearization
from lightning_marglik.curvature.autograd.sites import Site, only_site, plain_linear
from lightning_marglik.devices import widest_float
from lightning_marglik.estimators.base import AdditiveEstimator, Statistics, add_to, require_finite
from lightning_marglik.priors import Precision


@dataclass(kw_only=True)
class WeightSpace(AdditiveEstimator):
    """Sums ``G`` itself, in float64."""

    weights: dict[str, Tensor]

    def statistics(self, batch: Linearization) -> Statistics:
        dtype = widest_float(batch.term.output.device)
        if site := _single_linear(batch):
            # G = Σ Hₙ ⊗ aₙ aₙᵀ, which is one small matrix for each pair of the layer's outputs.
            deltas = torch.stack([column.delta(site).flatten(1) for column in batch.columns()], 1)
            first, second = torch.triu_indices(deltas.shape[2], deltas.shape[2])
            pairs = (deltas.to(dtype).mT @ deltas.to(dtype))[:, first, second]
            inputs = F.pad(site.inputs().flatten(1), (0, len(self.weights) - 1), value=1).to(dtype)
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


def _single_linear(batch: Linearization) -> Site | None:
    """The site, if the weights are one Linear layer that sees each example once."""
    first, *others = (batch.sites.get(name) for name in batch.weights)
    matrix = plain_linear(first)
    biases = [only_site(sites) for sites in others]
    if not matrix or not matrix.is_as_in_linear or len(biases) > 1:
        return None
    node = matrix.rule.node
    shape = matrix.rule.shape[1:]
    is_its_bias = all(
        b and not b.path and (b.rule.node, b.rule.shape) == (node, shape) for b in biases
    )
    return matrix if is_its_bias else None
