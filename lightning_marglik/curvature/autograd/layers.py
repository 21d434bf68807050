"""Recognise a layer, a matrix and its bias, by what it computes and not by how it is spelled."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from lightning_marglik.curvature.autograd.graph import downstream_of
from lightning_marglik.curvature.autograd.rules import (
    Broadcast,
    Convolution,
    Lookup,
    Matmul,
    Product,
)
from lightning_marglik.curvature.autograd.sites import Site, only_site


class Layer(NamedTuple):
    """A weight matrix, or one for each group of channels, and the bias that extends its input.

    Attributes:
        sides: Of its Kronecker factors: the inputs with the bias, and the outputs. An embedding
            has only the second, because its inputs' factor is diagonal.
    """

    bias: str | None
    groups: int
    sides: tuple[int, ...]


def find_layers(sites: Mapping[str, list[Site] | None]) -> dict[str, Layer]:
    """The weights all of whose uses are the same product with the whole of it."""
    whole = {name: uses for name, uses in sites.items() if uses and all(s.is_direct for s in uses)}
    added_at = {
        frozenset(site.rule.node for site in uses): name
        for name, uses in whole.items()
        if all(_is_added(site) for site in uses)
    }
    layers = {}
    for name, uses in whole.items():
        if all(isinstance(site.rule, Lookup) and not site.path for site in uses):
            layers[name] = Layer(None, 1, (uses[0].rule.shape[1],))
        elif all(isinstance(site.rule, Product) for site in uses) and _are_alike(uses):
            groups, outputs, inputs = uses[0].sides()
            fused = frozenset(site.rule.node for site in uses)
            following = frozenset((site.onward or [site.rule.node])[-1] for site in uses)
            bias = added_at.get(fused) or added_at.get(following)
            if bias and not _is_for_each_output(whole[bias], uses[0]):
                bias = None
            layers[name] = Layer(bias, groups, (inputs + bool(bias), outputs))
    return layers


def is_fused_bias(sites: list[Site] | None, matrix: Site) -> bool:
    """Whether a weight is only added to each output of that ``matrix``, in one operation."""
    bias = only_site(sites)
    place = matrix.rule.node, matrix.rule.output_shape[1:]
    is_there = bias and not bias.path and (bias.rule.node, bias.rule.shape) == place
    return bool(bias and is_there and matrix.is_as_in_linear and _is_added(bias))


class InputShape(NamedTuple):
    """That of one number for each input of a layer, and whether these come from another layer."""

    shape: list[int]
    is_hidden: bool


def input_shapes(sites: Mapping[str, list[Site] | None]) -> dict[str, InputShape]:
    """For each dense layer and ungrouped convolution that has several inputs."""
    uses = {name: sites[name] or [] for name in find_layers(sites)}
    uses = {name: each for name, each in uses.items() if isinstance(each[0].rule, Product)}
    products = {site.rule.node for each in uses.values() for site in each}
    later = downstream_of(products)
    found = {}
    for name, (site, *others) in uses.items():
        whole = site.to_weight(torch.zeros(1, *site.rule.shape)).shape[1:]
        groups, _, inputs = site.sides()
        shape = []
        if type(site.rule) is Convolution:
            shape = [size if dim == 1 else 1 for dim, size in enumerate(whole)]
        elif isinstance(site.rule, Matmul):  # The dimensions along which the input changes.
            places = (site.order() % inputs).view(whole)
            shape = [size if places.diff(dim=dim).any() else 1 for dim, size in enumerate(whole)]
        if groups == 1 and math.prod(shape) > 1:
            found[name] = InputShape(shape, any(s.rule.node in later for s in (site, *others)))
    return found


def _is_added(site: Site) -> bool:
    """Whether the operation adds the weight to something else, and scales neither."""
    rule = site.rule
    is_plain = isinstance(rule, Broadcast) and not rule.other and rule.factor == 1
    return is_plain and getattr(rule.saved, "alpha", 1) == 1


def _are_alike(uses: list[Site]) -> bool:
    """Whether the weight's elements have the same roles in each. A tied decoder swaps them."""
    if len(uses) == 1 or all(site.is_as_in_linear for site in uses):
        return True
    sides = uses[0].sides()
    order = uses[0].order()
    return all(site.sides() == sides and site.order().equal(order) for site in uses[1:])


def _is_for_each_output(bias: list[Site], product: Site) -> bool:
    """Whether each of the product's outputs gets one element of ``bias``, at every position."""
    groups, outputs, _ = product.sides()
    size = math.prod(bias[0].rule.shape)
    if size != groups * outputs:
        return False
    adding = next(s.rule for s in bias if s.rule.node in (product.rule.node, *product.onward))
    if adding.node is product.rule.node:
        return True
    marks = torch.arange(float(size)).view(adding.shape).expand(adding.output_shape)
    for node in reversed(product.onward[:-1]):
        marks = node(marks)  # type: ignore[operator]
    marks = product.rule.rows(marks).flatten(0, 1)
    return bool((marks == marks[:1]).all()) and len(marks[0].unique()) == size
