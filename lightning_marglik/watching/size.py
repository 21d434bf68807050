"""How many examples training draws from."""

import math
from collections.abc import Sized
from dataclasses import replace
from typing import Any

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
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.trees import Tree


def require_certain(size: int | str, loader: Any, ranks: int, first_batch: int | None) -> None:
    """Refuse unless N is certain, and the first batch, over all ranks, has the loader's size."""
    if first_batch and isinstance(size, int) and isinstance(loader, DataLoader):
        batches: Any = loader.batch_sampler
        drawn = min(batches.batch_size, len(batches.sampler)) * ranks
        if drawn != first_batch:
            size = (
                f"the loader draws {drawn} items for a batch whose first dimension is {first_batch}"
            )
    if isinstance(size, str):
        raise SetupError(f"Pass `n_data=`, the number of training examples: {size}.")


def counted(batch: Snapshot, loader: Any, index: int) -> Snapshot:
    """The batch. If its tensors differ in length, as a graph's do, the loader counts its items."""
    batches = getattr(loader, "batch_sampler", None)
    if (
        batch.examples is not None
        or type(batches) is not BatchSampler
        or not isinstance(batches.sampler, Sized)
    ):
        return batch
    left = len(batches.sampler) - index * batches.batch_size
    return replace(batch, examples=min(batches.batch_size, left))


def distinct_examples(data: Any, ranks: int = 1, most_batches: float = math.inf) -> int | str:
    """How many distinct examples the loaders in ``data`` draw from, or why that is not certain."""
    parts = Tree.of(data, opens=lambda part: isinstance(part, dict | tuple)).leaves
    loaders = [part for part in parts if isinstance(part, DataLoader)]
    if not loaders:
        return f"the training data is a {type(data).__name__}, not a DataLoader"
    sizes = {_size(loader, ranks, most_batches) for loader in loaders}
    return sizes.pop() if len(sizes) == 1 else f"the training loaders differ in size ({sizes})"


def _size(loader: DataLoader[Any], ranks: int, most_batches: float) -> int | str:
    if isinstance(loader.dataset, IterableDataset):
        return "an iterable dataset does not say how many distinct examples it has"
    if type(loader.batch_sampler) is not BatchSampler:
        return "the loader makes its batches in a way of its own"
    if ranks > 1 and not isinstance(loader.batch_sampler.sampler, DistributedSampler):
        return (
            "without a DistributedSampler, the ranks may hold the same examples or different ones"
        )
    sampler = _users_sampler(loader.batch_sampler.sampler)
    in_order = isinstance(sampler, SequentialSampler | list | range) or not getattr(
        sampler, "shuffle", True
    )
    size = _support(sampler)
    if isinstance(size, int) and in_order and most_batches < len(loader):
        return min(size, int(most_batches) * loader.batch_sampler.batch_size * ranks)
    return size


def _users_sampler(sampler: Any) -> Any:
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
