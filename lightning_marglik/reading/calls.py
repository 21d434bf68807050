"""Run a tape, and note the losses that it takes and what each counts for."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_marglik.likelihoods import Categorical, Gaussian, Laplace, Likelihood
from lightning_marglik.reading.interception import intercept
from lightning_marglik.reading.losses import FUSED, LOSSES, Loss, read_loss, symmetric, unfused
from lightning_marglik.reading.modes import Calm, Modes
from lightning_marglik.reading.tape import Origin, Slot, Tape

_RESHAPES = {"view", "reshape", "flatten", "squeeze", "contiguous", "float", "view_as"}
_DIFFERENCES = {"sub", "__sub__", "__rsub__", "subtract"}
_PRODUCTS = {"mul", "__mul__", "__rmul__", "mul_", "__imul__", "multiply"}


@dataclass(eq=False)
class Call:
    """A loss, and its part in the step's.

    Attributes:
        result: What the function returned.
        slope: The gradient of the step's loss in that.
        weights: The first tensor that the step multiplied the unreduced result by.
    """

    loss: Loss
    result: Tensor
    slope: Tensor = field(default_factory=lambda: torch.zeros(()))
    weights: Tensor | None = None


@dataclass
class Calls(Calm):
    """What one run of a tape showed.

    Attributes:
        known: Calls of torch's losses and of likelihoods.
        by_hand: Squared and absolute differences, and log probabilities, wherever they occur.
        unknown: The names of torch's other losses that were called.
        reshaped: For a tensor that only rearranges another, that other.
        values: The tape's tensors.
        makers: Where in the network each of them comes from.
        loaders: With several, the largest that each of them comes from.
        differences: For each result of a subtraction, its two sides.
    """

    known: list[Call] = field(default_factory=list)
    by_hand: list[Call] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    reshaped: dict[Tensor, Tensor] = field(default_factory=dict)
    values: dict[Slot, Tensor] = field(default_factory=dict)
    makers: dict[Tensor, Hashable] = field(default_factory=dict)
    loaders: dict[Tensor, Origin] = field(default_factory=dict)
    differences: dict[Tensor, Loss] = field(default_factory=dict)
    _unreduced: dict[Tensor, Call] = field(default_factory=dict)
    _is_in_likelihood: bool = False

    @classmethod
    def of(
        cls, tape: Tape, model: nn.Module, modes: Modes, likelihoods: Iterable[Likelihood]
    ) -> "Calls":
        """Run ``tape``, which may call ``likelihoods``. Gradients must be on."""
        calls = cls()
        with ExitStack() as stack:
            for likelihood in likelihoods:
                intercept(stack, likelihood, "forward", partial(calls._likelihood, likelihood))
            stack.enter_context(calls)
            calls.values = tape.run(model, modes)
        calls.makers = {calls.values[s]: m for s, m in tape.makers().items() if s in calls.values}
        calls.loaders = {calls.values[s]: x for s, x in tape.origins.items() if s in calls.values}
        return calls

    def origins(self, tensor: Tensor) -> list[Tensor]:
        """``tensor``, the one that it was reshaped from, and so on."""
        return [tensor, *(self.origins(self.reshaped[tensor]) if tensor in self.reshaped else [])]

    def with_slopes(self, calls: list[Call], total: Tensor) -> list[Call]:
        """Those of ``calls`` that have a part in ``total``, with their slopes filled in."""
        live = [call for call in calls if call.result.requires_grad]
        if not (live and total.requires_grad):
            return []
        results = [call.result for call in live]
        slopes = torch.autograd.grad(total.sum(), results, create_graph=True, allow_unused=True)
        reached = {call: s for call, s in zip(live, slopes, strict=True) if s is not None}
        for call, slope in reached.items():
            call.slope = slope
        return list(reached)

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if function is FUSED:
            logits, target, options = unfused(*args, **kwargs)
            return self.call(F.cross_entropy, (logits, target), options)
        result = super().call(function, args, kwargs)
        if self._is_in_likelihood or not (isinstance(result, Tensor) and result.requires_grad):
            return result
        name = getattr(function, "__name__", "")
        if function in LOSSES:
            return self._note(self.known, read_loss(function, args, kwargs), result)
        if getattr(F, name, None) is function and name.endswith(("_loss", "_entropy", "_div")):
            self.unknown.append(name)
        operands = [x for x in args[:2] if isinstance(x, Tensor)]
        self._follow_weights(name, operands, result)
        if name in _RESHAPES and operands and result is not operands[0]:
            self.reshaped[result] = operands[0]
        elif name == "log_softmax" and operands:
            dim = kwargs.get("dim", args[1] if len(args) > 1 else None)
            loss = Loss(
                Categorical, (operands[0],), result, {"class_dim": 1 if dim is None else dim}
            )
            self.by_hand.append(Call(loss, result))
        elif name in _DIFFERENCES and len(operands) == 2 and "alpha" not in kwargs:
            self.differences[result] = symmetric(Gaussian, *operands)
        elif operands and operands[0] in self.differences:
            return self._power(name, args, self.differences[operands[0]], result)
        return result

    def _power(self, name: str, args: Any, difference: Loss, result: Tensor) -> Tensor:
        """Note the square or the absolute value of a difference from a constant."""
        other = args[1] if len(args) > 1 else None
        is_square = name == "square" or (name in _PRODUCTS and other is args[0])
        is_square |= name in ("pow", "__pow__") and isinstance(other, int | float) and other == 2
        if difference.target.requires_grad or not (is_square or name in ("abs", "__abs__")):
            return result
        kind = Gaussian if is_square else Laplace
        loss = Loss(kind, difference.sources, difference.target, divisor=1.0)
        return self._note(self.by_hand, loss, result)

    def _likelihood(self, likelihood: Likelihood, forward: Any, *args: Any, **kwargs: Any) -> Any:
        was_inside, self._is_in_likelihood = self._is_in_likelihood, True
        result = forward(*args, **kwargs)
        self._is_in_likelihood = was_inside
        if was_inside:
            return result
        output, target = (*args, *(kwargs[n] for n in ("output", "target") if n in kwargs))
        target = target.detach() if target.requires_grad else target
        loss = Loss(type(likelihood), (output,), target, likelihood=likelihood)
        return self._note(self.known, loss, result)

    def _note(self, calls: list[Call], loss: Loss, result: Tensor) -> Tensor:
        """The step goes on with a copy, which it may change in place."""
        copy = result.clone()
        calls.append(Call(loss, result, weights=loss.weight))
        self._unreduced[copy] = calls[-1]
        return copy

    def _follow_weights(self, name: str, operands: list[Tensor], result: Tensor) -> None:
        for operand, other in zip(operands, operands[::-1], strict=True):
            if result.ndim and (call := self._unreduced.get(operand)):
                self._unreduced[result] = call
                if name in _PRODUCTS and other.ndim and not other.requires_grad:
                    call.weights = other if call.weights is None else call.weights
