"""Choose which of training's batches to keep."""

import math
import random
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DistributedSampler

from lightning_marglik.snapshots import Snapshot

_BYTES_EACH = 2**17


class Draw(NamedTuple):
    """Where a batch comes from, and ``among`` how many the sample is expected to be chosen."""

    epoch: int
    place: int
    loader: Any
    among: float = 1
    is_last: bool = False  # Of its epoch.


class Reservoir:
    """A uniform sample of the batches since it was last cleared, kept on the CPU.

    Taking batches as they pass leaves the loader, its workers and its random state alone, and
    gives them after the transfer hooks.

    Attributes:
        capacity: The most batches to keep.
        n_examples: How many examples that is, over all ranks.
    """

    def __init__(self, seed: int, n_data: int, per_batch: int, ranks: int = 1) -> None:
        self._seed, self._n_data, self._per_batch, self._ranks = seed, n_data, per_batch, ranks
        self._kept: dict[int, tuple[float, Snapshot]] = {}
        self.hold(None)

    def hold(self, most: int | None) -> None:
        """From now on keep at most so many examples, over all ranks."""
        self._most = math.ceil(most / self._ranks) if most else math.inf
        self.capacity = math.inf
        if most is not None:
            whole = math.ceil(self._n_data / self._per_batch) if self._n_data <= most else 0
            self.capacity = max(1, most // self._per_batch, whole)
        self.n_examples = int(min(self._n_data, self.capacity * self._per_batch))

    def wants(self, draw: Draw) -> bool:
        """Whether this batch is likely to end up in the random sample."""
        odds = (self.capacity + 4 * self.capacity**0.5 + 4) / draw.among
        if self._kept and self._lot(draw) > odds:
            return False
        return self._has_room(draw) or self._lot(draw) <= self._kept[self._worst()][0]

    def keep(self, batch: Snapshot, draw: Draw) -> None:
        """Add a batch that it wants. An epoch's short remainder takes no other's place."""
        if not self._has_room(draw):
            worst = self._worst()
            if draw.is_last and 2 * (batch.examples or 0) < (self._kept[worst][1].examples or 0):
                return
            del self._kept[worst]
        self._kept[draw.place] = self._lot(draw), without_padding(batch, draw)
        # A loader that is made anew may have larger batches than the first.
        while len(self) > 1 and sum(x.counted or 0 for _, x in self._kept.values()) > self._most:
            del self._kept[self._worst()]

    def __len__(self) -> int:
        return len(self._kept)

    def batches(self) -> list[Snapshot]:
        """The sample."""
        return [batch for _, batch in self._kept.values() if batch.real != 0]

    def clear(self) -> None:
        """Start a new sample."""
        self._kept.clear()

    def _has_room(self, draw: Draw) -> bool:
        return len(self._kept) < self.capacity or draw.place in self._kept

    def _lot(self, draw: Draw) -> float:
        return random.Random(f"{self._seed} {draw.epoch} {draw.place}").random()

    def _worst(self) -> int:
        return max(self._kept, key=lambda place: self._kept[place][0])


def most_examples(asked: int | None, batch: Snapshot, examples: float) -> int | None:
    """As many as were ``asked`` for, or fewer if a batch's take over 128 KiB each."""
    size = sum(tensor.numel() * tensor.element_size() for tensor in batch.tree.tensors)
    return asked and max(1, int(asked * min(1, _BYTES_EACH * examples / max(size, 1))))


def without_padding(batch: Snapshot, draw: Draw) -> Snapshot:
    """Leave out the repeated example that evens out the ranks, so that it is not counted twice."""
    batches = getattr(draw.loader, "batch_sampler", None)
    if type(batches) is not BatchSampler or not isinstance(batches.sampler, DistributedSampler):
        return batch
    sampler = batches.sampler
    share = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    real = share - draw.place * batches.batch_size
    is_padded = share < len(sampler) and real < batches.batch_size
    return batch.cut(real) if is_padded and (real == 0 or batch.examples == real + 1) else batch
