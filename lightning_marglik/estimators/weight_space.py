"""The dense curvature, with a row for each weight."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_marglik.curvature import Linearization
from lightning_marglik.curvature.last_layer import Features
from lightning_marglik.devices import widest_float
from lightning_marglik.estimators.base import AdditiveEstimator, Statistics, add_to
from lightning_marglik.estimators.cholesky import RelativeLogDet
from lightning_marglik.priors import Precision


@dataclass(kw_only=True)
class WeightSpace(AdditiveEstimator):
    """Sums ``G`` itself, in float64."""

    weights: dict[str, Tensor]

    needs_only_ratio = True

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
        matrix, places = self._in_any_order(statistics)
        return matrix[places][:, places]

    def log_det(self, statistics: Statistics, precision: Precision) -> Tensor:
        matrix, places = self._in_any_order(statistics)
        diagonal = precision.per_element(self.weights).to(matrix)
        return RelativeLogDet.apply(matrix, diagonal[places.argsort()])

    def _in_any_order(self, statistics: Statistics) -> tuple[Tensor, Tensor]:
        """``G``, and each weight's row in it. In pairs, a bias follows its output's weights."""
        if "pairs" not in statistics:
            return statistics["ggn"], torch.arange(len(statistics["ggn"]))
        outputs, inputs = next(iter(self.weights.values())).shape
        side = statistics["pairs"].shape[1]
        first, second = torch.triu_indices(outputs, outputs)
        pair = torch.empty(outputs, outputs, dtype=torch.long)
        pair[first, second] = pair[second, first] = torch.arange(len(first))
        rows = pair[:, None] * side + torch.arange(side)[:, None]
        matrix = statistics["pairs"][rows].view(outputs * side, -1)
        grid = torch.arange(outputs * side).view(outputs, side)
        places = torch.cat([grid[:, :inputs].flatten(), grid[:, inputs:].flatten()])
        if "ggn" in statistics:
            return matrix[places][:, places] + statistics["ggn"], grid.flatten()
        return matrix, places
