"""A lone Linear layer, whose curvature follows from its inputs with no more passes."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_marglik.curvature.autograd.sites import Site, only_site, plain_linear
from lightning_marglik.curvature.linearization import Linearization


def lone_linear(batch: Linearization) -> Site | None:
    """The site, if the weights are one Linear layer that sees each example once."""
    first, *others = (batch.sites.get(name) for name in batch.weights)
    matrix = plain_linear(first)
    biases = [only_site(sites) for sites in others]
    if not matrix or not matrix.is_as_in_linear or len(biases) > 1:
        return None
    node = matrix.rule.node
    shape = matrix.rule.shape[1:]
    is_its_bias = all(
        b and not b.path and (b.rule.node, b.rule.shape) == (node, shape) for b in biases
    )
    return matrix if is_its_bias else None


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
            deltas.append(torch.stack([c.delta(site).flatten(1) for c in batch.columns()], 1))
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
