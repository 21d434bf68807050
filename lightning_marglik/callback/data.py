"""Sample the batches that training sees, and work out how many examples it trains on."""

import math
import random
from typing import Any

from lightning.pytorch import Trainer
from lightning_utilities.core.apply_func import apply_to_collection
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


class Reservoir:
    """A uniform sample of the batches since it was last cleared, kept on the CPU.

    Taking batches as they pass leaves the loader, its workers and its random state alone, and
    gives them after the transfer hooks.

    Attributes:
        capacity: The most batches to keep.
    """

    def __init__(self, trainer: Trainer, seed: int) -> None:
        self.capacity = math.inf
        self._trainer, self._seed = trainer, seed
        self._kept: dict[int, tuple[float, Any]] = {}

    def offer(self, batch: Any, index: int) -> None:
        """Keep a copy of the batch if its lot is among the lowest."""
        trainer = self._trainer
        lot = random.Random(f"{self._seed} {trainer.current_epoch} {index}").random()
        if len(self._kept) >= self.capacity and index not in self._kept:
            worst = max(self._kept, key=lambda kept: self._kept[kept][0])
            if lot > self._kept[worst][0]:
                return
            del self._kept[worst]
        self._kept[index] = lot, _without_padding(snapshot(batch), index, trainer.train_dataloader)

    def __len__(self) -> int:
        return len(self._kept)

    def batches(self) -> list[Any]:
        """The sample."""
        return [batch for _, batch in self._kept.values() if batch is not None]

    def clear(self) -> None:
        """Start a new sample."""
        self._kept.clear()


def snapshot(batch: Any) -> Any:
    """A copy that later changes to ``batch`` do not reach."""
    return apply_to_collection(
        batch, Tensor, lambda t: t.detach().to("cpu", copy=True), allow_frozen=True
    )


def training_size(trainer: Trainer) -> int | str:
    """How many distinct examples training draws from, or why that is not certain."""
    loaders: list[DataLoader[Any]] = []
    apply_to_collection(trainer.train_dataloader, DataLoader, loaders.append)
    if not loaders:
        return f"the training data is a {type(trainer.train_dataloader).__name__}, not a DataLoader"
    sizes = {_size(loader, trainer) for loader in loaders}
    return sizes.pop() if len(sizes) == 1 else f"the training loaders differ in size ({sizes})"


def _size(loader: DataLoader[Any], trainer: Trainer) -> int | str:
    if isinstance(loader.dataset, IterableDataset):
        return "an iterable dataset does not say how many distinct examples it has"
    if type(loader.batch_sampler) is not BatchSampler:
        return "the loader makes its batches in a way of its own"
    sampler = _own_sampler(loader.batch_sampler.sampler)
    in_order = isinstance(sampler, SequentialSampler | list | range) or not getattr(
        sampler, "shuffle", True
    )
    size = _support(sampler)
    if isinstance(size, int) and in_order and trainer.num_training_batches < len(loader):
        size = min(
            size,
            int(trainer.num_training_batches)
            * loader.batch_sampler.batch_size
            * trainer.world_size,
        )
    return size


def _own_sampler(sampler: Any) -> Any:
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


def _without_padding(batch: Any, index: int, loader: Any) -> Any:
    """Drop the repeated example that evens out the ranks, so that it is not counted twice."""
    batches = getattr(loader, "batch_sampler", None)
    if type(batches) is not BatchSampler or not isinstance(batches.sampler, DistributedSampler):
        return batch
    sampler = batches.sampler
    own = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    real = own - index * batches.batch_size
    if own >= len(sampler) or real >= batches.batch_size:
        return batch
    if real == 0:
        return None
    return apply_to_collection(
        batch, Tensor, lambda t: t[:real] if t.shape[:1] == (real + 1,) else t
    )
