"""The symmetric matrices that K-FAC sums, and their spectra.

A factor is ``(groups, side, side)``, or ``(groups, side)`` if it is diagonal. While it is summed
it is packed: only strips of its lower triangle are computed, which nearly halves time and memory.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_STRIP_ROWS = 128
_MOST_STRIPS = 8


def packed_gram(rows: Tensor) -> Tensor:
    """``rowsᵀ rows`` for each group in ``(groups, rows, side)``, as ``(groups, 1, numbers)``."""
    if rows.shape[-1] <= _STRIP_ROWS:
        return (rows.mT @ rows).view(len(rows), 1, -1)
    strips = [rows[..., span].mT @ rows[..., : span.stop] for span in _strips(rows.shape[-1])]
    return torch.cat([strip.flatten(1) for strip in strips], 1)[:, None]


def unpacked(factor: Tensor, side: int) -> Tensor:
    """The whole of a packed factor. A diagonal one is whole already."""
    if factor.ndim == 2:
        return factor
    shapes = [(span.stop - span.start, span.stop) for span in _strips(side)]
    parts = factor[:, 0].split([math.prod(shape) for shape in shapes], 1)
    strips = [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]
    lower = torch.cat([F.pad(strip, (0, side - strip.shape[2])) for strip in strips], 1)
    return lower.tril() + lower.tril(-1).mT


def with_bias(factor: Tensor, total: Tensor, rows: Tensor) -> Tensor:
    """The factor of ``rows`` inputs that sum to ``total``, after one more that is always 1."""
    edge = torch.cat([total, rows.expand(len(total), 1)], 1)
    if factor.ndim == 2:
        return torch.cat([factor, edge[:, -1:]], 1)
    return torch.cat([torch.cat([factor, total[:, :, None]], 2), edge[:, None]], 1)


def rescaled(factor: Tensor, scales: Tensor | None) -> Tensor:
    """The factor of inputs that are each multiplied by the root of their scale."""
    if scales is None:
        return factor
    roots = scales.to(factor).sqrt()
    return factor * (roots.square() if factor.ndim == 2 else torch.outer(roots, roots))


def spectrum(factor: Tensor) -> Tensor:
    """The eigenvalues of a factor, as ``(groups, side)``."""
    # Unlike eigenvectors, eigenvalues have a stable gradient where they repeat. Rounding errors
    # below zero are removed from the value only, so that repeated zeros share one slope.
    values = factor if factor.ndim == 2 else _eigenvalues(factor)
    return values - values.detach().clamp(max=0)


def kronecker_log_det(factors: list[Tensor], precision: Tensor) -> Tensor:
    """``log det(I + A ⊗ B / λ)`` for one or two factors, and how high rounding could make it."""
    exact = rounded = 1 / precision
    for dim, factor in enumerate(factors):
        values = spectrum(factor)
        is_dense = factor.ndim == 3
        noise = is_dense * torch.finfo(values.dtype).eps * values.detach().amax(1, keepdim=True)
        exact = exact * values.unsqueeze(2 - dim)
        rounded = rounded.detach() * (values.detach() + noise).unsqueeze(2 - dim)
    return torch.stack([exact.log1p().sum(), rounded.log1p_().sum()])


def _eigenvalues(factor: Tensor) -> Tensor:
    """At unit scale, because the solver fails where the squares of the entries underflow."""
    size = factor.detach().diagonal(dim1=1, dim2=2).abs().amax(1, keepdim=True)
    size = torch.where(size >= torch.finfo(size.dtype).tiny, size, 1)
    return torch.linalg.eigvalsh(factor / size[..., None]) * size


def _strips(side: int) -> list[slice]:
    count = min(_MOST_STRIPS, math.ceil(side / _STRIP_ROWS))
    height = 16 * math.ceil(side / count / 16)
    return [slice(start, min(start + height, side)) for start in range(0, side, height)]
