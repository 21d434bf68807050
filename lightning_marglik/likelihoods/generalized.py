"""Generalized cross-entropy (Zhang and Sabuncu, 2018)."""

import torch
from torch import Tensor

from lightning_marglik.errors import SetupError
from lightning_marglik.hyperparameters import Hyperparameter, Setting, current, on_cpu
from lightning_marglik.likelihoods.from_loss import NormalizedLoss


class GeneralizedCrossEntropy(NormalizedLoss):
    """The loss ``(1 - p^q) / q``: cross-entropy at ``q = 0``, and robust to wrong labels near 1.

    Args:
        q: A number stays fixed. The default is tuned, from 0.01.
        normalize: ``False`` takes minus the loss as the log likelihood, which raises ``q``
            whatever the data.

    Example:
        >>> GeneralizedCrossEntropy(q=1.0)(torch.zeros(1, 4), torch.tensor([0]))
        tensor(0.7500)
    """

    def __init__(
        self,
        q: Setting | None = None,
        *,
        normalize: bool = True,
        ignore_index: int = -100,
        class_dim: int | None = None,
    ) -> None:
        super().__init__(normalize=normalize, ignore_index=ignore_index, class_dim=class_dim)
        self.q = Hyperparameter(0.01, bounds=(0.0, 1.0)) if q is None else q
        if not (on_cpu(self.q) >= 0).all():
            raise SetupError(f"`q` must be at least 0, got {q}.")

    def losses(self, logits: Tensor) -> Tensor:
        log_p = logits.log_softmax(-1).clamp(min=-1e4)
        return -log_p * _exprel(current(self.q, logits) * log_p)


def _exprel(x: Tensor) -> Tensor:
    """``(eˣ - 1) / x``, by its series near 0, where the quotient's gradient cancels."""
    small = x.abs() < torch.finfo(x.dtype).eps ** 0.2
    safe = torch.where(small, 1, x)
    series = 1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5)))
    return torch.where(small, series, safe.expm1() / safe)
