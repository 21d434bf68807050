"""The rule for the decay: add while the network fits its data more closely than its goal.

The evidence says how the decay is shared among the weights, and how much is the most.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from lightning_marglik.tuning import policy


class Weight(NamedTuple):
    """One weight tensor's decay. All but its size are in the units of its optimizer.

    Attributes:
        size: ``‖θ - mean‖²``.
        own: The user's decay toward the prior's mean.
        change: What the tuner now adds to that. It is negative if the user's has been lowered.
        wanted: The decay that the evidence asks for.
        bearable: The most that can be added before the weight is little more than noise.
    """

    size: float
    own: float
    change: float
    wanted: float
    bearable: float

    @property
    def room(self) -> float:
        """The most that may be added."""
        return max(0.0, min(self.wanted - self.own, self.bearable))


def goal(left_out: float) -> float:
    """The misfit to hold a network at, from its stand-in's on examples that were left out.

    Where labels are mostly noise, both are near 1, and a closer fit would only memorise. Where the
    stand-in predicts well, the network may fit almost exactly.
    """
    return min(left_out, 1.0) ** policy.GOAL_POWER


def fastest(goal: float, is_matrix: bool, is_last: bool, is_sgd: bool) -> float:
    """The most that added decay may take of a weight in one step.

    The last layer sets the confidence. Hidden matrices hold the features, so they get their whole
    limit only where there is much noise to forget. Biases and gains get nothing.
    """
    if is_last:
        return policy.FASTEST_LAST_LAYER
    return is_matrix * (policy.FASTEST_UNDER_SGD if is_sgd else policy.FASTEST) * (1 + goal) / 2


def next_fraction(fraction: float, misfit: float, goal: float, pace: float) -> float:
    """The share of each weight's room to add. Updates that are closer have a lower ``pace``."""
    excess = max(-1.0, min(1.0, policy.RESPONSE * (_log_odds(goal) - _log_odds(misfit))))
    return max(0.0, min(1.0, fraction + pace * excess))


def changes(weights: Mapping[str, Weight], fraction: float, is_loose: bool) -> dict[str, float]:
    """What to add to each weight's decay.

    A far too strong one is lowered to the evidence's, from the time that the fit ``is_loose``.
    """
    found = {}
    for name, weight in weights.items():
        is_too_strong = is_loose and weight.own > policy.TOO_STRONG * weight.wanted
        is_lowered = is_too_strong or weight.change < 0
        found[name] = fraction * weight.room + is_lowered * min(0.0, weight.wanted - weight.own)
    return {name: change for name, change in found.items() if change}


def limit(weights: Collection[Weight], fraction: float, is_loose: bool) -> str:
    """What kept an update from adding more: ``"goal"``, ``"evidence"`` or ``"speed"``."""
    if is_loose or (fraction < 1 and any(weight.room for weight in weights)):
        return "goal"
    held = sum(weight.size for weight in weights if weight.room == weight.bearable)
    return "speed" if 2 * held > sum(weight.size for weight in weights) else "evidence"


def share_in_force(weights: Collection[Weight]) -> float:
    """The decay that training has over the one that the evidence asks for, by the weights' size."""
    shares = sum(x.size * (x.own + x.change) / x.wanted for x in weights if x.wanted)
    return shares / (sum(weight.size for weight in weights) or 1.0)


def memorises(misfit: float, wrong: Mapping[str, Any]) -> bool:
    """Whether a network may be learning the ``wrong`` labels that its stand-in has found.

    One that learns only true classes cannot get below a least misfit, and its stand-in reaches a
    higher one. Leaving out its worst labels before it is between the two would keep it from
    learning the hard right ones.
    """
    least = 1 - (1 - wrong["share"] * wrong["classes"] / max(1, wrong["classes"] - 1)) ** 2
    return misfit < least + policy.MEMORISING * (wrong["misfit"] - least)


def _log_odds(misfit: float) -> float:
    misfit = max(1e-12, min(misfit, 1 - 1e-12))
    return math.log(misfit / (1 - misfit))
