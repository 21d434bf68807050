"""How each kind of operation turns its output's gradient into one gradient per example.

A rule sees both the operation's input and its output's gradient as *rows*: slices along the
first dimension that each belong to one example. ``operations`` says which operations have one.
Any other takes one backward pass per example, which is slow and gives the same gradients.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_marglik.curvature.autograd.graph import Saved, result_shapes


class Rule(ABC):
    """One operand of one operation in the autograd graph.

    Attributes:
        node: The operation at whose result the gradient is read. It is seldom another one.
        shape: The operand's shape.
        output_shape: That of the operation's result.
    """

    def __init__(self, saved: Saved, slot: int, node: Any = None) -> None:
        self.node = node or saved.node
        self.saved = saved
        self.slot = slot
        producer, result = saved.node.next_functions[slot]
        self.shape = result_shapes(producer)[result]
        self.output_shape = result_shapes(self.node)[0]

    @abstractmethod
    def inputs(self) -> Tensor | None:
        """The rows of whatever the operand is combined with."""

    def expand(self, inputs: Tensor) -> Tensor:
        """Finish some examples' ``inputs``, if that makes them too large to do for all at once."""
        return inputs

    def expanded_size(self) -> int:
        """How many numbers :meth:`expand` would make for the whole batch."""
        return 0

    def rows(self, delta: Tensor) -> Tensor:
        """The rows of the output's gradient."""
        return delta

    def plain_rows(self, delta: Tensor) -> Tensor:
        """The same rows, with their elements in whatever order needs no copy."""
        return self.rows(delta)

    @abstractmethod
    def gradients(self, inputs: Any, delta: Tensor) -> Tensor:
        """From ``(examples, rows, ...)`` of each to ``(examples, *shape)``."""


class Product(Rule):
    """A weight matrix times vectors. Rows are ``(rows, positions, groups, features)``."""

    def gradients(self, inputs: Tensor, delta: Tensor) -> Tensor:
        return self.as_operand(self.transposed_gradients(inputs, delta).mT)

    def transposed_gradients(self, inputs: Tensor, delta: Tensor) -> Tensor:
        """Each example's gradient, as ``(examples, groups, in, out)``. That order is quicker."""
        return torch.einsum("brtgi,brtgo->bgio", inputs, delta)

    @abstractmethod
    def as_operand(self, matrices: Tensor) -> Tensor:
        """From ``(..., groups, out, in)`` to ``(..., *shape)``."""


class Matmul(Product):
    """``x @ weight`` or ``weight @ x``, or a stack of them: Linear, ``einsum``, an RNN's cells.

    Args:
        other: The name under which the operation saves ``x``.
        is_left: Whether the weight comes first.
    """

    def __init__(self, saved: Saved, slot: int, *, other: str, is_left: bool = False) -> None:
        super().__init__(saved, slot)
        self.other = other
        self.is_left = is_left

    def inputs(self) -> Tensor:
        return self._rows(getattr(self.saved, self.other))

    def rows(self, delta: Tensor) -> Tensor:
        return self._rows(_times(getattr(self.saved, "alpha", 1), delta))

    def as_operand(self, matrices: Tensor) -> Tensor:
        matrices = matrices if self.is_left else matrices.mT
        return matrices.reshape(*matrices.shape[:-3], *self.shape)

    def _rows(self, tensor: Tensor) -> Tensor:
        tensor = tensor.mT if self.is_left else tensor
        return tensor[:, None, None] if tensor.ndim == 2 else tensor.transpose(0, 1)[:, None]


class VectorProduct(Matmul):
    """``x @ weight`` for a vector of weights: a layer with one output."""

    def rows(self, delta: Tensor) -> Tensor:
        return super().rows(delta[:, None])


class WholeLinear(Matmul):
    """``F.linear`` as one operation, which it is on Apple's GPUs."""

    def __init__(self, saved: Saved, slot: int) -> None:
        super().__init__(saved, slot, other="input")

    def as_operand(self, matrices: Tensor) -> Tensor:
        return matrices.reshape(*matrices.shape[:-3], *self.shape)

    def _rows(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, 1, 1, tensor.shape[-1])


