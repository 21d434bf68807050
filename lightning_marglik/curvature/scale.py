"""Find the weights whose scale a normalisation layer removes."""

from torch.autograd.graph import Node

from lightning_marglik.curvature.graph import Graph
from lightning_marglik.curvature.linearization import Linearization
from lightning_marglik.curvature.rules import Product

_NORMALIZATIONS = ("NativeBatchNorm", "CudnnBatchNorm", "NativeLayerNorm", "NativeGroupNorm")
_KEEP_SCALE = (
    *("View", "UnsafeView", "ReshapeAlias", "Clone", "Transpose", "Permute"),
    *("Relu", "LeakyRelu", "MaxPool2DWithIndices", "AvgPool2D"),
)


def scale_free(batch: Linearization) -> set[str]:
    """The weights and biases that a layer could scale without changing what training computes."""
    graph = Graph([batch.term.output])

    def is_normalized(node: Node) -> bool:
        return bool(graph.consumers[node]) and all(
            slot == 0
            and (
                _is(consumer, _NORMALIZATIONS)
                or (_is(consumer, _KEEP_SCALE) and is_normalized(consumer))
            )
            for consumer, slot, _ in graph.consumers[node]
        )

    uses = [site for sites in batch.sites.values() for site in sites or ()]
    products = {
        s.rule.node for s in uses if isinstance(s.rule, Product) and is_normalized(s.rule.node)
    }
    return {
        name
        for name, sites in batch.sites.items()
        if sites and all(site.rule.node in products for site in sites)
    }


def _is(node: Node, operations: tuple[str, ...]) -> bool:
    return node.name().partition("Backward")[0] in operations
