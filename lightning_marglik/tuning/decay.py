"""The decay in force on each weight, derived from the state."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_marglik.ranks import Ranks
from lightning_marglik.tuning import rules
from lightning_marglik.tuning.optimizers import (
    Group,
    Kind,
    coupled_decay,
    decay_of,
    innermost,
    kind_of,
    lacks_momentum,
    log_divisors,
    rate_of,
)
from lightning_marglik.tuning.settings import Settings
from lightning_marglik.tuning.state import State

_NEARLY_NONE = 1e-30  # At exactly zero, LARS and LAMB would turn their trust ratio off.
_STABLE = 0.01  # Of a weight, in a plain step. Momentum carries that up to a hundred times further.


class Slot(NamedTuple):
    """A weight's place in an optimizer."""

    name: str
    weight: Tensor
    optimizer: Optimizer
    group: Group
    kind: Kind


class Amounts(NamedTuple):
    """The three ways in which a weight is decayed."""

    own: float  # The ``weight_decay`` that its optimizer steps with.
    penalty: float = 0.0  # Times its offset from the prior's mean, is added to its gradient.
    shrink: float = 0.0  # Times the learning rate and that offset, is taken from the weight itself.

    def added(self, divisor: float) -> float:
        """The coupled decay that the last two amount to, where a gradient has this ``divisor``."""
        return self.penalty + self.shrink * divisor


class Change(NamedTuple):
    """The user's ``weight_decay``, and the one that is in force."""

    own: float
    now: float


