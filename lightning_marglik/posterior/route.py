"""Follow the route that a posterior of format 2 may hold, from its input to its outputs.

It is the part of a training step between the network and the loss, in tensors and plain values.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import get_overridable_functions, resolve_name

from lightning_marglik.reading.losses import LINKS
from lightning_marglik.reading.modes import Modes
from lightning_marglik.reading.tape import Operation, Slot, at
from lightning_marglik.trees import Tree, tensors_in

Route = dict[str, Any]

_CONSTANTS = {"slice": slice, "...": ..., "size": torch.Size, "device": torch.device}


def follow(route: Route, model: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
    """The likelihood's output, if the first module gets these arguments."""
    results = tensors_in(at(model, _checked(route["entry"], model))(*args, **kwargs))
    kept = [tensor for tensor in results if tensor.is_floating_point() and tensor.ndim]
    values = dict(zip(map(Slot, route["results"]), kept, strict=False))
    values |= {Slot(n): x.to(kept[0].device, copy=True) for n, x in route["constants"].items()}
    values |= {Slot(n): model.get_parameter(path) for n, path in route["weights"].items()}
    for plain in route["operations"]:
        path = plain["module"]
        leaves = [Slot(x) if isinstance(x, int) else _CONSTANTS.get(x, x) for x in plain["leaves"]]
        Operation(
            _functions()[plain["function"]] if path is None else _checked(path, model),
            Tree(bytes(plain["layout"]), leaves),
            {index: Slot(number) for index, number in plain["results"].items()},
            plain["is_in_place"],
        ).run(model, values, Modes())
    return LINKS[route["link"]](*(values[Slot(n)] for n in route["sources"]))


def _checked(path: str, model: nn.Module) -> str:
    """A saved route may name the model's modules, and nothing else."""
    model.get_submodule(path.removesuffix(".forward"))
    return path


@cache
def _functions() -> dict[str | None, Any]:
    return {resolve_name(f): f for space in get_overridable_functions().values() for f in space}
