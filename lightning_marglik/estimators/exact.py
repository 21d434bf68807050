"""The log determinant itself, in whichever space is smaller."""

import math

import torch
from torch import Tensor

from lightning_marglik.curvature import Curvature, Linearization
from lightning_marglik.curvature.autograd.sites import plain_linear
from lightning_marglik.devices import widest_float
from lightning_marglik.estimators.base import (
    LogDet,
    LogDetEstimator,
    Plan,
    Statistics,
    inner,
)
from lightning_marglik.estimators.checks import require_right_gradients
from lightning_marglik.estimators.hessian import Hessian
from lightning_marglik.estimators.weight_space import WeightSpace, log_det_and_inverse
from lightning_marglik.priors import Precision

_ALTERNATIVES = '`SLQ()`, `KFAC()`, `subset="last_layer"` or fewer `max_examples`'


class Exact(LogDetEstimator):
    """A Cholesky factorisation, in float64, with no approximation beyond the ``curvature``.

    With ``G = Mᵀ M``, ``det(I + Λ^-1/2 G Λ^-1/2) = det(I + M Λ⁻¹ Mᵀ)``. The first matrix has a
    row for each weight, and the second one for each example and output. Time is cubic, and
    memory quadratic, in the smaller of the two.

    For small networks it also takes ``curvature="hessian"``. The result then counts the Hessian's
    negative eigenvalues, and holds the logarithm of the determinant's absolute value.

    Example:
        >>> import math, torch
        >>> from lightning_marglik import log_evidence
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> batch = torch.tensor([[3.0, 0.0], [3.0, 1.0]]), torch.zeros(2)  # I + G = [19 3; 3 2]
        >>> found = log_evidence(model, [batch], likelihood="gaussian", estimator=Exact())
        >>> round(math.exp(found.log_det))  # 19 × 2 - 3 × 3
        29
    """

    curvatures = (*LogDetEstimator.curvatures, "hessian")
    sees_rank = True

    def prepare(self, curvature: Curvature, growth: float = 1.0) -> Plan:
        self.in_weight_space(curvature, growth)
        require_right_gradients(curvature)
        return Plan(self)

    def estimate(self, curvature: Curvature, precision: Precision) -> LogDet:
        if self.in_weight_space(curvature):
            if self.curvature == "hessian":
                return Hessian(curvature="fisher", weights=curvature.weights).estimate(
                    curvature, precision
                )
            return WeightSpace(curvature=self.curvature, weights=curvature.weights).estimate(
                curvature, precision
            )
        return _in_example_space(curvature, precision, self.curvature)

    def in_weight_space(self, curvature: Curvature, growth: float = 1.0) -> bool:
        """Whether there are fewer weights than rows. Refuses if the smaller space is too large."""
        rows = growth * curvature.n_rows(self.curvature)
        rows = math.inf if self.curvature == "hessian" else rows
        side = min(curvature.n_weights, rows)
        stored = 0 if side < rows else rows * row_length(curvature)
        self.require_memory(8 * (5 * side**2 + 2 * stored), _ALTERNATIVES)
        return curvature.n_weights <= rows


def row_length(curvature: Curvature) -> int:
    """How many numbers describe one row of ``M`` in example space."""
    lengths = {name: weight.numel() for name, weight in curvature.weights.items()}
    for batch in curvature.first_batch("fisher"):
        linear = [name for name, sites in batch.sites.items() if plain_linear(sites)]
        lengths |= {name: sum(batch.weights[name].shape) for name in linear}
    return max(curvature.ranks.gather(sum(lengths.values())))


def _in_example_space(curvature: Curvature, precision: Precision, kind: str) -> LogDet:
    local = [_rows(batch) for batch in curvature.batches(kind)]
    device = curvature.ranks.device
    by_rank = curvature.ranks.gather([{key: v.cpu() for key, v in rows.items()} for rows in local])
    by_rank[curvature.ranks.index] = local
    parts = [{key: v.to(device) for key, v in rows.items()} for rank in by_rank for rows in rank]
    counts = [count for rank in curvature.rows(kind) for count in rank]

    kernel = torch.zeros(sum(counts), sum(counts), dtype=widest_float(device), device=device)
    for name in curvature.weights:
        kernel += _kernel(
            name, parts, counts, precision.ratios.get(name), curvature
        ) / precision.of_group(name)
    value, inverse = log_det_and_inverse(kernel)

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
            share = (inverse * own).sum() / precision.of_group(name)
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
    return LogDet(value.item(), precision.per_group(effective), gradient, by_input=by_input)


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
) -> Tensor:
    """One weight's ``M Mᵀ``, over batches that have ``counts`` rows, each input over its ratio."""
    like = next(part[name, "outputs"] for part in parts if (name, "outputs") in part)
    dtype = widest_float(like.device)
    if all((name, "inputs") in part for part in parts):
        outputs = [part[name, "outputs"] for part in parts]
        a = torch.cat([part[name, "inputs"] for part in parts]).to(dtype)
        delta = torch.cat([rows.flatten(0, 1) for rows in outputs]).to(dtype)
        widths = torch.tensor([rows.shape[1] for rows in outputs for _ in range(len(rows))])
        owner = torch.repeat_interleave(widths).to(a.device)
        gram = (a if ratios is None else a / ratios.flatten()) @ a.T
        return (gram if len(owner) == len(a) else gram[owner][:, owner]) * (delta @ delta.T)
    dense = [_dense_rows(name, part) for part in parts]
    length = next(rows.shape[1] for rows in dense if rows is not None)
    pairs = zip(dense, counts, strict=True)
    rows = torch.cat([like.new_zeros(n, length) if r is None else r for r, n in pairs]).to(dtype)
    shape = curvature.weights[name].shape
    return (rows if ratios is None else rows / ratios.expand(shape).flatten()) @ rows.T


def _dense_rows(name: str, part: Statistics) -> Tensor | None:
    rows = part.get((name, "outputs"))
    if (name, "inputs") in part:
        rows = torch.einsum("bko,bi->bkoi", rows, part[name, "inputs"]).flatten(2)
        rows = rows[..., part.get((name, "order"), slice(None))]
    return None if rows is None else rows.flatten(0, 1)
