"""From a measurement to an amount of decay. Every lean toward more or less is a rule here.

The constants were chosen on the recipes of ``benchmarks/recipes.py``.
"""

import math

from lightning_marglik.residuals import Residuals

_LEAST_EXPLAINED = 0.03  # With 60% wrong labels, a good classifier explains little more than 0.08.
_TOO_LITTLE, _TOO_MUCH = 0.5, 1.5
_SAFE_DEPTH = 4
_MOST_PULL = 1.7
_SHRINK_STEPS, _SHRINK_STEPS_IF_DEEP = 100, 500


def lean(residuals: Residuals) -> float:
    """What a deep classifier's effective parameters are multiplied by, from 1 to 2.

    The evidence is best for the average over the posterior. The one network that training keeps is
    more confident than that average, which costs the more, the more labels it gets wrong.
    """
    return 1 + (residuals.hardness or 0)


def share_to_feel(residuals: Residuals, demand: float, is_deep: bool) -> float:
    """How much of the evidence's precision training should feel, from 0 to 1.

    Where no example is hard, the Laplace approximation counts on errors that the network never
    makes, and the whole precision would only leave it underconfident. Layers share the pull, so
    they feel that less. It grows with the ``demand``, ``θᵀΛθ`` per label, which is bounded too.
    """
    if residuals.hardness is None:
        return 1.0
    bound = _MOST_PULL * math.sqrt(residuals.hardness) / max(demand, 1e-30)
    return min(residuals.hardness ** (0.25 if is_deep else 0.5), bound)


def has_begun_to_fit(residuals: Residuals) -> bool:
    """Until then the weights are small, and the decay that the evidence asks for ends learning."""
    return residuals.explained > _LEAST_EXPLAINED


def ceiling(residuals: Residuals) -> float:
    """The fraction of the evidence's precision that may be reached by adding, from 0 to 1.

    Decay compounds through layers that no normalisation or skip connection separates. In a long
    stack it kills units before it calibrates.
    """
    return (_SAFE_DEPTH / max(_SAFE_DEPTH, residuals.depth)) ** 4 * has_begun_to_fit(residuals)


def is_near_enough(felt: float, share: float) -> bool:
    """Whether to leave the user's decay alone. It may serve ends that the evidence cannot see."""
    return _TOO_LITTLE * share < felt < _TOO_MUCH * share


def next_fraction(in_force: float, felt: float, share: float) -> float:
    """Add what training lacks, or take away its excess. All are fractions of the precision.

    Where nothing else regularises and training has converged, it feels just what is in force. This
    is then MacKay's fixed point.
    """
    return max(0.0, in_force + share - felt)


def share_for_scale_free(residuals: Residuals) -> float:
    """How much of the added decay reaches the weights that feed a normalisation, from 0 to 1.

    Shrinking them changes no output and only makes their steps noisier. That helps while wrong
    labels are being learnt, and costs accuracy once the labels are fitted.
    """
    return max(0.0, 3 * (residuals.hardness or 0) - 2)


def fastest_shrink(residuals: Residuals, steps: int, is_deep: bool) -> float:
    """The share of a weight that added decay may take in a step, if the optimizer normalises steps.

    Those do not get smaller as it fits. Under a fast decay the weights are little more than the sum
    of the last few, and accuracy falls; layers compound that. In a run's first ``steps`` any decay
    only slows learning, so it comes in gradually. After those a regression, which has no accuracy
    to lose, is left to the evidence.
    """
    lifetime = _SHRINK_STEPS_IF_DEEP if is_deep else _SHRINK_STEPS
    if steps < lifetime / 2:
        return 2 * steps / lifetime**2
    return math.inf if residuals.hardness is None else 1 / lifetime
