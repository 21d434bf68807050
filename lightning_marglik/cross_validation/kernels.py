"""``J Jᵀ``: how a step that follows one output's gradient moves all the others."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

from lightning_marglik.curvature import Column, Curvature, Linearization
from lightning_marglik.curvature.products import Products
from lightning_marglik.devices import normal_like
from lightning_marglik.priors import Prior, group_labels
from lightning_marglik.ranks import Ranks

Kernel = Callable[[Tensor], Tensor]
"""It takes and gives a row of all the outputs for each fold."""

Direction = tuple[Linearization, Tensor, Tensor | slice]
"""A batch, a direction in each example's outputs, and which of the examples count."""

_SKETCH = 4096
_INTERCEPT = 0.3  # The kernel of a constant, over the mean variance of the rest.


def by_products(curvature: Curvature, memory: float) -> Kernel:
    """For any outputs, at two passes for each fold."""
    prior = Prior.over(group_labels(curvature.weights, "scalar"), curvature.ranks.device)
    jacobian = Products(curvature, prior.precision, "jacobian", memory)
    return lambda slopes: jacobian.push(jacobian.pull(slopes.to(jacobian.like))).to(slopes)


def normalised(grams: Iterable[Tensor]) -> Tensor:
    """The mean of :func:`gram`'s draws, each centred and with a diagonal of 1, plus a constant."""
    matrix, count = torch.zeros(()), 0
    for each in grams:  # In place, since one may take 400 MB.
        each -= each.mean(0)
        each -= each.mean(1, keepdim=True)
        matrix = each.div_(each.diagonal().mean()).nan_to_num_(0, 0, 0).add_(matrix)
        count += 1
    return matrix.div_(count).add_(_INTERCEPT)


def by_matrix(matrix: Tensor) -> Kernel:
    """One matrix over the examples, for all of their outputs."""

    def times(slopes: Tensor) -> Tensor:
        table = slopes.view(len(slopes), len(matrix), -1).transpose(0, 1)
        product = matrix @ table.flatten(1).to(matrix)
        return product.view(table.shape).transpose(0, 1).flatten(1).to(slopes)

    return times


def mixture(shape: torch.Size, like: Tensor, seed: int) -> Tensor:
    """A random direction among an example's outputs. In a wide network all have one kernel."""
    direction = normal_like(shape, like, seed)
    return direction - direction.mean() * (direction.numel() > 1)


def table_gram(curvature: Curvature, seed: int) -> Tensor:
    """:func:`gram` for outputs that are one vector for each example."""

    def directions() -> Iterator[Direction]:
        for batch in curvature.unscaled().batches("jacobian"):
            output = batch.term.output
            yield batch, mixture(output.shape[1:], output, seed).expand_as(output), slice(None)

    return gram(directions(), curvature.weights, curvature.ranks, seed)


def gram(
    directions: Iterable[Direction], weights: Mapping[str, Tensor], ranks: Ranks, seed: int
) -> Tensor:
    """The inner products of the examples' gradients, over all ranks.

    It takes one pass. A dense layer's gradients stay factored, and the others are folded into a few
    thousand sums.
    """
    own: list[tuple[Tensor, dict[str, tuple[Tensor, Tensor]]]] = []
    for batch, direction, rows in directions:
        column = Column(batch.term.output, direction, weights, batch.sites)
        dense = {name: pair for name in batch.sites if (pair := column.outer_product(name))}
        if not own:  # A later batch may use a weight in another way, or not at all.
            folded = {
                name: normal_like((weight.numel(),), weight, seed + index).sign()
                for index, (name, weight) in enumerate(weights.items())
                if name not in dense
            }
        factors = {n: (a[rows].clone(), b[rows]) for n, (a, b) in dense.items() if n not in folded}
        own.append((_sketch(column, folded, batch.sites)[rows], factors))
    if ranks.size > 1:
        shares = ranks.gather(tree_map(Tensor.cpu, own))
        own = [part for share in shares for part in share]
    if not own:
        return torch.zeros(0, 0)
    side = max(sketch.shape[1] for sketch, _ in own)
    sketches = torch.cat([F.pad(sketch, (0, side - sketch.shape[1])) for sketch, _ in own])
    total = sketches @ sketches.T
    for name, like in {name: pair for _, factors in own for name, pair in factors.items()}.items():
        pairs = (
            factors.get(name) or [x.new_zeros(len(sketch), x.shape[1]) for x in like]
            for sketch, factors in own
        )
        inputs, deltas = map(torch.cat, zip(*pairs, strict=True))
        total.addcmul_(inputs @ inputs.T, deltas @ deltas.T)
    return total


def _sketch(column: Column, signs: Mapping[str, Tensor], used: Iterable[str]) -> Tensor:
    """Signed sums whose inner products are the gradients' on average, and exactly if these fit."""
    side = max(1, min(_SKETCH, sum(map(len, signs.values()))))
    sketch = column.cotangent.new_zeros(len(column.cotangent), side)
    start = 0
    for name, own in signs.items():
        if name in used:
            sketch += torch.cat(list(_folded(column.chunks(name), own, start, side)))
        start = (start + len(own)) % side
    return sketch


def _folded(chunks: Iterable[Tensor], signs: Tensor, start: int, side: int) -> Iterator[Tensor]:
    for chunk in chunks:
        signed = F.pad(chunk.reshape(len(chunk), -1) * signs, (start, -(start + len(signs)) % side))
        yield signed.view(len(chunk), -1, side).sum(1)
