"""Counts."""

import torch
from torch import Tensor

from lightning_marglik.likelihoods.base import Likelihood, LinearMap, paired

_LEAST_RATE = 1e-8  # As in `F.poisson_nll_loss`.


class Poisson(Likelihood):
    """One rate for each count. Its loss is ``F.poisson_nll_loss``, up to a constant.

    Args:
        log_input: Whether the output is the rate's logarithm, as in that function.

    Example:
        >>> Poisson()(torch.zeros(2), torch.tensor([0, 1]))  # Both have probability 1 / e.
        tensor(1.)
    """

    def __init__(self, *, log_input: bool = True) -> None:
        super().__init__()
        self.log_input = log_input

    def log_prob(self, output: Tensor, target: Tensor) -> Tensor:
        counts = paired(output, target)
        return self._unnormalized(output, counts) - torch.lgamma(counts + 1)

    def errors(self, output: Tensor, target: Tensor) -> Tensor:
        return paired(output, target) - (output.exp() if self.log_input else output)

    def hessian_root(self, output: Tensor, target: Tensor) -> LinearMap:
        return ((output / 2).exp() if self.log_input else (output + _LEAST_RATE).rsqrt()).mul

    def _unnormalized(self, output: Tensor, counts: Tensor) -> Tensor:
        if self.log_input:
            return counts * output - output.exp()
        return counts * (output + _LEAST_RATE).log() - output
