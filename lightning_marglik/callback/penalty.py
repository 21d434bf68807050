"""Apply the prior to training, exactly once."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_marglik.callback.decay import Suspension
from lightning_marglik.errors import SetupError
from lightning_marglik.likelihoods.base import widened
from lightning_marglik.priors import Prior

_IN_THE_LOSS = "Add `tuner.penalty()` to the loss that `training_step` backpropagates."


class Penalty:
    """``½ Σ decay × ‖θ - mean‖²``: added to the gradients, unless the loss already holds it."""

    def __init__(self, prior: Prior) -> None:
        self._prior = prior
        self._weights: dict[str, Tensor] = {}
        self._decay: dict[Tensor, float] = {}
        self._in_loss: set[Tensor] = set()
        self._applied, self._depth = False, 0
        self._suspension: Suspension | None = None
        self._hooks: dict[Optimizer, list[RemovableHandle]] = {}

    def cover(self, weights: Mapping[str, Tensor], scale: float) -> None:
        """From now on, decay ``weights`` by ``scale`` times their present precision."""
        precision = self._prior.precision
        values = precision.values.tolist()
        self._weights = dict(weights)
        self._decay = {w: scale * values[precision.group_of[name]] for name, w in weights.items()}

    def value(self) -> Tensor:
        """The penalty. Weights that it is backpropagated to get no second one in that step."""
        if not self._weights:
            return torch.zeros(())
        offsets = self._prior.offsets(self._weights)
        squares = torch.stack([widened(offset).square().sum() for offset in offsets])
        total = (squares * squares.new_tensor(list(self._decay.values()))).sum() / 2
        if total.requires_grad:
            reached = [weight for weight in self._decay if weight.requires_grad]
            total.register_hook(lambda _: self._in_loss.update(reached))
        return total

    @torch.no_grad()
    def add_gradient(self, optimizer: Optimizer, loss_scale: float) -> None:
        """Add it to the gradients of ``optimizer``, which carry ``loss_scale``."""
        self._applied = True
        own = {p for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
        weights = {n: w for n, w in self._weights.items() if w in own and w not in self._in_loss}
        self._in_loss -= own
        if not weights or all(parameter.grad is None for parameter in own):
            return
        if optimizer.defaults.get("line_search_fn"):
            raise SetupError(f"A line search needs the prior's value too. {_IN_THE_LOSS}")
        if isinstance(optimizer, torch.optim.SparseAdam):
            raise SetupError(
                f"The prior's gradient is dense, which SparseAdam refuses. Leave {list(weights)} "
                "out with `subset=`, or train them with Adam and `sparse=False`."
            )
        by_decay: dict[float, tuple[list[Tensor], list[Tensor]]] = {}
        for weight, offset in zip(weights.values(), self._prior.offsets(weights), strict=True):
            if weight.grad is None or weight.grad.is_sparse:
                weight.grad = (
                    torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
                )
            gradients, offsets = by_decay.setdefault(self._decay[weight], ([], []))
            gradients.append(weight.grad)
            offsets.append(offset)
        for decay, (gradients, offsets) in by_decay.items():
            torch._foreach_add_(gradients, offsets, alpha=decay * loss_scale)

    def take_over(self, optimizers: Iterable[Optimizer]) -> None:
        """Suspend these optimizers' own decay of the covered weights, in every step."""
        for optimizer in optimizers:
            if optimizer not in self._hooks:
                self._hooks[optimizer] = [
                    optimizer.register_step_pre_hook(self._before_step),
                    optimizer.register_step_post_hook(self._after_step),
                ]

    def release(self) -> None:
        """Leave the optimizers as they were."""
        self._resume()
        while self._hooks:
            for hook in self._hooks.popitem()[1]:
                hook.remove()

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth += 1  # A subclass that calls `super().step()` runs the hooks twice.
        if self._depth == 1:
            self._suspension = Suspension(optimizer, self._decay)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth -= 1
        if self._depth:
            return
        self._resume()
        own = {p for group in optimizer.param_groups for p in group["params"] if p in self._decay}
        if not (self._applied or own <= self._in_loss):
            raise SetupError(f"A raw optimizer steps without telling callbacks. {_IN_THE_LOSS}")
        self._applied = False

    def _resume(self) -> None:
        if self._suspension:
            self._suspension.end()
        self._suspension, self._depth = None, 0
