"""Record a backward pass with the quick forward derivatives of ``tangents``."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_marglik.curvature.autograd.graph import Graph, Saved, read_saved
from lightning_marglik.curvature.autograd.operations import operation

Changes = Sequence[Tensor | None]
"""How an operation's input, weight and bias change. ``None`` is no change."""


@contextmanager
def quick_tangents(output: Tensor) -> Iterator[None]:
    """A backward pass from ``output`` that is recorded in this block gets the quick rules."""
    nodes = [node for node in Graph([output]).consumers if operation(node).tangent]
    with ExitStack() as hooks:
        for node, saved in read_saved(nodes).items():
            # BatchNorm on the batch's own statistics, and mixed precision, are left to torch.
            is_mixed = saved.weight is not None and saved.weight.dtype != saved.input.dtype
            if not (getattr(saved, "training", False) or is_mixed):
                hook = partial(_rerecord, operation(node).tangent, saved)
                hooks.enter_context(node.register_hook(hook))
        yield


def _rerecord(rule: Any, saved: Saved, gradients: Changes, deltas: Changes) -> Changes | None:
    if deltas[0] is None:
        return None
    return _Transposed.apply(deltas[0], partial(rule, saved), gradients)


class _Transposed(torch.autograd.Function):
    """Gradients that are already known, as a linear function of the output's gradient."""

    @staticmethod
    def forward(ctx: Any, delta: Tensor, tangent: Any, gradients: Changes) -> Changes:
        ctx.tangent = tangent
        ctx.set_materialize_grads(False)
        return tuple(None if gradient is None else gradient.detach() for gradient in gradients)

    @staticmethod
    def backward(ctx: Any, *changes: Tensor | None) -> Changes:
        moves = any(change is not None for change in changes)
        return ctx.tangent(*changes) if moves else None, None, None
