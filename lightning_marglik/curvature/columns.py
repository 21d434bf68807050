"""One backward pass, read as one gradient per example."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from lightning_marglik.curvature.autograd.rules import Broadcast, Lookup, Product
from lightning_marglik.curvature.autograd.sites import Site, only_site, plain_linear, sweep

Visitors = Mapping[Site, Callable[[Tensor], None]]


class Column:
    """``Jₙᵀ vₙ`` for every example ``n`` of a batch, and one output direction ``vₙ`` for each.

    The batch's curvature is the sum of these vectors' outer products, over examples and columns.

    Attributes:
        cotangent: The directions, in the shape of the output.
    """

    def __init__(
        self,
        output: Tensor,
        cotangent: Tensor,
        weights: Mapping[str, Tensor],
        sites: Mapping[str, list[Site] | None],
        visitors: Visitors | None = None,
    ) -> None:
        self.cotangent = cotangent
        self._output = output
        self._weights = weights
        self._sites = sites
        self._differentiable = torch.is_grad_enabled()
        self._without_rule: dict[str, Tensor] = {}
        # Of a bias or a gain, only each example's gradient is kept. That is much smaller.
        self._summed = {
            name: uses[0]
            for name, uses in sites.items()
            if uses and len(uses) == 1 and uses[0].is_summable
        }
        visitors = visitors or {}
        self._kept = {site for uses in sites.values() for site in uses or ()} - visitors.keys()
        self._kept -= set(self._summed.values())
        readers: dict[Site, Callable[[Tensor], Any]] = {
            **dict.fromkeys(self._kept, _itself),
            **{site: cast(Broadcast, site.rule).summed for site in self._summed.values()},
            **{site: functools.partial(_visit, site, visit) for site, visit in visitors.items()},
        }
        readings = sweep(output, cotangent, [(s.rule.node, read) for s, read in readers.items()])
        self._readings = dict(zip(readers, readings, strict=True))

    def delta(self, site: Site) -> Tensor:
        """The gradient at a site's output, as ``(examples, rows, ...)``."""
        if site in self._kept:
            return site.rows(self._readings[site])
        return sweep(self._output, self.cotangent, [(site.rule.node, site.rows)])[0]

    def gradients(self, name: str) -> Tensor:
        """Each example's gradient for one weight, as ``(examples, *weight.shape)``."""
        return torch.cat(list(self.chunks(name)))

    def joined(self, names: Iterable[str]) -> Tensor:
        """Each example's gradient for these weights as one row, with zeros for unused weights."""
        examples = len(self._output)
        blocks = [
            self.gradients(name).reshape(examples, -1)
            if name in self._sites
            else self._output.new_zeros(examples, self._weights[name].numel())
            for name in names
        ]
        return torch.cat(blocks, 1)

    def squares(self, name: str) -> Tensor:
        """The sum over examples of the squared gradients, a few examples at a time."""
        if (site := only_site(self._sites[name])) and isinstance(site.rule, Lookup):
            return site.to_weight(_lookup_squares(site, self.delta(site)))[0]
        if site and isinstance(site.rule, Product):
            return site.to_weight(_product_squares(site, site.rule, self.delta(site)))[0]
        return functools.reduce(torch.add, ((chunk * chunk).sum(0) for chunk in self.chunks(name)))

    def outer_product(self, name: str) -> tuple[Tensor, Tensor] | None:
        """``(a, δ)`` if each example's gradient is ``δₙ aₙᵀ``, or its transpose, as in a Linear."""
        site = plain_linear(self._sites[name])
        return (site.inputs().flatten(1), self.delta(site).flatten(1)) if site else None

    def chunks(self, name: str) -> Iterator[Tensor]:
        """:meth:`gradients`, a few examples at a time."""
        sites = self._sites[name]
        if sites is None:
            self._without_rule = self._without_rule or self._one_by_one()
            yield self._without_rule[name]
            return
        if name in self._summed:
            yield sites[0].to_weight(self._readings[sites[0]])
            return
        rows = [self.delta(site) for site in sites]
        for part in sites[0].parts(self._weights[name].numel()):
            first, *others = (
                site.to_weight(site.rule.gradients(site.inputs(part), delta[part]))
                for site, delta in zip(sites, rows, strict=True)
            )
            yield sum(others, first)

    def _one_by_one(self) -> dict[str, Tensor]:
        """Gradients of the weights without a rule, by one backward pass per example."""
        weights = {name: self._weights[name] for name, uses in self._sites.items() if uses is None}
        masks = torch.eye(len(self._output), dtype=self._output.dtype, device=self._output.device)
        per_example = [
            torch.autograd.grad(
                self._output,
                list(weights.values()),
                self.cotangent * mask.reshape(-1, *[1] * (self._output.ndim - 1)),
                retain_graph=True,
                create_graph=self._differentiable,
            )
            for mask in masks
        ]
        return {
            name: torch.stack([gradient.to_dense() for gradient in gradients])
            for name, gradients in zip(weights, zip(*per_example, strict=True), strict=True)
        }


def _itself(delta: Tensor) -> Tensor:
    return delta


def _visit(site: Site, visit: Callable[[Tensor], None], delta: Tensor) -> None:
    visit(site.rows(delta))


def _product_squares(site: Site, rule: Product, delta: Tensor) -> Tensor:
    """They are squared as the matrix products leave them, which is the order that sums fastest."""
    parts = site.parts(math.prod(rule.shape))
    squares = (rule.transposed_gradients(site.inputs(p), delta[p]).square_().sum(0) for p in parts)
    return rule.as_operand(functools.reduce(torch.add, squares).mT[None])


def _lookup_squares(site: Site, delta: Tensor) -> Tensor:
    """A token that occurs twice in an example has its rows added before they are squared."""
    same_token = site.inputs()[:, :, None] == site.inputs()[:, None, :]
    squares = delta * (same_token.to(delta.dtype) @ delta)
    return site.rule.gradients(site.inputs().flatten()[None], squares.flatten(0, 1)[None])
