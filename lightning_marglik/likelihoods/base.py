"""What the evidence needs to know about a loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from lightning_marglik.errors import SetupError

LinearMap = Callable[[Tensor], Tensor]


class Likelihood(nn.Module, ABC):
    """A distribution of targets given the network's output. Calling it gives the mean loss.

    A subclass defines :meth:`log_prob` and :meth:`hessian_root`. Both must be differentiable in
    any :class:`~lightning_marglik.Hyperparameter` that it holds.
    """

    has_labels: ClassVar[bool] = False
    """Whether the targets are labels. If so, it also defines :meth:`accuracy`."""

    @abstractmethod
    def log_prob(self, output: Tensor, target: Tensor) -> Tensor:
        """The log likelihood of each observation: a label, a token, a pixel or a number."""

    @abstractmethod
    def hessian_root(self, output: Tensor, target: Tensor) -> LinearMap:
        """The map ``v ↦ R v``, where ``R Rᵀ`` is the curvature of ``-log_prob`` in ``output``.

        ``v`` and ``R v`` have the shape of ``output``. ``R`` does not mix examples.
        """

    def common_factor(self, like: Tensor) -> Tensor | None:
        """One number that the curvature is proportional to, if settings act only through it.

        It spares an estimator the pass for their gradient. It has the dtype and device of ``like``.
        """
        return None

    def start_from(self, target: Tensor) -> None:
        """Give default settings a start that suits a fit's first targets."""

    def is_far_from_zero(self, target: Tensor) -> bool:
        """Whether the outputs must have a large mean, which says nothing about the inputs."""
        return False

    def count(self, output: Tensor, target: Tensor) -> Tensor:
        """How many observations the batch holds, leaving out ignored ones."""
        return output.new_tensor(self.log_prob(output, target).numel())

    def mass(self, output: Tensor, target: Tensor) -> Tensor:
        """What the mean loss divides by: :meth:`count`, unless observations carry weights."""
        return self.count(output, target)

    def masses(self, output: Tensor, target: Tensor) -> Tensor:
        """Each observation's part in :meth:`mass`."""
        return torch.ones_like(self.log_prob(output, target))

    def require_meaningful(self, output: Tensor, target: Tensor) -> None:
        """Refuse an output that is plainly of another kind than it takes."""

    def log_normalizer(self, output: Tensor, target: Tensor, power: Tensor) -> Tensor:
        """``log ∫ p(y | output)^power dy`` for each observation. A tuned term weight needs it."""
        raise SetupError(
            f"{type(self).__name__} cannot be tempered by a tuned weight. "
            "Give the Term a fixed `weight`, or define `log_normalizer` on the likelihood."
        )

    def errors(self, output: Tensor, target: Tensor) -> Tensor:
        """The target minus its prediction, in the shape of ``output``. A perfect fit has none.

        The tuner reads from their squares how closely the network fits. By default they are the
        slope of :meth:`log_prob`, which is just that for cross-entropy and for a squared error.
        """
        with torch.enable_grad():
            leaf = output.detach().requires_grad_()
            return torch.autograd.grad(self.log_prob(leaf, target).sum(), leaf)[0]

    def accuracy(self, output: Tensor, target: Tensor) -> Tensor:
        """The share of the labels that the output predicts, for the report."""
        return output.new_tensor(torch.nan)

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        """The mean loss to train on."""
        output = at_least_float32(output)
        mass = self.mass(output, target)
        return -self.log_prob(output, target).sum() / torch.where(mass > 0, mass, 1)

    def usual_loss(self, output: Tensor, target: Tensor) -> Tensor:
        """The loss of a ``training_step`` that does not call this object."""
        return self.forward(output, target)

    def usual_scale(self) -> float:
        """How much :meth:`usual_loss` changes when :meth:`forward` changes by one."""
        return 1.0


def has_large_mean(target: Tensor) -> bool:
    """Whether the examples' mean is over half their spread from zero, by more than chance."""
    if len(target) < 2:
        return False
    std, mean = torch.std_mean(at_least_float32(target).reshape(len(target), -1), 0)
    return bool(mean.norm() > (0.5 + 4 / len(target) ** 0.5) * std.norm())


def at_least_float32(output: Tensor) -> Tensor:
    """``output`` in float32 or better."""
    return output.to(torch.promote_types(output.dtype, torch.float32))


def paired(output: Tensor, target: Tensor) -> Tensor:
    """``target`` laid out like ``output``. They may differ only in dimensions of size one."""
    if output.squeeze().shape != target.squeeze().shape:
        raise SetupError(
            f"Outputs of shape {tuple(output.shape)} do not match targets of shape "
            f"{tuple(target.shape)}. Return matching tensors from `marglik_step`."
        )
    return target.reshape(output.shape).to(output.dtype)


def for_each_output(name: str, value: Tensor, output: Tensor) -> Tensor:
    """The ``value`` of the setting ``name``, which must broadcast to one example's output."""
    if value.numel() == 1:
        value = value.reshape(())
    sizes = zip(reversed(value.shape), reversed(output.shape), strict=False)
    if value.ndim >= output.ndim or any(size not in (1, other) for size, other in sizes):
        raise SetupError(
            f"`{name}` of shape {tuple(value.shape)} does not fit outputs of shape "
            f"{tuple(output.shape)}. Give one value, or one per output."
        )
    return value.expand_as(output)


def softmax_root(log_p: Tensor, dim: int, scale: Tensor | float = 1.0) -> LinearMap:
    """A root of ``scale² (diag(p) - p pᵀ)``, for vectors whose classes are along ``dim``.

    ``log_p`` and ``scale`` have the classes last.
    """
    root = (scale * (log_p / 2).exp()).movedim(-1, dim)
    p = log_p.exp().movedim(-1, dim)

    def times(vector: Tensor) -> Tensor:
        scaled = root * vector
        return scaled - p * scaled.sum(dim, keepdim=True)

    return times
