"""How much a network's fit depends on each input of a layer."""

from collections.abc import Mapping

from torch import Tensor

from lightning_marglik.curvature import Curvature, Linearization
from lightning_marglik.estimators.base import Statistics, add_to


def measure_saliency(curvature: Curvature, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The curvature along each input's own weights, ``wᵀ G w``, by K-FAC and up to a factor.

    It takes one pass, on every rank, and answers for the weights in ``like`` and in those shapes.
    """
    sums = curvature.total(_sums(batch, like) for batch in curvature.batches("fisher"))
    found = {n: sums[n, "slopes"] * sums[n, "inputs"] for n in like if (n, "inputs") in sums}
    # A convolution's patches have the channels last.
    return {n: s.view(-1, like[n].numel()).sum(0).view_as(like[n]) for n, s in found.items()}


def _sums(batch: Linearization, like: Mapping[str, Tensor]) -> Statistics:
    sums: Statistics = {}
    uses = [(name, site) for name in like for site in batch.sites.get(name) or ()]
    (column,) = batch.columns({name for name, _ in uses})
    for name, site in uses:
        matrix = batch.weights[name].flatten()[site.order().argsort()].view(site.sides()[1:])
        add_to(sums, (name, "slopes"), (column.delta(site).flatten(0, -2) @ matrix).square().sum(0))
        for part in site.parts():
            add_to(sums, (name, "inputs"), site.inputs(part).flatten(0, -2).square().sum(0))
    return sums
