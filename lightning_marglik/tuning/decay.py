"""The decay in force on each weight, derived from the state."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from torch import Tensor
from torch.optim import SGD, Optimizer

from lightning_marglik.tuning import policy
from lightning_marglik.tuning.dosing import Weight, fastest
from lightning_marglik.tuning.optimizers import (
    Group,
    coupled_decay,
    decay_of,
    innermost,
    is_coupled,
    rate_of,
)
from lightning_marglik.tuning.settings import Settings
from lightning_marglik.tuning.state import State

_NEARLY_NONE = 1e-30  # At exactly zero, LARS and LAMB would turn their trust ratio off.


class Slot(NamedTuple):
    """A weight's place in an optimizer."""

    name: str
    weight: Tensor
    optimizer: Optimizer
    group: Group


class Amounts(NamedTuple):
    """The three ways in which a weight is decayed."""

    own: float  # The ``weight_decay`` that its optimizer steps with.
    penalty: float = 0.0  # Times its offset from the prior's mean, is added to its gradient.
    shrink: float = 0.0  # Times the learning rate and that offset, is taken from the weight itself.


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
        scale = state.loss.per_nat * settings.temperature / state.n_observations
        self._names = {parameters[name]: name for name in state.covered if not settings.is_fixed}
        prior = state.prior
        if not state.is_tuned and settings.prior_precision is not None:
            prior = prior.at(settings.prior_precision, state.covered)
        elif not state.is_tuned:
            decays, group_of = coupled_decay(optimizers), prior.precision.group_of
            own = {name: decays.get(parameters[name], 0) / scale for name in group_of}
            names = sorted(filter(own.get, own), key=own.__getitem__)  # A group takes its largest.
            prior = prior.at({prior.names[group_of[name]]: own[name] for name in names}, names)
        self.state = replace(state, prior=prior)
        penalties = (scale * prior.precision.values).tolist()
        self._wanted = {name: penalties[i] for name, i in prior.precision.group_of.items()}
        self._layout: object = None
        self._alike: list[list[Slot]] = []
        self._groups: list[tuple[Slot, dict[str, Tensor]]] = []

    def under(self, state: State, optimizers: Sequence[Optimizer]) -> "Decay":
        """The same run's decay, under another state."""
        return Decay(self.settings, self.parameters, state, optimizers)

    def slots(self) -> Iterator[Slot]:
        """The covered weights, but for groups that have zero decay beside decayed ones."""
        groups = [(each, group) for each in self.optimizers for group in each.param_groups]
        has_decay = any(decay_of(group) for _, group in groups)
        for optimizer, group in groups:
            if not (has_decay and group.get("weight_decay") == 0):
                for weight in group["params"]:
                    if weight in self._names:
                        yield Slot(self._names[weight], weight, optimizer, group)

    def alike(self) -> list[list[Slot]]:
        """The slots, in lists that have the same amounts."""
        self._arrange()
        return self._alike

    def groups(self) -> list[tuple[Slot, dict[str, Tensor]]]:
        """For each of the optimizers' groups, its first slot and all of its slots' weights."""
        self._arrange()
        return self._groups

    def exempt(self) -> list[str]:
        """The covered matrices that :meth:`slots` leaves out."""
        decayed = {slot.name for slot in self.slots()}
        return [name for w, name in self._names.items() if w.ndim > 1 and name not in decayed]

    def amounts(self, slot: Slot) -> Amounts:
        """A weight's decay. What is added shrinks it as AdamW would, under any optimizer."""
        own = decay_of(slot.group)
        if self.state.dose.is_whole:
            return Amounts(min(own, _NEARLY_NONE), penalty=self._wanted[slot.name])
        change = self.state.dose.changes.get(slot.name, 0.0)
        if change <= 0:
            return Amounts(max(own + change, min(own, _NEARLY_NONE)))
        return Amounts(own, shrink=change * self._unit(slot))

    def as_penalty(self, slot: Slot) -> float:
        """The L2 coefficient that pulls as hard as what the tuner adds to a weight's decay."""
        amounts = self.amounts(slot)
        return amounts.penalty + amounts.shrink / self._gain(slot)

    def by_input(self, slot: Slot) -> Tensor:
        """The further penalty on each input of a weight that has ratios, within a stable step."""
        haste = 1 if self.state.dose.is_whole else self.state.inputs.haste.get(slot.name, 0)
        excess = haste * (self.state.prior.precision.ratios[slot.name] - 1)
        most = policy.FASTEST_BY_INPUT / max(rate_of(slot.group) * self._gain(slot), 1e-30)
        return (self._wanted[slot.name] * excess).clamp(max=most).to(slot.weight)

    def weights(
        self, sizes: Mapping[str, float], peaks: Mapping[str, float], last: str | None
    ) -> dict[str, Weight]:
        """What the rule needs to know of each weight whose decay it may change.

        Args:
            sizes: The weights' squared distances from the prior's mean.
            peaks: The highest learning rate that each of the optimizers' groups has had.
            last: The matrix that the network applies last.
        """
        state, found, scale_free = self.state, {}, self.state.scale_free
        for first, group in self.groups():
            unit, peak = self._unit(first), peaks.get(first.name) or math.inf
            is_sgd = isinstance(innermost(first.optimizer), SGD)
            # Shrinking a weight that feeds a normalisation only makes its steps noisier.
            for name in (name for name in group if name in sizes and name not in scale_free):
                most = fastest(state.dose.goal or 0, group[name].ndim > 1, name == last, is_sgd)
                found[name] = Weight(
                    size=sizes[name],
                    own=0.0 if state.prior.mean else decay_of(first.group),
                    change=state.dose.changes.get(name, 0.0),
                    wanted=self._wanted[name] * self._gain(first) / unit,
                    bearable=most / unit / peak,
                )
        return found

    def by_group(self) -> dict[str, Change]:
        """In each of the prior's groups, the mean decay of the elements that it has changed."""
        members: dict[str, list[tuple[Change, int]]] = {}
        gains = self.state.dose.gains
        for slot in self.slots():
            own = self.amounts(slot).own
            added = self.as_penalty(slot) * self._gain(slot) / self._unit(slot)
            key, size = self._key(slot), slot.weight.numel()
            if self.amounts(slot).penalty and not (
                slot.name in gains or is_coupled(slot.optimizer, slot.group)
            ):
                members.setdefault(f"{key}/penalty", []).append((Change(0.0, added), size))
                added = 0.0  # It has no size in the optimizer's units until a gain is measured.
            change = Change(decay_of(slot.group), own * (own > _NEARLY_NONE) + added)
            members.setdefault(key, []).append((change, size))
        return {key: _mean(each) for key, each in members.items()}

    def in_force(self) -> dict[str, float]:
        """The same decays alone."""
        return {key: change.now for key, change in self.by_group().items()}

    def _gain(self, slot: Slot) -> float:
        return self.state.dose.gains.get(slot.name, 1.0)

    def _unit(self, slot: Slot) -> float:
        """What the optimizer's ``weight_decay=1`` amounts to as one of AdamW's."""
        return self._gain(slot) if is_coupled(slot.optimizer, slot.group) else 1.0

    def _arrange(self) -> None:
        """Sort the slots again, if the optimizers' groups have changed."""
        groups = [group for each in self.optimizers for group in each.param_groups]
        layout = [(id(group), len(group["params"]), not decay_of(group)) for group in groups]
        if layout == self._layout:
            return
        alike: dict[Hashable, list[Slot]] = {}
        by_group: dict[int, tuple[Slot, dict[str, Tensor]]] = {}
        for slot in self.slots():
            alike.setdefault((id(slot.group), self.amounts(slot)), []).append(slot)
            by_group.setdefault(id(slot.group), (slot, {}))[1][slot.name] = slot.weight
        self._layout, self._alike, self._groups = layout, [*alike.values()], [*by_group.values()]

    def _key(self, slot: Slot) -> str:
        prior = self.state.prior
        group = prior.names[prior.precision.group_of[slot.name]]
        key = "weight_decay" + group.removeprefix("prior_precision")
        classes = {type(innermost(optimizer)) for optimizer in self.optimizers}
        return f"{key}/{type(innermost(slot.optimizer)).__name__}" if len(classes) > 1 else key


def _mean(members: list[tuple[Change, int]]) -> Change:
    """Of the changes that change anything, each of which holds for so many elements."""
    changed = [(change, size) for change, size in members if change.now != change.own]
    if not changed:
        return max(change for change, _ in members)
    now = fmean([change.now for change, _ in changed], [size for _, size in changed])
    return Change(max(change.own for change, _ in changed), now)
