"""What stands for a loss that is no known likelihood."""

import torch
from torch import Tensor

from lightning_marglik.likelihoods.base import Likelihood, LinearMap


class GeneralLoss(Likelihood):
    """A squared error that has the loss's slopes at the network's present outputs.

    Outputs are measured from their mean over the batch, in units of their spread, so an output of
    zero is that of a constant network. Slopes are in units of their spread for that network.
    The target's last dimension holds the present outputs, the loss's downward slopes there, and
    those at zero.
    """

    def log_prob(self, output: Tensor, target: Tensor) -> Tensor:
        present, slopes, _ = target.unbind(-1)
        return -(present + slopes - output).square() / 2

    def hessian_root(self, output: Tensor, target: Tensor) -> LinearMap:
        return torch.ones_like(output).mul

    def errors(self, output: Tensor, target: Tensor) -> Tensor:
        """The slopes, which are known at zero and at the present outputs, and linear between."""
        present, slopes, at_zero = target.unbind(-1)
        return at_zero.lerp(slopes, (output * present).sum() / present.square().sum())
