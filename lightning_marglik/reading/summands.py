"""From the calls of losses to the terms that they amount to."""

from collections.abc import Hashable

import torch
from torch import Tensor

from lightning_marglik.errors import UnreadableError
from lightning_marglik.likelihoods import (
    Bernoulli,
    Categorical,
    Gaussian,
    Heteroscedastic,
    Huber,
    Laplace,
    Poisson,
)
from lightning_marglik.likelihoods.base import at_least_float32
from lightning_marglik.reading.calls import Call, Calls
from lightning_marglik.reading.losses import LINKS, Loss
from lightning_marglik.reading.parts import (
    FoundTerm,
    Part,
    as_term,
    mixed,
    stacked,
    typical,
    varies,
)
from lightning_marglik.reading.tape import OWN_STEP, Origin, Tape

_LINEAR_IN_THE_TARGET = (Categorical, Bernoulli, Gaussian, Poisson)


def summands(calls: Calls, tape: Tape) -> list[FoundTerm]:
    """The terms of the tape's loss that compare an output with data, each with its own likelihood.

    Losses that are written by hand count only where the step calls no known one. A loss whose
    weights are negative or depend on the network, as a focal loss's do, is not a known one.
    """
    total = calls.values[tape.loss]
    known = calls.with_slopes(calls.known, total)
    found = [call for call in known if _is_fitted(call) and _is_linear(call.slope)]
    if all(map(_is_penalty, found)):
        found += _written_by_hand(calls, total)
    found = [call for call in found if not _is_penalty(call)] or found
    groups: dict[Hashable, dict[Hashable, list[Part]]] = {}
    for call in found:
        loss = call.loss
        part = _observed(call, calls, tape)
        output = id(calls.origins(loss.sources[0])[-1]), part.term.output.shape
        can_mix = loss.kind in _LINEAR_IN_THE_TARGET and not loss.likelihood
        key = part.term.maker or output, part.term.n_data, loss.likelihood or loss.kind
        groups.setdefault(key, {}).setdefault(output if can_mix else call, []).append(part)
    terms = []
    for group in groups.values():
        first = next(iter(group.values()))[0].term
        part = stacked([*map(mixed, group.values())], first.examples or tape.examples)
        terms.append(as_term(part, first.likelihood))
    return terms


def _is_penalty(call: Call) -> bool:
    """A distance from zero regularises, unless the step has no other loss."""
    return call.loss.kind in (Gaussian, Laplace, Huber) and not call.loss.target.any()


def _is_fitted(call: Call) -> bool:
    """Whether the step lowers this loss, and it compares the network with a constant."""
    is_of_data = not call.loss.target.requires_grad and not call.loss.sources[0].is_leaf
    return is_of_data and not (call.slope <= 0).all()


def _is_linear(slope: Tensor) -> bool:
    """A function of the mean, such as its root, still weighs all observations alike."""
    return not ((slope < 0).any() or (slope.requires_grad and varies(slope[slope > 0])))


def _written_by_hand(calls: Calls, total: Tensor) -> list[Call]:
    """The squared errors, absolute errors or cross-entropies in ``total``, if it has one kind."""
    found = []
    for call in calls.with_slopes(calls.by_hand, total):
        if call.loss.kind is Categorical and not call.slope.requires_grad:
            call = _cross_entropy_behind(call)
        elif call.loss.kind is Gaussian and not _is_linear(call.slope):
            call = _normal_behind(call, calls, total)
        if _is_fitted(call) and _is_linear(call.slope):
            found.append(call)
    return found if len({call.loss.kind for call in found}) == 1 else []


def _cross_entropy_behind(call: Call) -> Call:
    """A loss that is linear in the log probabilities has minus its slope for soft targets."""
    dim = call.loss.options["class_dim"] % call.slope.ndim
    is_last = dim == call.slope.ndim - 1
    if (call.slope > 0).any() or not (is_last or dim == 1):
        return call
    shares = -call.slope.sum(dim, keepdim=True)
    target = (-call.slope / shares).nan_to_num(0)
    options = {"class_dim": -1 if is_last else 1}
    loss = Loss(Categorical, call.loss.sources, target, options, divisor=1.0)
    return Call(loss, call.result, shares.squeeze(dim))


