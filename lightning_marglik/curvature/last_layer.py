"""A lone Linear layer, whose curvature follows from its inputs with no more passes."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_marglik.curvature.autograd.layers import is_fused_bias
from lightning_marglik.curvature.autograd.sites import Site, plain_linear, sweep
from lightning_marglik.curvature.linearization import Linearization


def lone_linear(batch: Linearization) -> Site | None:
    """The site, if the weights are one Linear layer that sees each example once."""
    first, *others = (batch.sites.get(name) for name in batch.weights)
    matrix = plain_linear(first)
    if not matrix or not matrix.is_as_in_linear or len(others) > 1:
        return None
    return matrix if all(is_fused_bias(sites, matrix) for sites in others) else None


@dataclass(frozen=True)
class Features:
    """Such a layer's root ``M``: its row ``(n, c)`` is the outer product of these two.

    Attributes:
        deltas: ``(examples, columns, outputs)``.
        inputs: ``(examples, inputs)``, and then a 1 if it has a bias.
        has_bias: Whether that is among the weights.
    """

    deltas: Tensor
    inputs: Tensor
    has_bias: bool

    @classmethod
    def of(cls, batches: Iterable[Linearization]) -> "Features | None":
        """``None`` unless all are such a layer, with one number of columns."""
        deltas: list[Tensor] = []
        inputs, biases = [], 0
        for batch in batches:
            site = lone_linear(batch)
            if not site or any(each.shape[1] != batch.shape[1] for each in deltas[:1]):
                return None
            biases = len(batch.weights) - 1
            output, readers = batch.term.output, [(site.rule.node, site.rows)]
            columns = [sweep(output, each, readers)[0] for each in batch.directions()]
            deltas.append(torch.stack(columns, 1).flatten(2))
            inputs.append(F.pad(site.inputs().flatten(1), (0, biases), value=1))
        return cls(torch.cat(deltas), torch.cat(inputs), bool(biases)) if deltas else None

    def push(self, block: Tensor) -> Tensor:
        """``M`` times each row of flattened weights."""
        outputs = self.deltas.shape[2]
        parts = block.tensor_split([-outputs] if self.has_bias else [], 1)
        matrices = torch.cat([part.reshape(len(block) * outputs, -1) for part in parts], 1)
        changes = (self.inputs @ matrices.T).view(-1, len(block), outputs)
        return (changes @ self.deltas.mT).transpose(0, 1).flatten(1)

    def pull(self, block: Tensor) -> Tensor:
        """``Mᵀ`` times each row."""
        slopes = block.view(len(block), len(self.inputs), -1).transpose(0, 1) @ self.deltas
        parts = (slopes.flatten(1).T @ self.inputs).tensor_split([-1] if self.has_bias else [], 1)
        return torch.cat([part.reshape(len(block), -1) for part in parts], 1)
