"""Gradient steps on the evidence, for the values that have no fixed point."""

import copy
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils._pytree import tree_leaves

from lightning_marglik.errors import NonFiniteError, SetupError
from lightning_marglik.estimators import LogDet
from lightning_marglik.hyperparameters import Hyperparameter
from lightning_marglik.laplace import Measurement
from lightning_marglik.objective import Objective
from lightning_marglik.tuning import policy
from lightning_marglik.tuning.settings import Settings
from lightning_marglik.tuning.state import State

PRIOR = "prior_precision"


class HyperOptimizer:
    """Climbs the exact log likelihood, minus a log determinant that is linear in the leaves.

    So one curvature pass pays for all its steps. Its optimum in a precision or a noise level is
    MacKay's fixed point. For a value inside the network the log likelihood would take a pass, so
    its slope is held, and the value goes as far as its stride. It keeps nothing between updates:
    :meth:`step` is given its state.

    Attributes:
        names: The hyperparameters that it was made for.
        inner: Those inside the network.
        left_out: The bounds of each noise that goes straight to its fixed point instead.
    """

    def __init__(
        self,
        objective: Objective,
        precision: Tensor,
        settings: Settings,
        inner: Collection[str] = (),
    ) -> None:
        self._settings = settings
        self.names = set(objective.hyperparameters)
        declared = {name: objective.hyperparameters[name] for name in objective.values}
        noises = objective.noises if settings.fixed_point else []
        self.left_out = {name: declared[name].bounds for name in noises if name not in inner}
        self._stepped = {name: h for name, h in declared.items() if name not in self.left_out}
        if not settings.fixed_point:
            self._stepped[PRIOR] = Hyperparameter(precision, positive=True)
        self.inner = inner
        self._leaves = {
            name: h.to_leaf(h.value).clone().requires_grad_() for name, h in self._stepped.items()
        }
        self._parts: dict[str, Any] = {}
        if self._leaves:
            configure = getattr(objective.model, "configure_hyper_optimizer", self._default)
            self._parts = _optimizer_and_scheduler(configure(list(self._leaves.values())))
        self._first_state = self._state()

    def step(
        self, state: State, measurement: Measurement, log_det: LogDet, norms: Tensor
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """One update's steps: the new values, and the optimizer's new state."""
        if not self._leaves:
            return {}, {}
        for name, part in self._parts.items():
            part.load_state_dict(copy.deepcopy((self._first_state | state.hyper_optimizer)[name]))
        present = measurement.values | {PRIOR: state.prior.precision.values}
        evidence = measurement.evidence
        costs = log_det.gradient | {PRIOR: -log_det.effective_parameters / present[PRIOR]}
        values = {name: present[name] for name in self._stepped}
        held = {n: measurement.fit_slopes.get(n, 0 * present[n]) for n in measurement.survey.inner}
        last = state.hyper_optimizer.get("strides", {})
        strides, limits = {}, {}
        for name, h in self._stepped.items():
            reach = _reach(h, present[name])
            if name in held:
                gain = held[name] - costs.get(name, 0) / 2
                strides[name] = _stride(last.get(name), gain, reach)
            limits[name] = _limits(h, present[name], abs(strides.get(name, reach)))
            self._leaves[name].copy_(h.to_leaf(present[name]))

        for _ in range(self._settings.hyper_steps):
            declared = {n: value for n, value in values.items() if n != PRIOR and n not in held}
            fits = (measurement.fit_gradient(declared) if declared else {}) | {PRIOR: -norms / 2}
            for name, h in self._stepped.items():
                now, then = (values[name], present[name]) if h.positive else (1, 1)
                fit = held[name] * then if name in held else fits.get(name, 0) * now
                slope = fit - costs.get(name, 0) * then / 2
                step = torch.zeros_like(values[name]) - slope / evidence.n_data
                is_in_sample = name == PRIOR or name in evidence.gradient
                self._leaves[name].grad = step if is_in_sample else None
            if clip := self._settings.gradient_clip_val:
                torch.nn.utils.clip_grad_norm_(self._leaves.values(), clip)
            self._parts["optimizer"].step()
            for name, h in self._stepped.items():
                values[name] = h.from_leaf(self._leaves[name].clamp_(*limits[name])).clone()
        if not all(value.isfinite().all() for value in values.values()):
            raise NonFiniteError("The hyper-optimizer reached a value that is not finite.")

        if isinstance(scheduler := self._parts.get("scheduler"), ReduceLROnPlateau):
            sign = 1 if scheduler.mode == "max" else -1
            scheduler.step(sign * evidence.value / evidence.n_data)
        elif scheduler:
            scheduler.step()
        return values, self._state() | {"strides": strides}

    def _state(self) -> dict[str, Any]:
        return copy.deepcopy({name: part.state_dict() for name, part in self._parts.items()})

    def _default(self, leaves: list[Tensor]) -> Optimizer:
        """Without moments, Adam takes a value inside the network its whole stride at once."""
        groups = [
            {"lr": _reach(h, h.value), "betas": (0.0, 0.0), "eps": 1e-30}
            if name in self.inner
            else {"lr": _reach(h, h.value) * policy.HYPER_RATE}
            for name, h in self._stepped.items()
        ]
        return torch.optim.Adam(g | {"params": [x]} for g, x in zip(groups, leaves, strict=True))


def _reach(hyperparameter: Hyperparameter, value: Tensor) -> float:
    """How far one update may move a leaf."""
    if hyperparameter.positive:
        return math.log(policy.MOST_FACTOR)
    low, high = hyperparameter.bounds
    return (high - low if math.isfinite(high - low) else max(1, value.abs().max().item())) / 4


def _stride(last: Tensor | None, slope: Tensor, reach: float) -> Tensor:
    """How far, and which way, a value inside the network moves (Riedmiller and Braun, 1993).

    The weights have yet to adapt to the move, so its slope's size says little. The stride grows
    while the slope keeps its sign, and is halved when that turns.
    """
    least, first, most = (reach * share for share in policy.STRIDES)
    if last is None:
        return torch.full_like(slope, first).copysign(slope)
    size = last.to(slope).abs() * torch.where(last.to(slope) * slope > 0, *policy.STRIDE_FACTORS)
    return size.clamp(least, most).copysign(slope)


def _limits(h: Hyperparameter, value: Tensor, reach: Any) -> tuple[Tensor, Tensor]:
    leaf = h.to_leaf(value)
    low, high = h.to_leaf(value.new_tensor(h.bounds).clamp(min=0 if h.positive else -math.inf))
    return (leaf - reach).clamp(min=low), (leaf + reach).clamp(max=high)


def _optimizer_and_scheduler(made: Any) -> dict[str, Any]:
    """Accept the forms that ``configure_optimizers`` may return, for one optimizer."""
    optimizers = [item for item in tree_leaves(made) if isinstance(item, Optimizer)]
    schedulers = [item for item in tree_leaves(made) if isinstance(item, LRScheduler)]
    if len(optimizers) != 1 or len(schedulers) > 1:
        raise SetupError(
            "`configure_hyper_optimizer` must return one optimizer, or an optimizer and a "
            f"scheduler, got {made!r}."
        )
    return dict(zip(("optimizer", "scheduler"), optimizers + schedulers, strict=False))
