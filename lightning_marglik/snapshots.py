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
        examples: How many it holds, if that is known. By default its tensors' first dimension.
        on_host: For each tensor, whether the model takes it on the CPU, as it does lengths.
        real: If its last examples only even out the ranks, how many come before them.
        keeps_graph: Whether outputs can be differentiated in the tensors that it was made of.
        shapes: Of the tensors of the batch that it stands for.
        is_raw: Whether training has not seen it, so that it may be in too high a precision.
        is_time_major: Whether its examples are along the second dimension.
    """

    tree: Tree
    examples: int | None
    on_host: Sequence[bool]
    real: int | None = None
    keeps_graph: bool = False
    shapes: Sequence[torch.Size] = ()
    is_raw: bool = False
    is_time_major: bool = False

    @classmethod
    def of(cls, batch: Any, *, copy: bool = True, waits: bool = False) -> "Snapshot":
        """Of a batch as the model takes it. Each tensor will go back to where it was.

        Unless it ``waits``, the copies are in pinned memory, and :meth:`restored` waits for them.
        """
        tree = Tree.of(batch)
        on_host = [tensor.is_cpu for tensor in tree.tensors]
        copies = tree.map(lambda t: t.detach().to("cpu", non_blocking=not waits, copy=copy))
        return cls(copies, examples_in(shapes := shapes_in(tree)), on_host, shapes=shapes)

    @classmethod
    def around(cls, batch: Any) -> "Snapshot":
        """Of a loader's batch, with no copy. Its tensors will go to the model's device."""
        if isinstance(batch, Snapshot):
            return batch
        tree = Tree.of(batch)
        parts = Tree.of(batch, lambda x: is_container(x) and not isinstance(x, PackedSequence))
        sizes = {part.batch_sizes for part in parts.leaves if isinstance(part, PackedSequence)}
        on_host = [tensor in sizes for tensor in tree.tensors]
        # A worker's tensors are in shared memory, and each holds a file open.
        own = tree.map(lambda tensor: tensor.clone() if _is_from_a_worker(tensor) else tensor)
        return cls(own, examples_in(shapes := shapes_in(tree)), on_host, shapes=shapes, is_raw=True)

    @property
    def counted(self) -> int | None:
        """How many examples it adds to a sample, if that is known."""
        return self.examples if self.real is None else self.real

    @property
    def size(self) -> int:
        """How many numbers it holds."""
        return sum(tensor.numel() for tensor in self.tree.tensors)

    def restored(self, model: nn.Module, least: torch.dtype | None = None) -> Any:
        """A copy that the model may change, on its device, in its precision or the ``least``."""
        weight = next(model.parameters())
        on_host = iter(self.on_host)
        wait_for(weight.device)

        def copy(tensor: Tensor) -> Tensor:
            device = torch.device("cpu") if next(on_host) else weight.device
            dtype = tensor.dtype
            if tensor.is_floating_point():
                wide = torch.promote_types(dtype, least or weight.dtype)
                dtype = weight.dtype if self.is_raw else wide
            return (tensor if self.keeps_graph else tensor.detach()).to(device, dtype, copy=True)

        return self.tree.map(copy).build()

    def pieces(self, count: int) -> list["Snapshot"]:
        """The same examples in up to ``count`` batches. Flattened tokens go with theirs."""
        if not self.examples or count == 1:
            return [self]
        examples = self.examples

        def part(rows: Tensor, tensor: Tensor) -> Tensor:
            if self.is_time_major and tensor.shape[1:2] == (examples,):
                return tensor[:, rows[0] : rows[-1] + 1]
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


def _is_from_a_worker(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and tensor.is_shared()


def shapes_in(tree: Tree) -> list[torch.Size]:
    """Of a batch's tensors, but for its scalars and those that are ragged."""
    return [tensor.shape for tensor in tree.tensors if tensor.ndim and not tensor.is_nested]


def examples_in(shapes: Sequence[torch.Size], dim: int = 0) -> int | None:
    """The size of that dimension, if they agree on it. A vector's only one counts as any."""
    sizes = {shape[min(dim, len(shape) - 1)] for shape in shapes}
    return sizes.pop() if len(sizes) == 1 else None
