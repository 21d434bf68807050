"""``J Jᵀ``: how a step that follows one output's gradient moves all the others."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_marglik.curvature import Column, Curvature
from lightning_marglik.curvature.products import Products
from lightning_marglik.devices import normal_like
from lightning_marglik.priors import Prior, group_labels

Kernel = Callable[[Tensor], Tensor]
"""It takes and gives a row of all the outputs for each fold."""

_SKETCH = 4096
_INTERCEPT = 0.3  # The kernel of a constant, over the mean variance of the rest.


def by_products(curvature: Curvature, memory: float) -> Kernel:
    """For any outputs, at two passes for each fold."""
    prior = Prior.over(group_labels(curvature.weights, "scalar"), curvature.ranks.device)
    jacobian = Products(curvature, prior.precision, "jacobian", memory)
    return lambda slopes: jacobian.push(jacobian.pull(slopes.to(jacobian.like))).to(slopes)


def by_matrix(grams: Iterable[Tensor]) -> Kernel:
    """One matrix over the examples for all of their outputs: the mean of :func:`gram`'s draws."""
    matrix, count = torch.zeros(()), 0
    for each in grams:  # In place, since one may take 400 MB.
        each -= each.mean(0)
        each -= each.mean(1, keepdim=True)
        matrix = each.div_(each.diagonal().mean()).nan_to_num_(0, 0, 0).add_(matrix)
        count += 1
    matrix.div_(count).add_(_INTERCEPT)

    def times(slopes: Tensor) -> Tensor:
        table = slopes.view(len(slopes), len(matrix), -1).transpose(0, 1)
        product = matrix @ table.flatten(1).to(matrix)
        return product.view(table.shape).transpose(0, 1).flatten(1).to(slopes)

    return times


def gram(curvature: Curvature, seed: int) -> Tensor:
    """The kernel of a random mixture of the outputs, which in a wide network is that of each.

    It takes one pass. A dense layer's gradients stay factored, and the others are folded into a few
    thousand sums.
    """
    weights = curvature.weights
    signs = {
        name: normal_like((weight.numel(),), weight, seed + index).sign()
        for index, (name, weight) in enumerate(weights.items())
    }
    factors: dict[str, list[tuple[Tensor, Tensor]]] = {}
    sketches: list[Tensor] = []
    for batch in curvature.unscaled().batches("jacobian"):
        output = batch.term.output
        mixture = normal_like(output.shape[1:], output, seed)
        mixture = mixture - mixture.mean() * (mixture.numel() > 1)
        column = Column(output, mixture.expand_as(output), weights, batch.sites)
        dense = {name: pair for name in batch.sites if (pair := column.outer_product(name))}
        if not sketches:
            factors = {name: [] for name in dense}
        for name, pairs in factors.items():  # A batch may use a weight in another way, or not.
            absent = (x.new_zeros(len(output), x.shape[1]) for pair in pairs[:1] for x in pair)
            first, second = dense.get(name) or absent
            pairs.append((first.clone(), second))
        others = {name: each for name, each in signs.items() if name not in factors}
        sketches.append(_sketch(column, others, batch.sites))
    rows = torch.cat(sketches)
    total = rows @ rows.T
    for pairs in factors.values():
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
