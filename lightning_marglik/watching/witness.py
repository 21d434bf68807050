"""Check that a tape, run again with the weights and the random numbers of its step, repeats it."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_marglik.curvature.guard import guarded
from lightning_marglik.devices import normal_like, random_states, seed_streams, set_random_states
from lightning_marglik.errors import UnreadableError
from lightning_marglik.hyperparameters import Hyperparameter
from lightning_marglik.likelihoods import Likelihood
from lightning_marglik.objective import Objective
from lightning_marglik.ranks import Ranks
from lightning_marglik.reading.modes import Calm, by_path, is_standard
from lightning_marglik.reading.tape import OWN_STEP, Operation, Tape, at, read_by, repeating

_SKETCH = 4096  # Numbers that are compared, of each result.
_DRAWS = 12  # The most replays that measure what rounding and randomness can explain.


class _Call(NamedTuple):
    random_states: list[Any]
    written: dict[str, Tensor]  # The weights that had changed since the last call.
    results: dict[int, Tensor]


class Witness:
    """What the calls of one step gave, and what they depended on besides their arguments.

    Args:
        objective: With the model.
        is_rehearsed: Whether the step runs after training, with its dropout off.

    Attributes:
        is_open: Whether it still takes note of calls.
        is_mixed: Whether any of them ran in half precision.
    """

    def __init__(self, objective: Objective, *, is_rehearsed: bool = False) -> None:
        self.is_open = True
        self.is_mixed = False
        self._objective = objective
        self._is_rehearsed = is_rehearsed
        self._tensors = _tensors_of(objective.model)  # A rehearsal runs on copies.
        self._earlier: dict[Tensor, Tensor] = {}
        self._written: dict[str, Tensor] = {}
        self._calls: dict[Operation, _Call] = {}

    @contextmanager
    def watching(
        self, weights: Iterable[tuple[str, Tensor]]
    ) -> Iterator[Callable[[Operation, Sequence[Tensor]], None] | None]:
        """Around one call of these ``weights``. It gives a function to tell of the results."""
        if not self.is_open:
            yield None
            return
        model, device = self._objective.model, self._objective.device
        if not self._earlier:
            now = _tensors_of(model)
            held = {x: now[name] for name, x in self._tensors.items() if name in now}
            self._earlier = {x: value.detach().to("cpu", copy=True) for x, value in held.items()}
        states, written = random_states(device), {}
        for name, weight in weights:  # The step may have clamped or averaged one since.
            last = self._written.get(name, self._earlier.get(self._tensors.get(name, weight)))
            if last is not None and not last.equal(weight.detach().cpu()):
                self._written[name] = written[name] = weight.detach().to("cpu", copy=True)

        def note(operation: Operation, results: Sequence[Tensor]) -> None:
            sketches = {i: sketch(results[i]) for i in operation.results}
            self._calls[operation] = _Call(states, written, sketches)
            self.is_mixed |= any(x.dtype in (torch.float16, torch.bfloat16) for x in results)
            self.is_mixed |= torch.is_autocast_enabled(device.type)
            # The first call of a likelihood gives its settings their start.
            self._earlier |= {x: x.detach().clone() for x in self._objective.values.values()}

        yield note

    def verify(
        self, objective: Objective, tape: Tape, names: Collection[str], ranks: Ranks
    ) -> None:
        """Refuse a tape that gives other results, beyond what rounding can explain.

        An accelerator or another precision may draw other random numbers from the same state. What
        those can explain then passes too.
        """
        is_exact = objective.device.type == "cpu" and not self.is_mixed
        rounding = 2**-20 if is_exact else 2**-7 if self.is_mixed else 2**-10
        used = read_by(tape.operations) | {tape.loss}
        calls = {each: self._calls.get(each) for each in tape.operations}
        seen = {
            (operation, index): numbers
            for operation, call in calls.items()
            for index, numbers in (call.results if call else {}).items()
            if operation.results[index] in used
        }
        everything = {path for path, _ in by_path(objective.model)}
        modes = replace(objective.modes, kept=everything, noisy=())
        earlier = self._without_state(objective)

        def replay(draw: int) -> dict[tuple[Operation, int], Tensor]:
            found: dict[tuple[Operation, int], Tensor] = {}
            with guarded(objective, names, Ranks(objective.device), earlier):
                for weight in objective.model.parameters() if draw else ():
                    if weight.is_floating_point():
                        weight.mul_(1 + rounding * normal_like(weight.shape, weight, draw))
                seed_streams(objective.device, draw)
                values = tape.inputs(objective.model)
                with torch.enable_grad(), repeating():
                    for operation, call in calls.items():
                        if call and (is_exact or not draw):
                            set_random_states(objective.device, call.random_states)
                        for name, value in call.written.items() if call else ():
                            at(objective.model, name).data.copy_(value)
                        with Calm() if self._is_rehearsed else nullcontext():
                            operation.run(objective.model, values, modes)
                        results = operation.results.items()
                        found |= {(operation, i): sketch(values[slot]) for i, slot in results}
            return found

        draws = map(replay, range(1, _DRAWS))
        if wrong := unexplained(seen, replay(0), draws, 1e-3 if is_exact else 0.05, ranks):
            raise UnreadableError(_not_repeated(wrong[0][0]))

    def _without_state(self, objective: Objective) -> dict[Tensor, Tensor]:
        """The earlier weights and statistics. Other buffers are left as an update finds them."""
        state = {
            buffer
            for path, module in by_path(objective.model)
            if not (is_standard(module) or path in objective.modes.noisy)
            for buffer in module.buffers(recurse=False)
            if not isinstance(module, Hyperparameter | Likelihood)
        }
        return {tensor: value for tensor, value in self._earlier.items() if tensor not in state}


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def sketch(tensor: Tensor) -> Tensor:
    """A copy of some of its numbers, at places that depend on its size alone."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return torch.zeros(0)
    numbers = tensor.detach().flatten()[:: tensor.numel() // _SKETCH | 1]
    return (numbers.abs() if numbers.is_complex() else numbers).float().nan_to_num(0, 0, 0)


def unexplained[K: Hashable](
    found: Mapping[K, Tensor],
    usual: Mapping[K, Tensor],
    draws: Iterable[Mapping[K, Tensor]],
    share: float,
    ranks: Ranks,
) -> list[K]:
    """Where ``found`` differs from ``usual`` by over that ``share``, and by far more than any draw.

    Draws are made only while some rank has such a difference.
    """

    def distance(key: K, other: Mapping[K, Tensor]) -> float:
        is_alike = key in usual and key in other and usual[key].shape == other[key].shape
        return (usual[key] - other[key]).norm().item() if is_alike else torch.inf

    excess = {
        key: distance(key, found) - share * usual.get(key, x).norm() for key, x in found.items()
    }
    wrong = [key for key in found if excess[key] > 1e-6]
    for draw in draws if any(ranks.gather(bool(wrong))) else ():
        wrong = [key for key in wrong if excess[key] > 3 * distance(key, draw)]
        if not any(ranks.gather(bool(wrong))):
            break
    return wrong


def _not_repeated(operation: Operation) -> str:
    function = operation.function
    if isinstance(function, str):
        name = f"self.{function.removesuffix('.forward')}".rstrip(".")
        return (
            f"`{name}` gives other outputs when the tuner repeats the step's call of it. It "
            "depends on something that has changed since, and that is neither an argument nor a "
            "small attribute of a plain kind, such as a global variable or a large buffer. Pass "
            f"that as an argument, or: {OWN_STEP}"
        )
    return (
        f"The step's call of `{getattr(function, '__name__', function)}` gives another result when "
        "the tuner repeats it. One of its inputs was changed behind autograd's back, as through "
        f"`.data` or NumPy. Make that change with ordinary torch functions, or: {OWN_STEP}"
    )
