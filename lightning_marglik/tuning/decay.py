"""The decay in force on each weight, derived from the prior and one small state."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_marglik.priors import Prior
from lightning_marglik.ranks import Ranks
from lightning_marglik.residuals import Residuals
from lightning_marglik.tuning import rules
from lightning_marglik.tuning.optimizers import (
    Group,
    Kind,
    decay_of,
    innermost,
    kind_of,
    log_divisors,
)

_NEARLY_NONE = 1e-30  # At exactly zero, LARS and LAMB would turn their trust ratio off.


@dataclass(frozen=True)
class DecayState:
    """What the latest update decided.

    Attributes:
        is_whole: Whether the prior stands in for the optimizers' decay, as a penalty would.
        fraction: If not, how much of it is to be in force. ``None`` leaves training alone.
        ceiling: The fraction beyond which nothing is added to the optimizer's own decay.
        scale_free_share: Of the added decay, for weights that feed a normalisation.
        fastest_shrink: The most that added decay takes of a weight in a step, given a divisor.
        divisors: What each weight's optimizer divides its gradient by, if it normalises steps.
    """

    is_whole: bool = False
    fraction: float | None = None
    ceiling: float = 1.0
    scale_free_share: float = 0.0
    fastest_shrink: float = math.inf
    divisors: dict[str, float] = field(default_factory=dict)


class Demand(NamedTuple):
    """What the evidence asks for, as values of ``θᵀΛθ``, beside what the residuals show.

    Attributes:
        at_fixed_point: The effective parameters, with their lean.
        at_precision: At the new precision, which moves only part of the way there.
    """

    residuals: Residuals
    at_fixed_point: float
    at_precision: float
    n_observations: float

    @property
    def felt(self) -> float:
        """The fraction of the precision that training feels."""
        return self.residuals.pull / max(self.at_precision, 1e-30)

    @property
    def supported(self) -> float:
        """The fraction that the evidence backs: less than 1 while the precision falls."""
        return min(1.0, self.at_fixed_point / max(self.at_precision, 1e-30))


class Slot(NamedTuple):
    """A weight's place in an optimizer."""

    name: str
    weight: Tensor
    optimizer: Optimizer
    group: Group
    kind: Kind


class Amounts(NamedTuple):
    """The three ways in which a weight is decayed.

    Attributes:
        own: The ``weight_decay`` that its optimizer steps with.
        penalty: Times its offset from the prior's mean, is added to its gradient.
        shrink: Times the learning rate and that offset, is taken from the weight itself.
    """

    own: float
    penalty: float = 0.0
    shrink: float = 0.0


class Change(NamedTuple):
    """The user's ``weight_decay``, and the one that is in force."""

    own: float
    now: float


