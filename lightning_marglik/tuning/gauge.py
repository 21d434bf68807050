"""Measure how far any optimizer moves a weight for a unit of gradient.

That turns the evidence's precision into a decay, with no table of optimizers. Over some steps, and
apart from decay, a weight moves by ``-gain × Σ rate × gradient``. The gain is 1 for plain SGD, 10
with a momentum of 0.9, and one over the gradient's usual size for Adam.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_marglik.likelihoods.base import at_least_float32

_MATRICES = 4  # In each of an optimizer's groups, so that a step costs few operations.
_ELEMENTS = 256  # Of each. Their median is then known to a few percent.
_PRIME = 1_000_003  # A stride that meets all rows and columns.


class Decays(NamedTuple):
    """What has moved a group's weights beside their gradients.

    Attributes:
        coupled: The optimizer's own decay, if it adds that to the gradient.
        decoupled: Its own decay otherwise.
        shrinks: The tuner's decoupled decay of each weight, toward the ``mean``.
        mean: The prior's, unless that is zero.
    """

    coupled: float
    decoupled: float
    shrinks: Mapping[str, float]
    mean: Mapping[str, Tensor]


class Gauge:
    """Follows a few elements of each group of weights, from one update to the next.

    A group is known by the name of its first weight.

    Attributes:
        distance: The sum of the first group's learning rates over the run's steps.
        peaks: The highest learning rate that each group has had.
    """

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        saved = copy.deepcopy(saved or {})
        self.distance: float = saved.get("distance", 0.0)
        self.peaks: dict[str, float] = saved.get("peaks", {})
        self._windows: dict[str, dict[str, Any]] = saved.get("windows", {})
        self._places: dict[tuple[int, torch.device], Tensor] = {}

    @torch.no_grad()
    def begin(self, group: Mapping[str, Tensor]) -> None:
        """Start to follow a ``group`` from where it is, unless it is being followed."""
        if self._window(group):
            return
        names = [name for name, weight in group.items() if weight.grad is not None]
        if names := [name for name in names if group[name].ndim > 1] or names:
            names = names[:: -(-len(names) // _MATRICES)]
            start = at_least_float32(self._parts([group[name] for name in names]))
            window = {"names": names, "start": start, "sum": 0 * start, "rates": 0.0}
            self._windows[next(iter(group))] = window

    @torch.no_grad()
    def note(self, group: Mapping[str, Tensor], rate: float, scale: Tensor | None) -> None:
        """Call it for each step of a ``group``, whose gradients may have a ``scale``."""
        key = next(iter(group))
        self.peaks[key] = max(rate, self.peaks.get(key, 0.0))
        self.distance += rate * (key == next(iter(self.peaks)))
        if not (window := self._window(group)):
            return
        weights = [group[name] for name in window["names"]]
        gradients = self._parts([0 * x if x.grad is None else x.grad for x in weights])
        if scale is not None:
            gradients = gradients / scale
        gradients = gradients.nan_to_num_(0, 0, 0)  # A scaler skips the steps that overflow.
        window["sum"] = window["sum"].to(gradients.device).add_(gradients, alpha=rate)
        window["rates"] += rate

    @torch.no_grad()
    def gain(self, group: Mapping[str, Tensor], decays: Decays) -> float | None:
        """The median over the group's followed elements, if any have moved."""
        if not (window := self._window(group)):
            return None
        weights = {name: group[name] for name in window["names"]}
        now = self._parts([*weights.values()])
        start, gradient = window["start"].to(now.device), window["sum"].to(now.device)
        mean = self._parts([decays.mean.get(name, 0 * x) for name, x in weights.items()])
        shrink = now.new_tensor([decays.shrinks.get(name, 0) for name in weights])
        halfway = (start + now) / 2  # Where decay has found the weights, on average.
        taken = decays.decoupled * halfway + shrink.repeat_interleave(_ELEMENTS) * (halfway - mean)
        taken, added = window["rates"] * taken, window["rates"] * decays.coupled * halfway
        ratios = ((now - start + taken) / (gradient + added)).abs()
        ratios = ratios[ratios.isfinite() & (ratios > 0) & (gradient != 0)]
        return ratios.cpu().median().item() if len(ratios) else None

    def restart(self) -> None:
        """Measure afresh from the next step."""
        self._windows.clear()

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values for a checkpoint."""
        own = {"distance": self.distance, "peaks": self.peaks, "windows": self._windows}
        return copy.deepcopy(own)

    def _window(self, group: Mapping[str, Tensor]) -> dict[str, Any] | None:
        window = self._windows.get(next(iter(group)))
        return window if window and all(name in group for name in window["names"]) else None

    def _parts(self, tensors: list[Tensor]) -> Tensor:
        """The followed elements of each, end to end."""
        parts = []
        for tensor in tensors:
            if (key := (tensor.numel(), tensor.device)) not in self._places:
                self._places[key] = torch.arange(_ELEMENTS, device=key[1]) * _PRIME % key[0]
            dense = tensor.to_dense() if tensor.is_sparse else tensor
            parts.append(dense.reshape(-1).index_select(0, self._places[key]))
        return torch.cat(parts)
