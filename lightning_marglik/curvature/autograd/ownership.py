"""Find out which example each row of an intermediate result belongs to.

Shapes cannot tell: a batch may be folded into time, come second, or be missing, as in a
positional embedding. So it is measured. When example ``n``'s output gradient is multiplied by
``n + 1``, so is the gradient of every row that it owns, and a shared row changes in another way.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_marglik.devices import normal_like


@dataclass(frozen=True)
class Ownership:
    """How to sort rows by example.

    Attributes:
        examples: How many there are.
        interleaved: Rows cycle through the examples, instead of coming one example at a time.
        index: For any other order, each example's row numbers, padded with -1.
        is_general: It is regular and every example confirmed it, so it holds for other batches.
    """

    examples: int
    interleaved: bool = False
    index: Tensor | None = None
    is_general: bool = False

    def sort(self, rows: Tensor) -> Tensor:
        """From ``(rows, ...)`` to ``(examples, rows of each, ...)``, padded with zeros."""
        if self.index is not None:
            return torch.cat([rows, torch.zeros_like(rows[:1])])[self.index]
        if self.interleaved:
            return rows.unflatten(0, (-1, self.examples)).transpose(0, 1)
        return rows.unflatten(0, (self.examples, -1))


def sketch(rows: Tensor) -> Tensor:
    """A few random sums of each row, the same in every call. They scale as the row does."""
    rows = rows.flatten(1)
    return rows @ normal_like((rows.shape[1], 4), rows, seed=1)


def measure(plain: Tensor, numbered: Tensor, examples: int) -> Ownership | None:
    """Compare the rows' sketches without and with the factors. ``None`` if a row is shared."""
    tolerance = torch.finfo(plain.dtype).eps ** 0.5

    def explains(owner: Tensor) -> bool:
        return bool((numbered / (owner[:, None] + 1) - plain).norm() <= tolerance * plain.norm())

    row = torch.arange(len(plain), device=plain.device)
    live = plain.any(1)
    if len(plain) % examples == 0 and len(plain):
        for interleaved, owner in (False, row // (len(plain) // examples)), (True, row % examples):
            if explains(owner):
                return Ownership(
                    examples, interleaved, is_general=len(owner[live].unique()) == examples
                )
    ratio = (numbered * plain).sum(1) / plain.square().sum(1)
    owner = ratio.nan_to_num(1).round().clamp(1, examples).long() - 1
    if not (explains(owner) and live.any()):
        return None
    counts = owner[live].bincount(minlength=examples).tolist()
    by_example = row[live][owner[live].argsort(stable=True)].split(counts)
    index = torch.nn.utils.rnn.pad_sequence(list(by_example), batch_first=True, padding_value=-1)
    return Ownership(examples, index=index)
