"""The part of a step that leads from the network's input to the likelihood's, for predictions.

A route is made of tensors and plain values, so that a posterior can be saved weights-only.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import get_overridable_functions, resolve_name

from lightning_marglik.errors import SetupError, blamed
from lightning_marglik.reading.losses import LINKS
from lightning_marglik.reading.tape import Operation, Slot, Tape, at, read_by
from lightning_marglik.trees import Tree, tensors_in

Route = dict[str, Any]

_CONSTANTS = {"slice": slice, "...": ..., "size": torch.Size, "device": torch.device}
_WAY_OUT = "Let `forward` return what the loss takes, and say so in `marglik_step`."


def route_to(
    found: Sequence[Slot | None], link: str, tape: Tape, values: Mapping[Slot, Tensor]
) -> Route:
    """From the first module on the way, to what a loss was ``found`` to take."""
    sources = [slot for slot in found if slot]
    if not found or len(sources) < len(found):
        raise SetupError(
            f"The network returns its loss, but not what that was taken of. {_WAY_OUT}"
        )
    if len(sources) == 1:
        sources = [_before_selections(sources[0], tape)]
    entry, *rest = tape.leading_to(sources).operations
    made = {slot for operation in (entry, *rest) for slot in operation.results.values()}
    given = read_by(rest) - made
    constants = {slot: values[slot].detach() for slot in given if slot not in tape.weights}
    rows = {tape.examples, values[sources[0]].shape[0]}
    if not isinstance(entry.function, str) or any(
        t.ndim and (len(t) in rows or not t.is_floating_point()) for t in constants.values()
    ):
        raise SetupError(
            "`training_step` brings in a batch's data at several points, so `predict` cannot tell "
            f"where its input goes. {_WAY_OUT}"
        )
    rest = [_for_any_batch_size(operation, values) for operation in rest]
    # Given no labels, a model that returns its own loss leaves that out.
    kept = [slot for slot in entry.results.values() if slot in values and values[slot].ndim]
    return {
        "entry": entry.function,
        "results": [slot.number for slot in kept],
        "operations": [_plain(operation) for operation in rest],
        "constants": {slot.number: tensor for slot, tensor in constants.items()},
        "weights": {slot.number: tape.weights[slot] for slot in given if slot in tape.weights},
        "sources": [slot.number for slot in sources],
        "link": link,
    }


def _before_selections(slot: Slot, tape: Tape) -> Slot:
    """The output before the step picked its labelled rows with a tensor of the batch."""
    maker = next((each for each in tape.operations if slot in each.results.values()), None)
    is_selection = maker and maker.function is Tensor.__getitem__ and len(maker.inputs) > 1
    return _before_selections(maker.inputs[0], tape) if maker and is_selection else slot


def _for_any_batch_size(operation: Operation, values: Mapping[Slot, Tensor]) -> Operation:
    """``x.view(len(x), -1)`` was taped with a number in it."""
    if getattr(operation.function, "__name__", "") not in ("view", "reshape", "view_as"):
        return operation
    source, result = operation.inputs[0], values[operation.results[0]]
    if values[source].shape[:1] != result.shape[:1]:
        return operation
    arguments = Tree.of(((source, (-1, *result.shape[1:])), {}), lambda _: False)
    return replace(operation, function=Tensor.reshape, arguments=arguments)


def follow(route: Route, model: nn.Module, args: Any, kwargs: Any) -> Tensor:
    """The likelihood's output, if the first module gets these arguments."""
    results = tensors_in(at(model, _checked(route["entry"], model))(*args, **kwargs))
    kept = [tensor for tensor in results if tensor.is_floating_point() and tensor.ndim]
    values = dict(zip(map(Slot, route["results"]), kept, strict=False))
    values |= {
        Slot(n): tensor.to(kept[0].device, copy=True) for n, tensor in route["constants"].items()
    }
    values |= {Slot(n): model.get_parameter(path) for n, path in route["weights"].items()}
    failure = "What `training_step` does after the network failed on this input"
    with blamed((LookupError, RuntimeError), lambda e: SetupError(f"{failure}: {e}. {_WAY_OUT}")):
        for operation in route["operations"]:
            _operation(operation, model).run(model, values)
        output = LINKS[route["link"]](*(values[Slot(n)] for n in route["sources"]))
        if output.numel() > 1 and len(kept[0]) > 1 and len(output) % len(kept[0]):
            raise IndexError(f"it gave {len(output)} rows for {len(kept[0])}")
    return output


def _plain(operation: Operation) -> dict[str, Any]:
    def leaf(value: Any) -> Any:
        if isinstance(value, Slot | torch.dtype):
            return value.number if isinstance(value, Slot) else value
        for name, constant in _CONSTANTS.items():
            if value is constant:
                return name
        raise SetupError(f"`training_step` gives {value!r} to a part of the network. {_WAY_OUT}")

    function = operation.function
    return {
        "module": function if isinstance(function, str) else None,
        "function": None if isinstance(function, str) else resolve_name(function),
        "layout": list(operation.arguments.layout),
        "leaves": [leaf(value) for value in operation.arguments.leaves],
        "results": {index: slot.number for index, slot in operation.results.items()},
        "is_in_place": operation.is_in_place,
    }


def _operation(plain: dict[str, Any], model: nn.Module) -> Operation:
    path = plain["module"]
    leaves = [Slot(x) if isinstance(x, int) else _CONSTANTS.get(x, x) for x in plain["leaves"]]
    return Operation(
        _functions()[plain["function"]] if path is None else _checked(path, model),
        Tree(bytes(plain["layout"]), leaves),
        {index: Slot(number) for index, number in plain["results"].items()},
        plain["is_in_place"],
    )


def _checked(path: str, model: nn.Module) -> str:
    """A saved route may name the model's modules, and nothing else."""
    model.get_submodule(path.removesuffix(".forward"))
    return path


@cache
def _functions() -> dict[str | None, Callable[..., Any]]:
    return {resolve_name(f): f for space in get_overridable_functions().values() for f in space}
