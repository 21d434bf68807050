"""Read autograd's record of a forward pass.

The graph shows every use of a weight, whatever code made it, and in-place operations cannot
spoil it. Module hooks offer neither.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from lightning_marglik.errors import SetupError

Consumer = tuple[Node, int, int]
"""An operation, the input at which it takes a result, and which of its producer's results."""


class Saved:
    """What ``node`` saved for its backward pass, as attributes: ``input``, ``stride``..."""

    def __init__(self, node: Any) -> None:
        self.node = node
        for name in _saved_names(node.__class__):
            setattr(self, name.removeprefix("_saved_"), getattr(node, name))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def read_saved(nodes: Iterable[Node]) -> dict[Node, Saved]:
    """Read inside a backward pass of its own, for the sake of activation checkpointing.

    That reruns a block for every read outside a pass. In a pass it reruns it once, but allows
    only one read of each tensor, which a real pass needs for itself.
    """
    found: dict[Node, Saved] = {}
    trigger = torch.zeros((), requires_grad=True)
    trigger.register_hook(lambda _: found.update({n: Saved(n) for n in dict.fromkeys(nodes)}))
    trigger.backward()
    return found


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_saved_")]


class Graph:
    """The operations that ``outputs`` or ``nodes`` depend on, and who takes each one's results."""

    def __init__(self, outputs: Iterable[Tensor], nodes: Iterable[Node] = ()) -> None:
        pending = [get_gradient_edge(output).node for output in outputs if output.requires_grad]
        pending += nodes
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

    def saved_tensors(self) -> list[Tensor]:
        """What the operations hold for their backward passes."""
        values = (v for saved in read_saved(self.consumers).values() for v in vars(saved).values())
        return [value for value in values if isinstance(value, Tensor)]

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


def downstream_of(nodes: Collection[Node]) -> set[Node]:
    """Those of ``nodes`` that depend on another of them."""
    graph = Graph([], nodes)
    pending = list(nodes)
    reached: set[Node] = set()
    while pending:
        further = {node for node, _, _ in graph.consumers[pending.pop()]} - reached
        reached |= further
        pending += further
    return reached & set(nodes)


def result_shapes(node: Any) -> list[tuple[int, ...]]:
    """The shape of each of an operation's results."""
    return [tuple(result.shape) for result in node._input_metadata]


def version_of(tensor: Tensor) -> int:
    """A count that rises whenever ``tensor`` is changed in place."""
    return tensor._version


def storages(tensors: Iterable[Tensor]) -> dict[int, int]:
    """The bytes behind the dense ones of ``tensors``, by address. Views count once."""
    dense = (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)
    return {storage.data_ptr(): storage.nbytes() for storage in dense}
