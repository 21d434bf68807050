"""Read autograd's record of a forward pass.

The graph shows every use of a weight, whatever code made it, and in-place operations cannot
spoil it. Module hooks offer neither.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from lightning_marglik.errors import SetupError

Consumer = tuple[Node, int, int]
"""An operation, the input at which it takes a result, and which of its producer's results."""


class Saved:
    """What an operation saved for its backward pass, as attributes: ``input``, ``stride``...

    It is read at once, because activation checkpointing allows no reading inside a backward pass.
    """

    def __init__(self, node: Node) -> None:
        for name in _saved_names(type(node)):
            setattr(self, name.removeprefix("_saved_"), getattr(node, name))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_saved_")]


class Graph:
    """The operations that ``outputs`` depend on, and who consumes each one's results."""

    def __init__(self, outputs: Iterable[Tensor]) -> None:
        pending = [get_gradient_edge(output).node for output in outputs if output.requires_grad]
        self.consumers: dict[Node, list[Consumer]] = {node: [] for node in pending}
        while pending:
            node = pending.pop()
            for slot, (producer, result) in enumerate(node.next_functions):
                if producer is not None:
                    if producer not in self.consumers:
                        pending.append(producer)
                    self.consumers.setdefault(producer, []).append((node, slot, result))
        self._leaves = {
            node.variable: uses
            for node, uses in self.consumers.items()
            if hasattr(node, "variable")
        }
        if any(node.name() == "CheckpointFunctionBackward" for node in self.consumers):
            raise SetupError(
                "Reentrant activation checkpointing hides weights from autograd. "
                "Pass `use_reentrant=False` to `checkpoint`."
            )

    def __contains__(self, leaf: Tensor) -> bool:
        return leaf in self._leaves

    def uses(self, leaf: Tensor) -> list[Consumer]:
        """The operations that take ``leaf`` directly."""
        return self._leaves.get(leaf, [])

    def saved_bytes(self) -> int:
        """The memory that the operations hold for their backward passes, weights aside."""
        values = [value for node in self.consumers for value in vars(Saved(node)).values()]
        weights = {leaf.untyped_storage().data_ptr() for leaf in self._leaves}
        storages = [
            v.untyped_storage() for v in values if isinstance(v, Tensor) and not v.is_sparse
        ]
        return sum(
            {s.data_ptr(): s.nbytes() for s in storages if s.data_ptr() not in weights}.values()
        )

    def distances(self) -> dict[Node, int]:
        """The longest path from each operation to an output."""
        waiting = {node: len(consumers) for node, consumers in self.consumers.items()}
        ready = [node for node, count in waiting.items() if count == 0]
        distance: dict[Node, int] = defaultdict(int)
        while ready:
            node = ready.pop()
            for producer, _ in node.next_functions:
                if producer is not None:
                    distance[producer] = max(distance[producer], distance[node] + 1)
                    waiting[producer] -= 1
                    if waiting[producer] == 0:
                        ready.append(producer)
        return distance
