"""A dense log determinant, and no more of the inverse than its gradient needs."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_marglik.estimators.base import require_finite

_BLOCKS = 5


class Factorised:
    """``matrix + diag(added)``, which is positive definite.

    Attributes:
        log_det: Its own, less that of ``diag(added)``.
    """

    def __init__(self, matrix: Tensor, added: Tensor) -> None:
        whole = matrix.diagonal_scatter(matrix.diagonal() + added)
        self._factor, failed = torch.linalg.cholesky_ex(whole)
        value = (self._factor.diagonal().square() / added).log().sum()
        self.log_det = torch.where(failed == 0, value, torch.nan)
        require_finite(self.log_det)

    def inverse(self) -> Tensor:
        """All of it."""
        return torch.cholesky_inverse(self._factor)

    def inverse_diagonal(self) -> Tensor:
        """From the factor's inverse, block by block, which skips the zeros above its diagonal."""
        side = len(self._factor)
        width = math.ceil(side / _BLOCKS)
        parts = []
        for start in range(0, side, width):
            corner = self._factor[start:, start:]
            units = corner.new_zeros(len(corner), min(width, len(corner))).fill_diagonal_(1)
            parts.append(torch.linalg.solve_triangular(corner, units, upper=False).square_().sum(0))
        return torch.cat(parts)


class RelativeLogDet(torch.autograd.Function):
    """:attr:`Factorised.log_det`, at a third of the cost of differentiating the factorisation."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, added: Tensor) -> Tensor:
        ctx.factorised = Factorised(matrix, added)
        ctx.save_for_backward(added)
        return ctx.factorised.log_det.clone()

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, Tensor]:
        inverse = ctx.factorised.inverse() if ctx.needs_input_grad[0] else None
        diagonal = ctx.factorised.inverse_diagonal() if inverse is None else inverse.diagonal()
        in_added = slope * (diagonal - 1 / ctx.saved_tensors[0]).clamp(max=0)
        return None if inverse is None else slope * inverse, in_added
