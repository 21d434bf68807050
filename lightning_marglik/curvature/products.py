"""Products with the curvature, which is never formed."""

from collections.abc import Iterable, Iterator
from itertools import accumulate

import torch
from torch import Tensor

from lightning_marglik.curvature.autograd.graph import storages
from lightning_marglik.curvature.last_layer import Features
from lightning_marglik.curvature.linearization import Root
from lightning_marglik.curvature.sample import Curvature
from lightning_marglik.errors import SetupError
from lightning_marglik.priors import Precision

_MOST_OUTPUTS = 128


class Products:
    """``S``, the smaller of ``Wᵀ W`` and ``W Wᵀ`` for the whitened root ``W = M Λ^-1/2``.

    Both have the log determinant that the evidence needs. Calling this multiplies a block of
    vectors, ``(vectors, size)``, which every rank holds in full.

    Args:
        curvature: The sample.
        precision: ``Λ``.
        kind: The GGN or a Fisher.
        memory: If all the batches' graphs fit in this many bytes, they are kept between products.

    Attributes:
        size: The side of ``S``.
        count: How many vectors it has multiplied.
    """

    def __init__(
        self, curvature: Curvature, precision: Precision, kind: str, memory: float
    ) -> None:
        self.curvature = curvature
        self.kind = kind
        self.count = 0
        self._precision = precision
        self.like = next(iter(curvature.weights.values())).new_empty(0)
        self._std = precision.per_element(curvature.weights).rsqrt().to(self.like)
        rows = curvature.rows(kind)
        rank = curvature.ranks.index
        self._rows = sum(map(sum, rows))
        ends = list(accumulate(rows[rank], initial=sum(map(sum, rows[:rank]))))
        self._spans = list(map(slice, ends, ends[1:]))
        self.in_weight_space = curvature.n_weights <= self._rows
        self.size = min(curvature.n_weights, self._rows)
        self._chunk = max(1, int(memory / (4 * self._std.nbytes)))
        self._own = slice(ends[0], ends[-1])
        self._features = _features(curvature, kind, memory)
        batches = len(curvature.sample.batches)
        fits = not self._features and _graph_bytes(curvature, kind) * batches <= memory
        self._kept = list(curvature.roots(kind)) if fits else None

    def __call__(self, block: Tensor) -> Tensor:
        self.count += len(block)
        if self.in_weight_space:
            return self._weights_to_weights(block)
        return torch.cat([self.push(self.pull(part)) for part in block.split(self._chunk)])

    def pull(self, block: Tensor) -> Tensor:
        """``Wᵀ`` times each vector."""
        if self._features:
            return self.curvature.ranks.sum(self._features.pull(block[:, self._own])) * self._std
        result = block.new_zeros(len(block), len(self._std))
        totals = self._unflatten(result)
        for batch, span in self._batches():
            for total, vector in zip(totals, block, strict=True):
                torch._foreach_add_(total, list(batch.pull(vector[span].view(batch.shape))))
        return self.curvature.ranks.sum(result).mul_(self._std)

    def push(self, block: Tensor) -> Tensor:
        """``W`` times each vector."""
        result = block.new_zeros(len(block), self._rows)
        if self._features:
            result[:, self._own] = self._features.push(block * self._std)
        else:
            directions = self._unflatten(block * self._std)
            for batch, span in self._batches():
                result[:, span] = torch.stack([batch.push(d).flatten() for d in directions])
        return self.curvature.ranks.sum(result)

    def effective_parameters(self, probes: Tensor, correction: Tensor) -> dict[str, Tensor]:
        """Each weight's share of ``tr(S (I + S)⁻¹)``, or each input's, summed over the probes.

        ``correction`` is ``v - (I + S)^-1/2 v`` for each probe ``v``.
        """
        if self.in_weight_space:
            shares = (correction * (2 * probes - correction)).sum(0)
        else:
            parts = (probes - correction).split(self._chunk)
            shares = sum((self.pull(part).square_().sum(0) for part in parts), 0 * self._std)
        parts = zip(self.curvature.weights, self._unflatten(shares[None])[0], strict=True)
        return {name: part.sum_to_size(self._precision[name].shape) for name, part in parts}

    def hypergradient(self, draws: Tensor) -> dict[str, Tensor]:
        """``Σ ∂(xᵀ S x)/∂φ`` over the vectors ``x``, which are held fixed."""

        def parts() -> Iterator[Tensor]:
            for block in draws.split(self._chunk):
                with torch.no_grad():
                    left = self.push(block) if self.in_weight_space else block
                    right = block if self.in_weight_space else self.pull(block)
                directions = self._unflatten(right * self._std)
                for batch, span in zip(self.curvature.roots(self.kind), self._spans, strict=True):
                    for vector, direction in zip(left, directions, strict=True):
                        pairs = zip(
                            batch.pull(vector[span].view(batch.shape)), direction, strict=True
                        )
                        yield 2 * torch.stack([(a * b).sum() for a, b in pairs]).sum()

        return self.curvature.hypergradient(parts())

    def _weights_to_weights(self, block: Tensor) -> Tensor:
        if layer := self._features:
            return self.curvature.ranks.sum(layer.pull(layer.push(block * self._std))) * self._std
        result = torch.zeros_like(block)
        totals = self._unflatten(result)
        directions = self._unflatten(block * self._std)
        for batch, _ in self._batches():
            for total, direction in zip(totals, directions, strict=True):
                torch._foreach_add_(total, list(batch.pull(batch.push(direction))))
        return self.curvature.ranks.sum(result).mul_(self._std)

    def _batches(self) -> Iterable[tuple[Root, slice]]:
        if self._kept is None:
            return zip(self.curvature.roots(self.kind), self._spans, strict=True)
        self.curvature.sample.tick()
        return zip(self._kept, self._spans, strict=True)

    def _unflatten(self, block: Tensor) -> list[list[Tensor]]:
        weights = self.curvature.weights.values()
        sizes = [weight.numel() for weight in weights]
        return [
            [part.view(w.shape) for part, w in zip(vector.split(sizes), weights, strict=True)]
            for vector in block
        ]


def has_second_derivative(curvature: Curvature) -> bool:
    """Whether the network allows products, on every rank."""
    works = True
    try:
        for batch in curvature.roots("ggn", first_only=True):
            batch.check_push()
    except SetupError:
        works = False
    return all(curvature.ranks.gather(works))


def _features(curvature: Curvature, kind: str, memory: float) -> Features | None:
    """Of a lone Linear layer, if they fit. With many outputs, autograd is as quick."""
    matrix, *others = curvature.weights.values()
    if len(others) > 1 or matrix.ndim != 2 or len(matrix) > _MOST_OUTPUTS:
        return None
    rows, examples = (sum(curvature.rows(k)[curvature.ranks.index]) for k in (kind, "fisher"))
    size = 2 * matrix.element_size() * (rows * len(matrix) + examples * matrix.shape[1])
    is_narrow = rows <= _MOST_OUTPUTS * examples
    return Features.of(curvature.batches(kind)) if is_narrow and size <= memory else None


def _graph_bytes(curvature: Curvature, kind: str) -> int:
    """What the first batch keeps alive between products. Also checks that they are right."""
    held: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        held.update(storages([tensor]))
        return tensor.detach()

    curvature.passes.forget()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        for batch in curvature.roots(kind, first_only=True):
            batch.check_push()
    return sum(held.values())
