"""Find the layers that see several views of an example, one by one, before these are pooled.

Shapes cannot tell views from a sequence's tokens. So it is measured, as ownership is: when the
gradient that a pooling hands to view ``v`` is multiplied by ``v + 1``, so is that of every row of
the view. Where attention or recurrence mixes the rows, they change in another way. A set's
elements pass that test too, so unless ``Averaged`` has marked its mean, views must also look alike.
"""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lightning_marglik.augmentation import MARK
from lightning_marglik.curvature.autograd.graph import Graph, result_shapes
from lightning_marglik.curvature.autograd.operations import operation
from lightning_marglik.curvature.autograd.ownership import sketch
from lightning_marglik.curvature.autograd.rules import Product
from lightning_marglik.curvature.autograd.sites import Site, sweep
from lightning_marglik.devices import normal_like
from lightning_marglik.likelihoods.base import at_least_float32

Uses = Mapping[str, list[Site]]
_LEAST_LIKENESS = 0.25


class Views(NamedTuple):
    """How one site's rows pool with those of the weight's other sites.

    Attributes:
        places: Each row's place among those of its view.
        size: How many rows a view has, over all sites.
        is_live: Whether any example's output depends on the row.
    """

    places: Tensor
    size: int
    is_live: Tensor

    def total(self, rows: Tensor) -> Tensor:
        """From ``(examples, rows, ...)`` to the sum over the views, ``(examples, size, ...)``."""
        if self.size == 1:
            return rows.sum(1, keepdim=True)
        return rows.new_zeros(len(rows), self.size, *rows.shape[2:]).index_add(1, self.places, rows)


class _Pooling(NamedTuple):
    views: int
    numbers: list[tuple[Any, int, Tensor | int]]  # An operation, its input, and the views there.


class ViewFinder:
    """It remembers what it found, so batches of one shape are measured once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, list[Views | None]] = {}

    @torch.no_grad()
    def __call__(self, output: Tensor, uses: Uses, *, is_first: bool = False) -> dict[Site, Views]:
        """For the sites of the weights whose rows are views. A first batch shows likeness."""
        uses = {name: each for name, each in uses.items() if isinstance(each[0].rule, Product)}
        pooling, uses = _last_pooling(output, uses)
        if not pooling:
            return {}
        sites = [site for each in uses.values() for site in each]
        numbers = (getattr(number, "shape", number) for _, _, number in pooling.numbers)
        key = *numbers, *((site.row_count, _geometry(site)) for site in sites)
        if (known := self._known.get(key)) is None:
            measured = _views(output, uses, pooling)
            known = [measured.get(site) for site in sites]
            if all(views.is_live.all() for views in measured.values()):
                self._known[key] = known
        found = {site: views for site, views in zip(sites, known, strict=True) if views}
        if is_first and not pooling.numbers[0][0].metadata.get(MARK):
            pooled = (each for each in uses.values() if each[0] in found)
            return found if all(_are_alike(each, found) for each in pooled) else {}
        return found


def mean_input(
    sites: list[Site], views: Mapping[Site, Views], shares: Mapping[Site, Tensor]
) -> Tensor:
    """The mean over the views of a weight's inputs, with ``shares`` for each example and row."""
    totals = counts = torch.zeros(())
    for site in sites:
        rows = _inputs(site)
        own = shares[site].to(rows).view(*rows.shape[:2], *[1] * (rows.ndim - 2))
        totals, counts = totals + views[site].total(rows * own), counts + views[site].total(own)
    return totals / counts


def _are_alike(sites: list[Site], views: Mapping[Site, Views]) -> bool:
    """Whether a fair share of the inputs' variance is between examples, and not within them."""
    live = {s: views[s].is_live.expand(s.ownership.examples, -1) for s in sites}
    mean = mean_input(sites, views, live)
    within = [(_inputs(s) - mean[:, views[s].places])[:, views[s].is_live] for s in sites]
    between = mean.var(0, correction=0).mean()
    return bool(between >= _LEAST_LIKENESS * (between + torch.cat(within, 1).square().mean()))


def _inputs(site: Site) -> Tensor:
    return at_least_float32(site.ownership.sort(cast(Tensor, site.rule.inputs())))


def _geometry(site: Site) -> Hashable:
    """What two calls must share for their rows to be added."""
    rule = site.rule
    settings = (getattr(rule.saved, name, None) for name in ("stride", "padding", "dilation"))
    return rule.shape, cast(Tensor, rule.inputs()).shape[1:], rule.output_shape[1:], *settings


