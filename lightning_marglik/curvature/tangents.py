"""Quick forward derivatives for the operations whose second derivative is slow.

``J v`` is found as the backward pass of ``Jᵀ u``, which serves any operation. For a convolution
or a normalisation, that pass also works out terms that ``J v`` never uses, and they cost more
than the rest. So their backward passes are recorded with the rules below in place of torch's.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_marglik.curvature.graph import Graph, Saved, read_saved
from lightning_marglik.curvature.rules import batch_norm_epsilon

Changes = Sequence[Tensor | None]
"""How an operation's input, weight and bias change. ``None`` is no change."""


@contextmanager
def quick_tangents(output: Tensor) -> Iterator[None]:
    """A backward pass from ``output`` that is recorded in this block gets the quick rules."""
    nodes = [node for node in Graph([output]).consumers if node.name() in _RULES]
    with ExitStack() as hooks:
        for node, saved in read_saved(nodes).items():
            # BatchNorm on the batch's own statistics, and mixed precision, are left to torch.
            is_mixed = saved.weight is not None and saved.weight.dtype != saved.input.dtype
            if not (getattr(saved, "training", False) or is_mixed):
                hook = partial(_rerecord, _RULES[node.name()], saved)
                hooks.enter_context(node.register_hook(hook))
        yield


def _convolution(saved: Saved, x: Tensor | None, weight: Tensor | None, bias: Any = None) -> Tensor:
    geometry = saved.stride, saved.padding, saved.dilation, saved.transposed, saved.output_padding
    parts = [] if x is None else [torch.convolution(x, saved.weight, None, *geometry, saved.groups)]
    if weight is not None or bias is not None:
        weight = torch.zeros_like(saved.weight) if weight is None else weight
        parts.append(torch.convolution(saved.input, weight, bias, *geometry, saved.groups))
    return reduce(Tensor.add_, parts)


def _batch_norm(saved: Saved, x: Tensor | None, gain: Any = None, bias: Any = None) -> Tensor:
    mean, variance = saved.running_mean, saved.running_var
    epsilon = batch_norm_epsilon(saved)
    gain = torch.zeros_like(mean) if gain is None else gain
    own = F.batch_norm(saved.input, mean, variance, gain, bias, eps=epsilon)
    if x is None:
        return own
    slope = (variance + epsilon).rsqrt() * (1 if saved.weight is None else saved.weight)
    return own.addcmul_(x, slope.view(-1, *[1] * (x.ndim - 2)))


def _layer_norm(saved: Saved, x: Tensor | None, gain: Any = None, bias: Any = None) -> Tensor:
    statistics = saved.result1, saved.result2
    own = torch.zeros_like(saved.input)
    if x is not None:  # Standardising has a symmetric Jacobian, so its backward pass serves.
        own, _, _ = torch.ops.aten.native_layer_norm_backward(
            x, saved.input, saved.normalized_shape, *statistics, None, None, [True, False, False]
        )
        own = own if saved.weight is None else own.mul_(saved.weight)
    if gain is not None:
        own.addcmul_((saved.input - statistics[0]).mul_(statistics[1]), gain)
    return own if bias is None else own.add_(bias)


_RULES: dict[str, Callable[..., Tensor]] = {
    "ConvolutionBackward0": _convolution,
    "NativeBatchNormBackward0": _batch_norm,
    "CudnnBatchNormBackward0": _batch_norm,
    "NativeLayerNormBackward0": _layer_norm,
}


def _rerecord(
    rule: Callable[..., Tensor], saved: Saved, gradients: Changes, deltas: Changes
) -> Changes | None:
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
