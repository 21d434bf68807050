"""Keep a batch on the host, and give it back to a model any number of times."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lightning_marglik.devices import wait_for
from lightning_marglik.trees import Tree, is_container


@dataclass(frozen=True)
class Snapshot:
    """A batch that nothing can change.

    Attributes:
        tree: Its parts.
        examples: The first dimension of its tensors, if they agree on it.
        on_host: For each tensor, whether the model takes it on the CPU, as it does lengths.
        real: If its last examples only even out the ranks, how many come before them.
        keeps_graph: Whether outputs can be differentiated in the tensors that it was made of.
    """

    tree: Tree
    examples: int | None
    on_host: Sequence[bool]
    real: int | None = None
    keeps_graph: bool = False

    @classmethod
    def of(cls, batch: Any, *, copy: bool = True, waits: bool = False) -> "Snapshot":
        """Of a batch as the model takes it. Each tensor will go back to where it was.

        Unless it ``waits``, the copies are in pinned memory, and :meth:`restored` waits for them.
        """
        tree = Tree.of(batch)
        on_host = [tensor.is_cpu for tensor in tree.tensors]
        copies = tree.map(lambda t: t.detach().to("cpu", non_blocking=not waits, copy=copy))
        return cls(copies, examples_in(tree), on_host)

    @classmethod
    def around(cls, batch: Any) -> "Snapshot":
        """Of a loader's batch, with no copy. Its tensors will go to the model's device."""
        if isinstance(batch, Snapshot):
            return batch
        tree = Tree.of(batch)
        parts = Tree.of(batch, lambda x: is_container(x) and not isinstance(x, PackedSequence))
        sizes = {part.batch_sizes for part in parts.leaves if isinstance(part, PackedSequence)}
        return cls(tree, examples_in(tree), [tensor in sizes for tensor in tree.tensors])

    @property
    def counted(self) -> int | None:
        """How many examples it adds to a sample, if that is known."""
        return self.examples if self.real is None else self.real

    @property
    def size(self) -> int:
        """How many numbers it holds."""
        return sum(tensor.numel() for tensor in self.tree.tensors)

    def restored(self, model: nn.Module) -> Any:
        """A copy of the batch, which the model may change, on its device and in its precision."""
        weight = next(model.parameters())
        on_host = iter(self.on_host)
        wait_for(weight.device)

        def copy(tensor: Tensor) -> Tensor:
            device = torch.device("cpu") if next(on_host) else weight.device
            dtype = weight.dtype if tensor.is_floating_point() else tensor.dtype
            return (tensor if self.keeps_graph else tensor.detach()).to(device, dtype, copy=True)

        return self.tree.map(copy).build()

    def pieces(self, count: int) -> list["Snapshot"]:
        """The same examples in up to ``count`` batches. Flattened tokens go with theirs."""
        if not self.examples or count == 1:
            return [self]
        examples = self.examples

        def part(rows: Tensor, tensor: Tensor) -> Tensor:
            each, rest = divmod(len(tensor), examples) if tensor.ndim else (0, 1)
            return tensor if rest else tensor[rows[0] * each : (rows[-1] + 1) * each]

        kept = torch.arange(self.counted or 0).tensor_split(count)
        return [
            replace(self, tree=self.tree.map(partial(part, rows)), examples=len(rows), real=None)
            for rows in kept
            if len(rows)
        ]

    def cut(self, real: int) -> "Snapshot":
        """The same batch, of which only the first ``real`` examples count."""
        return replace(self, real=real)


def examples_in(tree: Tree) -> int | None:
    """The first dimension of a batch's tensors, if they agree on it."""
    sizes = {tensor.shape[0] for tensor in tree.tensors if tensor.ndim}
    return sizes.pop() if len(sizes) == 1 else None
