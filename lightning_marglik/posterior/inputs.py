"""From the inputs that a user gives ``predict`` to what the model returns for them."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_marglik.batches import logits_of, network_of
from lightning_marglik.errors import SetupError, blamed
from lightning_marglik.reading.losses import LINKS
from lightning_marglik.reading.modes import Calm
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.trees import occurrences

Forward = Callable[..., Any]
"""``forward(model, *inputs)``, in the place of the model's own."""


def results_of(model: nn.Module, forward: Forward | None, /, *args: Any, **kwargs: Any) -> Any:
    """What ``forward``, or else the model, returns for these arguments."""
    with Calm():
        return (partial(forward, model) if forward else network_of(model))(*args, **kwargs)


def outputs_in(results: Any) -> list[Tensor]:
    """The tensors that could be outputs. Given labels, a model may also return its loss."""
    tensors = occurrences(results)
    return [x for x in tensors if x.is_floating_point() and (x.ndim or len(tensors) == 1)]


def picked(results: Any, target: Mapping[str, Any]) -> Tensor:
    """The outputs that a posterior is about, as its likelihood takes them."""
    if "picks" not in target:
        return logits_of(results)
    tensors = outputs_in(results)
    return LINKS[target["link"]](*(tensors[index] for index in target["picks"]))


def unpacked(call: Callable[..., Tensor], x: Any) -> Tensor:
    """A tuple is first taken for several arguments, a dict for keywords, and a list for one."""
    if not isinstance(x, list | tuple | Mapping):
        return call(x)
    ways = [lambda: call(**x) if isinstance(x, Mapping) else call(*x), lambda: call(x)]
    first, second = ways if type(x) is tuple or isinstance(x, Mapping) else ways[::-1]
    with suppress(TypeError, AttributeError, KeyError):
        return first()
    advice = "Give `predict` just what `forward` takes, without the targets"
    with blamed((TypeError, AttributeError), lambda error: SetupError(f"{advice}: {error}")):
        return second()


def in_pieces(
    run: Callable[[Snapshot], Tensor], batch: Snapshot, at_once: float, ndim: int
) -> Iterator[tuple[Tensor, Snapshot]]:
    """The outputs with their graphs, for about ``at_once`` examples at a time, and their inputs.

    A batch is cut only if that changes nothing. ``ndim`` is that of training's outputs.
    """
    count = max(1, math.ceil((batch.examples or 0) / at_once))
    # The pieces are nearly equal: a lone last example would lose its dimension to `squeeze()`.
    for piece in batch.pieces(count if count == 1 or _can_be_cut(run, batch, count) else 1):
        with torch.enable_grad():
            output = run(piece)
            is_squeezed = piece.examples == 1 and output.ndim < ndim
            output = torch.atleast_1d(output[None] if is_squeezed else output)
        yield output, piece


def _can_be_cut(run: Callable[[Snapshot], Tensor], batch: Snapshot, count: int) -> bool:
    """Whether two pieces give apart what they give together."""
    both = batch.pieces(math.ceil(count / 2))[0]
    with suppress(SetupError), blamed(Exception, SetupError):
        together, apart = run(both), torch.cat([run(x) for x in both.pieces(2)])
        tolerance = 1e-5 * together.nan_to_num(0, 0, 0).abs().median().item()
        return apart.shape == together.shape and apart.allclose(together, 1e-5, 10 * tolerance)
    return False
