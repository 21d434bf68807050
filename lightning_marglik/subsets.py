"""Choose the weights that the prior and the log determinant cover."""

from collections.abc import Collection

from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.curvature.graph import Graph
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.objective import Objective
from lightning_marglik.priors import Patterns, layer_of, matching, parameters_of


def select(
    objective: Objective, subset: Patterns, trainable: Collection[str], sample: Sample
) -> list[str]:
    """The names of the parameters in ``subset``, frozen ones included."""
    names = list(parameters_of(objective.model))
    if subset == "all":
        return names
    if subset != "last_layer":
        return matching(names, subset)
    with guarded(objective, trainable, sample.ranks) as weights:
        curvature = Curvature(objective, weights, sample)
        layers = set().union(*sample.ranks.gather(_last_layers(curvature)))
    return [name for name in names if _owner(name) in layers]


def _last_layers(curvature: Curvature) -> set[str]:
    """For each term, the layer whose matrix is applied last. Declaration order does not matter."""
    layers = set()
    for batch in curvature.first_batch("ggn"):
        graph = Graph([batch.term.output])
        distance = graph.distances()
        ranked = [
            (weight.ndim < 2, distance[node], name)
            for name, weight in batch.weights.items()
            for node, _, _ in graph.uses(weight)
        ]
        if ranked:
            layers.add(_owner(min(ranked)[-1]))
    return layers


def _owner(name: str) -> str:
    return layer_of(name) if "." in name else ""
