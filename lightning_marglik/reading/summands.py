"""From the calls of losses to the terms that they amount to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_marglik.errors import UnreadableError
from lightning_marglik.likelihoods import Bernoulli, Categorical, Gaussian, Likelihood, Poisson
from lightning_marglik.likelihoods.base import at_least_float32
from lightning_marglik.reading.calls import Call, Calls
from lightning_marglik.reading.losses import LINKS, Loss
from lightning_marglik.reading.tape import OWN_STEP
from lightning_marglik.term import Term

_LINEAR_IN_THE_TARGET = (Categorical, Bernoulli, Gaussian, Poisson)


@dataclass(frozen=True, kw_only=True)
class FoundTerm(Term):
    """A term that was read from a step.

    Attributes:
        factor: What the step multiplies its mean loss by: 64 for a sum over 64 examples.
        is_called: Whether that loss is the likelihood's own, and not its usual one.
        sources: What the network gave the loss.
        link: The name of the way from those to ``output``.
    """

    factor: float = 0.0
    is_called: bool = False
    sources: tuple[Tensor, ...] = ()
    link: str = "identity"

    def detached(self) -> "FoundTerm":
        return replace(self, output=self.output.detach(), target=self.target.detach(), sources=())


class _Part(NamedTuple):
    """A call as a term.

    Attributes:
        shares: Each observation's in the step's loss, unless ``term.factor`` times the mean is it.
        size: Of the user's own example weights, which is comparable from batch to batch.
    """

    term: FoundTerm
    shares: Tensor | None
    size: float


def summands(calls: Calls, total: Tensor, examples: int | None) -> list[FoundTerm]:
    """The terms of ``total`` that compare an output with data, each with a likelihood of its own.

    Losses that are written by hand count only where the step calls no known one.
    """
    found = [call for call in calls.with_slopes(calls.known, total) if _is_fitted(call)]
    for call in found:
        _require_linear(call)
    alike: dict[object, list[_Part]] = {}
    for call in found or _written_by_hand(calls, total):
        loss = call.loss
        part = _observed(call, calls.reshaped, examples)
        of_output = id(origins(loss.sources[0], calls.reshaped)[-1]), part.term.output.shape
        can_merge = loss.kind in _LINEAR_IN_THE_TARGET and not loss.likelihood
        alike.setdefault((of_output, loss.kind) if can_merge else call, []).append(part)
    return [_merged(parts) for parts in alike.values()]


def _is_fitted(call: Call) -> bool:
    """Whether the step lowers this loss, and it compares the network with a constant."""
    assert call.slope is not None
    is_of_data = not call.loss.target.requires_grad and not call.loss.sources[0].is_leaf
    return is_of_data and not (call.slope <= 0).all()


def _is_linear(slope: Tensor) -> bool:
    """A function of the mean, such as its root, still weighs all observations alike."""
    return not ((slope < 0).any() or (slope.requires_grad and _varies(slope[slope > 0])))


def _varies(values: Tensor) -> bool:
    return bool(values.numel() and values.max() > (1 + 1e-5) * values.min())


def _require_linear(call: Call) -> None:
    assert call.slope is not None
    if not _is_linear(call.slope):
        raise UnreadableError(
            f"`training_step` weighs each example's {call.loss.kind.__name__} loss by something "
            "negative, or by something that depends on the network, as a focal loss does. For a "
            "loss over classes, hold `self.loss = FromLoss(your_function)` and return "
            "`self.loss(logits, labels)`."
        )


def _written_by_hand(calls: Calls, total: Tensor) -> list[Call]:
    """The squared errors, absolute errors or cross-entropies in ``total``, if it has one kind."""
    found = []
    for call in calls.with_slopes(calls.by_hand, total):
        assert call.slope is not None
        if call.loss.kind is Categorical and not call.slope.requires_grad:
            call = _cross_entropy_behind(call)
        assert call.slope is not None
        if _is_fitted(call) and _is_linear(call.slope):
            found.append(call)
    return found if len({call.loss.kind for call in found}) == 1 else []


def _cross_entropy_behind(call: Call) -> Call:
    """A loss that is linear in the log probabilities has minus its slope for soft targets."""
    assert call.slope is not None
    dim = call.loss.options["class_dim"] % call.slope.ndim
    is_last = dim == call.slope.ndim - 1
    if (call.slope > 0).any() or not (is_last or dim == 1):
        return call
    shares = -call.slope.sum(dim, keepdim=True)
    target = (-call.slope / shares).nan_to_num(0)
    options = {"class_dim": -1 if is_last else 1}
    loss = Loss(Categorical, call.loss.sources, target, options, divisor=1.0)
    return Call(loss, call.result, shares.squeeze(dim))


def _observed(call: Call, reshaped: Mapping[Tensor, Tensor], examples: int | None) -> _Part:
    loss = call.loss
    assert call.slope is not None
    slope = at_least_float32(call.slope.detach())
    output, target = loss.sources[0], loss.target.detach()
    options = dict(loss.options)
    shares = None
    if loss.divisor is not None:
        shares = slope * (1 if loss.weight is None else loss.weight) / loss.divisor
    if loss.kind is Categorical and not loss.likelihood:
        if output.ndim == 1:
            output, target = output[None], target[None]
        options.setdefault("class_dim", 1 if output.ndim > 2 else -1)
    elif not loss.likelihood:
        shape = _common_shape(output, target)
        target = target.expand(shape).reshape(output.shape)
        if shares is not None and shares.ndim:
            shares = shares.expand(shape).reshape(output.shape)

    if len(loss.sources) == 1:
        output, target, shares = _unflattened(loss, output, target, shares, reshaped, examples)
    sources = (output, *loss.sources[1:])
    term = FoundTerm(
        torch.atleast_1d(LINKS[loss.link](*map(at_least_float32, sources))),
        torch.atleast_1d(target),
        loss.likelihood or loss.kind(**options),
        factor=slope.item() if shares is None else 0.0,
        is_called=bool(loss.likelihood),
        sources=sources,
        link=loss.link,
    )
    return _Part(term, shares, 1.0 if call.weights is None else _typical(call.weights))


def _common_shape(output: Tensor, target: Tensor) -> torch.Size:
    shape = torch.broadcast_shapes(output.shape, target.shape)
    if shape.numel() != output.numel():
        raise UnreadableError(
            f"The loss broadcasts outputs of shape {tuple(output.shape)} against targets of shape "
            f"{tuple(target.shape)}, so each output is compared with every target. Give them one "
            f"shape, as with `output.view_as(target)`. If that is meant: {OWN_STEP}"
        )
    return shape


def origins(tensor: Tensor, reshaped: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """``tensor``, the one that it was reshaped from, and so on."""
    return [tensor, *(origins(reshaped[tensor], reshaped) if tensor in reshaped else [])]


def _unflattened(
    loss: Loss,
    output: Tensor,
    target: Tensor,
    shares: Tensor | None,
    reshaped: Mapping[Tensor, Tensor],
    examples: int | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Undo the flattening of tokens or pixels into the first dimension, which holds examples."""
    whole = next((x for x in origins(output, reshaped) if x.shape[:1] == (examples,)), output)
    has_classes = loss.kind is Categorical or target.shape != output.shape
    if whole is output or (has_classes and (output.ndim, output.shape[-1]) != (2, whole.shape[-1])):
        return output, target, shares
    observed = whole.shape[:-1] if has_classes else whole.shape
    if not has_classes or target.shape == output.shape:
        target = target.reshape(whole.shape)
    elif target.numel() == observed.numel():
        target = target.reshape(observed)
    else:
        return output, target, shares
    return whole, target, shares.reshape(observed) if shares is not None and shares.ndim else shares


