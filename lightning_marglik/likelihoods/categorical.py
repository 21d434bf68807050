"""Cross-entropy."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_marglik.errors import SetupError
from lightning_marglik.hyperparameters import current
from lightning_marglik.likelihoods.base import LinearMap, softmax_root
from lightning_marglik.likelihoods.classes import OverClasses
from lightning_marglik.likelihoods.labels import Labels


class Categorical(OverClasses):
    """Softmax over logits, for index, one-hot or soft targets. Its loss is ``F.cross_entropy``.

    Args:
        weight: One weight per class. Only their ratios matter: the mean divides by the targets'
            total weight, also for one-hot and soft targets.
        label_smoothing: The share of each target that is spread over all classes.
        ignore_index: Targets with this index are not observations.
        class_dim: Where the classes are, if the shapes leave it open.

    Example:
        >>> Categorical()(torch.zeros(1, 2), torch.tensor([0]))
        tensor(0.6931)
    """

    def __init__(
        self,
        *,
        weight: Sequence[float] | Tensor | None = None,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        class_dim: int | None = None,
    ) -> None:
        super().__init__(ignore_index=ignore_index, class_dim=class_dim)
        if not (isinstance(label_smoothing, int | float) and 0 <= label_smoothing <= 1):
            raise SetupError(f"`label_smoothing` must be from 0 to 1, got {label_smoothing}.")
        self.weight = 1.0 if weight is None else weight
        self.label_smoothing = label_smoothing

    def log_prob(self, output: Tensor, target: Tensor) -> Tensor:
        logits, labels, _ = self.read(output, target)
        return self._counted(labels, logits).dot(self._log_probs(logits))

    def hessian_root(self, output: Tensor, target: Tensor) -> LinearMap:
        logits, labels, dim = self.read(output, target)
        scale = self._counted(labels, logits).total[..., None].sqrt()
        return softmax_root(logits.log_softmax(-1), dim, scale)

    def mass(self, output: Tensor, target: Tensor) -> Tensor:
        return self.masses(output, target).sum()

    def masses(self, output: Tensor, target: Tensor) -> Tensor:
        return self.read(output, target)[1].times(current(self.weight, output)).total

    def log_normalizer(self, output: Tensor, target: Tensor, power: Tensor) -> Tensor:
        logits, labels, _ = self.read(output, target)
        each = torch.logsumexp(power * self._log_probs(logits), -1)
        return self._counted(labels, logits).total * each

    def _log_probs(self, logits: Tensor) -> Tensor:
        """Of every possible label."""
        return logits.log_softmax(-1)

    def _counted(self, labels: Labels, logits: Tensor) -> Labels:
        """What each class's log probability counts for."""
        return labels.smoothed(self.label_smoothing, logits).times(current(self.weight, logits))