class Convolution(Product):
    """A convolution in any number of dimensions, as a product with patches of its input."""

    def inputs(self) -> Tensor:
        return self.saved.input

    def expand(self, inputs: Tensor) -> Tensor:
        return _patches(inputs.flatten(0, 1), self.saved, self.shape[2:]).unflatten(
            0, inputs.shape[:2]
        )

    def expanded_size(self) -> int:
        outputs = math.prod(self.output_shape) // self.shape[0]
        return outputs * self.saved.groups * math.prod(self.shape[1:])

    def rows(self, delta: Tensor) -> Tensor:
        return _by_position(delta, self.saved.groups)

    def plain_rows(self, delta: Tensor) -> Tensor:
        return delta

    def as_operand(self, matrices: Tensor) -> Tensor:
        kernels = matrices.flatten(-3, -2).unflatten(-1, (*self.shape[2:], self.shape[1]))
        return kernels.movedim(-1, 1 - len(self.shape))


class TransposedConvolution(Convolution):
    """The same product with the roles of the input and the output's gradient exchanged."""

    def expand(self, inputs: Tensor) -> Tensor:
        return _by_position(inputs.flatten(0, 1), self.saved.groups).unflatten(0, inputs.shape[:2])

    def expanded_size(self) -> int:
        return 0

    def rows(self, delta: Tensor) -> Tensor:
        positions = self.saved.input.shape[2:]
        return _patches(delta, self.saved, self.shape[2:], positions)

    def as_operand(self, matrices: Tensor) -> Tensor:
        return super().as_operand(matrices.mT)


class Lookup(Rule):
    """An Embedding. Its inputs are indices."""

    def inputs(self) -> Tensor:
        return self.saved.indices.flatten().long()

    def rows(self, delta: Tensor) -> Tensor:
        padding = self.saved.padding_idx % 2**63  # Far out of range when there is none.
        return delta.reshape(-1, self.shape[1]) * (self.inputs() != padding)[:, None]

    def gradients(self, inputs: Tensor, delta: Tensor) -> Tensor:
        table = delta.new_zeros(len(delta), *self.shape)
        return table.scatter_add(1, inputs[..., None].expand_as(delta), delta)


class Broadcast(Rule):
    """An operand that is added, or multiplied with ``other``, element by element.

    Biases, the gains of normalisation layers and most bare parameters are used like this.
    """

    def __init__(
        self,
        saved: Saved,
        slot: int,
        other: Callable[[Saved], Tensor] | None = None,
        *,
        factor: float = 1,
        node: Any = None,
    ) -> None:
        super().__init__(saved, slot, node)
        self.other = other
        self.factor = factor
        leading = (1,) * (len(self.output_shape) - len(self.shape))
        self.shared = [dim for dim, size in enumerate((*leading, *self.shape)) if size == 1]

    def inputs(self) -> Tensor | None:
        return self.other and self._rows(self.other(self.saved).expand(self.output_shape))

    def rows(self, delta: Tensor) -> Tensor:
        return self._rows(_times(self.factor, delta))

    def gradients(self, inputs: Tensor | None, delta: Tensor) -> Tensor:
        products = delta if inputs is None else delta * inputs
        return products.sum(1).reshape(len(delta), *self.shape)

    def summed(self, delta: Tensor) -> Tensor:
        """The gradient for each index of the output's first dimension, without making rows."""
        products = delta * self.other(self.saved) if self.other else delta
        sums = products.sum(self.shared[1:]) if self.shared[1:] else products
        return _times(self.factor, sums).reshape(len(delta), *self.shape)

    def _rows(self, tensor: Tensor) -> Tensor:
        shared_first = tensor.movedim(self.shared, list(range(len(self.shared))))
        return shared_first.reshape(-1, math.prod(self.shape))


