"""What is known about each of autograd's operations."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor
from torch.autograd.graph import Node

from lightning_marglik.curvature.autograd import rules, tangents
from lightning_marglik.curvature.autograd.graph import Saved, result_shapes
from lightning_marglik.curvature.autograd.rules import Broadcast, Matmul, PerChannel, Rule

Degrees = list[float | None]
"""The power of a layer's scale that each input carries. ``None`` is an input with no gradient."""


@dataclass(frozen=True)
class Operation:
    """An entry of the table. The defaults claim nothing.

    Attributes:
        rules: How to get each example's gradient for a weight, by its place among the inputs.
        prepares: It may stand between a weight and its rule: its backward pass needs no examples.
        rearranges: It only moves elements about, if its result has as many as its input.
        adds: It is the sum of its two inputs, so one may be the other's bias.
        pools: It takes a mean or the like along its saved ``dim``, which may count views.
        degree: The power of a layer's scale that its result carries, or ``None`` if there is none.
        tangent: Its forward derivative, if torch's way to that is slow.
    """

    rules: Mapping[int, Callable[[Saved, int], Rule | None]] = field(default_factory=dict)
    prepares: bool = False
    rearranges: bool = False
    adds: bool = False
    pools: bool = False
    degree: Callable[[Node, Degrees], float | None] = lambda node, degrees: None
    tangent: Callable[..., Tensor] | None = None


def operation(node: Node) -> Operation:
    """The table's entry for ``node``."""
    return OPERATIONS.get(node.name(), _UNKNOWN)


def rearranges(node: Node) -> bool:
    """Whether ``node``'s result holds each element of its input once."""
    if not operation(node).rearranges:
        return False
    producer, result = node.next_functions[0]
    return math.prod(result_shapes(producer)[result]) == math.prod(result_shapes(node)[0])


def _power(exponent: float) -> Callable[[Node, Degrees], float | None]:
    return lambda node, degrees: None if any(degrees[1:]) else exponent * (degrees[0] or 0)


def _pow(node: Node, degrees: Degrees) -> float:
    return node._saved_exponent * (degrees[0] or 0)  # type: ignore[attr-defined]


def _product(sign: int) -> Callable[[Node, Degrees], float]:
    return lambda node, degrees: (degrees[0] or 0) + sign * sum(filter(None, degrees[1:]))


def _sum(node: Node, degrees: Degrees) -> float | None:
    """A constant beside a square is taken for a normalisation's epsilon."""
    alike = {degree for degree in degrees if degree is not None}
    return alike.pop() if len(alike) == 1 and (None not in degrees or alike == {2}) else None


_UNKNOWN = Operation()
_REARRANGES = Operation(prepares=True, rearranges=True, degree=_power(1))
_KEEPS_SCALE = Operation(degree=_power(1))
_BATCH_NORM = Operation(
    {1: partial(PerChannel, other=rules.batch_normalized), 2: PerChannel},
    degree=_power(0),
    tangent=tangents.batch_norm,
)

OPERATIONS: dict[str, Operation] = {
    # Layers
    "AddmmBackward0": Operation(
        {
            0: lambda saved, slot: Broadcast(saved, slot, factor=saved.beta),
            1: partial(Matmul, other="mat2", is_left=True),
            2: partial(Matmul, other="mat1"),
        }
    ),
    **dict.fromkeys(
        ("MmBackward0", "BmmBackward0"),
        Operation(
            {0: partial(Matmul, other="mat2", is_left=True), 1: partial(Matmul, other="self")}
        ),
    ),
    "LinearBackward0": Operation({1: rules.WholeLinear, 2: Broadcast}),  # Apple's GPUs.
    "MvBackward0": Operation({1: partial(rules.VectorProduct, other="self")}),
    "ConvolutionBackward0": Operation(
        {1: rules.convolution, 2: PerChannel}, tangent=tangents.convolution
    ),
    "EmbeddingBackward0": Operation({0: rules.Lookup}, prepares=True),
    **dict.fromkeys(
        ("ThnnFusedLstmCellBackward0", "ThnnFusedGruCellBackward0"),  # CUDA and ROCm.
        Operation({3: rules.gate_bias, 4: rules.gate_bias}),
    ),
    "PreluKernelBackward0": Operation(
        {1: partial(Broadcast, other=lambda saved: saved.self.clamp(max=0))}
    ),
    # Normalisations
    "NativeBatchNormBackward0": _BATCH_NORM,
    "CudnnBatchNormBackward0": _BATCH_NORM,
    "MiopenBatchNormBackward0": _BATCH_NORM,
    "NativeGroupNormBackward0": Operation(
        {1: partial(PerChannel, other=rules.row_normalized), 2: PerChannel}, degree=_power(0)
    ),
    "NativeLayerNormBackward0": Operation(
        {1: partial(Broadcast, other=rules.row_normalized), 2: Broadcast},
        degree=_power(0),
        tangent=tangents.layer_norm,
    ),
    "FusedRmsNormBackward0": Operation(
        {1: partial(Broadcast, other=rules.rms_normalized)}, degree=_power(0)
    ),
    # Arithmetic, of which other normalisations are made
    "AddBackward0": Operation(
        {0: Broadcast, 1: lambda saved, slot: Broadcast(saved, slot, factor=saved.alpha)},
        adds=True,
        degree=_sum,
    ),
    "AddBackward1": Operation(degree=lambda node, degrees: _sum(node, [*degrees, None])),
    "SubBackward0": Operation(degree=_sum),
    "MulBackward0": Operation(
        {
            0: partial(Broadcast, other=lambda saved: saved.other),
            1: partial(Broadcast, other=lambda saved: saved.self),
        },
        degree=_product(1),
    ),
    "DivBackward0": Operation(degree=_product(-1)),
    "PowBackward0": Operation(degree=_pow),
    "SqrtBackward0": Operation(degree=_power(0.5)),
    "RsqrtBackward0": Operation(degree=_power(-0.5)),
    "VarBackward0": Operation(degree=_power(2)),
    "ExpBackward0": Operation(prepares=True),
    **{
        f"{name}Backward{variant}": _KEEPS_SCALE
        for name, variant in (
            *(("LinalgVectorNorm", 0), ("ClampMin", 0), ("ToCopy", 0)),
            *(("Relu", 0), ("LeakyRelu", 0), ("LeakyRelu", 1)),
            *(("MaxPool2DWithIndices", 0), ("MaxPool2D", 0), ("AvgPool2D", 0)),
        )
    },
    # Pooling
    **dict.fromkeys(("MeanBackward1", "SumBackward1"), Operation(pools=True, degree=_power(1))),
    **dict.fromkeys(("AmaxBackward0", "MaxBackward0", "LogsumexpBackward0"), Operation(pools=True)),
    # Views and copies
    "ExpandBackward0": Operation({0: Broadcast}, prepares=True, rearranges=True, degree=_power(1)),
    **{
        f"{name}Backward0": _REARRANGES
        for name in (
            *("T", "Transpose", "Permute", "View", "UnsafeView", "ReshapeAlias", "Clone"),
            *("Unsqueeze", "Alias", "Slice", "Select"),
        )
    },
    **{f"SqueezeBackward{variant}": _REARRANGES for variant in range(6)},
    **{
        f"{name}Backward0": Operation(prepares=True)
        for name in ("Split", "SplitWithSizes", "Repeat")
    },
}
"""By the name of the operation's node. A new kind of layer is a ``Rule`` and a line here."""

TRANSPOSE = "TBackward0"
"""What ``F.linear`` does to its weight. It is common enough to have short cuts."""
