"""Read a loss that calls no known one, by its slopes in the network's outputs."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_marglik.likelihoods import Quantile
from lightning_marglik.likelihoods.base import at_least_float32
from lightning_marglik.likelihoods.general import GeneralLoss
from lightning_marglik.reading.calls import Calls
from lightning_marglik.reading.modes import Calm, Modes
from lightning_marglik.reading.parts import FoundTerm, Part, as_term
from lightning_marglik.reading.tape import Operation, Slot, Tape, at, read_by, repeating

_BESIDE = 1e-2  # How far from a target its two sides are probed, as a share of the mean error.


@dataclass(frozen=True)
class _Tail:
    """The part of a step that follows its last weights.

    Attributes:
        operations: That part's.
        outputs: The network's, which it takes. They have one shape.
        values: The tensors of the whole step.
    """

    tape: Tape
    model: nn.Module
    modes: Modes
    operations: list[Operation]
    outputs: list[Slot]
    values: Mapping[Slot, Tensor]

    def joined(self, parts: list[Tensor]) -> Tensor:
        """Several outputs, such as a mean and a variance, stand along a new last dimension."""
        return at_least_float32(torch.stack(parts, -1) if len(parts) > 1 else parts[0])

    def slopes(self, output: Tensor) -> Tensor:
        """Minus the loss's gradient, if the network gave this ``output``."""
        leaf = output.detach().requires_grad_()
        values = {slot: self.values[slot].detach().clone() for slot in read_by(self.operations)}
        parts = leaf.unbind(-1) if len(self.outputs) > 1 else [leaf]
        values |= self.tape.inputs(self.model)
        values |= {slot: x.clone() for slot, x in zip(self.outputs, parts, strict=True)}
        with Calm(), repeating():
            for operation in self.operations:
                operation.run(self.model, values, self.modes)
        return -torch.autograd.grad(values[self.tape.loss].sum(), leaf, materialize_grads=True)[0]


def general_terms(calls: Calls, tape: Tape, model: nn.Module, modes: Modes) -> list[FoundTerm]:
    """One term for the whole loss, or none if the loss does not tell examples apart."""
    operations, outputs = _after_the_weights(tape, model, calls.values)
    if not outputs:
        return []
    tail = _Tail(tape, model, modes, operations, outputs, calls.values)
    output = tail.joined([calls.values[slot] for slot in outputs])
    slopes = tail.slopes(output)
    term = _as_pinball(tail, calls, output, slopes) or _as_squares(tail, output, slopes)
    return [term] if term else []


def _after_the_weights(
    tape: Tape, model: nn.Module, values: Mapping[Slot, Tensor]
) -> tuple[list[Operation], list[Slot]]:
    """The calls that lead from layers' outputs to the loss, and those outputs with examples."""
    needed, tail, outputs = {tape.loss}, list[Operation](), list[Slot]()
    for operation in reversed(tape.operations):
        made = [slot for slot in operation.results.values() if slot in needed]
        weights = [values[slot] for slot in operation.inputs if slot in tape.weights]
        if isinstance(operation.function, str):
            weights += at(model, f".{operation.function}".removesuffix(".forward")).parameters()
        if any(weight.ndim > 1 for weight in weights):
            outputs += made
        elif made or operation.is_in_place:
            tail.insert(0, operation)
            needed.update(operation.inputs)
    rows = [slot for slot in outputs if values[slot].shape[:1] == (tape.drawn or tape.examples,)]
    alike = [
        x for x in rows if values[x].requires_grad and values[x].shape == values[rows[0]].shape
    ]
    # An output that was written to is no longer the network's.
    is_changed = any(x.is_in_place and x.arguments.leaves[0] in alike for x in tail)
    return tail, [] if is_changed else sorted(alike, key=lambda slot: slot.number)


def _as_pinball(tail: _Tail, calls: Calls, output: Tensor, slopes: Tensor) -> FoundTerm | None:
    """If each output's slope has one value below its target, and another above it."""
    errors = _errors(tail, calls)
    if errors is None:
        return None
    target, step = output.detach() + errors, _BESIDE * errors.abs().mean()
    below, above = tail.slopes(target - step), tail.slopes(target + step)
    shares = below - above
    by_place = torch.stack([below, shares]).reshape(
        2, -1, output.shape[-1] if output.ndim > 1 else 1
    )
    levels = torch.div(*by_place.sum(1))
    expected = shares * (levels - (errors < 0).to(levels))
    is_close = ((slopes - expected).abs() <= 1e-3 * shares) | (errors.abs() < step)
    if not (is_close.all() and (below >= 0).all() and ((levels - 0.5).abs() < 0.4999).all()):
        return None
    likelihood = Quantile([round(level, 4) for level in levels.tolist()])
    return as_term(Part(FoundTerm(output, target, likelihood), shares, 1.0, 0), likelihood)


def _errors(tail: _Tail, calls: Calls) -> Tensor | None:
    """Each output's target minus itself, if the step subtracts constants from the outputs."""
    outputs = [calls.values[slot] for slot in tail.outputs]
    found = [(x.sources[0], x.target) for x in calls.differences.values()]
    pairs = [
        (own, (target - own.detach()).reshape_as(own))
        for own, target in found
        if not target.requires_grad
        and torch.broadcast_shapes(own.shape, target.shape).numel() == own.numel()
    ]
    if not pairs:
        return None
    sources, differences = zip(*pairs, strict=True)
    total, uses = (
        tail.joined([*torch.autograd.grad(sources, outputs, x, True, materialize_grads=True)])
        for x in (differences, [*map(torch.ones_like, differences)])
    )
    return (total / uses).nan_to_num(0, 0, 0) if uses.any() else None


def _as_squares(tail: _Tail, output: Tensor, slopes: Tensor) -> FoundTerm | None:
    """As :class:`GeneralLoss` describes."""
    constant = output.detach().mean(0).expand_as(output)
    at_constant = tail.slopes(constant)
    size = (output.detach() - constant).square().mean().sqrt()
    unit = (at_constant - at_constant.mean(0)).square().mean().sqrt()
    if not (size > 0 and unit > 1e-4 * slopes.abs().mean() and unit.isfinite()):
        return None
    output = (output - constant) / size
    target = torch.stack([output.detach(), slopes / unit, at_constant / unit], -1)
    return FoundTerm(output, target, GeneralLoss(), factor=(size * unit).item() * output.numel())
