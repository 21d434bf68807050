"""Regression in which the network also predicts its noise."""

import math

import torch
from torch import Tensor

from lightning_marglik.errors import SetupError
from lightning_marglik.likelihoods.base import Likelihood, LinearMap, has_large_mean, paired


class Heteroscedastic(Likelihood):
    """Normal noise whose variance depends on the input. Its loss is ``F.gaussian_nll_loss``.

    The output's last dimension holds a mean and the logarithm of a variance. The Hessian in those
    two is indefinite, so the curvature is the Fisher information, ``diag(1 / variance, 1 / 2)``.

    Example:
        >>> Heteroscedastic()(torch.zeros(3, 2), torch.zeros(3))
        tensor(0.9189)
    """

    def is_far_from_zero(self, target: Tensor) -> bool:
        return has_large_mean(target)

    def log_prob(self, output: Tensor, target: Tensor) -> Tensor:
        squares, log_variance = _standardised(output, target)
        return -(squares + log_variance + math.log(2 * math.pi)) / 2

    def errors(self, output: Tensor, target: Tensor) -> Tensor:
        mean = output[..., 0]
        return torch.stack([paired(mean, target) - mean, torch.zeros_like(mean)], -1)

    def hessian_root(self, output: Tensor, target: Tensor) -> LinearMap:
        precision = torch.exp(-output[..., 1])
        return torch.stack([precision, torch.full_like(precision, 0.5)], -1).sqrt().mul


def _standardised(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The squared residuals over their variances, and the logarithms of those."""
    if output.ndim < 2 or output.shape[-1] != 2:
        raise SetupError(
            f"Heteroscedastic got outputs of shape {tuple(output.shape)}. Give it "
            "`torch.stack([mean, variance.log()], -1)`."
        )
    mean, log_variance = output.unbind(-1)
    return (paired(mean, target) - mean).square() * torch.exp(-log_variance), log_variance
