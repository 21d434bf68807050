"""The distribution of a network's outputs."""

import math
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions.utils import lazy_property

from lightning_marglik.devices import widest_float


class Outputs(distributions.Distribution):
    """A normal distribution whose mean, variance and samples have the shape of the outputs.

    Attributes:
        covariance_matrix: ``(examples, outputs, outputs)``, or one matrix over all of the flattened
            outputs if it is joint. It may be singular, as it is for two equal inputs.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = distributions.constraints.real
    has_rsample = True

    def __init__(self, mean: Tensor, covariance_matrix: Tensor) -> None:
        self._mean = mean
        self.covariance_matrix = covariance_matrix
        leading = covariance_matrix.ndim - 2
        super().__init__(mean.shape[:leading], mean.shape[leading:], validate_args=False)

    @property
    def mean(self) -> Tensor:
        """The network's own output."""
        return self._mean

    @property
    def variance(self) -> Tensor:
        """Of each output."""
        return self.covariance_matrix.diagonal(0, -2, -1).reshape(self._mean.shape).clamp(min=0)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Draws that can be differentiated."""
        mean, root = self.flat.loc, self.flat.scale_tril
        noise = torch.randn(
            math.prod(sample_shape), *mean.shape, dtype=mean.dtype, device=mean.device
        )
        draws = mean + (root @ noise.movedim(0, -1)).movedim(-1, 0)  # One product for all draws.
        return draws.reshape(*sample_shape, *self._mean.shape).to(self._mean)

    def log_prob(self, value: Tensor) -> Tensor:
        """Of each example's outputs, or of all together if it is joint."""
        flat = value.reshape(*value.shape[: value.ndim - len(self.event_shape)], -1)
        return self.flat.log_prob(flat.to(self.flat.loc)).to(self._mean)

    def entropy(self) -> Tensor:
        """Likewise."""
        return self.flat.entropy().to(self._mean)

    @lazy_property
    def flat(self) -> distributions.MultivariateNormal:
        """The same over flattened outputs, with variances that rounding cannot make singular."""
        matrix = self.covariance_matrix.to(widest_float(self._mean.device))
        variances, single = matrix.diagonal(0, -2, -1).abs(), torch.finfo(torch.float32)
        jitter = (16 + matrix.shape[-1]) * single.eps * variances + single.tiny
        root = torch.linalg.cholesky(matrix + jitter.diag_embed())
        mean = self._mean.reshape(*self.batch_shape, -1).to(root)
        return distributions.MultivariateNormal(mean, scale_tril=root, validate_args=False)
