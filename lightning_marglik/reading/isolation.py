"""Keep what a forward pass writes away from the state that a model holds."""

import copy
import random
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import is_dataclass
from operator import is_not
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from lightning_marglik.likelihoods import Likelihood

COPIED = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_FRAMEWORKS = {"torch", "lightning", "pytorch_lightning", "lightning_marglik"}


def isolate(stack: ExitStack, model: nn.Module, stand_ins: Mapping[Tensor, Tensor]) -> None:
    """Until ``stack`` closes, the model holds ``stand_ins`` and copies of its other tensors.

    A forward pass may also set attributes and fill lists, dicts, sets and objects of the model's
    own. These keep their identity, because hooks may hold them too, and get their contents back.
    """
    _Isolation(stack, model, stand_ins).substitute(model)


def detached_wide(tensor: Tensor) -> Tensor:
    """``tensor``, detached, in float32 if it was in half precision, and usable by autograd."""
    if tensor.dtype in (torch.float16, torch.bfloat16):
        return tensor.detach().float()
    return tensor.clone() if tensor.is_inference() else tensor.detach()


def set_until_exit(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute until ``stack`` closes."""
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


class _Isolation:
    def __init__(
        self, stack: ExitStack, model: nn.Module, stand_ins: Mapping[Tensor, Tensor]
    ) -> None:
        self._stack = stack
        self._packages = packages_of(model.modules())
        # Each original is kept beside its substitute, so that its id cannot be used again.
        self._seen: dict[int, tuple[Any, Any]] = {id(t): (t, s) for t, s in stand_ins.items()}

    def substitute(self, value: Any) -> Any:
        """What the model holds in place of ``value``: the same thing wherever it held it."""
        if isinstance(value, str | int | float | None):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value, value  # Containers may hold themselves.
            self._seen[id(value)] = value, self._first_visit(value)
        return self._seen[id(value)][1]

    def _first_visit(self, value: Any) -> Any:
        if isinstance(value, dict | list | deque | set):
            self._stack.callback(refill, value, contents := _contents(value))
            if contents and not isinstance(value, set):
                refill(value, [self.substitute(item) for item in contents])
        elif isinstance(value, Tensor):
            return detached_wide(value).clone()
        elif isinstance(value, tuple):
            items = [self.substitute(item) for item in value]
            return tuple(items) if type(value) is tuple and _differ(items, value) else value
        elif type(value) in COPIED:
            return copy.deepcopy(value)
        elif isinstance(value, Likelihood):  # It may remember where its classes are.
            self.substitute(value._modules)
            self.substitute(value._buffers)
        elif isinstance(value, nn.Module) or is_own(value, self._packages):
            self.substitute(getattr(value, "__dict__", None))
        return value


def packages_of(modules: Iterable[nn.Module]) -> set[str]:
    """Those that a model's own code comes from."""
    return {_package(module) for module in modules} - _FRAMEWORKS


def is_own(value: Any, packages: Collection[str]) -> bool:
    """Whether an object is a model's state. Others, such as a logger, have work of their own."""
    is_state = isinstance(value, SimpleNamespace | Namespace) or is_dataclass(value)
    return (is_state or _package(value) in packages) and not isinstance(
        value, nn.Module | Dataset | type
    )


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _contents(container: Any) -> list[Any]:
    """The items; for a dict, its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _differ(items: Any, others: Any) -> bool:
    return len(items) != len(others) or any(map(is_not, items, others))


def refill(container: Any, contents: list[Any]) -> None:
    """Give a container other items; a dict, its keys and then its values."""
    if not _differ(_contents(container), contents):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents, contents[len(contents) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
