"""What all likelihoods over classes share: finding the classes and reading the targets."""

import torch
from torch import Tensor

from lightning_marglik.errors import SetupError
from lightning_marglik.likelihoods.base import Likelihood
from lightning_marglik.likelihoods.labels import Labels


class OverClasses(Likelihood):
    """A likelihood whose output holds one logit per class, at one position or many.

    Args:
        ignore_index: Targets with this index are not observations.
        class_dim: Where the classes are in an output with positions. By default the targets'
            shape tells ``(batch, classes, ...)`` from ``(batch, ..., classes)``.
    """

    has_labels = True

    def __init__(self, *, ignore_index: int = -100, class_dim: int | None = None) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.class_dim = class_dim
        # Sequence lengths vary, and one may happen to equal the number of classes.
        self._last_dim: int | None = None

    def read(self, output: Tensor, target: Tensor) -> tuple[Tensor, Labels, int]:
        """The logits with the classes last, the labels, and where the classes were."""
        dim = self.find_classes(output, target)
        logits = output.movedim(dim, -1)
        if target.shape == output.shape:
            return logits, Labels.soft(target.movedim(dim, -1).to(output.dtype)), dim
        index = target.reshape(*logits.shape[:-1], 1)
        observed = index != self.ignore_index
        classes = index.long().clamp(0, logits.shape[-1] - 1)
        if (observed & (classes != index)).any():
            raise SetupError(
                f"Targets must be class indices below {logits.shape[-1]} or `ignore_index` "
                f"({self.ignore_index}), got values from {target.min()} to {target.max()}."
            )
        return logits, Labels(classes, observed.to(output.dtype)), dim

    def count(self, output: Tensor, target: Tensor) -> Tensor:
        return self.read(output, target)[1].is_observed.sum().to(output.dtype)

    def masses(self, output: Tensor, target: Tensor) -> Tensor:
        return self.read(output, target)[1].is_observed.to(output.dtype)

    def require_meaningful(self, output: Tensor, target: Tensor) -> None:
        if not (output.numel() and output.min() >= 0):
            return
        if ((output.sum(self.find_classes(output, target)) - 1).abs() < 1e-4).all():
            raise SetupError(
                f"{type(self).__name__} takes logits, and the network gives probabilities (in eval "
                "mode, at least). Cross-entropy applies the softmax itself: take it out of the "
                "network, or return the logits from `marglik_step`."
            )

    def errors(self, output: Tensor, target: Tensor) -> Tensor:
        logits, labels, dim = self.read(output, target)
        hard = labels.hardened()
        return hard.added_to(logits.softmax(-1) * -hard.shares).movedim(-1, dim)

    def accuracy(self, output: Tensor, target: Tensor) -> Tensor:
        logits, labels, _ = self.read(output, target)
        classes, shares = labels.hardened()
        is_right = logits.max(-1, keepdim=True).indices == classes
        return (is_right * shares).sum() / shares.sum().clamp(min=1)

    def find_classes(self, output: Tensor, target: Tensor) -> int:
        """The dimension of ``output`` that holds the classes."""
        options = [1, -1] if output.ndim > 2 else [-1]
        if self.class_dim is not None:
            options = [self.class_dim]
        options = [dim for dim in options if output.ndim > 1 and output.shape[dim] > 1]
        if target.shape != output.shape:
            shape = _squeezed(target.shape)
            options = [dim for dim in options if _squeezed(output.shape, dim) == shape]
        elif len(options) > 1:
            options = [dim for dim in options if self._could_be_classes(target, dim)]
        if len(options) == 1:
            self._last_dim = options[0]
            return options[0]
        shapes = f"outputs {tuple(output.shape)} and targets {tuple(target.shape)}"
        if not options:
            raise SetupError(
                f"Found no dimension of classes in {shapes}. For one logit per label use "
                '`likelihood="bernoulli"`; otherwise reshape them in `marglik_step`.'
            )
        if self._last_dim is None:
            raise SetupError(
                f"The classes could be dimension 1 or -1 of {shapes}. "
                f"Say which with `{type(self).__name__}(class_dim=...)`."
            )
        return self._last_dim

    def _could_be_classes(self, target: Tensor, dim: int) -> bool:
        total = target.sum(dim)
        return bool((((total - 1).abs() < 1e-2) | (total == 0)).all())


def _squeezed(shape: torch.Size, without: int | None = None) -> list[int]:
    left_out = None if without is None else without % len(shape)
    return [size for dim, size in enumerate(shape) if size != 1 and dim != left_out]
