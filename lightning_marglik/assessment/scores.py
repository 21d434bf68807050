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

from lightning_marglik.cross_validation.confusion import TEMPERATURES, fits
from lightning_marglik.cross_validation.refit import SHRINKAGE
from lightning_marglik.residuals import is_free

_NATS = 3.0  # By which a temperature must fit worse than the best to be ruled out.
_BY_FEATURES = 0.1  # The power of the training labels' temperature that lowers the least allowed.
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


def temperature_of(outputs: Versions, labels: Tensor) -> float:
    """For the network's logits and the true labels: the one nearest 1 that the data allow.

    Left-out logits rule out a temperature if no share of wrong labels lets it fit nearly as well as
    the best. A network that still errs on its training labels may have features that its stand-in
    lacks, so less is ruled out for it.
    """
    shares = fits(outputs.best, labels).amax(1, keepdim=True)
    profiles = ((fits(x, labels) + shares).amax(0) for x in (outputs.outside, _with_gap(outputs)))
    allowed = [TEMPERATURES[profile > profile.max() - _NATS].tolist() for profile in profiles]
    lowest, highest = (geometric_mean(map(end, allowed)) for end in (min, max))
    own = TEMPERATURES[fits(outputs.own, labels)[shares.argmax()].argmax()]
    return min(max(lowest / (own / TEMPERATURES[0]).item() ** _BY_FEATURES, 1.0), highest)


def _with_gap(outputs: Versions) -> Tensor:
    """The network's logits, moved as the stand-in's move when their example is left out."""
    return outputs.own + (outputs.outside - outputs.inside)
