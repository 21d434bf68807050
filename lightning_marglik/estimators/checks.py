"""Make sure that the rules hold for the kernels of this device and this version of torch.

Each kind of operation or layer is checked once in a process.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import cache

import torch
from torch import nn

from lightning_marglik.curvature import Column, Curvature, Linearization
from lightning_marglik.curvature.autograd.layers import find_layers
from lightning_marglik.curvature.autograd.sites import SiteFinder
from lightning_marglik.devices import normal_like
from lightning_marglik.errors import SetupError

_RIGHT: set[Hashable] = set()

# For each of torch's layers that K-FAC factors, a small one and the shape of its input.
_LAYERS: dict[type[nn.Module], tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    nn.Linear: (lambda: nn.Linear(2, 3), (4, 2)),
    nn.Conv1d: (lambda: nn.Conv1d(2, 3, 2), (4, 2, 3)),
    nn.Conv2d: (lambda: nn.Conv2d(2, 3, 2), (4, 2, 3, 3)),
    nn.Conv3d: (lambda: nn.Conv3d(2, 3, 2), (4, 2, 3, 3, 3)),
    nn.RNN: (lambda: nn.RNN(2, 3, batch_first=True), (4, 2, 2)),
    nn.GRU: (lambda: nn.GRU(2, 3, batch_first=True), (4, 2, 2)),
    nn.LSTM: (lambda: nn.LSTM(2, 3, batch_first=True), (4, 2, 2)),
}


def require_right_gradients(curvature: Curvature) -> None:
    """Compare a random mixture of each example's gradient, by the rules, with autograd's."""
    for batch in curvature.first_batch("jacobian"):
        by_size = sorted(batch.sites, key=lambda name: -batch.weights[name].numel())
        smallest = {_kind(batch, name): name for name in by_size if batch.sites[name]}
        if unchecked := [name for kind, name in smallest.items() if kind not in _RIGHT]:
            _RIGHT.update([_kind(batch, name) for name in _confirmed(batch, unchecked)])


def require_factors(curvature: Curvature) -> None:
    """Refuse a standard layer whose kernel has no rule. K-FAC would give it another value."""
    weights = set(curvature.weights.values())
    for module in curvature.objective.model.modules():
        is_covered = any(weight in weights for weight in module.parameters(recurse=False))
        if type(module) in _LAYERS and is_covered:
            weight = next(module.parameters())
            if not _has_factors(type(module).__name__, weight.device):
                raise SetupError(
                    f"On {weight.device.type}, torch {torch.__version__} runs "
                    f"{type(module).__name__} with a kernel that K-FAC cannot factor. Pass "
                    "`estimator=Diagonal()`, or leave those layers out with `subset=`."
                )


def _kind(batch: Linearization, name: str) -> Hashable:
    sites = batch.sites[name] or ()
    uses = {(s.rule.saved.node.name(), s.rule.slot, *(n.name() for n, _ in s.path)) for s in sites}
    return batch.weights[name].device.type, batch.weights[name].ndim, frozenset(uses)


def _confirmed(batch: Linearization, names: list[str]) -> Iterator[str]:
    """Those of ``names`` whose gradients are large enough to tell. It refuses a wrong one."""
    output = batch.term.output
    direction = normal_like(output.shape, output, seed=2)
    mixture = normal_like((len(output),), output, seed=3)
    column = Column(output, direction, batch.weights, {name: batch.sites[name] for name in names})
    mixed = direction * mixture.view(-1, *[1] * (output.ndim - 1))
    weights = [batch.weights[name] for name in names]
    truths = torch.autograd.grad(output, weights, mixed, retain_graph=True)
    rounding = 1e-5 * direction.norm()
    for name, truth in zip(names, truths, strict=True):
        found, size, start = torch.zeros_like(batch.weights[name]), 0.0, 0
        for part in column.chunks(name):
            found += torch.tensordot(mixture[start : start + len(part)].to(part), part, 1)
            size += part.square().sum().item()
            start += len(part)
        if (found - truth).norm() > 0.02 * size**0.5 + rounding:
            operations = {site.rule.saved.node.name() for site in batch.sites[name] or ()}
            raise SetupError(
                f"On {output.device.type}, with torch {torch.__version__}, the rule for "
                f"{', '.join(operations)} disagrees with autograd on {name}. Pass "
                "`estimator=SLQ()`, which needs no rules, or leave it out with `subset=`."
            )
        if truth.norm() > 100 * rounding:
            yield name


@cache
def _has_factors(name: str, device: torch.device) -> bool:
    """Call it inside ``guarded``, which chooses the kernels and keeps the random state."""
    make, shape = _LAYERS[getattr(nn, name)]
    layer = make().to(device)
    with torch.enable_grad():
        output = layer(normal_like(shape, next(layer.parameters()), seed=0))
        output = output[0] if isinstance(output, tuple) else output
    weights = dict(layer.named_parameters())
    layers = find_layers(SiteFinder()(output, weights))
    return {*layers, *(each.bias for each in layers.values())} == set(weights)
