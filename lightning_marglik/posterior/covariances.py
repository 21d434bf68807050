"""The posterior covariance ``(G + Λ)⁻¹``, in the form that each estimator implies.

A covariance is a list of independent blocks. Each block is a dict of tensors and names, so that
it can be saved weights-only, and its ``"form"`` says how to read it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_marglik.curvature import Column, Curvature, Linearization
from lightning_marglik.curvature.autograd.rules import Lookup
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, Diagonal, Exact, LogDetEstimator
from lightning_marglik.estimators.factors import rescaled
from lightning_marglik.estimators.kfac import factored_sites
from lightning_marglik.estimators.weight_space import WeightSpace
from lightning_marglik.priors import Precision
from lightning_marglik.trees import map_tensors

Block = dict[str, Any]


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


def variance(blocks: list[Block], batch: Linearization, column: Column) -> Tensor:
    """``gᵀ Σ g`` for each example's gradient ``g`` in ``column``."""
    parts = [_READERS[block["form"]](block, batch, column) for block in blocks]
    return torch.stack([part.to(column.cotangent) for part in parts]).sum(0).clamp(min=0)


def _exact(curvature: Curvature, precision: Precision, estimator: Exact) -> Block:
    names = list(curvature.weights)
    diagonal = precision.per_element(curvature.weights)
    if estimator.in_weight_space(curvature):
        dense = WeightSpace(curvature=estimator.curvature, weights=curvature.weights)
        factor = torch.linalg.cholesky(dense.matrix(dense.totals(curvature)) + diagonal.diag())
        return {"form": "dense", "names": names, "matrix": torch.cholesky_inverse(factor)}
    # Woodbury's identity: Σ = Λ⁻¹ - Λ⁻¹ Mᵀ (I + M Λ⁻¹ Mᵀ)⁻¹ M Λ⁻¹.
    size = 3 * 8 * sum(map(sum, curvature.rows(estimator.curvature))) * curvature.n_weights
    estimator.require_memory(size, '`KFAC()` or `subset="last_layer"`')
    batches = curvature.batches(estimator.curvature)
    own = torch.cat([column.joined(names) for batch in batches for column in batch.columns()])
    counts = curvature.ranks.gather(len(own))
    before = sum(counts[: curvature.ranks.index])
    rows = curvature.ranks.sum(F.pad(own, (0, 0, before, sum(counts) - before - len(own))))
    scaled = rows / diagonal
    factor = torch.linalg.cholesky(scaled @ rows.T.to(scaled) + torch.eye(len(rows)).to(scaled))
    explained = torch.linalg.solve_triangular(factor, scaled, upper=False)
    return {"form": "low rank", "names": names, "prior": 1 / diagonal, "explained": explained}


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


def _read_dense(block: Block, batch: Linearization, column: Column) -> Tensor:
    gradients = column.joined(block["names"]).to(block["matrix"])
    return (gradients @ block["matrix"] * gradients).sum(1)


def _read_diagonal(block: Block, batch: Linearization, column: Column) -> Tensor:
    return column.joined(block["names"]).square() @ block["variances"]


def _read_low_rank(block: Block, batch: Linearization, column: Column) -> Tensor:
    gradients = column.joined(block["names"]).to(block["prior"])
    return gradients.square() @ block["prior"] - (gradients @ block["explained"].T).square().sum(1)


def _read_kronecker(block: Block, batch: Linearization, column: Column) -> Tensor:
    name = block["name"]
    variances = block["variances"]
    if name not in batch.sites:
        return variances.new_zeros(batch.shape[0])
    sites = factored_sites(batch, name)
    if isinstance(sites[0].rule, Lookup):
        tables = column.gradients(name).reshape(batch.shape[0], -1, 1, variances.shape[1])
        return (_rotate(tables, block["output_basis"])[:, :, 0].square() * variances[0].T).sum(
            (1, 2)
        )
    outputs = torch.cat([column.delta(site).flatten(1, 2) for site in sites], 1)
    inputs = torch.cat([site.inputs().flatten(1, 2) for site in sites], 1)
    if block["bias_input"] is not None:
        inputs = F.pad(inputs, (0, 1), value=block["bias_input"])
    outputs = _rotate(outputs, block["output_basis"])
    inputs = _rotate(inputs, block["input_basis"])
    if inputs.shape[1] == 1:
        return torch.einsum("btgo,goi,btgi->b", outputs.square(), variances, inputs.square())
    return (torch.einsum("btgo,btgi->bgoi", outputs, inputs).square() * variances).sum((1, 2, 3))


def _rotate(rows: Tensor, basis: Tensor | None) -> Tensor:
    return rows if basis is None else torch.einsum("btgi,gij->btgj", rows, basis)


_READERS = {
    "dense": _read_dense,
    "diagonal": _read_diagonal,
    "low rank": _read_low_rank,
    "kronecker": _read_kronecker,
}