def _last_pooling(output: Tensor, uses: Uses) -> tuple[_Pooling | None, Uses]:
    """The last that could be over views, by the numbers of rows, and the weights below it."""
    rows = {name: sum(site.row_count for site in sites) for name, sites in uses.items()}
    if max(rows.values(), default=1) == 1:
        return None, {}
    graph = Graph([output])
    nodes = sorted(graph.consumers, key=graph.distances().__getitem__)
    below = _sites_below(nodes, uses)
    for node in (node for node in nodes if operation(node).pools or operation(node).adds):
        pooled = {name: sites for name, sites in uses.items() if below[node] >= set(sites)}
        for pooling in _poolings(node, below, uses) if pooled else ():
            if all(rows[name] % pooling.views == 0 for name in pooled):
                return pooling, pooled
    return None, {}


def _sites_below(nodes: list[Node], uses: Uses) -> dict[Node | None, set[Site]]:
    """The sites that each operation's result depends on. ``nodes`` begin at the output."""
    below: dict[Node | None, set[Site]] = {node: set() for node in [*nodes, None]}
    for sites in uses.values():
        for site in sites:
            below[site.rule.node].add(site)
    for node in reversed(nodes):
        below[node].update(*(below[producer] for producer, _ in node.next_functions))
    return below


def _poolings(node: Any, below: Mapping[Any, set[Site]], uses: Uses) -> Iterator[_Pooling]:
    """The ways in which ``node`` may pool: along a dimension, or as the last of several sums."""

    def summands(node: Any) -> list[tuple[Node, int]]:
        """The inputs of a tree of sums whose sides use the same weights, in calls of their own."""
        if not (node and operation(node).adds):
            return []
        left, right = (below[producer] for producer, _ in node.next_functions)
        is_alike = all(left.isdisjoint(s) == right.isdisjoint(s) for s in uses.values())
        if not (left and is_alike and left.isdisjoint(right)):
            return []
        sides = enumerate(node.next_functions)
        return [x for slot, (producer, _) in sides for x in summands(producer) or [(node, slot)]]

    if inputs := summands(node):
        yield _Pooling(len(inputs), [(*x, number) for number, x in enumerate(inputs, start=1)])
    if operation(node).pools:
        producer, result = node.next_functions[0]
        shape = result_shapes(producer)[result]
        dims = node._saved_dim
        for dim in [dims] if isinstance(dims, int) else dims or ():
            dim = (dim - 2**64 if dim >= 2**63 else dim) % len(shape)  # It is saved unsigned.
            if shape[dim] > 1:
                numbers = torch.arange(1, shape[dim] + 1).view(-1, *[1] * (len(shape) - dim - 1))
                yield _Pooling(shape[dim], [(node, 0, numbers)])


def _views(output: Tensor, uses: Uses, pooling: _Pooling) -> dict[Site, Views]:
    """Nothing, unless each row of each site belongs to one of the pooling's views."""
    sites = [site for each in uses.values() for site in each]
    probe = normal_like(output.shape, output, seed=0)
    readers = [(site.rule.node, partial(_sketch, site)) for site in sites]
    plain = sweep(output, probe, readers)
    with ExitStack() as hooks:
        for node, slot, number in pooling.numbers:
            hooks.enter_context(node.register_hook(partial(_numbered, slot, number)))
        numbered = sweep(output, probe, readers)
    labels = {}
    for site, before, after in zip(sites, plain, numbered, strict=True):
        ratios = (before * after).sum((0, 2)) / before.square().sum((0, 2))
        labels[site] = ratios.nan_to_num(0, 0, 0).round()  # 0 for a row that has no gradient.
        tolerance = torch.finfo(after.dtype).eps ** 0.5 * after.norm()
        if (after - labels[site][:, None] * before).norm() > tolerance:
            return {}
    found: dict[Site, Views] = {}
    for each in uses.values():
        joined = torch.cat([labels[site] for site in each])
        is_alike = len(set(map(_geometry, each))) == 1
        if is_alike and len(joined[joined > 0].unique()) > 1:
            places = _places(joined) * (joined > 0)
            parts = zip(each, places.split([site.row_count for site in each]), strict=True)
            found |= {s: Views(own, int(places.max()) + 1, labels[s] > 0) for s, own in parts}
    return found


def _places(labels: Tensor) -> Tensor:
    """For each element, how many earlier ones have its label."""
    ordered, order = labels.sort(stable=True)
    ranks = torch.arange(len(labels), device=labels.device) - torch.searchsorted(ordered, ordered)
    return ranks[order.argsort()]


def _sketch(site: Site, delta: Tensor) -> Tensor:
    return site.ownership.sort(sketch(site.rule.plain_rows(delta)))


def _numbered(slot: int, number: Tensor | int, inputs: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    return tuple(
        x * torch.as_tensor(number).to(x) if i == slot and x is not None else x
        for i, x in enumerate(inputs)
    )
