"""The pinball loss of quantile regression."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_marglik.errors import SetupError
from lightning_marglik.hyperparameters import Setting, current, on_cpu
from lightning_marglik.likelihoods.base import paired
from lightning_marglik.likelihoods.robust import AroundTheOutput


class Quantile(AroundTheOutput):
    """The asymmetric Laplace distribution, ``p ∝ exp(-pinball(y - output) / scale)``.

    The pinball loss of an error ``e`` at the level ``q`` is ``max(q e, (q - 1) e)``. A
    ``training_step`` may write it by hand. Each level counts as an observation of its own.

    Args:
        levels: One, or one for each place in the output's last dimension. The target may lack that
            dimension.
        scale: As for :class:`Laplace`.

    Example:
        >>> Quantile([0.1, 0.9], scale=1.0).misfit(torch.zeros(1, 2), torch.tensor([2.0]))
        tensor([[0.2000, 1.8000]])
    """

    def __init__(self, levels: float | Sequence[float] = 0.5, scale: Setting | None = None) -> None:
        super().__init__(scale)
        self.levels = tuple(on_cpu(levels).flatten().tolist())
        if not (self.levels and all(0 < level < 1 for level in self.levels)):
            raise SetupError(f"`levels` must be above 0 and below 1, got {levels}.")

    def errors(self, output: Tensor, target: Tensor) -> Tensor:
        """Those of the level nearest the median. The others miss most targets on purpose."""
        errors = self._differences(output, target)
        middle = min(self.levels, key=lambda level: abs(level - 0.5))
        is_single = len(self.levels) == 1
        return errors if is_single else errors[..., [self.levels.index(middle)]].expand_as(errors)

    def _differences(self, output: Tensor, target: Tensor) -> Tensor:
        if (count := len(self.levels)) > 1 and output.shape[-1] != count:
            raise SetupError(
                f"There are {count} levels, and the outputs have the shape {tuple(output.shape)}. "
                "Put the quantiles in the last dimension."
            )
        if count > 1 and target.numel() < output.numel():
            return paired(output[..., :1], target) - output
        return paired(output, target) - output

    def misfit(self, output: Tensor, target: Tensor) -> Tensor:
        return self._pinball(output, target) / self._scale_for(output)

    def log_width(self, scale: Tensor) -> Tensor:
        return (scale / self._variances(scale)).log()

    def information(self, scale: Tensor) -> Tensor:
        return self._variances(scale) / scale**2

    def common_factor(self, like: Tensor) -> Tensor | None:
        scale = current(self.scale, like)
        return scale.reshape(()) ** -2 if scale.numel() == 1 else None

    def usual_loss(self, output: Tensor, target: Tensor) -> Tensor:
        return self._pinball(output, target).mean()

    def usual_scale(self) -> float:
        return 1 / on_cpu(self.scale).reciprocal().mean().item()

    def _scale_at(self, spread: float) -> float:
        return spread / 2

    def _pinball(self, output: Tensor, target: Tensor) -> Tensor:
        errors, levels = self._differences(output, target), current(self.levels, output)
        return torch.maximum(levels * errors, (levels - 1) * errors)

    def _variances(self, like: Tensor) -> Tensor:
        """Of whether a target lies below each quantile."""
        levels = current(self.levels, like)
        return levels * (1 - levels)
