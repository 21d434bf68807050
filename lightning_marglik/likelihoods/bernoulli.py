"""Binary cross-entropy."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.classification import binary_accuracy

from lightning_marglik.hyperparameters import current
from lightning_marglik.likelihoods.base import Likelihood, LinearMap, paired


class Bernoulli(Likelihood):
    """One logit per binary label. Its loss is ``F.binary_cross_entropy_with_logits``.

    Args:
        pos_weight: The weight of positive labels, as in that function.

    Example:
        >>> Bernoulli()(torch.zeros(2, 1), torch.tensor([0, 1]))
        tensor(0.6931)
    """

    has_labels = True

    def __init__(self, *, pos_weight: float | Sequence[float] | Tensor = 1.0) -> None:
        super().__init__()
        self.pos_weight = pos_weight

    def log_prob(self, output: Tensor, target: Tensor) -> Tensor:
        positive, negative = self._shares(output, target)
        return positive * F.logsigmoid(output) + negative * F.logsigmoid(-output)

    def hessian_root(self, output: Tensor, target: Tensor) -> LinearMap:
        std = ((F.logsigmoid(output) + F.logsigmoid(-output)) / 2).exp()
        return (torch.add(*self._shares(output, target)).sqrt() * std).mul

    def log_normalizer(self, output: Tensor, target: Tensor, power: Tensor) -> Tensor:
        tempered = torch.logaddexp(power * F.logsigmoid(output), power * F.logsigmoid(-output))
        return torch.add(*self._shares(output, target)) * tempered

    def errors(self, output: Tensor, target: Tensor) -> Tensor:
        return paired(output, target > 0.5) - output.sigmoid()

    def accuracy(self, output: Tensor, target: Tensor) -> Tensor:
        return binary_accuracy(output > 0, paired(output, target) > 0.5, validate_args=False)

    def _shares(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        target = paired(output, target)
        return current(self.pos_weight, output) * target, 1 - target
