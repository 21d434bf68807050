"""Any loss over classes, as a likelihood."""

from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_marglik.errors import SetupError
from lightning_marglik.hyperparameters import Setting, current
from lightning_marglik.likelihoods.base import LinearMap, at_least_float32, softmax_root
from lightning_marglik.likelihoods.classes import OverClasses


class NormalizedLoss(OverClasses):
    """``p(y | z) = softmax over y of -loss(z, y)``. Calling it still gives the plain mean loss.

    Minus a loss is no log probability: a hyperparameter that shrinks the loss for every label
    would raise it for nothing. The curvature is this distribution's Fisher information, because
    a robust loss's own Hessian is indefinite.

    Args:
        normalize: ``False`` takes minus the loss as the log likelihood, and the covariance of its
            gradient under ``softmax(z)`` as the curvature.
    """

    def __init__(
        self, *, normalize: bool = True, ignore_index: int = -100, class_dim: int | None = None
    ) -> None:
        super().__init__(ignore_index=ignore_index, class_dim=class_dim)
        self.normalize = normalize

    @abstractmethod
    def losses(self, logits: Tensor) -> Tensor:
        """The loss for every possible label. Classes are last, in both."""

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        logits, labels, _ = self.read(at_least_float32(output), target)
        return labels.dot(self.losses(logits)).sum() / labels.total.sum().clamp(min=1)

    def log_prob(self, output: Tensor, target: Tensor) -> Tensor:
        logits, labels, _ = self.read(output, target)
        return labels.dot(self._log_probs(logits))

    def log_normalizer(self, output: Tensor, target: Tensor, power: Tensor) -> Tensor:
        logits, labels, _ = self.read(output, target)
        return labels.total * torch.logsumexp(power * self._log_probs(logits), -1)

    def hessian_root(self, output: Tensor, target: Tensor) -> LinearMap:
        with torch.enable_grad():
            logits, labels, dim = self.read(output, target)
            logits = logits if logits.requires_grad else logits.detach().requires_grad_()
            losses = self.losses(logits)
        observed = labels.total[..., None].sqrt()
        if self.normalize:
            root = softmax_root((-losses).log_softmax(-1), -1, observed)
        else:
            root = (observed * (logits.log_softmax(-1) / 2).exp()).mul

        def times(vector: Tensor) -> Tensor:
            weights = root(vector.movedim(dim, -1))
            (product,) = torch.autograd.grad(losses, logits, weights, True, torch.is_grad_enabled())
            return product.movedim(-1, dim)

        return times

    def _log_probs(self, logits: Tensor) -> Tensor:
        scores = -self.losses(logits)
        return scores.log_softmax(-1) if self.normalize else scores


class FromLoss(NormalizedLoss):
    """Wraps ``loss(logits, labels, **settings)``, which returns one loss for each example.

    It is called with ``(n, classes)`` logits and ``(n,)`` class indices. The evidence calls it for
    every possible label of each example, so its cost grows with the square of the classes.

    Args:
        loss: Differentiable in the logits and in its settings.
        normalize: ``False`` takes minus the loss as the log likelihood.
        **settings: Numbers or hyperparameters. ``loss`` gets their values as tensors.

    Example:
        >>> from lightning_marglik import Hyperparameter
        >>> def focal(logits, labels, gamma):
        ...     nll = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        ...     return (-torch.expm1(-nll)).clamp(min=1e-6) ** gamma * nll
        >>> loss = FromLoss(focal, gamma=Hyperparameter(1.0, bounds=(0.0, 5.0)))
        >>> loss(torch.zeros(1, 2), torch.tensor([0]))
        tensor(0.3466)
    """

    def __init__(
        self,
        loss: Callable[..., Tensor],
        *,
        normalize: bool = True,
        ignore_index: int = -100,
        class_dim: int | None = None,
        **settings: Setting,
    ) -> None:
        super().__init__(normalize=normalize, ignore_index=ignore_index, class_dim=class_dim)
        self.loss = loss
        self._setting_names = list(settings)
        for name, setting in settings.items():
            setattr(self, name, setting)

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        if target.shape == output.shape:
            return super().forward(output, target)
        logits, labels, _ = self.read(at_least_float32(output), target)
        observed = labels.total.flatten()
        losses = self._call(logits.flatten(0, -2), labels.classes.flatten())
        return losses.masked_fill(observed == 0, 0).sum() / observed.sum().clamp(min=1)

    def losses(self, logits: Tensor) -> Tensor:
        rows = logits.flatten(0, -2)
        classes = logits.shape[-1]
        labels = torch.arange(classes, device=rows.device).repeat(len(rows))
        return self._call(rows.repeat_interleave(classes, 0), labels).view(logits.shape)

    def _call(self, logits: Tensor, labels: Tensor) -> Tensor:
        settings = {name: current(getattr(self, name), logits) for name in self._setting_names}
        losses = self.loss(logits, labels, **settings)
        if losses.shape != labels.shape:
            raise SetupError(
                f"The loss returned shape {tuple(losses.shape)} for {len(labels)} examples. "
                'It must return one value for each: use `reduction="none"`.'
            )
        return losses
