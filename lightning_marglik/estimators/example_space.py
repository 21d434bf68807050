"""The dense kernel ``M Λ⁻¹ Mᵀ``, with a row for each example and output."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_marglik.curvature import Curvature, Linearization
from lightning_marglik.curvature.autograd.sites import plain_linear
from lightning_marglik.devices import widest_float
from lightning_marglik.estimators.base import LogDet, Statistics, inner
from lightning_marglik.estimators.cholesky import Factorised
from lightning_marglik.priors import Precision


class _Kernel(NamedTuple):
    """One weight's ``M Mᵀ``: ``left @ right.T``, times any ``gram`` element by element."""

    left: Tensor
    right: Tensor
    gram: Tensor | None = None

    def add_to(self, total: Tensor, precision: Tensor) -> None:
        if self.gram is None:
            total.addmm_(self.left / precision, self.right.T)
        else:
            total.addcmul_(self.gram, self.left / precision @ self.right.T)

    def inner(self, matrix: Tensor) -> Tensor:
        weighted = matrix if self.gram is None else matrix * self.gram
        return (weighted @ self.right * self.left).sum()


def row_length(curvature: Curvature) -> int:
    """How many numbers describe one row of ``M`` in example space."""
    lengths = {name: weight.numel() for name, weight in curvature.weights.items()}
    for batch in curvature.first_batch("fisher"):
        linear = [name for name, sites in batch.sites.items() if plain_linear(sites)]
        lengths |= {name: sum(batch.weights[name].shape) for name in linear}
    return max(curvature.ranks.gather(sum(lengths.values())))


def in_example_space(curvature: Curvature, precision: Precision, kind: str) -> LogDet:
    """The log determinant of one plus that kernel, which every rank forms in full."""
    local = [_rows(batch) for batch in curvature.batches(kind)]
    device = curvature.ranks.device
    by_rank = curvature.ranks.gather([{key: v.cpu() for key, v in rows.items()} for rows in local])
    by_rank[curvature.ranks.index] = local
    parts = [{key: v.to(device) for key, v in rows.items()} for rank in by_rank for rows in rank]
    counts = [count for rank in curvature.rows(kind) for count in rank]

    kernel = torch.zeros(sum(counts), sum(counts), dtype=widest_float(device), device=device)
    for name in curvature.weights:
        own = _kernel(name, parts, counts, precision.ratios.get(name), curvature)
        own.add_to(kernel, precision.of_group(name))
    factorised = Factorised(kernel, kernel.new_ones(()))
    value = factorised.log_det.item()
    if len(precision.values) == 1 and not (curvature.hyperparameters or precision.ratios):
        return LogDet(value, (1 - factorised.inverse_diagonal()).clamp(min=0).sum()[None])

    inverse = factorised.inverse()
    effective = {}
    tracked = [
        {key: v.requires_grad_() for key, v in rows.items() if v.is_floating_point()}
        for rows in local
        if curvature.hyperparameters
    ]
    ratios = {name: ratio.clone().requires_grad_() for name, ratio in precision.ratios.items()}
    for name in curvature.weights:
        with torch.set_grad_enabled(bool(tracked) or name in ratios):
            own = _kernel(name, parts, counts, ratios.get(name), curvature)
            share = own.inner(inverse) / precision.of_group(name)
        leaves = [leaf for rows in tracked for key, leaf in rows.items() if key[0] == name]
        leaves += [ratios[name]] if name in ratios else []
        if share.requires_grad and leaves:
            share.backward(inputs=leaves)
        effective[name] = share.detach()
    by_input = {name: -r.grad * r for name, r in ratios.items() if r.grad is not None}
    gradient = curvature.hypergradient(
        inner(_rows(batch), {key: leaf.grad for key, leaf in rows.items()})  # type: ignore[misc]
        for batch, rows in zip(curvature.batches(kind), tracked, strict=True)
    )
    return LogDet(value, precision.per_group(effective), gradient, by_input=by_input)


def _rows(batch: Linearization) -> Statistics:
    """Each weight's rows of ``M``, as ``(examples, width, ...)``. A Linear's stay factored."""
    columns: dict[tuple[str, str], list[Tensor]] = {}
    inputs: Statistics = {}
    for column in batch.columns():
        for name in batch.sites:
            if factors := column.outer_product(name):
                inputs[name, "inputs"] = factors[0].clone()
                rows = factors[1]
            else:
                rows = column.gradients(name).reshape(batch.shape[0], -1)
            columns.setdefault((name, "outputs"), []).append(rows)
    for name, _ in list(inputs):
        if (site := plain_linear(batch.sites[name])) and not site.is_as_in_linear:
            inputs[name, "order"] = site.order()
    return inputs | {key: torch.stack(rows, 1) for key, rows in columns.items()}


def _kernel(
    name: str,
    parts: list[Statistics],
    counts: list[int],
    ratios: Tensor | None,
    curvature: Curvature,
) -> _Kernel:
    """Over batches that have ``counts`` rows, each input over its ratio."""
    like = next(part[name, "outputs"] for part in parts if (name, "outputs") in part)
    dtype = widest_float(like.device)
    if all((name, "inputs") in part for part in parts):
        outputs = [part[name, "outputs"] for part in parts]
        a = torch.cat([part[name, "inputs"] for part in parts]).to(dtype)
        delta = torch.cat([rows.flatten(0, 1) for rows in outputs]).to(dtype)
        widths = torch.tensor([rows.shape[1] for rows in outputs for _ in range(len(rows))])
        owner = torch.repeat_interleave(widths).to(a.device)
        gram = (a if ratios is None else a / ratios.flatten()) @ a.T
        return _Kernel(delta, delta, gram if len(owner) == len(a) else gram[:, owner][owner])
    dense = [_dense_rows(name, part) for part in parts]
    length = next(rows.shape[1] for rows in dense if rows is not None)
    pairs = zip(dense, counts, strict=True)
    rows = torch.cat([like.new_zeros(n, length) if r is None else r for r, n in pairs]).to(dtype)
    shape = curvature.weights[name].shape
    return _Kernel(rows if ratios is None else rows / ratios.expand(shape).flatten(), rows)


def _dense_rows(name: str, part: Statistics) -> Tensor | None:
    rows = part.get((name, "outputs"))
    if (name, "inputs") in part:
        rows = torch.einsum("bko,bi->bkoi", rows, part[name, "inputs"]).flatten(2)
        rows = rows[..., part.get((name, "order"), slice(None))]
    return None if rows is None else rows.flatten(0, 1)