class Decay:
    """Says how each weight that the prior covers is decayed now.

    Args:
        prior: Holds the evidence's precision.
        applies_all: Whether updates put the whole prior in force, and not just what is missing.
        is_given: Whether the user gave the precision to start from.

    Attributes:
        optimizers: Those that train the weights.
        is_deep: Whether the prior covers more than one matrix.
    """

    def __init__(self, prior: Prior, *, applies_all: bool, is_given: bool) -> None:
        self.prior = prior
        self.state = DecayState(is_whole=is_given)
        self.optimizers: Sequence[Optimizer] = ()
        self.is_deep = False
        self._applies_all = applies_all
        self._names: dict[Tensor, str] = {}
        self._wanted: dict[str, float] = {}
        self._scale = 1.0
        self._scale_free: set[str] = set()

    def cover(self, weights: Mapping[str, Tensor], scale: float) -> None:
        """From now on, a precision of 1 on ``weights`` is a coupled decay of ``scale``."""
        precision = self.prior.precision
        values = precision.values.tolist()
        self._names = {weight: name for name, weight in weights.items()}
        self._wanted = {name: scale * values[precision.group_of[name]] for name in weights}
        self._scale = scale
        self._scale_free = self.prior.scale_free
        self.is_deep = sum(weight.ndim > 1 for weight in weights.values()) > 1

    def slots(self) -> Iterator[Slot]:
        """The covered weights, but for groups that have zero decay beside decayed ones."""
        groups = [(own, group) for own in self.optimizers for group in own.param_groups]
        has_decay = any(decay_of(group) for _, group in groups)
        for optimizer, group in groups:
            if not (has_decay and group.get("weight_decay") == 0):
                kind = kind_of(optimizer, group)
                for weight in group["params"]:
                    if weight in self._names:
                        yield Slot(self._names[weight], weight, optimizer, group, kind)

    def amounts(self, slot: Slot) -> Amounts:
        """A weight's decay. Short of the whole prior, it is between its own and the evidence's."""
        state, own = self.state, decay_of(slot.group)
        if state.is_whole:
            return Amounts(min(own, _NEARLY_NONE), penalty=self._wanted[slot.name])
        if state.fraction is None:
            return Amounts(own)
        unit = self.unit(slot)
        wanted = self._wanted[slot.name] / (unit or 1)
        counted = own if unit and not self.prior.mean else 0.0
        change = sorted([counted, state.fraction * wanted, wanted])[1] - counted
        change = min(change, max(0.0, state.ceiling * wanted - counted))
        if slot.name in self._scale_free:  # The evidence cannot tell if theirs is too strong.
            change = max(0.0, change) * state.scale_free_share
        if change <= 0:
            return Amounts(own + change)
        if not (divisor := state.divisors.get(slot.name)):
            return Amounts(own, penalty=change)
        most = state.fastest_shrink / max(float(slot.group["lr"]), 1e-30)
        if slot.kind is Kind.DECOUPLED:
            return Amounts(own, shrink=min(change, most))
        return Amounts(own, penalty=min(change * (unit or 1), most * divisor))

    def unit(self, slot: Slot) -> float | None:
        """The coupled decay that the optimizer's ``weight_decay=1`` amounts to, if it is known."""
        return _unit(slot, self.state.divisors)

    def by_group(self) -> dict[str, Change]:
        """In each group, the decay of the weights that the tuner has changed most."""
        changes: dict[str, list[Change]] = {}
        for slot in self.slots():
            amounts, unit, key = self.amounts(slot), self.unit(slot), self._key(slot)
            kept = amounts.own if amounts.own > _NEARLY_NONE else 0.0
            now = kept + amounts.shrink + (amounts.penalty / unit if unit else 0)
            changes.setdefault(key, []).append(Change(decay_of(slot.group), now))
            if amounts.penalty and not unit:
                changes.setdefault(f"{key}/penalty", []).append(Change(0.0, amounts.penalty))
        return {
            key: max(members, key=lambda change: (abs(change.now - change.own), change.own))
            for key, members in changes.items()
        }

    def measure_divisors(self, ranks: Ranks) -> dict[str, float]:
        """One for each group in each optimizer: the geometric mean over its weights, by ``θ²``."""
        slots = [slot for slot in self.slots() if slot.kind is not Kind.UNKNOWN]
        sums: dict[str, Tensor] = {}
        for slot in slots:
            part = log_divisors(slot.optimizer, slot.group, slot.weight)
            sums[self._key(slot)] = sums.get(self._key(slot), 0) + part
        means = {key: (a / b).exp().item() for key, (a, b) in ranks.sum_each(sums).items()}
        return {s.name: mean for s in slots if 0 < (mean := means[self._key(s)]) < math.inf}

    def decide(
        self, precision: Tensor, demand: Demand, divisors: dict[str, float], steps: int
    ) -> DecayState:
        """The state for the evidence's new ``precision``."""
        residuals, felt = demand.residuals, demand.felt
        per_observation = demand.at_precision / demand.n_observations
        share = rules.share_to_feel(residuals, per_observation, self.is_deep)
        is_own = all(self.amounts(slot) == Amounts(decay_of(slot.group)) for slot in self.slots())
        fraction = None
        if not (is_own and rules.is_near_enough(felt, share)):
            fraction = rules.next_fraction(
                self._fraction_in_force(precision, divisors), felt, share
            )
        return DecayState(
            is_whole=self._applies_all,
            fraction=fraction,
            ceiling=rules.ceiling(residuals) * demand.supported,
            scale_free_share=rules.share_for_scale_free(residuals),
            fastest_shrink=rules.fastest_shrink(residuals, steps, self.is_deep),
            divisors=divisors,
        )

    @torch.no_grad()
    def _fraction_in_force(self, precision: Tensor, divisors: Mapping[str, float]) -> float:
        """The penalty that today's decay amounts to, over that of ``precision``."""
        slots = list(self.slots())
        slots = [slot for slot in slots if slot.name not in self._scale_free] or slots
        offsets = self.prior.offsets({slot.name: slot.weight for slot in slots})
        squares = [offset.float().square().sum() for offset in offsets]
        values, group_of = precision.tolist(), self.prior.precision.group_of
        present = wanted = 0.0
        for slot, square in zip(slots, torch.stack(squares).tolist() if slots else [], strict=True):
            amounts = self.amounts(slot)
            unit = _unit(slot, divisors) or 0.0
            own = 0.0 if self.prior.mean else amounts.own
            present += square * (amounts.penalty + unit * (own + amounts.shrink))
            wanted += square * self._scale * values[group_of[slot.name]]
        return present / wanted if wanted else 0.0

    def _key(self, slot: Slot) -> str:
        group = self.prior.names[self.prior.precision.group_of[slot.name]]
        key = "weight_decay" + group.removeprefix("prior_precision")
        classes = {type(innermost(optimizer)) for optimizer in self.optimizers}
        return f"{key}/{type(innermost(slot.optimizer)).__name__}" if len(classes) > 1 else key


def _unit(slot: Slot, divisors: Mapping[str, float]) -> float | None:
    return 1.0 if slot.kind is Kind.COUPLED else divisors.get(slot.name)