class PerChannel(Broadcast):
    """One number for each channel, in dimension 1. Rows are ``(rows, positions, channels)``."""

    def __init__(
        self, saved: Saved, slot: int, other: Callable[[Saved], Tensor] | None = None
    ) -> None:
        super().__init__(saved, slot, other)
        self.shared = [0, *range(2, len(self.output_shape))]

    def plain_rows(self, delta: Tensor) -> Tensor:
        return delta

    def gradients(self, inputs: Tensor | None, delta: Tensor) -> Tensor:
        return (delta if inputs is None else delta * inputs).sum((1, 2))

    def _rows(self, tensor: Tensor) -> Tensor:
        return _by_position(tensor[..., None], 1).squeeze(2)


def _times(factor: float, tensor: Tensor) -> Tensor:
    return tensor if factor == 1 else factor * tensor


def _by_position(images: Tensor, groups: int) -> Tensor:
    # Not `flatten(2).mT`: for a lone example, its gradient has strides that BatchNorm's backward
    # pass on the CPU misreads.
    return images.movedim(1, -1).flatten(1, -2).unflatten(-1, (groups, -1))


def _patches(
    images: Tensor, saved: Saved, kernel: tuple[int, ...], positions: tuple[int, ...] | None = None
) -> Tensor:
    """``(images, positions, groups, kernel × channels)``. Channels go last: that copies fastest."""
    padding = [side for size in reversed(saved.padding) for side in (size, size)]
    windows = F.pad(images, padding).movedim(1, -1).contiguous()
    windows = windows.unflatten(-1, (saved.groups, -1))
    geometry = zip(kernel, saved.stride, saved.dilation, strict=True)
    for dim, (size, stride, dilation) in enumerate(geometry, start=1):
        windows = windows.unfold(dim, dilation * (size - 1) + 1, stride)[..., ::dilation]
        if positions:
            windows = windows.narrow(dim, 0, positions[dim - 1])
    return windows.movedim(len(kernel) + 2, -1).flatten(len(kernel) + 2).flatten(1, len(kernel))


def _standardized(rows: Tensor, inverse_std: Tensor) -> Tensor:
    return _over_their_rms(rows - rows.mean(-1, keepdim=True), inverse_std)


def _over_their_rms(rows: Tensor, inverse_rms: Tensor) -> Tensor:
    """Autograd saves ``inverse_rms`` but not epsilon; this adds back its dependence on ``rows``."""
    squares = rows.square().mean(-1, keepdim=True)
    return rows * (inverse_rms.detach().reshape(-1, 1) ** -2 + squares - squares.detach()).rsqrt()


def row_normalized(saved: Saved) -> Tensor:
    """What a LayerNorm's or a GroupNorm's gain multiplies."""
    x = saved.input
    inverse_std = saved.result2
    return _standardized(x.reshape(inverse_std.numel(), -1), inverse_std).reshape(x.shape)


def rms_normalized(saved: Saved) -> Tensor:
    """What a fused RMSNorm's gain multiplies."""
    rows = saved.input.reshape(saved.result1.numel(), -1)
    return _over_their_rms(rows, saved.result1).reshape(saved.input.shape)


def gate_bias(saved: Saved, slot: int) -> Rule | None:
    """A fused recurrent cell adds each bias to the product that it takes three inputs earlier."""
    product, result = saved.node.next_functions[slot - 3]
    return Broadcast(saved, slot, node=product) if product and not result else None


def batch_norm_epsilon(saved: Saved) -> float:
    """cuDNN and MIOpen have another name for it."""
    return saved.eps if hasattr(saved, "eps") else saved.epsilon


def batch_normalized(saved: Saved) -> Tensor:
    """What a BatchNorm's gain multiplies."""
    statistics = saved.running_mean, saved.running_var
    if saved.training:
        statistics = None, None
    return F.batch_norm(
        saved.input, *statistics, training=saved.training, eps=batch_norm_epsilon(saved)
    )


def convolution(saved: Saved, slot: int) -> Rule:
    """The rule for a convolution's kernel, in either direction."""
    return (TransposedConvolution if saved.transposed else Convolution)(saved, slot)