class Decay:
    """Says how each weight is decayed under one state. It changes nothing.

    Until an update has tuned the precision it is the user's: the one that they gave, or else what
    their optimizers' coupled decay amounts to.
    """

    def __init__(
        self,
        settings: Settings,
        parameters: Mapping[str, Tensor],
        state: State,
        optimizers: Sequence[Optimizer],
    ) -> None:
        self.settings = settings
        self.parameters = parameters
        self.optimizers = optimizers
        self.is_deep = sum(parameters[name].ndim > 1 for name in state.covered) > 1
        self._scale = state.loss.per_nat * settings.temperature / state.n_observations
        self._names = {parameters[name]: name for name in state.covered if not settings.is_fixed}
        self._scale_free = state.scale_free
        prior = state.prior
        if not state.is_tuned and settings.prior_precision is not None:
            prior = prior.at(settings.prior_precision, state.covered)
        elif not state.is_tuned:
            decays, group_of = coupled_decay(optimizers), prior.precision.group_of
            own = {name: decays.get(parameters[name], 0) / self._scale for name in group_of}
            names = sorted(filter(own.get, own), key=own.__getitem__)  # A group takes its largest.
            prior = prior.at({prior.names[group_of[name]]: own[name] for name in names}, names)
        self.state = replace(state, prior=prior)
        self._wanted = self._as_decays(prior.precision.values)
        self._layout: object = None
        self._alike: list[list[Slot]] = []

    def under(self, state: State, optimizers: Sequence[Optimizer]) -> "Decay":
        """The same run's decay, under another state."""
        return Decay(self.settings, self.parameters, state, optimizers)

    def slots(self) -> Iterator[Slot]:
        """The covered weights, but for groups that have zero decay beside decayed ones."""
        groups = [(each, group) for each in self.optimizers for group in each.param_groups]
        has_decay = any(decay_of(group) for _, group in groups)
        for optimizer, group in groups:
            if not (has_decay and group.get("weight_decay") == 0):
                kind = kind_of(optimizer, group)
                for weight in group["params"]:
                    if weight in self._names:
                        yield Slot(self._names[weight], weight, optimizer, group, kind)

    def alike(self) -> list[list[Slot]]:
        """The slots, in lists that have the same amounts. It is kept while the groups stay."""
        groups = [group for each in self.optimizers for group in each.param_groups]
        layout = [(id(group), len(group["params"]), not decay_of(group)) for group in groups]
        if layout != self._layout:
            lists: dict[Hashable, list[Slot]] = {}
            for slot in self.slots():
                divisor = self.state.dose.divisors.get(slot.name)
                key = (
                    id(slot.group),
                    self._wanted[slot.name],
                    divisor,
                    slot.name in self._scale_free,
                )
                lists.setdefault(key, []).append(slot)
            self._layout, self._alike = layout, list(lists.values())
        return self._alike

    def exempt(self) -> list[str]:
        """The covered matrices that :meth:`slots` leaves out."""
        decayed = {slot.name for slot in self.slots()}
        return [name for w, name in self._names.items() if w.ndim > 1 and name not in decayed]

    def amounts(self, slot: Slot) -> Amounts:
        """A weight's decay. Short of the whole prior, it is between its own and the evidence's."""
        dose = self.state.dose
        own = decay_of(slot.group)
        if dose.is_whole:
            return Amounts(min(own, _NEARLY_NONE), penalty=self._wanted[slot.name])
        if dose.fraction is None:
            return Amounts(own)
        unit = self.unit(slot)
        wanted = self._wanted[slot.name] / (unit or 1)
        has_mean = bool(self.state.prior.mean)
        counted = own if unit and not has_mean else 0.0
        change = rules.change_in_decay(counted, wanted, dose.fraction, dose.ceiling)
        if slot.name in self._scale_free:
            change = rules.change_for_scale_free(change, dose.scale_free_share)
        if change <= 0:
            return Amounts(own + change)
        divisor = dose.divisors.get(slot.name, 0.0)
        if not divisor and slot.kind is not Kind.UNKNOWN:
            return Amounts(own, penalty=change)
        has_momentum = not lacks_momentum(slot.group)
        allowance = rules.shrink_allowance(has_momentum, has_mean, slot.kind is Kind.COUPLED)
        most = allowance * dose.fastest_shrink / max(rate_of(slot.group), 1e-30)
        penalty = min(change * (unit or 1), divisor and most * divisor)
        penalty = rules.if_worthwhile(penalty, counted * (unit or 1), has_momentum)
        if slot.kind is Kind.DECOUPLED or (slot.kind is Kind.COUPLED and dose.decouples):
            return Amounts(own, shrink=penalty / divisor)
        return Amounts(own, penalty=penalty)

    def by_input(self, slot: Slot) -> Tensor:
        """The further penalty on each input of a weight that has ratios, within a stable step."""
        dose = self.state.dose
        haste = 1 if dose.is_whole else self.state.inputs.haste.get(slot.name, 0)
        excess = haste * (self.state.prior.precision.ratios[slot.name] - 1)
        most = math.inf if slot.name in dose.divisors else _STABLE / max(rate_of(slot.group), 1e-30)
        return (self._wanted[slot.name] * excess).clamp(max=most).to(slot.weight)

    def unit(self, slot: Slot, divisors: Mapping[str, float] | None = None) -> float | None:
        """The coupled decay that the optimizer's ``weight_decay=1`` amounts to, if it is known."""
        divisors = self.state.dose.divisors if divisors is None else divisors
        return {Kind.UNKNOWN: None, Kind.COUPLED: 1.0}.get(slot.kind, divisors.get(slot.name))

    def by_group(self) -> dict[str, Change]:
        """In each group, the decay of the weights that the tuner has changed most."""
        changes: dict[str, list[Change]] = {}
        for slot in self.slots():
            amounts = self.amounts(slot)
            unit = self.unit(slot)
            key = self._key(slot)
            kept = amounts.own if amounts.own > _NEARLY_NONE else 0.0
            added = amounts.added(self.state.dose.divisors.get(slot.name, 0))
            now = kept + (added / unit if unit else 0)
            changes.setdefault(key, []).append(Change(decay_of(slot.group), now))
            if amounts.penalty and not unit:
                changes.setdefault(f"{key}/penalty", []).append(Change(0.0, amounts.penalty))
        return {
            key: max(members, key=lambda change: (abs(change.now - change.own), change.own))
            for key, members in changes.items()
        }

    def measure_divisors(self, ranks: Ranks) -> dict[str, float]:
        """One for each group in each optimizer: the geometric mean over its weights, by ``θ²``."""
        keys = {}
        sums: dict[str, Tensor] = {}
        for slot in self.slots():
            key = keys[slot.name] = self._key(slot)
            sums[key] = sums.get(key, 0) + log_divisors(slot.optimizer, slot.group, slot.weight)
        means = {key: (a / b).exp().item() for key, (a, b) in ranks.sum_each(sums).items()}
        return {name: means[key] for name, key in keys.items() if 0 < means[key] < math.inf}

    def is_changed(self) -> bool:
        """Whether any weight's decay is other than the user's own."""
        return any(self.amounts(slot) != Amounts(decay_of(slot.group)) for slot in self.slots())

    @torch.no_grad()
    def fraction_of(self, precision: Tensor, divisors: Mapping[str, float]) -> float:
        """The penalty that this decay amounts to, over that of ``precision``."""
        prior = self.state.prior
        slots = list(self.slots())
        slots = [slot for slot in slots if slot.name not in self._scale_free] or slots
        offsets = prior.offsets({slot.name: slot.weight for slot in slots}).values()
        squares = [offset.float().square().sum() for offset in offsets]
        decays = self._as_decays(precision)
        present = wanted = 0.0
        for slot, square in zip(slots, torch.stack(squares).tolist() if slots else [], strict=True):
            amounts = self.amounts(slot)
            own = 0.0 if prior.mean else amounts.own * (self.unit(slot, divisors) or 0)
            present += square * (amounts.added(divisors.get(slot.name, 0)) + own)
            wanted += square * decays[slot.name]
        return present / wanted if wanted else 0.0

    def _as_decays(self, precision: Tensor) -> dict[str, float]:
        values = (self._scale * precision).tolist()
        return {name: values[i] for name, i in self.state.prior.precision.group_of.items()}

    def _key(self, slot: Slot) -> str:
        prior = self.state.prior
        group = prior.names[prior.precision.group_of[slot.name]]
        key = "weight_decay" + group.removeprefix("prior_precision")
        classes = {type(innermost(optimizer)) for optimizer in self.optimizers}
        return f"{key}/{type(innermost(slot.optimizer)).__name__}" if len(classes) > 1 else key
