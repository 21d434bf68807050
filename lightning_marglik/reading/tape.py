"""What one training step computed, in a form that can be run again without the step."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_marglik.errors import UnreadableError, blamed
from lightning_marglik.likelihoods.base import at_least_float32
from lightning_marglik.reading.attributes import Attributes
from lightning_marglik.reading.modes import Modes
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.trees import Tree, occurrences

OWN_STEP = "Define `marglik_step(self, batch)` to return `(output, target)`; pass `likelihood=`."


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor."""

    number: int


class Origin(NamedTuple):
    """One of several training loaders: its size, and how many of its examples a batch holds."""

    n_data: int
    examples: int | None


@dataclass(frozen=True, eq=False)
class Operation:
    """One call that the step made itself.

    Attributes:
        function: A torch function, or the path from the model to a module or to its ``forward``.
        arguments: Its positional and keyword arguments, with slots for tensors.
        results: The slots that it fills, by their places among the tensors that it returns.
        is_in_place: Whether its result is its first argument.
        attributes: A module's, at the time of the call.
        assigned: The slots that the step had assigned to some of those.
        device: The default device, if the step had set one.
    """

    function: Callable[..., Any] | str
    arguments: Tree
    results: dict[int, Slot]
    is_in_place: bool = False
    attributes: Attributes | None = None
    assigned: Sequence[Slot] = ()
    device: torch.device | None = None

    @property
    def inputs(self) -> list[Slot]:
        """The slots that it reads."""
        return [*(x for x in self.arguments.leaves if isinstance(x, Slot)), *self.assigned]

    def run(self, model: nn.Module, values: dict[Slot, Tensor], modes: Modes) -> None:
        """Add its results to ``values``."""
        args, kwargs = self.arguments.map(values.__getitem__, Slot).build()
        function = at(model, self.function) if isinstance(self.function, str) else self.function
        if self.attributes:
            self.attributes.restore(modes, values)
        with self.device or nullcontext():
            result = function(*args, **kwargs)
        tensors = occurrences(args[0] if self.is_in_place else result)
        if not isinstance(self.function, str):  # A cast to half precision, under autocast.
            tensors = [at_least_float32(t) if t.is_floating_point() else t for t in tensors]
        values.update({slot: tensors[i] for i, slot in self.results.items() if i < len(tensors)})


@dataclass(frozen=True, kw_only=True)
class Tape(Snapshot):
    """The calls that led from the model's weights to a step's loss.

    A module's call is one operation, so running the tape again follows the module's present
    weights. Everything else is kept as the step made it: standardised or mixed inputs, targets,
    masks. Those constants are the snapshot, a dict by slot.

    Attributes:
        operations: In their order.
        weights: The paths of the parameters that the step used outside any module.
        differentiable: Constants that required a gradient, as the input of a gradient penalty does.
        untraced: Those of them that came from the weights, by no recorded call.
        loss: What was backpropagated.
        origins: With several loaders, the largest that each tensor comes from.
        drawn: If the step drew random numbers, and then gave the network other rows than the
            batch's, how many.
    """

    operations: list[Operation]
    weights: Mapping[Slot, str] = field(default_factory=dict)
    differentiable: Collection[Slot] = ()
    untraced: Collection[Slot] = ()
    loss: Slot
    origins: Mapping[Slot, Origin] = field(default_factory=dict)
    drawn: int | None = None

    def run(self, model: nn.Module, modes: Modes) -> dict[Slot, Tensor]:
        """Every tensor of the step, from the model as it is now."""
        values = self.inputs(model)
        with repeating():
            for operation in self.operations:
                operation.run(model, values, modes)
            values[self.loss]
        return values

    def inputs(self, model: nn.Module) -> dict[Slot, Tensor]:
        """The tensors that no operation makes."""
        values = self.restored(model, torch.float32)
        values |= {slot: values[slot].requires_grad_().clone() for slot in self.differentiable}
        return values | {slot: at(model, path) for slot, path in self.weights.items()}

    def draws(self, outputs: Sequence[Tensor], target: Tensor) -> bool:
        """Whether a loss is of rows that the step drew, given its output in each of its shapes."""
        is_of_batch = any(output.shape[:1] == (self.examples,) for output in outputs)
        has_all_targets = any(shape.numel() == target.numel() for shape in self.shapes)
        return bool(self.drawn) and not (is_of_batch or has_all_targets)

    def makers(self) -> dict[Slot, Hashable]:
        """For each tensor, the module's output or the weight that it comes from most directly."""
        makers: dict[Slot, Hashable] = dict(self.weights)
        for operation in self.operations:
            known = [makers[slot] for slot in operation.inputs if slot in makers]
            for index, slot in operation.results.items():
                if isinstance(operation.function, str):
                    makers[slot] = operation.function.removesuffix(".forward"), index
                elif known:
                    makers[slot] = known[0]
        return makers

    def leading_to(self, slots: Collection[Slot]) -> "Tape":
        """Only what ``slots`` depend on. A change in place may reach them through a view."""
        needed = set(slots)
        kept: list[Operation] = []
        for operation in reversed(self.operations):
            if needed.intersection(operation.results.values()) or (operation.is_in_place and kept):
                kept.append(operation)
                needed.update(operation.inputs)
        return replace(self, operations=kept[::-1])


@contextmanager
def repeating() -> Iterator[None]:
    """Explain the errors of a block that runs a tape's operations."""

    def explain(error: Exception) -> UnreadableError:
        cause = "an output is missing" if isinstance(error, KeyError) else error
        return UnreadableError(f"The step's calls cannot be repeated: {cause}. {OWN_STEP}")

    with blamed((LookupError, TypeError, RuntimeError), explain):
        yield


def read_by(operations: Sequence[Operation]) -> set[Slot]:
    """The slots that any of them reads."""
    return {slot for operation in operations for slot in operation.inputs}


def at(model: nn.Module, path: str) -> Any:
    """The attribute at a dotted path, which is empty for the model itself."""
    return reduce(getattr, filter(None, path.split(".")), model)
