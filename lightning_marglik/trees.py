"""Take any container apart into its tensors, and put it together again.

Pickling is the one protocol that all containers follow: dataclasses, named tuples,
``PackedSequence``, graphs, and users' own classes. The bytes never leave this process.
"""

import inspect
import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

_PLAIN = {type(None), bool, int, float, str, bytes, bytearray, list, tuple, dict, set}
_WHOLE = (Tensor, type, nn.Module, Dataset)


def is_container(thing: Any) -> bool:
    """Whether ``thing`` can be rebuilt from its parts. Others, such as an open file, are shared."""
    if isinstance(thing, _WHOLE) or inspect.isroutine(thing) or type(thing) is object:
        return False
    try:
        return isinstance(thing.__reduce_ex__(pickle.DEFAULT_PROTOCOL), tuple)
    except (TypeError, RuntimeError, pickle.PicklingError):
        return False


@dataclass(frozen=True)
class Tree:
    """A value's layout, which nothing can change, and what it holds by reference, each once."""

    layout: bytes
    leaves: list[Any]

    @classmethod
    def of(cls, value: Any, opens: Callable[[Any], bool] = is_container) -> "Tree":
        """Take ``value`` apart, down to the things that ``opens`` does not accept."""
        file = io.BytesIO()
        pickler = _Pickler(file, opens)
        pickler.dump(value)
        return cls(file.getvalue(), pickler.leaves)

    @property
    def tensors(self) -> list[Tensor]:
        """The leaves that are tensors."""
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    def map(self, function: Callable[[Any], Any], kind: type = Tensor) -> "Tree":
        """The same layout, with ``function`` of each leaf of that ``kind`` in its place."""
        leaves = [function(leaf) if isinstance(leaf, kind) else leaf for leaf in self.leaves]
        return Tree(self.layout, leaves)

    def build(self) -> Any:
        """New containers around the leaves."""
        return _Unpickler(self.layout, self.leaves).load()


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors at any depth of ``value``."""
    return [value] if isinstance(value, Tensor) else Tree.of(value).tensors


def occurrences(value: Any) -> list[Tensor]:
    """The same, with a tensor listed as often as ``value`` holds it."""
    if isinstance(value, Tensor):
        return [value]
    pickler = _Pickler(io.BytesIO(), is_container)
    pickler.dump(value)
    return [pickler.leaves[i] for i in pickler.order if isinstance(pickler.leaves[i], Tensor)]


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of ``value``, with ``function`` of each tensor in its place."""
    return Tree.of(value).map(function).build()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, opens: Callable[[Any], bool]) -> None:
        super().__init__(file)
        self._opens = opens
        self._places: dict[int, int] = {}
        self.leaves: list[Any] = []
        self.order: list[int] = []

    def persistent_id(self, thing: Any) -> int | None:
        if type(thing) in _PLAIN or self._opens(thing):
            return None
        if id(thing) not in self._places:
            self._places[id(thing)] = len(self.leaves)
            self.leaves.append(thing)
        self.order.append(self._places[id(thing)])
        return self.order[-1]


class _Unpickler(pickle.Unpickler):
    def __init__(self, layout: bytes, leaves: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(layout))
        self._leaves = leaves

    def persistent_load(self, index: int) -> Any:
        return self._leaves[index]

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"A layout names no code, and this one names {module}.{name}.")