def _typical(weights: Tensor) -> float:
    return (weights.sum() / weights.count_nonzero().clamp(min=1)).item()


def _merged(parts: Sequence[_Part]) -> FoundTerm:
    """One term for the losses of one output. As in mixup, their targets are averaged."""
    if len(parts) == 1 and parts[0].shares is None:
        return parts[0].term
    pairs = [_with_shares(part.term, part.shares) for part in parts]
    term, shares = pairs[0]
    size = parts[0].size if len(parts) == 1 else 1.0
    if len(parts) > 1:
        shares = sum(each for _, each in pairs[1:]) + shares
        targets = sum(_soft_target(part, each / shares) for part, each in pairs)
        term = replace(term, target=torch.as_tensor(targets).nan_to_num(0))
    masses = term.likelihood.masses(term.output.detach(), term.target)
    term = replace(term, factor=(shares * masses).sum().item())
    if not _varies(shares[masses > 0]) and abs(size - 1) < 1e-5:
        return term
    return replace(term, example_weight=shares * (size / max(_typical(shares), 1e-30)))


def _with_shares(term: FoundTerm, shares: Tensor | None) -> tuple[FoundTerm, Tensor]:
    """The term with any classes last, and a share for each observation."""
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
        return share[..., None] * likelihood.read(term.output.detach(), term.target)[1]
    return share * term.target
