"""Find the weights whose scale a normalisation removes."""

from collections.abc import Mapping

from torch import Tensor
from torch.autograd.graph import Node

from lightning_marglik.curvature.autograd.graph import Graph
from lightning_marglik.curvature.autograd.layers import find_layers
from lightning_marglik.curvature.autograd.operations import operation
from lightning_marglik.curvature.autograd.sites import Site


def scale_free(output: Tensor, sites: Mapping[str, list[Site] | None]) -> list[list[str]]:
    """The layers, each a weight and its bias, whose scale training does not see."""
    graph = Graph([output])
    distance = graph.distances()
    found = []
    for name, layer in find_layers(sites).items():
        ends = {site.rule.node for site in sites[layer.bias or name] or ()}
        if all(_loses_its_scale(end, graph, distance) for end in ends):
            found.append([name, layer.bias] if layer.bias else [name])
    return found


def _loses_its_scale(start: Node, graph: Graph, distance: Mapping[Node, int]) -> bool:
    """Follow the power of the scale toward the output, until it is zero on every path."""
    degrees = {start: 1.0}
    pending = {start}
    while pending:
        node = max(pending, key=distance.__getitem__)
        pending.remove(node)
        if node is not start:
            inputs = [None if x is None else degrees.get(x, 0.0) for x, _ in node.next_functions]
            if (degree := operation(node).degree(node, inputs)) is None:
                return False
            degrees[node] = degree
        if degrees[node]:
            if not graph.consumers[node]:
                return False
            pending.update(consumer for consumer, _, _ in graph.consumers[node])
    return True
