"""The exact Hessian of the loss, which need not be positive definite."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_marglik.curvature import Curvature, Linearization
from lightning_marglik.devices import widest_float
from lightning_marglik.estimators.base import AdditiveEstimator, LogDet, Statistics
from lightning_marglik.priors import Precision

_ROWS_AT_ONCE = 64


@dataclass(kw_only=True)
class Hessian(AdditiveEstimator):
    """``log |det(I + Λ^-1/2 H Λ^-1/2)|``, at one backward pass for each weight and batch.

    An eigenvalue below -1 means that the weights are at no maximum of the posterior, and that
    Laplace's method does not apply. The result is then marked as not converged.
    """

    weights: dict[str, Tensor]

    def estimate(self, curvature: Curvature, precision: Precision) -> LogDet:
        result = super().estimate(curvature, precision)
        values = self._eigenvalues
        rounding = (
            100 * torch.finfo(next(iter(self.weights.values())).dtype).eps * values.abs().max()
        )
        negative = int((values < -rounding).sum())
        return replace(result, negative_eigenvalues=negative, converged=bool(values.min() > -1))

    def statistics(self, batch: Linearization) -> Statistics:
        weights = list(self.weights.values())
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            loss = -batch.scale * batch.term.log_likelihood()
            slopes = torch.autograd.grad(loss, weights, create_graph=True, materialize_grads=True)
            gradient = torch.cat([slope.to_dense().flatten() for slope in slopes])
        rows = []
        for units in torch.eye(len(gradient)).to(gradient).split(_ROWS_AT_ONCE):
            parts = torch.autograd.grad(
                gradient,
                weights,
                units,
                True,
                differentiable,
                allow_unused=True,
                is_grads_batched=True,
            )
            blocks = [
                units.new_zeros(len(units), w.numel())
                if part is None
                else part.reshape(len(units), -1)
                for part, w in zip(parts, weights, strict=True)
            ]
            rows.append(torch.cat(blocks, 1))
        return {"hessian": torch.cat(rows).to(widest_float(gradient.device))}

    def log_det(self, statistics: Statistics, precision: Precision) -> Tensor:
        std = precision.per_element(self.weights).rsqrt()
        values = torch.linalg.eigvalsh(statistics["hessian"] * torch.outer(std, std))
        self._eigenvalues = values.detach()
        return (1 + values).abs().log().sum()
