"""Kronecker-factored blocks (Martens and Grosse, 2015; Grosse and Martens, 2016)."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_marglik.curvature import Column, Curvature, Linearization
from lightning_marglik.curvature.rules import Broadcast, Convolution, Lookup, Product
from lightning_marglik.curvature.sites import Site
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators.base import (
    AdditiveEstimator,
    LogDet,
    LogDetEstimator,
    Statistics,
    add_to,
)
from lightning_marglik.estimators.factors import (
    packed_gram,
    rescale_last,
    spectrum,
    unpacked,
    with_bias,
)
from lightning_marglik.priors import Precision

_FULL_BLOCK = 256  # A tensor this small that has no factors gets its whole block.


@dataclass(kw_only=True)
class KFAC(LogDetEstimator):
    """One block per layer, ``G ≈ mean(a aᵀ) ⊗ Σ δ δᵀ``, from its inputs and output gradients.

    Linear layers (also inside attention and RNNs), convolutions and embeddings are factored,
    each with its bias, and each position or call counts as a row of its own. Any other tensor
    gets its exact block if it is small, and its exact diagonal if not. The cost is about one
    training epoch over the sample for each column of the curvature.

    Attributes:
        max_factor: A factor with a longer side keeps only its diagonal.

    Example:
        >>> KFAC(curvature="fisher").max_factor
        5000
    """

    max_factor: int = 5000

    def estimate(self, curvature: Curvature, precision: Precision) -> LogDet:
        return self.blocks(curvature).estimate(curvature, precision)

    def plan(self, curvature: Curvature, growth: float = 1.0) -> dict[str, str]:
        blocks = self.blocks(curvature)
        return {
            name: "full block" if curvature.weights[name].numel() <= _FULL_BLOCK else "diagonal"
            for name in blocks.others
        } | {
            name: "Kronecker factors"
            for weight, layer in blocks.layers.items()
            for name in (weight, layer.bias)
            if name
        }

    def cost(self, curvature: Curvature, growth: float = 1.0) -> float:
        layers = self.blocks(curvature).layers.values()
        cubes = [
            own.groups * side**3 for own in layers for side in own.sides if side <= self.max_factor
        ]
        epoch = 6 * curvature.n_weights * growth * curvature.survey.n_examples
        return 2 + 2 * sum(cubes) / epoch

    def blocks(self, curvature: Curvature) -> "Blocks":
        """Choose each weight's kind of block, from each rank's first batch."""
        found: dict[str, Layer | None] = {}
        for batch in curvature.first_batch("ggn"):
            for name in batch.sites:
                layer = _layer(batch, name)
                found[name] = layer if found.get(name, layer) == layer else None
        votes = curvature.ranks.gather(found)
        choices = {
            name: {vote[name] for vote in votes if name in vote} for name in curvature.weights
        }
        layers = {
            name: layer
            for name, kinds in choices.items()
            if len(kinds) == 1
            for layer in kinds
            if layer
        }
        sides = [(side, layer.groups) for layer in layers.values() for side in layer.sides]
        size = sum(groups * side**2 for side, groups in sides if side <= self.max_factor)
        element = next(iter(curvature.weights.values())).element_size()
        self.require_memory(2 * size * element, "a smaller `max_factor`, or `Diagonal()`")
        factored = {*layers, *(layer.bias for layer in layers.values())}
        others = [name for name in curvature.weights if name not in factored]
        return Blocks(
            curvature=self.curvature,
            layers=layers,
            others=others,
            max_factor=self.max_factor,
            inputs_move=bool(curvature.hyperparameters and curvature.survey.inner),
        )


class Layer(NamedTuple):
    """A weight matrix, or one for each group of channels, and the bias that extends its input."""

    bias: str | None
    groups: int
    sides: tuple[int, ...]


@dataclass(kw_only=True)
class Blocks(AdditiveEstimator):
    """K-FAC once each weight's kind of block is chosen."""

    layers: dict[str, Layer]
    others: list[str]
    max_factor: int
    inputs_move: bool

    needs_only_ratio = True

    def moves(self, key: Any) -> bool:
        return self.inputs_move or key[1] in ("outputs", "own")

    def statistics(self, batch: Linearization) -> Statistics:
        sums: Statistics = {}
        sites = {name: factored_sites(batch, name) for name in self.layers if name in batch.sites}
        uses = [(name, site) for name, own in sites.items() for site in own]
        reached: Statistics = {}  # Above zero for what counts in an input factor. Padding does not.

        def add_outputs(name: str, site: Site, delta: Tensor) -> None:
            add_to(sums, (name, "outputs"), self._factor(delta, site))
            if _has_positions(site, delta, len(sites[name])):
                add_to(reached, site, delta.detach().flatten(2).abs().sum(2))

        others = [name for name in self.others if name in batch.sites]
        for column in batch.columns(others, {s: partial(add_outputs, n, s) for n, s in uses}):
            sizes = column.cotangent.detach().reshape(batch.shape[0], -1).abs().sum(1)
            add_to(reached, "examples", sizes)
            for name in others:
                add_to(sums, (name, "own"), _own_block(column, name, batch.weights[name]))
        if torch.is_grad_enabled() and not self.inputs_move:
            return sums
        examples = None if reached["examples"].all() else reached["examples"][:, None]
        for name, site in uses:
            self._add_inputs(sums, name, site, reached.get(site, examples))
        return sums

    def factors(self, statistics: Statistics, name: str) -> tuple[Tensor, Tensor]:
        """A layer's ``mean(a aᵀ)`` and ``Σ δ δᵀ``, from the sums over all batches."""
        layer, rows = self.layers[name], statistics[name, "rows"]
        inputs = unpacked(statistics[name, "inputs"], layer.sides[0] - bool(layer.bias))
        if layer.bias:
            inputs = with_bias(inputs, statistics[name, "total"], rows)
        return inputs / rows.clamp(min=1), unpacked(statistics[name, "outputs"], layer.sides[-1])

    def log_det(self, statistics: Statistics, precision: Precision) -> Tensor:
        parts = []
        for name in self.others:
            block = statistics[name, "own"]
            parts.append((spectrum(block) / precision[name]).log1p().sum())
        for name, layer in self.layers.items():
            inputs, outputs = self.factors(statistics, name)
            if layer.bias and not precision.is_shared(name, layer.bias):
                inputs = rescale_last(inputs, precision[name] / precision[layer.bias])
            outputs = spectrum(outputs) / precision[name]
            parts.append((outputs[:, :, None] * spectrum(inputs)[:, None]).log1p().sum())
        return torch.stack(parts).sum()

    def _factor(self, rows: Tensor, site: Site) -> Tensor:
        rows = rows if isinstance(site.rule, Product) else rows[..., None, :]
        rows = rows.movedim((-2, -1), (0, 1)).flatten(2).mT  # A copy keeps positions together.
        return packed_gram(rows) if rows.shape[-1] <= self.max_factor else rows.square().sum(1)

    def _add_inputs(self, sums: Statistics, name: str, site: Site, reached: Tensor | None) -> None:
        """Add ``Σ a aᵀ``, ``Σ a`` and their count, over the rows that were reached or over all."""
        if reached is not None and isinstance(site.rule, Lookup):
            live = (reached > 0).to(reached).flatten()
            counts = live.new_zeros(site.rule.shape[0]).index_add(0, site.inputs().flatten(), live)
            add_to(sums, (name, "inputs"), counts[None])
            add_to(sums, (name, "rows"), live.sum())
            return
        for part in site.parts():
            inputs = site.inputs(part)
            live = inputs.new_ones(*inputs.shape[:3], 1, 1)
            if reached is not None:
                live = live * (reached[part] > 0)[..., None, None, None]
                inputs = inputs * live
            add_to(sums, (name, "inputs"), self._factor(inputs, site))
            add_to(sums, (name, "rows"), live.sum())
            if self.layers[name].bias:
                add_to(sums, (name, "total"), inputs.flatten(0, 2).sum(0))


