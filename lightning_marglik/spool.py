"""Keep what passes over a data set need again and again, in flat memory."""

import io
import tempfile
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from lightning_marglik.trees import Tree

_ROOM = 2**26


class Spool[T](Sequence[T]):
    """A list whose tensors go to a temporary file once it holds 64 MiB of them.

    Reading a loader again would not do: it shuffles and augments, and may be a one-off stream.
    """

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._readers: list[Callable[[], T]] = []
        self._room = _ROOM
        self._file: _File | None = None
        for item in items:
            self.append(item)

    @property
    def is_in_memory(self) -> bool:
        """Whether nothing has gone to the file."""
        return self._file is None

    def append(self, item: T) -> None:
        """Add any container of tensors."""
        tree = Tree.of(item)
        self._room -= sum(tensor.numel() * tensor.element_size() for tensor in tree.tensors)
        if self._room >= 0:
            self._readers.append(lambda: item)
        else:
            self._file = self._file or _File()
            self._readers.append(self._file.write(tree))

    def __len__(self) -> int:
        return len(self._readers)

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self._readers[index]()
        part: Spool[T] = Spool()
        part._readers, part._file = self._readers[index], self._file
        return part


class _Absent:
    """Holds the place of a tensor that is in the file."""


class _File:
    """It has no name, so no other process can open it, and it cannot outlive this one."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def write(self, tree: Tree) -> Callable[[], Any]:
        """A function that reads the value back."""
        buffer = io.BytesIO()
        torch.save([tensor.clone() for tensor in tree.tensors], buffer)  # Not a view's whole base.
        start = self._file.seek(0, io.SEEK_END)
        size = self._file.write(buffer.getbuffer())
        return partial(self._read, start, size, tree.map(lambda _: _Absent()))

    def _read(self, start: int, size: int, tree: Tree) -> Any:
        self._file.seek(start)
        tensors = iter(torch.load(io.BytesIO(self._file.read(size)), weights_only=False))
        return tree.map(lambda _: next(tensors), _Absent).build()

    def __del__(self) -> None:
        self._file.close()
