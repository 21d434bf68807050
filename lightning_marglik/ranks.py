"""Sums over the processes of a distributed run, arranged so that a fault cannot hang them."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_marglik.errors import MarglikError, NonFiniteError, OutdatedError, OutOfRoomError

# The states that a rank may vote, from well to worst, by what the others then raise.
_STATES = (type(None), NonFiniteError, OutdatedError, OutOfRoomError, MarglikError)


@dataclass(frozen=True)
class Ranks:
    """The processes that share an estimate. With one, every method is the identity.

    Every collective starts with a vote. A rank that raises inside :meth:`together` casts one
    last vote on its way out, which meets the others' next vote and makes them raise too.
    """

    device: torch.device
    index: int = 0
    size: int = 1

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks, outside autograd."""
        if self.size == 1:
            return tensor
        total = tensor.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)
        self._check()
        dist.all_reduce(total)
        return total.to(tensor.device)

    def sum_each[K: Hashable](self, tensors: dict[K, Tensor]) -> dict[K, Tensor]:
        """The sum for every key that any rank has."""
        if self.size == 1:
            return tensors
        layouts = self.gather({key: (value.shape, value.dtype) for key, value in tensors.items()})
        union = {key: layout for rank in layouts for key, layout in rank.items()}
        return {
            key: self.sum(tensors.get(key, torch.zeros(shape, dtype=dtype, device=self.device)))
            for key, (shape, dtype) in union.items()
        }

    def gather[T](self, item: T) -> list[T]:
        """Every rank's ``item``, which must pickle."""
        if self.size == 1:
            return [item]
        items: list[Any] = [None] * self.size
        self._check()
        dist.all_gather_object(items, item)
        return items

    def agree[T](self, decision: T) -> T:
        """The first rank's ``decision``, so that rounding cannot send ranks different ways."""
        return self.gather(decision)[0]

    def first_ranks(self, tensor: Tensor) -> Tensor:
        """The first rank's ``tensor``. Unlike devices draw differently from one seed."""
        return self.sum(torch.zeros_like(tensor) if self.index else tensor)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run a block that every rank leaves in the same way: all raise, or none does."""
        try:
            yield
        except Exception as error:
            if self.size > 1 and not hasattr(error, "has_voted"):  # Blocks may be nested.
                error.has_voted = True  # type: ignore[attr-defined]
                self._check(error)
            raise
        self._check()

    def _check(self, failure: Exception | None = None) -> None:
        """Vote, and raise if another rank is worse off than this one."""
        kind = type(failure)
        state = _STATES.index(kind if kind in _STATES else MarglikError)
        if not (verdict := self._vote(state)):
            return
        reports: list[Any] = [None] * self.size
        dist.all_gather_object(reports, (state, repr(failure)))
        if verdict > state:
            error: Any = _STATES[verdict](f"Another rank failed: {max(reports)[1]}")  # type: ignore[call-arg]
            error.has_voted = True
            raise error from failure

    def _vote(self, state: int) -> int:
        if self.size == 1:
            return state
        worst = torch.tensor(state, device=self.device)
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        return int(worst)