def _layer(batch: Linearization, name: str) -> Layer | None:
    """The weight's factors, if all its uses are the same kind of product with all of it."""
    sites = batch.sites[name]
    if not sites or not all(site.is_direct for site in sites):
        return None
    if len({(type(site.rule), site.rule.shape, len(site.path) % 2) for site in sites}) > 1:
        return None
    rule = sites[0].rule
    if isinstance(rule, Lookup):
        return Layer(None, 1, (rule.shape[1],))
    if not isinstance(rule, Product):
        return None
    groups, inputs = sites[0].inputs(slice(1)).shape[-2:]
    outputs = batch.weights[name].numel() // (groups * inputs)
    bias = "bias".join(name.rsplit("weight", 1))
    bias_sites = batch.sites.get(bias) or []
    has_bias = (
        len(bias_sites) == len(sites)
        and all(isinstance(site.rule, Broadcast) and not site.path for site in bias_sites)
        and batch.weights[bias].shape == (groups * outputs,)
    )
    return Layer(bias if has_bias else None, groups, (inputs + has_bias, outputs))


def factored_sites(batch: Linearization, name: str) -> list[Site]:
    """The sites of a weight that was given factors."""
    sites = batch.sites[name]
    if not sites or not all(s.is_direct and isinstance(s.rule, Product | Lookup) for s in sites):
        raise SetupError(
            f"Batches use {name!r} in different ways, so it has no Kronecker factors. "
            "Use `Diagonal()` or `SLQ()`."
        )
    return sites


def _has_positions(site: Site, delta: Tensor, uses: int) -> bool:
    """Whether an example's rows can be padding one by one, as in a sequence."""
    if site.ownership.index is not None or isinstance(site.rule, Lookup):
        return True
    return not isinstance(site.rule, Convolution) and delta.shape[1] * uses > 1


def _own_block(column: Column, name: str, weight: Tensor) -> Tensor:
    if weight.numel() > _FULL_BLOCK:
        return column.squares(name).reshape(1, -1)
    gradients = column.gradients(name).reshape(-1, weight.numel())
    return (gradients.T @ gradients)[None]
