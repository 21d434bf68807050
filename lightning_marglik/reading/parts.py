"""A loss's calls as parts of a term, and how several parts become one."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_marglik.likelihoods import Categorical, Gaussian, Likelihood
from lightning_marglik.likelihoods.classes import OverClasses
from lightning_marglik.likelihoods.robust import AroundTheOutput
from lightning_marglik.term import Term


@dataclass(frozen=True, kw_only=True)
class FoundTerm(Term):
    """A term that was read from a step.

    Attributes:
        factor: What the step multiplies its mean loss by: 64 for a sum over 64 examples.
        is_called: Whether that loss is the likelihood's own, and not its usual one.
        maker: Where in the network they come from, which tells it from other terms.
        repeats: How often it holds each observation, as with two views of one example.
        examples: How many of the data set's examples it is of, if not the batch's.
    """

    factor: float = 0.0
    is_called: bool = False
    maker: Hashable = None
    repeats: float = 1
    examples: int | None = None

    def count(self) -> Tensor:
        return super().count() / self.repeats


class Part(NamedTuple):
    """A call as a term.

    Attributes:
        shares: Each observation's in the step's loss, unless ``term.factor`` times the mean is it.
        size: Of the user's own example weights, which is comparable from batch to batch.
        target: Identifies the tensor that the step gave as its target.
    """

    term: FoundTerm
    shares: Tensor | None
    size: float
    target: int


def varies(values: Tensor) -> bool:
    """Whether positive ``values`` differ by more than rounding."""
    return bool(values.numel() and values.max() > (1 + 1e-5) * values.min())


def typical(weights: Tensor) -> float:
    """The mean of those that are not zero."""
    return (weights.sum() / weights.count_nonzero().clamp(min=1)).item()


def mixed(parts: Sequence[Part]) -> Part:
    """For losses of one output that are linear in the target. As in mixup, those are averaged."""
    if len(parts) == 1:
        return parts[0]
    pairs = [_with_shares(part) for part in parts]
    shares = torch.stack([each for _, each in pairs]).sum(0)
    targets = torch.stack([_soft_target(term, each / shares) for term, each in pairs]).sum(0)
    return Part(replace(pairs[0][0], target=targets.nan_to_num(0)), shares, 1.0, parts[0].target)


def stacked(parts: Sequence[Part], examples: int | None) -> Part:
    """For losses of several calls of one module, as in a loop over ``examples`` or over time."""
    if len(parts) == 1:
        return parts[0]
    pairs = [_with_shares(part) for part in parts]
    is_ragged = len({shares.shape[1:] for _, shares in pairs}) > 1
    rows = [
        [
            x.flatten(0, shares.ndim - 1) if is_ragged else x
            for x in (term.output, term.target, shares)
        ]
        for term, shares in pairs
    ]
    if len({(output.shape[1:], target.shape[1:]) for output, target, _ in rows}) > 1:
        return parts[0]
    first = pairs[0][0]
    repeats = len(parts) / len({part.target for part in parts})
    is_of_all = all(len(output) == examples for output, _, _ in rows)
    if is_of_all and all(target.equal(first.target) for _, target, _ in rows):
        repeats = len(parts)
    # The steps of a sequence depend on each other, so they must stay in their example's row.
    takes_positions = isinstance(first.likelihood, OverClasses | Gaussian | AroundTheOutput)
    is_over_time = is_of_all and repeats == 1 and (takes_positions or not first.is_called)
    join = partial(torch.stack, dim=1) if is_over_time else torch.cat
    output, target, shares = map(join, zip(*rows, strict=True))
    term = replace(first, output=output, target=target, repeats=repeats)
    return Part(term, shares, parts[0].size, parts[0].target)


def as_term(part: Part, likelihood: Likelihood) -> FoundTerm:
    """With its factor, and with example weights if its observations count unequally.

    If the step called ``likelihood``, the term has that object, and its classes where it wants.
    """
    if part.shares is None:
        return part.term
    term, shares = _with_shares(part)
    size = part.size
    masses = term.likelihood.masses(term.output.detach(), term.target)
    term = replace(term, factor=(shares * masses).sum().item())
    if term.is_called and term.likelihood is not likelihood:
        term = _classes_moved(term, -1, 1, likelihood)
    if not varies(shares[masses > 0]) and abs(size - 1) < 1e-5:
        return term
    return replace(term, example_weight=shares * (size / max(typical(shares), 1e-30)))


def _with_shares(part: Part) -> tuple[FoundTerm, Tensor]:
    """The term with any classes last, and a share for each observation."""
    term, shares = part.term, part.shares
    if isinstance(likelihood := term.likelihood, OverClasses) and likelihood.class_dim == 1:
        likelihood = copy.copy(likelihood)  # It may be the user's.
        likelihood.class_dim = -1
        term = _classes_moved(term, 1, -1, likelihood)
    masses = likelihood.masses(term.output.detach(), term.target)
    shares = term.factor / masses.sum().clamp(min=1e-30) if shares is None else shares
    return term, (shares.reshape_as(masses) if shares.ndim else shares) * (masses > 0).to(masses)


def _classes_moved(term: FoundTerm, source: int, to: int, likelihood: Likelihood) -> FoundTerm:
    is_soft = term.target.shape == term.output.shape
    target = term.target.movedim(source, to) if is_soft else term.target
    return replace(
        term, output=term.output.movedim(source, to), target=target, likelihood=likelihood
    )


def _soft_target(term: FoundTerm, share: Tensor) -> Tensor:
    likelihood: Likelihood = term.likelihood
    if isinstance(likelihood, Categorical):
        logits, labels, _ = likelihood.read(term.output.detach(), term.target)
        return share[..., None] * labels.added_to(torch.zeros_like(logits))
    return share * term.target
