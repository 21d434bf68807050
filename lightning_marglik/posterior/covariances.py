"""The posterior covariance ``(G + Λ)⁻¹``, in the form that each estimator implies.

A covariance is a list of independent blocks. Each block is a dict of tensors and names, so that
it can be saved weights-only, and its ``"form"`` says how to read it.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_marglik.curvature import Column, Curvature, Linearization
from lightning_marglik.curvature.autograd.rules import Lookup, Product
from lightning_marglik.devices import chunk, widest_float
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, Diagonal, Exact, LogDetEstimator
from lightning_marglik.estimators.blocks import factored_sites
from lightning_marglik.estimators.factors import rescaled
from lightning_marglik.estimators.weight_space import WeightSpace
from lightning_marglik.priors import Precision
from lightning_marglik.trees import map_tensors

Block = dict[str, Any]
Pairs = Iterator[tuple[Tensor, Tensor]]
"""Two ``(examples, directions, numbers)`` at a time, whose inner products sum to a covariance."""

_PART = 2**21


def covariance(
    curvature: Curvature, precision: Precision, estimator: LogDetEstimator
) -> list[Block]:
    """Invert the curvature that ``estimator`` sees, plus the prior."""
    estimator.prepare(curvature)
    if isinstance(estimator, Exact) and estimator.curvature != "hessian":
        return [_exact(curvature, precision, estimator)]
    if isinstance(estimator, KFAC):
        return _kronecker(curvature, precision, estimator)
    if isinstance(estimator, Diagonal):
        diagonals = estimator.totals(curvature)
        return [_diagonal(name, d, precision) for name, d in diagonals.items()]
    raise SetupError(
        f"{estimator.name} gives no covariance. Use `Exact()`, `KFAC()` or `Diagonal()`."
    )


def between(blocks: list[Block], batch: Linearization, directions: list[Tensor], of: str) -> Tensor:
    """The covariances of each example's outputs along ``directions``, at a backward pass for each.

    They are ``of`` each ``"direction"`` alone, within each ``"example"``, or between ``"all"``.
    """
    output = batch.term.output
    columns = [Column(output, each, batch.weights, batch.sites) for each in directions]
    products = (
        _PRODUCTS[of](left, right).to(widest_float(output.device))
        for block in blocks
        for left, right in _READERS[block["form"]](block, batch, columns, of == "all")
    )
    return reduce(torch.add, products).to(output)


def widest_row(blocks: list[Block]) -> int:
    """The most numbers that :func:`between` holds for one example and direction."""
    keys = {"dense": "matrix", "diagonal": "variances", "low rank": "prior"}
    return max((len(b[keys[b["form"]]]) for b in blocks if b["form"] in keys), default=1)


def _exact(curvature: Curvature, precision: Precision, estimator: Exact) -> Block:
    names = list(curvature.weights)
    diagonal = precision.per_element(curvature.weights)
    if estimator.in_weight_space(curvature):
        dense = WeightSpace(curvature=estimator.curvature, weights=curvature.weights)
        factor = torch.linalg.cholesky(dense.matrix(dense.totals(curvature)) + diagonal.diag())
        return {"form": "dense", "names": names, "matrix": torch.cholesky_inverse(factor)}
    # Woodbury's identity: Σ = Λ⁻¹ - Λ⁻¹ Mᵀ (I + M Λ⁻¹ Mᵀ)⁻¹ M Λ⁻¹.
    size = 3 * 8 * curvature.n_rows(estimator.curvature) * curvature.n_weights
    estimator.require_memory(size, '`KFAC()` or `subset="last_layer"`')
    batches = curvature.batches(estimator.curvature)
    own = torch.cat([column.joined(names) for batch in batches for column in batch.columns()])
    counts = curvature.ranks.gather(len(own))
    before = sum(counts[: curvature.ranks.index])
    rows = curvature.ranks.sum(F.pad(own, (0, 0, before, sum(counts) - before - len(own))))
    scaled = rows / diagonal
    explained = explained_by(scaled @ rows.T.to(scaled), scaled, lambda x: (1 + x).rsqrt())
    return {"form": "low rank", "names": names, "prior": 1 / diagonal, "explained": explained}


def explained_by(gram: Tensor, rows: Tensor, size: Callable[[Tensor], Tensor]) -> Tensor:
    """``size(gram) @ rows``, up to a rotation after which no row is that of one example.

    The eigenvectors depend on the covariance alone, and not on how it was found. Where examples
    have nothing in common each is still one example's, so a Hartley transform mixes those too.
    """
    values, vectors = torch.linalg.eigh(gram)
    spectrum = torch.fft.fft(vectors * size(values.clamp(min=0)), norm="ortho")
    return (spectrum.real - spectrum.imag).T @ rows


def _kronecker(curvature: Curvature, precision: Precision, estimator: KFAC) -> list[Block]:
    plan = estimator.blocks(curvature).in_float64()
    sums = plan.totals(curvature)
    blocks: list[Block] = []
    for name in plan.others:
        values, basis, scales = _whitened(sums[name, "whole"], plan.scales(name, precision))
        variances = scales / (values[0] + precision.of_group(name))
        if basis is None:
            blocks.append({"form": "diagonal", "names": [name], "variances": variances})
        else:
            matrix = basis[0] * variances @ basis[0].T
            blocks.append({"form": "dense", "names": [name], "matrix": matrix})
    for name, layer in plan.layers.items():
        inputs, outputs = plan.factors(sums, name)
        left, left_basis, _ = _whitened(outputs, None)
        right, right_basis, scales = _whitened(inputs, plan.scales(name, precision))
        blocks.append(
            {
                "form": "kronecker",
                "name": name,
                "bias_input": 1.0 if layer.bias else None,
                "output_basis": left_basis,
                "input_basis": right_basis,
                "variances": scales
                / (left[:, :, None] * right[:, None] + precision.of_group(name)),
            }
        )
    dtype = next(iter(curvature.weights.values())).dtype
    return map_tensors(lambda tensor: tensor.to(dtype), blocks)


def _diagonal(name: str, diagonal: Tensor, precision: Precision) -> Block:
    variances = (1 / (diagonal + precision[name])).flatten().to(diagonal)
    return {"form": "diagonal", "names": [name], "variances": variances}


def _whitened(factor: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | int]:
    """The eigenvalues of a rescaled factor, and a basis that holds the scales, or else those."""
    factor = rescaled(factor, scales)
    if factor.ndim == 2:
        return factor.clamp(min=0), None, 1 if scales is None else scales
    values, basis = torch.linalg.eigh(factor)
    return values.clamp(min=0), basis if scales is None else scales.sqrt()[:, None] * basis, 1


def _gradients(block: Block, columns: list[Column]) -> Tensor:
    return torch.stack([column.joined(block["names"]) for column in columns], 1)


def _read_dense(block: Block, batch: Linearization, columns: list[Column], _: bool) -> Pairs:
    gradients = _gradients(block, columns).to(block["matrix"])
    yield gradients @ block["matrix"], gradients


def _read_diagonal(block: Block, batch: Linearization, columns: list[Column], _: bool) -> Pairs:
    gradients = _gradients(block, columns)
    yield gradients * block["variances"].to(gradients), gradients


def _read_low_rank(block: Block, batch: Linearization, columns: list[Column], _: bool) -> Pairs:
    gradients = _gradients(block, columns).to(block["prior"])
    explained = gradients @ block["explained"].T
    yield gradients * block["prior"], gradients
    yield -explained, explained


def _read_kronecker(
    block: Block, batch: Linearization, columns: list[Column], is_joint: bool
) -> Pairs:
    name, variances = block["name"], block["variances"]
    if name not in batch.sites:
        yield (variances.new_zeros(batch.shape[0], len(columns), 1),) * 2
        return
    sites = factored_sites(batch, name)
    deltas = [
        torch.cat(
            [each.delta(s).flatten(1, -3 if isinstance(s.rule, Product) else -2) for s in sites], 1
        )
        for each in columns
    ]
    if isinstance(sites[0].rule, Lookup):
        tokens = torch.cat([site.inputs().flatten(1) for site in sites], 1)
        used, places = tokens.unique(return_inverse=True)
        inputs = F.one_hot(places, len(used))[:, :, None].to(variances)
        deltas, variances = [delta[:, :, None] for delta in deltas], variances[..., used]
    else:
        inputs = torch.cat([site.inputs().flatten(1, 2) for site in sites], 1)
        if block["bias_input"] is not None:
            inputs = F.pad(inputs, (0, 1), value=block["bias_input"])
        inputs = _rotate(inputs, block["input_basis"])
    outputs = _rotate(torch.stack(deltas, 1), block["output_basis"])
    if inputs.shape[1] == 1 and not is_joint:
        each = torch.einsum("goi,btgi->btgo", variances, inputs.square())
        yield (outputs * each[:, None]).flatten(2), outputs.flatten(2)
        return
    at_once = max(1, chunk(_PART, inputs.device) // (len(columns) * inputs[:, 0].numel()))
    for some, own in zip(outputs.split(at_once, -1), variances.split(at_once, 1), strict=True):
        gradients = torch.einsum("bctgo,btgi->bcgoi", some, inputs)
        yield (gradients * own).flatten(2), gradients.flatten(2)


def _rotate(rows: Tensor, basis: Tensor | None) -> Tensor:
    return rows if basis is None else torch.einsum("...gi,gij->...gj", rows, basis)


_PRODUCTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "direction": torch.linalg.vecdot,
    "example": lambda left, right: left @ right.mT,
    "all": lambda left, right: left.flatten(0, 1) @ right.flatten(0, 1).T,
}
_READERS = {
    "dense": _read_dense,
    "diagonal": _read_diagonal,
    "low rank": _read_low_rank,
    "kronecker": _read_kronecker,
}
