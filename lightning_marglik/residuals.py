"""How closely a network fits a sample of its training data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_marglik.curvature import Curvature
from lightning_marglik.curvature.survey import is_live
from lightning_marglik.devices import normal_like, widest_float
from lightning_marglik.errors import NonFiniteError
from lightning_marglik.estimators.base import Statistics, add_to
from lightning_marglik.term import Term

_MASKED = -80  # A logit below this has been set there to rule its class out, often to -100.


@dataclass(frozen=True)
class Fit:
    """Of the leading term, measured with no dropout and against hard labels.

    Attributes:
        misfit: The squared errors over those of the best constant: 0 for a perfect fit, and 1 for
            a network that has learnt nothing. For labels, the errors are in probability.
        accuracy: The share of the labels that the network predicts, if the targets are labels.
    """

    misfit: float
    accuracy: float | None


class Observations(NamedTuple):
    """One observation of each example that has any: a row of outputs, and its targets.

    Attributes:
        places: Which of the term's outputs are in those rows.
        errors: The network's, with a row for each observation.
        targets: The errors of outputs that are all zero, which are the targets but for a constant.
    """

    places: Tensor
    errors: Tensor
    targets: Tensor


def observations(term: Term, seed: int) -> Observations:
    """Take each example's whole output if that is one vector, and else one token or pixel."""
    term = term.detached()
    output, likelihood = term.output, term.likelihood
    is_counted = term.weighted(likelihood.masses(output, term.target)) > 0
    if output[0].squeeze().ndim > 1:
        places = _one_position(term, is_counted, seed)
    else:
        places = is_counted.reshape(len(output), -1).any(1, keepdim=True)
        places = places.expand(-1, output[0].numel()).reshape(output.shape)
    errors = [likelihood.errors(x, term.target) for x in (output, torch.zeros_like(output))]
    if is_counted.shape == output.shape:
        errors = [each.where(is_counted, 0) for each in errors]
    width = max(1, int(places.reshape(len(output), -1).sum(1).max()))
    return Observations(places, *(each[places].view(-1, width) for each in errors))


@torch.enable_grad()
def _one_position(term: Term, is_counted: Tensor, seed: int) -> Tensor:
    """The outputs that one observation of each example depends on, however they are laid out."""
    is_counted = is_counted.reshape(len(term.output), -1)
    lots = normal_like(is_counted.shape, term.output, seed).where(is_counted, -torch.inf)
    chosen = lots.argmax(1, keepdim=True)
    probe = normal_like(term.output.shape, term.output, seed).sigmoid().requires_grad_()
    each = term.likelihood.log_prob(probe, term.target).reshape(is_counted.shape) * is_counted
    (slopes,) = torch.autograd.grad(each.gather(1, chosen).sum(), probe)
    places = (slopes != 0).flatten(1)
    is_whole = places.sum(1, keepdim=True) == places.sum(1).max()
    return (places & is_whole).view(slopes.shape)


def watch_fit(curvature: Curvature) -> Callable[[], Fit | None]:
    """Measure the fit alongside the next pass. The result sums it up, or finds no observation.

    Call both inside ``guarded``, on every rank.
    """
    sums: Statistics = {}

    def add_batch(terms: list[Term]) -> None:
        for key, value in _sums(terms[0], curvature.sample.seed).items():
            add_to(sums, key, value)

    return partial(_summed_up, curvature, curvature.passes.alongside(add_batch), sums)


def _sums(term: Term, seed: int) -> Statistics:
    """Rows of different widths, as of padded sequences, each have their own best constant."""
    if not is_live(term):
        return {}
    rows = observations(term, seed)
    errors, targets = (x.to(widest_float(x.device)) for x in (rows.errors, rows.targets))
    width = targets.shape[1]
    sums: Statistics = {
        "errors": errors.square().sum(),
        "targets": targets.square().sum(),
        ("total", width): targets.sum(0),
        ("rows", width): targets.new_tensor(len(targets)),
    }
    if term.likelihood.has_labels:
        sums["labels"] = term.likelihood.count(term.output, term.target)
        sums["right"] = sums["labels"] * term.likelihood.accuracy(term.output, term.target)
    return sums


def _summed_up(curvature: Curvature, seen: list[None], own: Statistics) -> Fit | None:
    curvature.passes.completed(seen)
    sums = curvature.ranks.sum_each(own)
    if not sums:
        return None
    squares = sums["targets"]
    spread = squares - sum(
        sums["total", key[1]].square().sum() / rows.clamp(min=1)
        for key, rows in sums.items()
        if key[0] == "rows"
    )
    if spread <= 100 * torch.finfo(squares.dtype).eps * squares:  # The targets are all alike.
        return None
    if not (misfit := sums["errors"] / spread).isfinite():
        raise NonFiniteError("The network's errors on the sampled batches are not finite.")
    accuracy = (sums["right"] / sums["labels"]).item() if "labels" in sums else None
    return Fit(misfit.item(), accuracy)


def is_free(output: Tensor, has_labels: bool = True) -> Tensor:
    """Which outputs are the network's, and not a mask's."""
    return output > (_MASKED if has_labels else -torch.inf)