def _normal_behind(call: Call, calls: Calls, total: Tensor) -> Call:
    """A squared error times ``c / (2 variance)``, if the rest is ``c / 2 × log(variance)``."""
    inputs = [x for x in calls.makers if x.requires_grad and x.ndim]
    is_used = call.slope > 0
    slope = call.slope.where(is_used, 1)
    sums = total.sum() - (call.slope * call.result).sum(), -slope.log().sum() / 2
    pairs = (
        torch.autograd.grad(x, inputs, retain_graph=True, materialize_grads=True) for x in sums
    )
    # The slope's own graph does not pass through the tensors that come after the variance.
    both = [(a.flatten(), b.flatten()) for a, b in zip(*pairs, strict=True) if b.any()]
    if not both or (call.slope < 0).any():
        return call
    rest, logarithm = both[0]
    c = (rest @ logarithm / (logarithm @ logarithm)).item()
    if not (c > 0 and (rest - c * logarithm).norm() < 1e-2 * rest.norm()):
        return call
    mean = call.loss.sources[0]
    variance = (c / 2 / slope).reshape_as(mean)
    loss = Loss(Heteroscedastic, (mean, variance), call.loss.target, link="variance", divisor=1.0)
    return Call(loss, call.result, c * is_used.to(slope))


def _observed(call: Call, calls: Calls, tape: Tape) -> Part:
    loss = call.loss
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

    loader = _loader_of(loss, calls)
    examples = loader.examples if loader else tape.examples
    is_drawn = not loader and tape.draws(calls.origins(output), target)
    examples = tape.drawn if is_drawn else examples
    if len(loss.sources) == 1:
        rows = int(tape.is_time_major), examples
        output, target, shares = _unflattened(loss, output, target, shares, calls, *rows)
    term = FoundTerm(
        torch.atleast_1d(LINKS[loss.link](*map(at_least_float32, (output, *loss.sources[1:])))),
        torch.atleast_1d(target),
        loss.likelihood or loss.kind(**options),
        n_data=loader.n_data if loader else None,
        factor=slope.item() if shares is None else 0.0,
        is_called=bool(loss.likelihood),
        maker=_maker(loss, calls),
        examples=examples if loader or is_drawn else None,
    )
    return Part(
        term, shares, 1.0 if call.weights is None else typical(call.weights), id(loss.target)
    )


def _loader_of(loss: Loss, calls: Calls) -> Origin | None:
    """Among several, that of the target. If a module made that, one whose batch fits the output."""
    own, others = (
        [calls.loaders[x] for x in calls.origins(side) if x in calls.loaders]
        for side in (loss.target, loss.sources[0])
    )
    rows = {x.shape[:1] for x in calls.origins(loss.sources[0])}
    fitting = [x for x in (*others, *calls.loaders.values()) if (x.examples,) in rows]
    return next(iter(own + fitting + others), None)


def _maker(loss: Loss, calls: Calls) -> Hashable:
    """The module's output that a loss is of, and its width, which tells slices of it apart."""
    source = loss.sources[0]
    maker = next((calls.makers[x] for x in calls.origins(source) if x in calls.makers), None)
    return maker and (maker, source.shape[1] if source.ndim == 2 else None)


def _common_shape(output: Tensor, target: Tensor) -> torch.Size:
    shape = torch.broadcast_shapes(output.shape, target.shape)
    if shape.numel() != output.numel():
        raise UnreadableError(
            f"The loss broadcasts outputs of shape {tuple(output.shape)} against targets of shape "
            f"{tuple(target.shape)}, so each output is compared with every target. Give them one "
            f"shape, as with `output.view_as(target)`. If that is meant: {OWN_STEP}"
        )
    return shape


def _unflattened(
    loss: Loss,
    output: Tensor,
    target: Tensor,
    shares: Tensor | None,
    calls: Calls,
    dim: int,
    examples: int | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Undo the flattening of tokens or pixels, and move the examples from ``dim`` to the front."""
    whole = next((x for x in calls.origins(output) if x.shape[dim : dim + 1] == (examples,)), None)
    has_classes = loss.kind is Categorical or target.shape != output.shape
    if whole is None or (whole is output and (has_classes or not dim)):
        return output, target, shares
    if has_classes and (output.ndim, output.shape[-1]) != (2, whole.shape[-1]):
        return output, target, shares
    observed = whole.shape[:-1] if has_classes else whole.shape
    if not has_classes or target.shape == output.shape:
        target = target.reshape(whole.shape)
    elif target.numel() == observed.numel():
        target = target.reshape(observed)
    else:
        return output, target, shares
    if shares is not None and shares.ndim:
        shares = shares.reshape(observed).movedim(dim, 0)
    return whole.movedim(dim, 0) if dim else whole, target.movedim(dim, 0), shares
