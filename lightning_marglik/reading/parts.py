"""A loss's calls as parts of a term, and how several parts become one."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_marglik.likelihoods import Categorical, Likelihood
from lightning_marglik.term import Term


@dataclass(frozen=True, kw_only=True)
class FoundTerm(Term):
    """A term that was read from a step.

    Attributes:
        factor: What the step multiplies its mean loss by: 64 for a sum over 64 examples.
        is_called: Whether that loss is the likelihood's own, and not its usual one.
        sources: What the network gave the loss.
        link: The name of the way from those to ``output``.
        maker: Where in the network they come from, which tells it from other terms.
        repeats: How often it holds each observation, as with two views of one example.
    """

    factor: float = 0.0
    is_called: bool = False
    sources: tuple[Tensor, ...] = ()
    link: str = "identity"
    maker: Hashable = None
    repeats: float = 1

    def count(self) -> Tensor:
        return super().count() / self.repeats

    def detached(self) -> "FoundTerm":
        return replace(self, output=self.output.detach(), target=self.target.detach(), sources=())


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


def stacked(parts: Sequence[Part]) -> Part:
    """For losses of several calls of one module, as in a loop over examples or over time."""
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
    output, target, shares = map(torch.cat, zip(*rows, strict=True))
    repeats = len(parts) / len({part.target for part in parts})
    term = replace(pairs[0][0], output=output, target=target, repeats=repeats)
    return Part(term, shares, parts[0].size, parts[0].target)


def as_term(part: Part) -> FoundTerm:
    """With its factor, and with example weights if its observations count unequally."""
    if part.shares is None:
        return part.term
    term, shares = _with_shares(part)
    size = part.size
    masses = term.likelihood.masses(term.output.detach(), term.target)
    term = replace(term, factor=(shares * masses).sum().item())
    if not varies(shares[masses > 0]) and abs(size - 1) < 1e-5:
        return term
    return replace(term, example_weight=shares * (size / max(typical(shares), 1e-30)))


def _with_shares(part: Part) -> tuple[FoundTerm, Tensor]:
    """The term with any classes last, and a share for each observation."""
    term, shares = part.term, part.shares
    if isinstance(likelihood := term.likelihood, Categorical) and likelihood.class_dim == 1:
        likelihood.class_dim = -1
        is_soft = term.target.shape == term.output.shape
        target = term.target.movedim(1, -1) if is_soft else term.target
        term = replace(term, output=term.output.movedim(1, -1), target=target, link="classes_last")
    masses = likelihood.masses(term.output.detach(), term.target)
    shares = term.factor / masses.sum().clamp(min=1e-30) if shares is None else shares
    return term, (shares.reshape_as(masses) if shares.ndim else shares) * (masses > 0).to(masses)


def _soft_target(term: FoundTerm, share: Tensor) -> Tensor:
    likelihood: Likelihood = term.likelihood
    if isinstance(likelihood, Categorical):
        logits, labels, _ = likelihood.read(term.output.detach(), term.target)
        return share[..., None] * labels.added_to(torch.zeros_like(logits))
    return share * term.target
