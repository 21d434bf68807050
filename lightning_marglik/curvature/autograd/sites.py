"""Find the operations at which each weight meets the examples."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from lightning_marglik.curvature.autograd.graph import Consumer, Graph, read_saved, result_shapes
from lightning_marglik.curvature.autograd.operations import TRANSPOSE, operation, rearranges
from lightning_marglik.curvature.autograd.ownership import Ownership, measure, sketch
from lightning_marglik.curvature.autograd.rules import Broadcast, Matmul, Product, Rule, WholeLinear
from lightning_marglik.devices import chunk, normal_like
from lightning_marglik.likelihoods.base import at_least_float32

Path = tuple[tuple[Any, int], ...]
"""Operations between a weight and a site, each with the result that leads on."""

_ALL = slice(None)
_PART = 2**21


@dataclass(eq=False)
class Site:
    """One use of a weight, on rows that each belong to one example.

    Attributes:
        rule: Of the operation at which the weight meets them.
        path: The operations that prepare the weight for it.
        ownership: Which rows are whose.
        device: The weight's.
        onward: For a product, the rearrangements of its result and then the sum that takes them,
            if that is all that happens to it.
        pooled: Rows of each example, to stand in for the operation's own inputs.
    """

    rule: Rule
    path: Path
    ownership: Ownership
    device: torch.device
    onward: tuple[Node, ...] = ()
    pooled: Tensor | None = None
    _kept: Tensor | None = None

    @property
    def _part(self) -> int:
        return chunk(_PART, self.device)

    @cached_property
    def is_direct(self) -> bool:
        """Whether the operand is the whole weight, at most rearranged."""
        return all(rearranges(node) for node, _ in self.path)

    @property
    def is_as_in_linear(self) -> bool:
        """Whether the weight is ``(outputs, inputs)``, and used as ``F.linear`` would."""
        path = [node.name() for node, _ in self.path]
        if isinstance(self.rule, WholeLinear):
            return not path
        return isinstance(self.rule, Matmul) and not self.rule.is_left and path == [TRANSPOSE]

    def sides(self) -> tuple[int, int, int]:
        """A product's groups, and the outputs and the inputs of each."""
        groups, inputs = self.inputs(slice(1)).shape[-2:]
        return groups, math.prod(self.rule.shape) // (groups * inputs), inputs

    def order(self) -> Tensor:
        """For each element of a product's weight, its place in ``(groups, outputs, inputs)``."""
        assert isinstance(self.rule, Product)
        places = torch.arange(math.prod(self.rule.shape), dtype=torch.float64)
        return self.to_weight(self.rule.as_operand(places.view(1, *self.sides()))).flatten().long()

    def inputs(self, examples: slice = _ALL) -> Any:
        """What the weight is combined with, as ``(examples, rows, ...)``. Kept if it is small."""
        if self._kept is not None:
            return self._kept[examples]
        if (rows := self.rule.inputs()) is None:
            return None
        inputs = (self.ownership.sort(rows) if self.pooled is None else self.pooled)[examples]
        inputs = self.rule.expand(
            at_least_float32(inputs) if inputs.is_floating_point() else inputs
        )
        if len(inputs) == self.ownership.examples and inputs.numel() <= self._part:
            self._kept = inputs
        return inputs

    @cached_property
    def row_count(self) -> int:
        """How many rows of a product each example has."""
        rows = self.rule.inputs()
        assert rows is not None
        return self.ownership.sort(rows[..., :0]).shape[1]

    def parts(self, extra: int = 0) -> list[slice]:
        """Runs of examples whose inputs, and ``extra`` numbers for each, stay in the cache."""
        examples = self.ownership.examples
        each = self.rule.expanded_size() // examples
        each = each if self.pooled is None else each * self.pooled.shape[1] // self.row_count
        size = max(1, self._part // max(1, extra, each))
        return [slice(start, start + size) for start in range(0, examples, size)]

    def rows(self, delta: Tensor) -> Tensor:
        """The gradient of the operation's output, as ``(examples, rows, ...)``."""
        return self.ownership.sort(self.rule.rows(delta))

    @cached_property
    def is_summable(self) -> bool:
        """Whether :meth:`Broadcast.summed` gives each example's gradient."""
        rule = self.rule
        ownership = self.ownership
        in_order = ownership.index is None and not ownership.interleaved
        return (
            isinstance(rule, Broadcast)
            and in_order
            and rule.shared[:1] == [0]
            and rule.output_shape[0] == ownership.examples
        )

    def to_weight(self, gradients: Tensor) -> Tensor:
        """Carry a stack of gradients from the operand back to the weight."""
        for node, result in reversed(self.path):
            gradients = _stacked_backward(node, result, gradients)
        return gradients


def only_site(sites: list[Site] | None) -> Site | None:
    """A weight's site, if it is used once and whole."""
    return sites[0] if sites and len(sites) == 1 and sites[0].is_direct else None


def plain_linear(sites: list[Site] | None) -> Site | None:
    """A weight's site, if it is one matrix that meets each example once."""
    site = only_site(sites)
    is_matrix = site and isinstance(site.rule, Matmul) and site.inputs().shape[1:4] == (1, 1, 1)
    return site if is_matrix else None


class SiteFinder:
    """Finds a term's sites. It remembers row orders, so batches of one shape measure them once.

    It serves one state of the weights: training can open a path that mixes examples.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, list[Ownership | None]] = {}

    def __call__(
        self, output: Tensor, weights: Mapping[str, Tensor]
    ) -> dict[str, list[Site] | None]:
        """The sites of each weight that ``output`` uses, or ``None`` if some use has no rule."""
        graph = Graph([output])
        uses = {name: graph.uses(weight) for name, weight in weights.items() if weight in graph}
        operands = [pair for consumers in uses.values() for pair in _reachable(graph, consumers)]
        saved = read_saved(node for node, _ in operands)
        made = {(n, slot): operation(n).rules[slot](saved[n], slot) for n, slot in operands}
        rules = {operand: rule for operand, rule in made.items() if rule}
        owners = dict(zip(rules, self._ownership(output, list(rules.values())), strict=True))
        owned = {key: (rules[key], owner, output.device) for key, owner in owners.items() if owner}
        return {name: _follow(graph, owned, first, ()) or None for name, first in uses.items()}

    def _ownership(self, output: Tensor, rules: list[Rule]) -> list[Ownership | None]:
        key = (output.shape, *((r.node.name(), r.shape, *r.output_shape) for r in rules))
        if key in self._known or not rules:
            return self._known.get(key, [])
        probe = normal_like(output.shape, output, seed=0)
        factors = (
            torch.arange(1, len(output) + 1, device=output.device)
            .to(output)
            .reshape(-1, *[1] * (output.ndim - 1))
        )

        @torch.no_grad()
        def sketches(cotangent: Tensor) -> list[Tensor]:
            return sweep(output, cotangent, [(r.node, partial(_sketch, r)) for r in rules])

        pairs = zip(sketches(probe), sketches(probe * factors), strict=True)
        found = [measure(plain, numbered, len(output)) for plain, numbered in pairs]
        if all(ownership is None or ownership.is_general for ownership in found):
            self._known[key] = found
        return found


def sweep(
    output: Tensor, cotangent: Tensor, readers: Sequence[tuple[Node, Callable[[Tensor], Tensor]]]
) -> list[Tensor]:
    """What each reader makes of the gradient at its node's output.

    It is one backward pass, which skips the weights. A gradient is read as the pass reaches it,
    so that only the readings stay in memory.
    """
    if all(node is output.grad_fn for node, _ in readers):  # As for a last layer.
        return [read(at_least_float32(cotangent)) for _, read in readers]
    edges = [GradientEdge(node, 0) for node, _ in readers]
    readings: dict[int, Tensor] = {}

    def note(index: int, deltas: tuple[Tensor, ...]) -> None:
        readings[index] = readers[index][1](at_least_float32(deltas[0]))

    with ExitStack() as hooks:
        for index, (node, _) in enumerate(readers):
            hooks.enter_context(node.register_prehook(partial(note, index)))
        if torch.is_grad_enabled():  # `backward` would warn. `grad` stops short of the last nodes.
            deltas = torch.autograd.grad(output, edges, cotangent, create_graph=True)
            for index in sorted(set(range(len(readers))) - set(readings)):
                note(index, (deltas[index],))
        else:
            torch.autograd.backward(output, cotangent, retain_graph=True, inputs=edges)
    return [readings[index] for index in range(len(readers))]


def _sketch(rule: Rule, delta: Tensor) -> Tensor:
    return sketch(rule.plain_rows(delta))


def _follow(
    graph: Graph,
    owned: Mapping[tuple[Node, int], tuple[Rule, Ownership, torch.device]],
    consumers: list[Consumer],
    path: Path,
) -> list[Site] | None:
    """The sites that a weight leads to along ``path``, or ``None`` if some use has none."""
    sites = []
    for node, slot, result in consumers:
        route = (*path[:-1], (path[-1][0], result)) if path else ()
        if (node, slot) in owned:
            rule, ownership, device = owned[node, slot]
            onward = _onward(graph, node) if isinstance(rule, Product) else ()
            sites.append(Site(rule, route, ownership, device, onward))
        elif operation(node).prepares and (
            further := _follow(graph, owned, graph.consumers[node], (*route, (node, 0)))
        ):
            sites += further
        else:
            return None
    return sites


def _onward(graph: Graph, node: Node) -> tuple[Node, ...]:
    steps: list[Node] = []
    while len(consumers := graph.consumers[node]) == 1:
        steps.append(node := consumers[0][0])
        if not rearranges(node):
            return tuple(steps) if operation(node).adds else ()
    return ()


def _reachable(graph: Graph, consumers: list[Consumer]) -> Iterator[tuple[Node, int]]:
    """The operands with a rule that a weight reaches through preparations alone."""
    for node, slot, _ in consumers:
        if slot in operation(node).rules:
            yield node, slot
        if operation(node).prepares:
            yield from _reachable(graph, graph.consumers[node])


def _stacked_backward(node: Any, result: int, gradients: Tensor) -> Tensor:
    if node.name() == TRANSPOSE:
        return gradients.mT if gradients.ndim == 3 else gradients

    def backward(gradient: Tensor) -> Tensor:
        results = range(len(result_shapes(node)))
        return node(*(gradient if i == result else None for i in results)).to_dense()

    return torch.stack([backward(gradient) for gradient in gradients])
