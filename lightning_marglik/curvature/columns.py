"""One backward pass, read as one gradient per example."""

import functools
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from lightning_marglik.curvature.rules import Lookup, Matmul
from lightning_marglik.curvature.sites import Site, deltas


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
    ) -> None:
        self.cotangent = cotangent
        self._output, self._weights, self._sites = output, weights, sites
        self._differentiable = torch.is_grad_enabled()
        nodes = [site.rule.node for uses in sites.values() for site in uses or ()]
        self._deltas = deltas(output, nodes, cotangent, self._differentiable)

    def delta(self, site: Site) -> Tensor:
        """The gradient at a site's output, as ``(examples, rows, ...)``."""
        return site.rows(self._deltas[site.rule.node])

    def gradients(self, name: str) -> Tensor:
        """Each example's gradient for one weight, as ``(examples, *weight.shape)``."""
        return torch.cat(list(self._chunks(name)))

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
        if (site := self.lone_site(name)) and isinstance(site.rule, Lookup):
            return site.to_weight(_lookup_squares(site, self.delta(site)))[0]
        return functools.reduce(torch.add, ((chunk * chunk).sum(0) for chunk in self._chunks(name)))

    def outer_product(self, name: str) -> tuple[Tensor, Tensor] | None:
        """``(a, δ)`` if each example's gradient is the matrix ``δₙ aₙᵀ``, as in a plain Linear."""
        site = self.lone_site(name)
        if site and isinstance(site.rule, Matmul) and site.inputs().shape[1] == 1:
            return site.inputs().flatten(1), self.delta(site).flatten(1)
        return None

    def lone_site(self, name: str) -> Site | None:
        """The weight's site, if it is used once and whole."""
        sites = self._sites[name]
        return sites[0] if sites and len(sites) == 1 and sites[0].is_direct else None

    def _chunks(self, name: str) -> Iterator[Tensor]:
        sites = self._sites[name]
        if sites is None:
            yield self._one_by_one[name]
            return
        if (
            len(sites) == 1
            and (quick := sites[0].summed(self._deltas[sites[0].rule.node])) is not None
        ):
            yield quick
            return
        rows = [self.delta(site) for site in sites]
        for part in sites[0].parts(self._weights[name].numel()):
            first, *others = (
                site.to_weight(site.rule.gradients(site.inputs(part), delta[part]))
                for site, delta in zip(sites, rows, strict=True)
            )
            yield sum(others, first)

    @functools.cached_property
    def _one_by_one(self) -> dict[str, Tensor]:
        """Gradients of the weights without a rule, by one backward pass per example."""
        weights = {name: self._weights[name] for name, uses in self._sites.items() if uses is None}
        masks = torch.eye(len(self._output)).to(self._output)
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


def _lookup_squares(site: Site, delta: Tensor) -> Tensor:
    """A token that occurs twice in an example has its rows added before they are squared."""
    same_token = site.inputs()[:, :, None] == site.inputs()[:, None, :]
    squares = delta * (same_token.to(delta.dtype) @ delta)
    return site.rule.gradients(site.inputs().flatten()[None], squares.flatten(0, 1)[None])
