"""How many examples training draws from."""

import math
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_marglik.errors import SetupError
from lightning_marglik.reading.tape import Origin
from lightning_marglik.snapshots import Snapshot, examples_in, shapes_in
from lightning_marglik.trees import Tree

_OWN_SIZES = "Define `marglik_step`, and give each Term that it returns its own `n_data=`"


@dataclass
class Counting:
    """Counts a run's examples: those of its loaders, and those of a batch in the same unit.

    Attributes:
        n_data: The number that the user gave.
        ranks: How many share each loader.
        most_batches: In an epoch.
        is_time_major: Whether the first step showed that a batch has its examples second.
    """

    n_data: int | None = None
    ranks: int = 1
    most_batches: float = math.inf
    is_time_major: bool = False

    def size(self, data: Any) -> int | None:
        """N, unless it is not certain, or the loaders in ``data`` differ in it."""
        sizes = {self.n_data} if self.n_data else {*map(self._size, loaders_in(data))}
        return size if len(sizes) == 1 and not isinstance(size := sizes.pop(), str) else None

    def counted[S: Snapshot](self, batch: S, loader: Any, index: int) -> S:
        """The batch at this place of an epoch, with its examples in the unit of N.

        That is its first dimension. But it is the loader's items if they lie along the second, if
        its tensors differ in length as a graph's do, or if ``n_data`` is their number.
        """
        items, across = _items(loader, index), examples_in(batch.shapes, 1)
        if items and items == batch.examples:
            return batch
        if across and (across == items if items else self.is_time_major):
            return replace(batch, examples=across, is_time_major=True)
        if items and (self.n_data == self._size(loader) if self.n_data else not batch.examples):
            return replace(batch, examples=items)
        return batch

    def note_first(self, batch: Snapshot, loader: Any, is_time_major: bool) -> None:
        """Learn the layout, for a loader that does not say how many items each batch has."""
        size = getattr(loader, "batch_size", None)
        is_across = size and examples_in(batch.shapes, 1) == size != batch.examples
        self.is_time_major |= bool(is_time_major or is_across)

    def origins(self, batch: Any, data: Any) -> dict[Tensor, Origin]:
        """The loader that each tensor of a batch comes from, if those in ``data`` differ in size.

        A given ``n_data`` is the size of the one loader that does not say.
        """
        pairs = list(_paired(getattr(data, "iterables", data), batch))
        sizes = [self._size(loader) for loader, _ in pairs if len(pairs) > 1]
        unknown = sum(isinstance(size, str) for size in sizes)
        is_overruled = self.n_data and not unknown and self.n_data not in sizes
        if len({*sizes}) < 2 or unknown > bool(self.n_data) or is_overruled:
            return {}
        origins: dict[Tensor, Origin] = {}
        for (loader, part), size in zip(pairs, sizes, strict=True):
            examples = examples_in(shapes_in(tree := Tree.of(part))) or loader.batch_size
            origin = Origin(int(self.n_data or 0) if isinstance(size, str) else size, examples)
            origins |= dict.fromkeys(tree.tensors, origin)
        return origins

    def require_certain(self, data: Any, batch: Snapshot, index: int, is_read: bool) -> None:
        """Refuse unless N is certain, and is in the unit of the ``batch`` at that ``index``."""
        sizes = [self._size(loader) for loader in loaders_in(data)]
        reasons = [size for size in sizes if isinstance(size, str)]
        if len(sizes) > 1 and is_read and len(reasons) == 1:
            raise SetupError(
                f"Pass `n_data=`, the number of examples of training loader number "
                f"{sizes.index(reasons[0]) + 1} of {len(sizes)}: {reasons[0]}."
            )
        if len(sizes) > 1 and (reasons or len({*sizes}) > 1):
            why = reasons[0] if reasons else f"the training loaders differ in size ({sizes})"
            raise SetupError(f"{_OWN_SIZES}, the size of its loader: {why}.")
        if not sizes or reasons:
            why = reasons[0] if sizes else f"the data is a {type(data).__name__}, not a DataLoader"
            raise SetupError(
                f"Pass `n_data=`, the number of distinct training examples: {why}. Count them so "
                f"that the first batch has {batch.examples or 'one for each row of the output'}."
            )
        if (items := _items(data, index)) and batch.examples not in (None, items):
            raise SetupError(
                f"Pass `n_data=`: the loader draws {items} items for a batch whose first dimension "
                f"is {batch.examples}. Give the number of distinct rows that all items hold, or "
                f"{sizes[0]} if an item gives the same rows in every epoch."
            )

    def require_rows(self, rows: int, is_read: bool) -> None:
        """Refuse a step that draws these ``rows`` at random, unless it is known from how many."""
        if not (self.n_data and is_read):
            raise SetupError(
                f"{'Pass `n_data=`' if is_read else _OWN_SIZES}, the number of distinct rows that "
                f"`training_step` draws from. It gave the network {rows} random ones that are not "
                "the batch's examples, as windows are of a series. Count the views of one example "
                "as one row."
            )

    def _size(self, loader: DataLoader[Any]) -> int | str:
        return _size(loader, self.ranks, self.most_batches)


