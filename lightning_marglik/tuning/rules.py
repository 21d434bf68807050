"""From a measurement to an amount of decay. Every lean toward more or less is a rule here.

The constants were chosen on the recipes of ``benchmarks/recipes.py``.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_marglik.estimators.base import count_ratio
from lightning_marglik.residuals import Residuals

MOST_FACTOR = 10.0  # The most that one update multiplies or divides a positive value by.
PRECISIONS = (1e-16, 1e16)
_DAMPING = 0.8
_STRIDES = (0.01, 0.15, 0.25)  # The least, the first and the most, of what one update may move.
_OVERCOUNT = 2
_LEAST_IN_FORCE = 0.02
_LEAST_EXPLAINED = 0.03  # With 60% wrong labels, a good classifier explains little more than 0.08.
_TOO_LITTLE = 0.5
_TOO_MUCH = 1.5
_URGENT_HARDNESS = 0.85
_SAFE_ACCURACY = 0.8
_SAFE_DEPTH = 4
_MOST_PULL = 2.5
_SHRINK_STEPS = 100
_SHRINK_STEPS_IF_DEEP = 500


def toward(value: Tensor, target: Tensor) -> Tensor:
    """Most of the way to a fixed point, on a log scale. A target of 0 / 0 moves nothing.

    A full step would swing for ever where the effective parameters go as ``1 / λ``.
    """
    factor = (target / value).nan_to_num(nan=1.0).clamp(min=0) ** _DAMPING
    return value * factor.clamp(1 / MOST_FACTOR, MOST_FACTOR)


def stride(last: Tensor | None, slope: Tensor, reach: float) -> Tensor:
    """How far, and which way, a value inside the network moves (Riedmiller and Braun, 1993).

    The weights have yet to adapt to the move, so its slope's size says little. The stride grows
    while the slope keeps its sign, and is halved when that turns.
    """
    if last is None:
        return torch.full_like(slope, reach * _STRIDES[1]).copysign(slope)
    size = last.to(slope).abs() * torch.where(last.to(slope) * slope > 0, 1.3, 0.5)
    return size.clamp(reach * _STRIDES[0], reach * _STRIDES[2]).copysign(slope)


def anchoring(
    anchors: Sequence[Mapping[str, float]], squares: Mapping[str, Tensor]
) -> dict[str, float]:
    """What each scale-free weight's square is multiplied by, to give its layer its first norm.

    Decay shrinks a layer that feeds a normalisation at no cost to the fit. The evidence would read
    that as a wish for more decay, without end (Antorán et al., 2022). So it is judged at the scale
    that it began with, which describes the same function.
    """
    now = dict(zip(squares, torch.stack([*squares.values()]).tolist(), strict=True))
    factors: dict[str, float] = {}
    for layer in anchors:
        names = [name for name in layer if name in now]
        norm = max(sum(now[name] for name in names), 1e-30)
        factors |= dict.fromkeys(names, max(sum(layer[name] for name in names), 1e-30) / norm)
    return factors


def discount(count: float, rank: float, is_deep: bool) -> float:
    """What an upper estimate is multiplied by, so that a larger problem brings no jump in decay.

    Effective parameters cannot outnumber outputs, and K-FAC counts about twice too many in a deep
    network. A classification loss's settings do better by its whole gradient.
    """
    return min(1 / _OVERCOUNT if is_deep else 1.0, rank / max(count, 1e-30))


def is_deep_for(matrices: int, is_amount: bool) -> bool:
    """Whether the slope in a value inside the network gets a deep network's :func:`discount`.

    With one hidden layer, views find the data's own amounts by the whole slope. With more, they
    would blur the plain images of a hard task.
    """
    return matrices > 1 + is_amount


def cost_at_dose(residuals: Residuals, in_force: float, count: float, log_det: float) -> float:
    """What the log determinant's slope in a classification loss's settings is multiplied by.

    It is measured at the evidence's precision, of which only a fraction is ``in_force``. A robust
    loss would otherwise leave to the prior work that the prior is not allowed to do.
    """
    if residuals.hardness is None:
        return 1.0
    return count_ratio(min(1.0, max(in_force, _LEAST_IN_FORCE)), count, log_det)


def lean(residuals: Residuals, is_deep: bool, is_moving: bool = False) -> float:
    """What a deep classifier's effective parameters are multiplied by, from 1 to 2.

    The evidence is best for the average over the posterior. The one network that training keeps is
    more confident than that average, which costs the more, the more labels it gets wrong. But one
    that ``is_moving``, by values tuned inside it, must keep learning anew, which decay holds back.
    """
    return 1 + (is_deep and not is_moving) * (residuals.hardness or 0)


def felt(residuals: Residuals, demand: float, has_mean: bool) -> float:
    """The share of the evidence's ``demand``, ``θᵀΛθ``, that training feels.

    The outputs scale with the whole of a weight, also where the prior has a mean. So dropout and
    the like show only in the whole pull, and the prior's own effect in that from the mean.
    A regression's pull swings to both sides while its steps are noisy. Decay toward a mean would
    come in at every swing down and only slow it, so the swing's size counts.
    """
    pull = max(residuals.pull, residuals.pull_from_mean)
    return (abs(pull) if has_mean and residuals.hardness is None else pull) / demand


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
    """Until then the weights are small, and the decay that the evidence asks for ends learning.

    So would the values inside the network that it asks for, such as views that blur all labels.
    """
    return residuals.explained > _LEAST_EXPLAINED


def ceiling(residuals: Residuals, backed: float) -> float:
    """The fraction of the evidence's precision that may be reached by adding, from 0 to 1.

    Decay compounds through layers that no normalisation or skip connection separates. In a long
    stack it kills units before it calibrates. And while the precision is on its way down from too
    high a start, the evidence has only ``backed`` that fraction of it.
    """
    by_depth = (_SAFE_DEPTH / max(_SAFE_DEPTH, residuals.depth)) ** 4
    by_fit = has_begun_to_fit(residuals) * min(1.0, backed)
    return by_depth * by_fit * share_beside_a_mean(residuals)


def share_beside_a_mean(residuals: Residuals) -> float:
    """What that ceiling is multiplied by if a regression's targets have a large mean.

    Unless a bias holds it, the matrices do, and training must keep restoring what decay takes from
    it. The outputs' growth with the matrices, their ``depth``, shows how much of it they hold.
    """
    signal = math.inf if residuals.signal is None else residuals.signal
    return min(1.0, signal / max(residuals.depth, 1e-30))


def is_near_enough(felt: float, share: float) -> bool:
    """Whether to leave the user's decay alone. It may serve ends that the evidence cannot see."""
    return _TOO_LITTLE * share < felt < _TOO_MUCH * share


