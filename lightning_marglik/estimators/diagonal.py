"""The diagonal of the curvature."""

import torch
from torch import Tensor

from lightning_marglik.curvature import Curvature, Linearization
from lightning_marglik.estimators.base import AdditiveEstimator, Statistics, add_to
from lightning_marglik.priors import Precision


class Diagonal(AdditiveEstimator):
    """``Σᵢ log(1 + Gᵢᵢ / λᵢ)``: an upper bound on the log determinant (Hadamard's inequality).

    It needs as much memory as the weights. It counts correlated weights once each, so it
    overstates the effective parameters many times over, and leads to too much decay.

    Example:
        >>> Diagonal(curvature="fisher").curvature
        'fisher'
    """

    needs_only_ratio = True

    def statistics(self, batch: Linearization) -> Statistics:
        diagonals: Statistics = {}
        outputs: Statistics = {}  # A plain Linear's inputs are the same in every column.
        for column in batch.columns():
            for name in batch.sites:
                if factors := column.outer_product(name):
                    add_to(outputs, name, factors[1].square())
                else:
                    add_to(diagonals, name, column.squares(name))
        for name, squares in outputs.items():
            (site,) = batch.sites[name] or []
            diagonals[name] = site.to_weight(
                (squares.T @ site.inputs().flatten(1).square()).T[None]
            )[0]
        return diagonals

    def log_det(self, statistics: Statistics, precision: Precision) -> Tensor:
        parts = [
            (diagonal / precision[name]).log1p().sum() for name, diagonal in statistics.items()
        ]
        return torch.stack(parts).sum()

    def plan(self, curvature: Curvature, growth: float = 1.0) -> dict[str, str]:
        return dict.fromkeys(curvature.weights, "diagonal")