def loaders_in(data: Any) -> list[DataLoader[Any]]:
    """The loader, or those of a dict or a list."""
    data = getattr(data, "iterables", data)  # Of a `CombinedLoader`.
    parts = Tree.of(data, opens=lambda part: isinstance(part, dict | tuple)).leaves
    return [part for part in parts if isinstance(part, DataLoader)]


def _paired(data: Any, batch: Any) -> Iterator[tuple[DataLoader[Any], Any]]:
    """Each loader, and its part of the batch."""
    if isinstance(data, DataLoader):
        yield data, batch
    elif isinstance(data, Mapping) and isinstance(batch, Mapping):
        yield from (pair for key in data for pair in _paired(data[key], batch.get(key)))
    elif isinstance(data, list | tuple) and isinstance(batch, list | tuple):
        yield from (pair for both in zip(data, batch, strict=False) for pair in _paired(*both))


def _items(loader: Any, index: int) -> int | None:
    """How many the loader drew for the batch at this place of an epoch, if that is known."""
    batches = getattr(loader, "batch_sampler", None)
    if type(batches) is not BatchSampler or not isinstance(batches.sampler, Sized):
        return None
    return min(batches.batch_size, len(batches.sampler) - index * batches.batch_size)


def _size(loader: DataLoader[Any], ranks: int, most_batches: float) -> int | str:
    if isinstance(loader.dataset, IterableDataset):
        return "an iterable dataset does not say how many distinct examples it has"
    if type(loader.batch_sampler) is not BatchSampler:
        return "the loader makes its batches in a way of its own"
    if ranks > 1 and not isinstance(loader.batch_sampler.sampler, DistributedSampler):
        return (
            "without a DistributedSampler, the ranks may hold the same examples or different ones"
        )
    sampler = users_sampler(loader.batch_sampler.sampler)
    in_order = isinstance(sampler, SequentialSampler | list | range) or not getattr(
        sampler, "shuffle", True
    )
    size = _support(sampler)
    if isinstance(size, int) and in_order and most_batches < len(loader):
        return min(size, int(most_batches) * loader.batch_sampler.batch_size * ranks)
    return size


def users_sampler(sampler: Any) -> Any:
    """The user's sampler, from inside the wrapper that Lightning distributes it with."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", sampler)


def _support(sampler: Any) -> int | str:
    if type(sampler) in (SequentialSampler, RandomSampler):
        return len(sampler.data_source)
    if type(sampler) is DistributedSampler:
        return len(sampler.dataset)  # type: ignore[arg-type]
    if type(sampler) is WeightedRandomSampler:
        return int(sampler.weights.count_nonzero())
    if isinstance(sampler, SubsetRandomSampler | list | range):
        return len({int(index) for index in getattr(sampler, "indices", sampler)})
    return f"a {type(sampler).__name__} does not say which examples it draws from"
