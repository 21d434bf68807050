"""The attributes that a module had when a step called it, so that a replay can put them back.

They are arguments in all but name: a task that the step has just set, or a hidden state that the
previous batch left.
"""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.utils.weak
from torch import Tensor, nn

from lightning_marglik.hyperparameters import Hyperparameter
from lightning_marglik.likelihoods import Likelihood
from lightning_marglik.reading.interception import Detour
from lightning_marglik.reading.isolation import COPIED, detached_wide, is_own, packages_of, refill
from lightning_marglik.reading.modes import Modes, is_standard

LEFT = object()
"""Stands for a value that is not kept. A replay finds whatever the module holds by then."""

_MOST_ITEMS = 256
_MOST_NUMBERS = 2**18
_PLAIN = {type(None), bool, int, float, str}
_NOT_ATTRIBUTES = {*vars(nn.Module()), "forward", "_compiled_call_impl"}
_COPIES = torch.utils.weak.WeakTensorKeyDictionary()


class TrainerAsItWas:
    """Stands for a Trainer, but answers with these ``values`` where it has them."""

    def __init__(self, trainer: Any, **values: Any) -> None:
        vars(self).update(values, _trainer=trainer)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_trainer"), name)


class _Contents(NamedTuple):
    like: Any  # The container, or an object whose attributes these are.
    items: dict[Any, Any]


class Attributes:
    """The modes, the small values and the buffers of a module and of its parts.

    Args:
        modules: Those modules, by their paths.
        traced: For a tensor that has a graph, what stands for it in a replay, or else ``LEFT``.
    """

    def __init__(
        self, modules: Mapping[str, nn.Module], traced: Callable[[Tensor, nn.Module], Any]
    ) -> None:
        self._packages = packages_of(modules.values())
        self._seen: dict[int, Any] = {}
        self._held = []
        for path, module in modules.items():
            self._traced = lambda tensor, module=module: traced(tensor, module)
            own = buffers = parts = None
            if not isinstance(module, Hyperparameter | Likelihood):
                own = self._items(vars(module))
                if not is_standard(module):
                    buffers, parts = self._items(module._buffers), dict(module._modules)
            self._held.append((path, module, module.training, own, buffers, parts))
        del self._traced, self._seen

    def restore(self, modes: Modes, values: Mapping[Any, Tensor]) -> None:
        """Put them back, inside ``guarded``. Batch statistics stay as they are now."""
        done: dict[int, Any] = {}
        for path, module, was_training, own, buffers, parts in self._held:
            if module.training != (is_training := was_training and path in modes.kept):
                module.training = is_training
            if own is not None:
                _fill(vars(module), own, values, done)
            if parts:  # The step may have picked a head by assigning it.
                module._modules.update(parts)
            if buffers is not None and path not in modes.noisy:
                _fill(module._buffers, buffers, values, done)

    def __reduce_ex__(self, _: Any) -> NoReturn:
        raise TypeError("Attributes belong to one model, so a tape holds them by reference.")

    def _items(self, held: Mapping[Any, Any]) -> dict[Any, Any]:
        return {
            key: value if type(value) in _PLAIN else self._kept(value, key)
            for key, value in held.items()
            if key not in _NOT_ATTRIBUTES
        }

    def _kept(self, value: Any, key: Any) -> Any:
        if isinstance(value, Tensor):
            if isinstance(value, nn.Parameter) or value.numel() > _MOST_NUMBERS:
                return LEFT
            return self._traced(value) if value.requires_grad else copied(value)
        if type(value) in COPIED:
            is_large = isinstance(value, np.ndarray) and value.size > _MOST_NUMBERS
            return LEFT if is_large else copy.deepcopy(value)
        if key == "_trainer":
            counts = {name: getattr(value, name) for name in ("current_epoch", "global_step")}
            return TrainerAsItWas(value, **counts)
        is_sequence = type(value) in (list, tuple, deque, set)
        if not (is_sequence or isinstance(value, dict) or is_own(value, self._packages)):
            return LEFT if isinstance(value, Detour) else value
        if id(value) not in self._seen:
            held: Any = getattr(value, "__dict__", None)
            held = value if is_sequence or isinstance(value, dict) else held
            self._seen[id(value)] = LEFT  # Containers may hold themselves.
            if held is not None and len(held) <= _MOST_ITEMS:
                items = self._items(dict(enumerate(held)) if is_sequence else held)
                if not (is_sequence and any(item is LEFT for item in items.values())):
                    self._seen[id(value)] = _Contents(value, items)
        return self._seen[id(value)]


class Traced(NamedTuple):
    """Stands for the tensor that a replay has in this ``slot``."""

    slot: Any


def copied(tensor: Tensor) -> Tensor:
    """A copy. One that is still equal serves again, so a constant buffer is held only once."""
    last = _COPIES.get(tensor)
    can_compare = last is not None and tensor.is_cpu and tensor.layout == torch.strided
    if not (can_compare and last.dtype == tensor.dtype and last.is_cpu and last.equal(tensor)):
        _COPIES[tensor] = last = tensor.detach().clone()
    return last


def _fill(
    held: Any, items: dict[Any, Any], values: Mapping[Any, Tensor], done: dict[int, Any]
) -> None:
    for key in held.keys() - items.keys() - _NOT_ATTRIBUTES:
        if not isinstance(held[key], Detour):
            del held[key]
    for key, kept in items.items():
        if kept is not LEFT:
            held[key] = kept if type(kept) in _PLAIN else _back(kept, held.get(key), values, done)


def _back(kept: Any, present: Any, values: Mapping[Any, Tensor], done: dict[int, Any]) -> Any:
    """A container that the module still has is refilled, since a hook may hold it too."""
    if isinstance(kept, Tensor):
        return detached_wide(kept).clone()
    if isinstance(kept, Traced):
        return values[kept.slot]
    if not isinstance(kept, _Contents):
        return copy.deepcopy(kept) if type(kept) in COPIED else kept
    if id(kept) not in done:
        like, items = kept
        done[id(kept)] = made = present if type(present) is type(like) else copy.copy(like)
        if type(like) not in (list, tuple, deque, set):
            _fill(made if isinstance(made, dict) else vars(made), items, values, done)
            return made
        contents = [_back(item, None, values, done) for item in items.values()]
        if type(like) is tuple:
            done[id(kept)] = tuple(contents)
        else:
            refill(made, contents)
    return done[id(kept)]
