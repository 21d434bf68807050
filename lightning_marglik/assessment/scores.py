"""From left-out predictions to an error, a temperature and the labels' credibility.

Each function takes the same examples' outputs in four versions. The constants were chosen on drawn
recipes, and docs/method.md gives the reasons.
"""

import math
from statistics import geometric_mean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_marglik.cross_validation.refit import SHRINKAGE
from lightning_marglik.residuals import is_free

_OCTAVES, _TEMPERATURES = 4, 81
_MOST_WRONG, _SHARES = 0.6, 61
_NATS = 2.0  # By which a share of wrong labels must fit better than a smaller one.
_BY_CHANCE = 4.0  # Over the root of the labels' number: the noise in a fitted log temperature.
_BY_FEATURES = 0.25  # Of the log temperature of the training labels, above the lowest.
_MOST_SCALE = 2.0
_OVERLAP = 1.5  # Left-out errors vary this much more than independent ones, as folds share data.
_LABEL_BIAS = 0.06  # Of one label's standard deviation.
_VALUE_BIAS = 0.2  # Of the share of the squared error that training does not show.


class Versions(NamedTuple):
    """The network's ``own`` outputs, and its stand-in's, as in ``Refit``."""

    own: Tensor
    outside: Tensor
    inside: Tensor
    best: Tensor


class Expected(NamedTuple):
    """On new examples. The log likelihood is of one observation."""

    error: float
    error_stderr: float
    training_error: float
    log_likelihood: float
    log_likelihood_stderr: float


class Noise(NamedTuple):
    """What a model of uniformly wrong labels finds.

    Attributes:
        share: The likeliest share of wrong labels, or 0 if none fits as well.
        least_share: The lowest that fits nearly as well.
        temperature: For the network's logits.
        of_given: For the ``best`` logits, to predict labels such as the given ones.
        of_true: The same, to predict true labels.
    """

    share: float
    least_share: float
    temperature: float
    of_given: float
    of_true: float


def of_values(outputs: Versions, targets: Tensor) -> Expected:
    """The root mean squared error, and the log likelihood of normal errors of that size."""
    squares = [(each - targets).square() for each in outputs]
    own, outside, inside, best = (each.mean().item() for each in squares)
    # A linear copy interpolates more wildly than a network, and at its best it is tamer.
    squared = math.sqrt((own + SHRINKAGE * max(0, outside - inside)) * max(own, best)) or 1e-30
    by_chance = squares[1].std().item() / (outside or 1) / len(targets) ** 0.5 / 2
    relative = math.hypot(by_chance, _VALUE_BIAS * (1 - own / squared))
    log_likelihood = -math.log(2 * math.pi * math.e * squared) / 2
    return Expected(squared**0.5, relative * squared**0.5, own**0.5, log_likelihood, relative)


def to_scale(outputs: Versions) -> Versions:
    """With the stand-in's logits as large as the network's, which grow on past a perfect fit."""
    free = is_free(outputs.own)
    own, inside = (x.where(free, torch.nan) for x in (outputs.own, outputs.inside))
    sizes = [(x - x.nanmean(-1, keepdim=True)).square().nansum() for x in (own, inside)]
    scale = (sizes[0] / sizes[1]).sqrt().nan_to_num(1, 1).clamp(1, _MOST_SCALE)
    return outputs._replace(outside=scale * outputs.outside, inside=scale * outputs.inside)


def of_labels(outputs: Versions, labels: Tensor) -> Expected:
    """The share of errors, and the log likelihood with no smoothing or class weights."""
    versions = outputs.own, outputs.outside, _with_gap(outputs)
    own, *others = ((x.argmax(1) != labels).double().mean().item() for x in versions)
    error = max(own, min(others))  # Both tend to be too high, in different cases.
    spread = math.sqrt(max(error * (1 - error), 1 / len(labels)))
    stderr = spread * math.sqrt(_OVERLAP / len(labels) + _LABEL_BIAS**2)
    fit, outside, inside, _ = (-F.cross_entropy(x, labels, reduction="none") for x in outputs)
    gaps = SHRINKAGE * (inside - outside)
    fit_stderr = gaps.std().item() / len(labels) ** 0.5
    return Expected(error, stderr, own, (fit - gaps).mean().item(), fit_stderr)


def noise_in(outputs: Versions, labels: Tensor) -> Noise:
    """Fit ``p(label) = (1 − ε) p + ε (1 − p) / (classes − 1)`` in ε and a temperature."""
    temperatures = 2 ** torch.linspace(-_OCTAVES, _OCTAVES, _TEMPERATURES)
    shares, classes = torch.linspace(0, _MOST_WRONG, _SHARES), outputs.own.shape[1]
    shares = shares[shares < 1 - 1.2 / classes]  # Labels say nothing if all are equally likely.

    def fits(logits: Tensor, some_shares: Tensor, unknown: int = 1) -> Tensor:
        losses = [F.cross_entropy(logits / t, labels, reduction="none") for t in temperatures]
        exact = -torch.stack(losses)
        # If every left-out label is predicted, one more of unknown class keeps the fit finite.
        unseen = torch.stack([(logits.amin(1) - logits.amax(1)).median() / t for t in temperatures])
        unseen = unseen.clamp(min=-20) / 2
        others = (-exact.expm1() / (classes - 1)).clamp(min=1e-30).log()
        mixed = (torch.logaddexp(exact + (1 - x).log(), others + x.log()) for x in some_shares)
        return torch.stack([each.sum(1) + unknown * unseen for each in mixed])

    table = fits(outputs.best, shares)
    profile = table.amax(1)
    likeliest, least = int(profile.argmax()), int((profile > profile.max() - _NATS).int().argmax())
    share = shares[likeliest : likeliest + 1]
    own = temperatures[fits(outputs.own, share, unknown=0)[0].argmax()].item()
    versions = outputs.outside, _with_gap(outputs)
    left_out = [temperatures[fits(x, share)[0].argmax()].item() for x in versions]
    return Noise(
        share=share.item() if least else 0.0,
        least_share=round(shares[least].item(), 2),
        temperature=_cautious(geometric_mean(left_out), own, len(labels)),
        of_given=temperatures[table[0].argmax()].item(),
        of_true=temperatures[table[likeliest].argmax()].item(),
    )


def _cautious(left_out: float, own: float, labels: int) -> float:
    """The temperature to use, given those that fit left-out labels and the network's ``own``.

    Too high a one does harm, so what chance can explain is taken off. So is more for a network that
    still errs on its training labels: it may have features that its stand-in lacks.
    """
    doubt = _BY_CHANCE / labels**0.5 + _BY_FEATURES * math.log(own * 2**_OCTAVES)
    return max(left_out / math.exp(doubt), min(left_out, max(own, 1.0)))


def true_labels(logits: Tensor, labels: Tensor, share: float) -> Tensor:
    """By Bayes' rule, the probability of each class, given a label that is wrong so often."""
    is_given = F.one_hot(labels, classes := logits.shape[1]).bool()
    evidence = torch.where(is_given, 1 - share, share / (classes - 1))
    return (logits + evidence.log()).softmax(1)


def _with_gap(outputs: Versions) -> Tensor:
    """The network's logits, moved as the stand-in's move when their example is left out."""
    return outputs.own + (outputs.outside - outputs.inside)
