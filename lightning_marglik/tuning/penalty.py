"""Bring the decay in force to each optimizer step, exactly once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_marglik.errors import SetupError
from lightning_marglik.likelihoods.base import at_least_float32
from lightning_marglik.tuning.decay import Decay, Slot
from lightning_marglik.tuning.gauge import Decays, Gauge
from lightning_marglik.tuning.optimizers import Override, decay_of, innermost, is_coupled, rate_of

_IN_THE_LOSS = "Add `tuner.penalty()` to the loss that `training_step` backpropagates."


class Penalty:
    """Adds the tuner's part of the decay before a step, unless the loss already holds it.

    Attributes:
        decay: The one in force. An update replaces it.
        gauge: It is shown every step.
    """

    def __init__(self, decay: Decay, gauge: Gauge) -> None:
        self.decay = decay
        self.gauge = gauge
        self._in_loss: set[Tensor] = set()
        self._applied = self._was_in_loss = False
        self._depth = 0
        self._is_in_a_batch = False  # `lr_find` steps the optimizers with no callbacks.
        self._override: Override | None = None
        self._joined: list[Override | None] = []
        self._hooks: dict[Optimizer, list[RemovableHandle]] = {}

    def value(self) -> Tensor:
        """``½ Σ decay × ‖θ - mean‖²``. Weights that it is backpropagated to get no second one."""
        if not (slots := list(self.decay.slots())):
            return torch.zeros(())
        decays = [self.decay.as_penalty(slot) for slot in slots]
        squares = torch.stack(
            [at_least_float32(offset).square().sum() for offset in self._offsets(slots)]
        )
        total = (squares * squares.new_tensor(decays)).sum() / 2
        for slot in self._with_ratios(slots):
            (offset,) = self._offsets([slot])
            total = total + (self.decay.by_input(slot) * offset.square()).sum() / 2
        if total.requires_grad:
            reached = [slot.weight for slot in slots if slot.weight.requires_grad]
            total.register_hook(lambda _: self._in_loss.update(reached))
        return total

    @torch.no_grad()
    def add(self, optimizer: Optimizer, scaler: Any) -> None:
        """Decay the weights of ``optimizer``. A fused one gets gradients that ``scaler`` scaled."""
        self._applied = True
        is_scaled = _has_scaled_gradients(optimizer, scaler)
        if optimizer.defaults.get("line_search_fn") and not self._in_loss and self.decay.groups():
            raise SetupError(f"A line search needs the prior's value too. {_IN_THE_LOSS}")
        self._was_in_loss, state = bool(self._in_loss), self.decay.state
        groups = self._groups_of(optimizer)
        for _, group in groups:  # The gauge starts from weights that this step has not yet shrunk.
            self.gauge.begin(group)
        if state.dose.is_whole or state.dose.changes or state.inputs.haste or self._in_loss:
            self._decay(optimizer, scaler.scale if is_scaled else list)
        scale = scaler._get_scale_async() if is_scaled else None  # `get_scale` waits for a GPU.
        for first, group in groups:
            self.gauge.note(group, rate_of(first.group), scale)

    def gains(self) -> dict[str, float]:
        """Each weight's, as now measured. One that has not moved keeps its last."""
        state = self.decay.state
        gains = dict(state.dose.gains)
        amounts = {slot.name: self.decay.amounts(slot) for slot in self.decay.slots()}
        shrinks = {} if self._was_in_loss else {name: x.shrink for name, x in amounts.items()}
        for first, group in self.decay.groups():
            own = amounts[first.name].own
            coupled = own * is_coupled(first.optimizer, first.group)
            decays = Decays(coupled, own - coupled, shrinks, state.prior.mean)
            if gain := self.gauge.gain(group, decays):
                gains |= dict.fromkeys(group, gain)
        return gains

    def _decay(self, optimizer: Optimizer, scaled: Callable[[list[Tensor]], list[Tensor]]) -> None:
        stepped = {
            p for group in optimizer.param_groups for p in group["params"] if p.requires_grad
        }
        due = stepped - self._in_loss
        self._in_loss -= stepped
        lists = [[slot for slot in alike if slot.weight in due] for alike in self.decay.alike()]
        slots = [slot for alike in lists for slot in alike]
        if not slots or all(parameter.grad is None for parameter in stepped):
            return
        if self.decay.state.dose.is_whole:
            _make_gradients_dense(slots)
        changes = []  # All are worked out first, from the weights and the gradients as they are.
        for alike in filter(None, ([s for s in x if s.weight.grad is not None] for x in lists)):
            amounts = self.decay.amounts(alike[0])
            reach = self._reach(alike) if amounts.penalty or amounts.shrink else []
            if amounts.penalty:
                changes.append((_gradients(alike), scaled(reach), amounts.penalty))
            if amounts.shrink:
                rate = rate_of(alike[0].group)
                changes.append(([slot.weight for slot in alike], reach, -amounts.shrink * rate))
            for slot in self._with_ratios(alike):
                further = self.decay.by_input(slot) * self._reach([slot])[0]
                changes.append((_gradients([slot]), scaled([further]), 1.0))
        for tensors, directions, factor in changes:
            torch._foreach_add_(tensors, directions, alpha=factor)

    def attach(self) -> None:
        """Until :meth:`rest`, each optimizer step has the ``weight_decay`` that is in force."""
        self._is_in_a_batch = True
        for optimizer in map(innermost, self.decay.optimizers):
            if optimizer not in self._hooks:
                self._hooks[optimizer] = [
                    optimizer.register_step_pre_hook(self._before_step),
                    optimizer.register_step_post_hook(self._after_step),
                ]

    def join_step(self) -> None:
        """Attach within an optimizer's step, too late for its hook. :meth:`rest` ends that."""
        self.attach()
        self._joined = [self._overridden(optimizer) for optimizer in self._hooks]

    def rest(self) -> None:
        """End a batch."""
        self._is_in_a_batch = False
        self._resume()

    def _resume(self) -> None:
        """Give the optimizers their own ``weight_decay`` back."""
        for override in filter(None, [self._override, *self._joined]):
            override.end()
        self._override = None
        self._joined = []
        self._depth = 0

    def release(self) -> None:
        """Leave the optimizers as they were."""
        self.rest()
        while self._hooks:
            for hook in self._hooks.popitem()[1]:
                hook.remove()

    def _groups_of(self, optimizer: Optimizer) -> list[tuple[Slot, dict[str, Tensor]]]:
        stepping = innermost(optimizer)
        return [each for each in self.decay.groups() if innermost(each[0].optimizer) is stepping]

    def _with_ratios(self, slots: Sequence[Slot]) -> list[Slot]:
        return [slot for slot in slots if slot.name in self.decay.state.prior.precision.ratios]

    def _offsets(self, slots: Sequence[Slot]) -> list[Tensor]:
        return [*self.decay.state.prior.offsets({s.name: s.weight for s in slots}).values()]

    def _reach(self, slots: Sequence[Slot]) -> list[Tensor]:
        """The offsets to decay. A sparse gradient's step reaches only its own rows."""
        pairs = zip(self._offsets(slots), _gradients(slots), strict=True)
        return [x.sparse_mask(g.coalesce()) if g.is_sparse else x for x, g in pairs]

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._is_in_a_batch:
            return
        if not self._depth:  # A subclass that calls `super().step()` runs the hooks twice.
            self._resume()
            self._override = self._overridden(optimizer)
        self._depth += 1

    def _overridden(self, optimizer: Optimizer) -> Override | None:
        changed: dict[Tensor, float] = {}
        for alike in self.decay.alike():
            if (own := self.decay.amounts(alike[0]).own) != decay_of(alike[0].group):
                changed |= {slot.weight: own for slot in alike}
        return Override(optimizer, changed) if changed else None

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth -= 1
        if self._depth > 0:
            return
        has_seen_it_all = self._depth == 0
        self._resume()
        if has_seen_it_all and not self._applied:
            self._was_in_loss = True
            for first, group in self._groups_of(optimizer):  # A raw optimizer has stepped already.
                self.gauge.note(group, rate_of(first.group), None)
                self.gauge.begin(group)
        if (
            has_seen_it_all
            and not self._applied
            and any(
                innermost(slot.optimizer) is optimizer and slot.weight not in self._in_loss
                for slot in self.decay.slots()
            )
        ):
            raise SetupError(f"A raw optimizer steps without telling callbacks. {_IN_THE_LOSS}")
        self._applied = False


def _has_scaled_gradients(optimizer: Optimizer, scaler: Any) -> bool:
    """A fused optimizer unscales them in its step, unless the user's code has done so."""
    if not (scaler and scaler.is_enabled()):
        return False
    return scaler._per_optimizer_states[id(optimizer)]["stage"] is OptState.READY


def _gradients(slots: Sequence[Slot]) -> list[Tensor]:
    return [slot.weight.grad for slot in slots if slot.weight.grad is not None]


def _make_gradients_dense(slots: Sequence[Slot]) -> None:
    for slot in slots:
        if isinstance(slot.optimizer, torch.optim.SparseAdam):
            raise SetupError(
                f"The whole prior's gradient is dense, which SparseAdam refuses. Leave {slot.name} "
                "out with `subset=`, or train it with Adam and `sparse=False`."
            )
        weight = slot.weight
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
