"""What one training step computed, in a form that can be run again without the step."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from torch import Tensor, nn

from lightning_marglik.errors import UnreadableError, blamed
from lightning_marglik.likelihoods.base import at_least_float32
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.trees import Tree, tensors_in

OWN_STEP = "Define `marglik_step(self, batch)` on the module, and return `(output, target)`."


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor."""

    number: int


@dataclass(frozen=True)
class Operation:
    """One call that the step made itself.

    Attributes:
        function: A torch function, or the path from the model to a module or to its ``forward``.
        arguments: Its positional and keyword arguments, with slots for tensors.
        results: The slots that it fills, by their places among the tensors that it returns.
        is_in_place: Whether its result is its first argument.
    """

    function: Callable[..., Any] | str
    arguments: Tree
    results: dict[int, Slot]
    is_in_place: bool = False

    @property
    def inputs(self) -> list[Slot]:
        """The slots that it reads."""
        return [leaf for leaf in self.arguments.leaves if isinstance(leaf, Slot)]

    def run(self, model: nn.Module, values: dict[Slot, Tensor]) -> None:
        """Add its results to ``values``."""
        args, kwargs = self.arguments.map(values.__getitem__, Slot).build()
        function = at(model, self.function) if isinstance(self.function, str) else self.function
        result = function(*args, **kwargs)
        tensors = tensors_in(args[0] if self.is_in_place else result)
        if not isinstance(self.function, str):  # A cast to half precision, under autocast.
            tensors = [at_least_float32(t) if t.is_floating_point() else t for t in tensors]
        values.update({slot: tensors[i] for i, slot in self.results.items() if i < len(tensors)})


@dataclass(frozen=True, kw_only=True)
class Tape(Snapshot):
    """The calls that led from the model's weights to a step's loss.

    A module's call is one operation, so running the tape again follows the module's present mode
    and weights. Everything else is kept as the step made it: standardised or mixed inputs, targets,
    masks. Those constants are the snapshot, a dict by slot.

    Attributes:
        operations: In their order.
        weights: The paths of the parameters that the step used outside any module.
        differentiable: Constants that required a gradient, as the input of a gradient penalty does.
        untraced: Those of them that came from the weights, by no recorded call.
        loss: What was backpropagated.
    """

    operations: list[Operation]
    weights: Mapping[Slot, str] = field(default_factory=dict)
    differentiable: Collection[Slot] = ()
    untraced: Collection[Slot] = ()
    loss: Slot

    def run(self, model: nn.Module) -> dict[Slot, Tensor]:
        """Every tensor of the step, from the model as it is now."""
        values = self.inputs(model)
        with blamed((LookupError, TypeError, RuntimeError), _cannot_repeat):
            for operation in self.operations:
                operation.run(model, values)
            values[self.loss]
        return values

    def inputs(self, model: nn.Module) -> dict[Slot, Tensor]:
        """The tensors that no operation makes."""
        values = self.restored(model)
        values |= {slot: values[slot].requires_grad_().clone() for slot in self.differentiable}
        return values | {slot: at(model, path) for slot, path in self.weights.items()}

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


def _cannot_repeat(error: Exception) -> UnreadableError:
    cause = "an output is missing" if isinstance(error, KeyError) else error
    return UnreadableError(f"The step cannot be repeated in eval mode: {cause}. {OWN_STEP}")


def read_by(operations: Sequence[Operation]) -> set[Slot]:
    """The slots that any of them reads."""
    return {slot for operation in operations for slot in operation.inputs}


def at(model: nn.Module, path: str) -> Any:
    """The attribute at a dotted path, which is empty for the model itself."""
    return reduce(getattr, filter(None, path.split(".")), model)
