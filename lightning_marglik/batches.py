"""Find the inputs and the target in a batch, for a module whose step is not read."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_marglik.errors import SetupError, blamed
from lightning_marglik.reading.tape import OWN_STEP
from lightning_marglik.trees import Tree

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_INPUT_KEYS = ("x", "inputs", "input", "images", "image", "features", "pixel_values")


def output_and_target(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    """Run ``model`` on the inputs in ``batch``."""
    network = network_of(model)
    forward = getattr(network, "_orig_mod", network).forward
    parameters = list(inspect.signature(forward).parameters.values())
    if isinstance(batch, Mapping):
        args, kwargs, target = _split_mapping(batch, parameters)
    elif isinstance(batch, Sequence) and len(batch) > 1:
        args, kwargs, target = _split_sequence(batch, parameters)
    else:
        raise SetupError(f"Found no target in a batch of type {type(batch).__name__}. {OWN_STEP}")
    failure = f"{type(network).__name__} failed on the batch's inputs"
    with blamed(
        (TypeError, ValueError, RuntimeError),
        lambda error: SetupError(
            f"{failure}: {error}\nDoes `training_step` prepare them first? {OWN_STEP}"
        ),
    ):
        return network(*args, **kwargs), target


def logits_of(output: Any) -> Tensor:
    """The tensor in a network's output, which may be a Hugging Face output or a dict."""
    logits = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    )
    if not isinstance(logits, Tensor):
        raise SetupError(f"Found no tensor or `logits` in a {type(output).__name__}. {OWN_STEP}")
    return logits


def transferred(batch: Any, model: nn.Module, device: torch.device) -> Any:
    """Pass a batch through the transfer hooks, as training did. A DataModule's come first."""
    holders = getattr(getattr(model, "_trainer", None), "datamodule", None), model
    hooks = {
        "on_before_batch_transfer": (),
        "transfer_batch_to_device": (device,),
        "on_after_batch_transfer": (),
    }
    for name, arguments in hooks.items():
        having = [holder for holder in holders if hasattr(holder, name)]
        overriding = [h for h in having if getattr(h, name).__qualname__ != f"DataHooks.{name}"]
        for holder in (overriding or having)[:1]:
            batch = getattr(holder, name)(batch, *arguments, 0)
    return batch


def batches_of(data: Any) -> Iterator[Any]:
    """Of a loader, or of several. Shorter ones start again, as in a Trainer."""
    if hasattr(data, "iterables"):  # Lightning's `CombinedLoader` adds two indices.
        yield from (batch for batch, *_ in data)
        return
    tree = (
        Tree.of(data, opens=lambda part: isinstance(part, dict | tuple))
        if _has_loaders(data)
        else None
    )
    if not tree:
        yield from data
        return
    streams = [chain.from_iterable(repeat(loader)) for loader in tree.leaves]
    for _ in range(max(map(len, tree.leaves))):
        yield Tree(tree.layout, [*map(next, streams)]).build()


def _has_loaders(data: Any) -> bool:
    parts = (
        data.values() if isinstance(data, dict) else data if isinstance(data, list | tuple) else ()
    )
    return any(isinstance(part, DataLoader) for part in parts)


def has_forward(model: nn.Module) -> bool:
    """Whether it has one of its own."""
    owner: Any = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
    # DDP leaves the class's own on the instance.
    is_replaced = getattr(inspect.unwrap(model.forward), "__func__", None) is not owner.forward
    is_stub = owner is nn.Module or owner.__module__.endswith(".core.module")  # LightningModule
    return is_replaced or not is_stub


def network_of(model: nn.Module) -> nn.Module:
    """The module itself or, if it has no ``forward``, its only child with weights."""
    if has_forward(model):
        return model
    children = {name: child for name, child in model.named_children() if list(child.parameters())}
    if len(children) != 1:
        raise SetupError(
            f"{type(model).__name__} has no `forward`, and its weights are in {list(children)}. "
            + OWN_STEP
        )
    return network_of(*children.values())


def _split_sequence(
    batch: Sequence[Any], parameters: list[inspect.Parameter]
) -> tuple[Sequence[Any], dict[str, Any], Any]:
    """Inputs come first, then the target, then anything else."""
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = max(1, sum(p.default is p.empty for p in positional))
    if len(batch) == 2 and isinstance(batch[0], Mapping) and len(positional) != 1:
        return (), _accepted(batch[0], parameters), batch[1]
    if len(batch) == 2 and required > 1 and isinstance(batch[0], Sequence):
        return batch[0], {}, batch[1]
    if len(batch) <= required or (len(batch) > required + 1 and len(positional) > required):
        raise SetupError(
            f"Cannot tell which of a batch's {len(batch)} items is the target, with "
            f"`forward({', '.join(map(str, parameters))})`. {OWN_STEP}"
        )
    return batch[:required], {}, batch[required]


def _split_mapping(
    batch: Mapping[str, Any], parameters: list[inspect.Parameter]
) -> tuple[Sequence[Any], dict[str, Any], Any]:
    """The target has a usual name, and the inputs are the keys that ``forward`` names."""
    targets = [key for key in _TARGET_KEYS if key in batch]
    if len(targets) == 1:
        rest = {key: value for key, value in batch.items() if key not in targets}
        if [p.name for p in parameters] == ["batch"]:
            return (batch,), {}, batch[targets[0]]
        first = parameters[0] if parameters else None
        lacks_first = first and first.kind is not first.VAR_KEYWORD and first.name not in rest
        if (named := _accepted(rest, parameters)) and not (lacks_first and len(rest) == 1):
            return (), named, batch[targets[0]]
        inputs = [key for key in _INPUT_KEYS if key in rest] or list(rest)
        if len(inputs) == 1:
            return (rest[inputs[0]],), {}, batch[targets[0]]
    raise SetupError(f"Cannot tell inputs from targets among the keys {list(batch)}. {OWN_STEP}")


def _accepted(inputs: Mapping[str, Any], parameters: list[inspect.Parameter]) -> dict[str, Any]:
    named = {p.name: inputs[p.name] for p in parameters if p.name in inputs}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return dict(inputs) if takes_any else named
