"""End a run that had added decay on the mean of its last weights.

Without decay a network fits its data, its gradients vanish, and its weights come to rest. Added
decay keeps the gradients alive, so at a constant learning rate the last weights are noisy, which
can cost points of accuracy. Their mean over the last steps has the decay's gain without that noise.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from lightning_marglik.likelihoods.base import at_least_float32


class Settling:
    """A running mean of a model's trained weights, and of its normalisations' statistics.

    Attributes:
        is_done: Whether the model has been given such a mean.
    """

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        self._steps: int = saved["steps"] if saved else 0
        self._means: dict[str, Tensor] = dict(saved["means"]) if saved else {}
        self.is_done = False

    @property
    def has_begun(self) -> bool:
        """Whether it holds any step."""
        return self._steps > 0

    @torch.no_grad()
    def add(self, model: nn.Module) -> None:
        """Take in the weights that a step has left."""
        self._steps += 1
        for name, tensor in _moving(model).items():
            now = at_least_float32(tensor)
            mean = self._means.get(name, now).to(now)
            self._means[name] = mean.lerp(now, 1 / self._steps)

    @torch.no_grad()
    def finish(self, model: nn.Module) -> None:
        """Give the model the mean, and start afresh."""
        for name, tensor in _moving(model).items():
            tensor.copy_(self._means.get(name, tensor))
        self._steps, self._means, self.is_done = 0, {}, True

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values for a checkpoint."""
        return {"steps": self._steps, "means": dict(self._means), "is_done": self.is_done}


def _moving(model: nn.Module) -> dict[str, Tensor]:
    tensors = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return tensors | {
        name: buffer
        for path, module in model.named_modules()
        if isinstance(module, _NormBase) and module.training
        for name, buffer in module.named_buffers(path)
        if buffer.is_floating_point()
    }
