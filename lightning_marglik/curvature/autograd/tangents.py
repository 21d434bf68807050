"""Quick forward derivatives for the operations whose second derivative is slow.

``J v`` is found as the backward pass of ``Jᵀ u``, which serves any operation. For a convolution
or a normalisation, that pass also works out terms that ``J v`` never uses, and they cost more
than the rest. So their backward passes are recorded with these rules in place of torch's.
"""

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_marglik.curvature.autograd.graph import Saved
from lightning_marglik.curvature.autograd.rules import batch_norm_epsilon


def convolution(saved: Saved, x: Tensor | None, weight: Tensor | None, bias: Any = None) -> Tensor:
    geometry = saved.stride, saved.padding, saved.dilation, saved.transposed, saved.output_padding
    parts = [] if x is None else [torch.convolution(x, saved.weight, None, *geometry, saved.groups)]
    if weight is not None or bias is not None:
        weight = torch.zeros_like(saved.weight) if weight is None else weight
        parts.append(torch.convolution(saved.input, weight, bias, *geometry, saved.groups))
    return reduce(Tensor.add_, parts)


def batch_norm(saved: Saved, x: Tensor | None, gain: Any = None, bias: Any = None) -> Tensor:
    mean = saved.running_mean
    variance = saved.running_var
    epsilon = batch_norm_epsilon(saved)
    gain = torch.zeros_like(mean) if gain is None else gain
    change = F.batch_norm(saved.input, mean, variance, gain, bias, eps=epsilon)
    if x is None:
        return change
    slope = (variance + epsilon).rsqrt() * (1 if saved.weight is None else saved.weight)
    return change.addcmul_(x, slope.view(-1, *[1] * (x.ndim - 2)))


def layer_norm(saved: Saved, x: Tensor | None, gain: Any = None, bias: Any = None) -> Tensor:
    statistics = saved.result1, saved.result2
    change = torch.zeros_like(saved.input)
    if x is not None:  # Standardising has a symmetric Jacobian, so its backward pass serves.
        change, _, _ = torch.ops.aten.native_layer_norm_backward(
            x, saved.input, saved.normalized_shape, *statistics, None, None, [True, False, False]
        )
        change = change if saved.weight is None else change.mul_(saved.weight)
    if gain is not None:
        change.addcmul_((saved.input - statistics[0]).mul_(statistics[1]), gain)
    return change if bias is None else change.add_(bias)
