"""Squared error."""

import math

import torch.nn.functional as F
from torch import Tensor

from lightning_marglik.hyperparameters import (
    Hyperparameter,
    Setting,
    current,
    on_cpu,
    positive_setting,
)
from lightning_marglik.likelihoods.base import (
    Likelihood,
    LinearMap,
    for_each_output,
    has_large_mean,
    paired,
)


class Gaussian(Likelihood):
    """Normal noise around the output.

    Calling it gives the mean negative log likelihood. A ``training_step`` may use ``F.mse_loss``
    instead: the tuner sees which one it is, and scales the prior to match.

    Args:
        noise: The standard deviation: one value, or a shape that broadcasts to one example's
            output. Numbers stay fixed, and a ``Hyperparameter`` is tuned. The default is one
            tuned value.

    Example:
        >>> import torch
        >>> per_output = Gaussian(noise=Hyperparameter([1.0, 1.0], positive=True))
        >>> per_output(torch.zeros(3, 2), torch.zeros(3, 2))
        tensor(0.9189)
    """

    def __init__(self, noise: Setting | None = None) -> None:
        super().__init__()
        self._has_default_noise = noise is None
        self.noise = positive_setting(noise, 1.0, "`noise` is a standard deviation and")

    def start_from(self, target: Tensor) -> None:
        """Start the default noise at the targets' spread, whatever their units."""
        spread = target.double().std(correction=0)
        if self._has_default_noise and isinstance(self.noise, Hyperparameter) and spread > 0:
            self.noise.value.fill_(spread.item())

    def is_far_from_zero(self, target: Tensor) -> bool:
        return has_large_mean(target)

    def log_prob(self, output: Tensor, target: Tensor) -> Tensor:
        std = self._std_for(output)
        squares = ((paired(output, target) - output) / std).square()
        return -squares / 2 - std.log() - math.log(2 * math.pi) / 2

    def hessian_root(self, output: Tensor, target: Tensor) -> LinearMap:
        return self._std_for(output).reciprocal().mul

    def log_normalizer(self, output: Tensor, target: Tensor, power: Tensor) -> Tensor:
        log_width = (2 * math.pi * self._std_for(output).square()).log()
        return ((1 - power) * log_width - power.log()) / 2

    def common_factor(self, like: Tensor) -> Tensor | None:
        noise = current(self.noise, like)
        is_plain = type(self).hessian_root is Gaussian.hessian_root and noise.numel() == 1
        return noise.reshape(()) ** -2 if is_plain else None

    def usual_loss(self, output: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(output, paired(output, target))

    def usual_scale(self) -> float:
        return 2 / on_cpu(self.noise).pow(-2).mean().item()  # Keeps the outputs' total weight.

    def _std_for(self, output: Tensor) -> Tensor:
        return for_each_output("noise", current(self.noise, output), output)
