"""Sample the batches that training sees."""

import math
import random
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
)

from lightning_marglik.batches import examples_in, snapshot


class Reservoir:
    """A uniform sample of the batches since it was last cleared, kept on the CPU.

    Taking batches as they pass leaves the loader, its workers and its random state alone, and
    gives them after the transfer hooks.

    Attributes:
        capacity: The most batches to keep.
        n_examples: How many examples that is, over all ranks.
    """

    def __init__(self, seed: int, most_examples: int | None, n_data: int, per_batch: int) -> None:
        self._seed = seed
        self._kept: dict[int, tuple[float, Any]] = {}
        self.capacity = math.inf
        if most_examples is not None:
            whole = math.ceil(n_data / per_batch) if n_data <= most_examples else 0
            self.capacity = max(1, most_examples // per_batch, whole)
        self.n_examples = int(min(n_data, self.capacity * per_batch))

    def offer(self, batch: Any, epoch: int, index: int, loader: Any) -> None:
        """Keep a copy of the batch if its lot is among the lowest."""
        lot = random.Random(f"{self._seed} {epoch} {index}").random()
        if len(self._kept) >= self.capacity and index not in self._kept:
            worst = max(self._kept, key=lambda kept: self._kept[kept][0])
            if lot > self._kept[worst][0]:
                return
            del self._kept[worst]
        self._kept[index] = lot, _without_padding(snapshot(batch), index, loader)

    def __len__(self) -> int:
        return len(self._kept)

    def batches(self) -> list[Any]:
        """The sample."""
        return [batch for _, batch in self._kept.values() if batch is not None]

    def clear(self) -> None:
        """Start a new sample."""
        self._kept.clear()


def _without_padding(batch: Any, index: int, loader: Any) -> Any:
    """Drop the repeated example that evens out the ranks, so that it is not counted twice."""
    batches = getattr(loader, "batch_sampler", None)
    if type(batches) is not BatchSampler or not isinstance(batches.sampler, DistributedSampler):
        return batch
    sampler = batches.sampler
    share = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    real = share - index * batches.batch_size
    if share >= len(sampler) or real >= batches.batch_size:
        return batch
    if real == 0:
        return None
    texts: list[str] = []
    apply_to_collection(batch, str, texts.append, allow_frozen=True)
    if texts or examples_in(batch) != real + 1:
        return batch
    return apply_to_collection(
        batch, Tensor, lambda t: t[:real] if t.ndim else t, allow_frozen=True
    )