def is_urgent(residuals: Residuals, felt: float, share: float, steps: int) -> bool:
    """Whether updates must stay close, and each measure the curvature.

    Wrong labels are memorised within a few epochs of the decay falling behind, and for good. In a
    run's first ``steps`` all labels are hard, and with a high accuracy few are left to memorise.
    """
    is_hard = (residuals.hardness or 0) > _URGENT_HARDNESS
    is_safe = (residuals.accuracy or 0) > _SAFE_ACCURACY or steps <= _SHRINK_STEPS
    return is_hard and felt < share and not is_safe


def next_fraction(in_force: float, felt: float, share: float) -> float:
    """Add what training lacks, or take away its excess. All are fractions of the precision.

    Where nothing else regularises and training has converged, it feels just what is in force. This
    is then MacKay's fixed point.
    """
    return max(0.0, in_force + share - felt)


def change_in_decay(own: float, wanted: float, fraction: float, ceiling: float) -> float:
    """From the user's ``own`` decay to a ``fraction`` of the evidence's, but never beyond either.

    Adding also stops at the ``ceiling``, which lowers nothing.
    """
    change = sorted([own, fraction * wanted, wanted])[1] - own
    return min(change, max(0.0, ceiling * wanted - own))


def change_for_scale_free(change: float, share: float) -> float:
    """Their decay is never lowered: the evidence cannot tell whether it is too strong."""
    return max(0.0, change) * share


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


def decouples(residuals: Residuals) -> bool:
    """Whether added decay goes round the normalisation of an optimizer whose own does not.

    Through it, decay erases the weights that few examples need, and a classifier's accuracy falls.
    A regression keeps that form, which alone converges to the posterior's mode.
    """
    return residuals.hardness is not None


def shrink_allowance(has_momentum: bool, has_mean: bool, is_coupled: bool = False) -> float:
    """How much of :func:`fastest_shrink` training bears.

    Normalised steps with no momentum, as RMSprop's are by default, are stable only once the loss is
    small. Decay holds the loss up, and training then goes on breaking down every few epochs.
    Decay toward a prior's mean shrinks what was learnt and keeps the rest, which may be random.
    Beside an optimizer's own coupled decay, toward zero, it costs accuracy sooner.
    """
    toward_mean = 0.2 if is_coupled else 0.4
    return (1.0 if has_momentum else 0.1) * (toward_mean if has_mean else 1.0)


def if_worthwhile(added: float, own: float, has_momentum: bool) -> float:
    """What is added to the user's ``own`` decay under normalised steps.

    Without momentum any change decides anew whether the run ends on one of its breakdowns. Less
    than a doubling gains too little for that.
    """
    return added if has_momentum or added >= own else 0.0
