"""K-FAC's sums over a sample, and their log determinant, once each weight has its kind of block."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from lightning_marglik.curvature import Column, Curvature, Linearization
from lightning_marglik.curvature.autograd.layers import Layer
from lightning_marglik.curvature.autograd.rules import Convolution, Lookup, Product
from lightning_marglik.curvature.autograd.sites import Site
from lightning_marglik.curvature.autograd.views import ViewFinder, Views, mean_input
from lightning_marglik.devices import widest_float
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators.base import (
    AdditiveEstimator,
    Statistics,
    add_to,
)
from lightning_marglik.estimators.factors import (
    kronecker_log_det,
    packed_gram,
    rescaled,
    unpacked,
    with_bias,
)
from lightning_marglik.priors import Precision
from lightning_marglik.ranks import Ranks

_FULL_BLOCK = 256  # A tensor this small that has no factors gets its whole block.
_WIDE = 256
_MOST_ROUNDING = 0.01
_UNREACHED = 1e-9


class RoundedError(Exception):
    """A factor's small eigenvalues matter, and are lost in the rounding of its largest."""


@dataclass(kw_only=True)
class Blocks(AdditiveEstimator):
    """K-FAC once each weight's kind of block is chosen."""

    layers: dict[str, Layer]
    others: dict[str, torch.Size]
    max_factor: int
    inputs_move: Callable[[], bool]  # Asked only once a pass has surveyed the sample.
    find_views: ViewFinder | None
    dtype: torch.dtype
    ranks: Ranks
    by_rows: Collection[str] = ()  # Layers with fewer rows than inputs, which keep the rows.
    numbers: Iterator[int] = field(default_factory=count)

    needs_only_ratio = True

    def in_float64(self) -> "Blocks":
        """The same blocks, summed and factorised in the device's widest precision."""
        return replace(self, dtype=widest_float(self.ranks.device))

    def in_smaller_spaces(self, curvature: Curvature) -> "Blocks":
        """The same spectra, of a wide layer's inputs from the Gram matrix of their few rows."""
        wide = [
            n
            for n, x in self.layers.items()
            if _WIDE < x.sides[0] <= self.max_factor and x.sides[1:]
        ]
        if not wide or curvature.hyperparameters:
            return self
        rows = dict.fromkeys(wide, 0)
        for batch in curvature.first_batch("fisher"):
            for name in rows.keys() & batch.sites.keys():
                each = sum(
                    site.inputs(slice(1)).shape[1:3].numel() for site in factored_sites(batch, name)
                )
                rows[name] += each * batch.shape[0] * len(curvature.sample.batches)
        ranks = self.ranks.gather(rows)
        few = [n for n in wide if 0 < sum(own[n] for own in ranks) < 0.8 * self.layers[n].sides[0]]
        return replace(self, by_rows=few)

    def dense_factors(self) -> list[tuple[int, int]]:
        """The groups and the side of each factor that keeps more than its diagonal."""
        factors = [(layer.groups, side) for layer in self.layers.values() for side in layer.sides]
        return [(groups, side) for groups, side in factors if side <= self.max_factor]

    def fallbacks(self) -> dict[str, str]:
        """The matrices that lack their factors, and the vectors that keep only a diagonal."""
        found = {}
        for name, shape in self.others.items():
            is_large = shape.numel() > _FULL_BLOCK
            if len(shape) > 1:
                found[name] = "diagonal" if is_large else "full block"
            elif is_large:
                found[name] = "diagonal of a vector"
        for name, layer in self.layers.items():
            if max(layer.sides) > self.max_factor + bool(layer.bias):
                found[name] = "diagonal factor"
        return found

    def moves(self, key: Any) -> bool:
        return self.inputs_move() or key[1] in ("outputs", "whole")

    def statistics(self, batch: Linearization) -> Statistics:
        sums: Statistics = {}
        sites = {name: factored_sites(batch, name) for name in self.layers if name in batch.sites}
        uses = [(name, site) for name in sites for site in sites[name]]
        reached: Statistics = {}  # Above zero for what counts in an input factor. Padding does not.

        views = self.find_views(batch.term.output, sites) if self.find_views else {}
        pooled: Statistics = {}

        def add_outputs(name: str, site: Site, delta: Tensor) -> None:
            if site in views:
                add_to(pooled, name, views[site].total(delta))
            else:
                add_to(sums, (name, "outputs"), self._factor(delta, site))
            if site in views or _has_positions(site, delta.shape[1] * len(sites[name])):
                add_to(reached, site, delta.detach().flatten(2).abs().sum(2))

        others = [name for name in self.others if name in batch.sites]
        for column in batch.columns(others, {s: partial(add_outputs, n, s) for n, s in uses}):
            sizes = column.cotangent.detach().reshape(batch.shape[0], -1).abs().sum(1)
            add_to(reached, "examples", sizes)
            for name in list(pooled):
                add_to(sums, (name, "outputs"), self._factor(pooled.pop(name), sites[name][0]))
            for name in others:
                add_to(sums, (name, "whole"), self._whole_block(column, name, batch.weights[name]))
        if torch.is_grad_enabled() and not self.inputs_move():
            return sums
        examples = None if reached["examples"].all() else reached["examples"][:, None]
        for name, own in sites.items():
            for site in [_mean_view(own, views, reached)] if own[0] in views else own:
                self._add_inputs(sums, name, site, reached.get(site, examples))
        return sums

    def factors(self, statistics: Statistics, name: str) -> tuple[Tensor, Tensor]:
        """A layer's ``mean(a aᵀ)`` and ``Σ δ δᵀ``, from the sums over all batches."""
        layer = self.layers[name]
        rows = statistics[name, "rows"]
        inputs = unpacked(statistics[name, "inputs"], layer.sides[0] - bool(layer.bias))
        if layer.bias:
            inputs = with_bias(inputs, statistics[name, "total"], rows)
        return inputs / rows.clamp(min=1), unpacked(statistics[name, "outputs"], layer.sides[-1])

    def scales(self, name: str, precision: Precision) -> Tensor | None:
        """The prior variance of each of a block's inputs over its group's, unless all are 1."""
        layer, ratios = self.layers.get(name), precision.ratios.get(name)
        if layer is None:
            return None if ratios is None else 1 / ratios.expand(self.others[name]).flatten()
        bias = layer.bias or name
        if ratios is None and precision.is_shared(name, bias):
            return None
        ratios = precision.values.new_ones(1) if ratios is None else ratios.flatten()
        of_bias = precision.of_group(name) / precision.of_group(bias)
        # A convolution's patches have the channels last.
        of_inputs = 1 / ratios.repeat((layer.sides[0] - bool(layer.bias)) // len(ratios))
        return torch.cat([of_inputs, of_bias[None]])[: layer.sides[0]]

    def log_det(self, statistics: Statistics, precision: Precision) -> Tensor:
        products = []
        unused = precision.values.new_zeros(1, 1)  # By every batch of a thinned sample.
        for name in self.others:
            whole = rescaled(statistics.get((name, "whole"), unused), self.scales(name, precision))
            products.append(([whole], precision.of_group(name)))
        for name in self.layers:
            inputs, outputs = self._rescaled_factors(statistics, name, self.scales(name, precision))
            products.append(([outputs, inputs], precision.of_group(name)))
        value, rounded = torch.stack([kronecker_log_det(*product) for product in products]).sum(0)
        can_widen = self.dtype != widest_float(self.ranks.device)
        if can_widen and self.ranks.agree(bool(rounded > (1 + _MOST_ROUNDING) * value)):
            raise RoundedError
        return value

    def _rescaled_factors(
        self, statistics: Statistics, name: str, scales: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if name not in self.by_rows:
            inputs, outputs = self.factors(statistics, name)
            return rescaled(inputs, scales), outputs
        rows = torch.cat([x for key, x in statistics.items() if key[:2] == (name, "kept")], 1)
        gram = (rows if scales is None else rows * scales.to(rows)) @ rows.mT
        outputs = unpacked(statistics[name, "outputs"], self.layers[name].sides[-1])
        return gram / statistics[name, "rows"].clamp(min=1), outputs

    def _whole_block(self, column: Column, name: str, weight: Tensor) -> Tensor:
        if weight.numel() > _FULL_BLOCK:
            return column.squares(name).reshape(1, -1).to(self.dtype)
        gradients = column.gradients(name).reshape(-1, weight.numel()).to(self.dtype)
        return (gradients.T @ gradients)[None]

    def _factor(self, rows: Tensor, site: Site) -> Tensor:
        rows = rows.to(self.dtype)
        rows = rows if isinstance(site.rule, Product) else rows[..., None, :]
        rows = rows.movedim((-2, -1), (0, 1)).flatten(2).mT  # A copy keeps positions together.
        return packed_gram(rows) if rows.shape[-1] <= self.max_factor else rows.square().sum(1)

    def _add_inputs(self, sums: Statistics, name: str, site: Site, reached: Tensor | None) -> None:
        """Add ``Σ a aᵀ``, ``Σ a`` and their count, over the rows that were reached or over all."""
        if reached is not None and isinstance(site.rule, Lookup):
            live = (reached > 0).to(self.dtype).flatten()
            counts = live.new_zeros(site.rule.shape[0]).index_add(0, site.inputs().flatten(), live)
            add_to(sums, (name, "inputs"), counts[None])
            add_to(sums, (name, "rows"), live.sum())
            return
        for part in site.parts():
            inputs = site.inputs(part).to(self.dtype)
            live = inputs.new_ones(*inputs.shape[:3], 1, 1)
            if reached is not None:
                live = live * (reached[part] > 0)[..., None, None, None]
                inputs = inputs * live
            add_to(sums, (name, "rows"), live.sum())
            if name in self.by_rows:
                ones = [live.expand(*inputs.shape[:-1], 1)] * bool(self.layers[name].bias)
                key = name, "kept", self.ranks.index, next(self.numbers)
                sums[key] = torch.cat([inputs, *ones], -1).flatten(0, 2).transpose(0, 1)
                continue
            add_to(sums, (name, "inputs"), self._factor(inputs, site))
            if self.layers[name].bias:
                add_to(sums, (name, "total"), inputs.flatten(0, 2).sum(0))


def factored_sites(batch: Linearization, name: str) -> list[Site]:
    """The sites of a weight that was given factors."""
    sites = batch.sites[name]
    if not sites or not all(s.is_direct and isinstance(s.rule, Product | Lookup) for s in sites):
        raise SetupError(
            f"Batches use {name!r} in different ways, so it has no Kronecker factors. "
            "Use `Diagonal()` or `SLQ()`."
        )
    return sites


def _has_positions(site: Site, rows: int) -> bool:
    """Whether an example's ``rows`` can be padding one by one, as in a sequence."""
    if site.ownership.index is not None or isinstance(site.rule, Lookup):
        return True
    return not isinstance(site.rule, Convolution) and rows > 1


def _mean_view(sites: list[Site], views: dict[Site, Views], reached: Statistics) -> Site:
    """One site in the place of a weight's, with the mean of the inputs of the reached views."""
    # If no view was reached, as behind dead units, all count alike.
    shares = {s: (reached[s] > 0).to(reached[s]) + _UNREACHED * views[s].is_live for s in sites}
    pooled = mean_input(sites, views, shares)
    mean = replace(sites[0], pooled=pooled, _kept=None)
    if _has_positions(mean, pooled.shape[1]):
        reached[mean] = torch.stack([views[s].total(reached[s]) for s in sites]).sum(0)
    return mean
