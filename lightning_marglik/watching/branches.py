"""Find out what each module's eval mode does, by running a step in both modes."""

import pickle
import random
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_marglik.curvature.guard import guarded
from lightning_marglik.devices import normal_like, random_mark, seed_streams
from lightning_marglik.errors import MarglikError, OutOfRoomError, UnreadableError, blamed
from lightning_marglik.objective import Objective
from lightning_marglik.ranks import Ranks
from lightning_marglik.reading.interception import intercept
from lightning_marglik.reading.isolation import COPIED
from lightning_marglik.reading.modes import Calm, Modes, by_path, is_standard
from lightning_marglik.reading.tape import Tape, read_by
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.trees import tensors_in
from lightning_marglik.watching.witness import sketch, unexplained

_DRAWS = 16


def as_in_training(model: nn.Module, known: Modes, *, is_mixed: bool = False) -> Modes:
    """``known``, with the modules that are in eval mode now as those that training has in it."""
    resting = {path: module for path, module in by_path(model) if not module.training}
    nested = {
        path: not any(weight.requires_grad for weight in module.parameters())
        for path, module in resting.items()
        if isinstance(module, nn.TransformerEncoder)
        and not (is_mixed and torch.cuda.is_initialized())
    }
    return replace(known, resting=list(resting), nested=nested)


def modes_for(objective: Objective, batch: Snapshot, names: Collection[str], ranks: Ranks) -> Modes:
    """The objective's modes, with what a tape or a batch shows. That takes two passes or more."""
    modes, modules = objective.modes, dict(by_path(objective.model))
    run = partial(_results, objective, batch, names)
    # A tape knows which of them were resting.
    awake = replace(modes, resting=()) if isinstance(batch, Tape) else modes
    own = [path for path in awake.own(objective.model) if path not in modes.noisy]

    def on_any_rank(paths: Collection[str]) -> list[str]:
        return sorted(set().union(*ranks.gather(paths)))

    def is_true(kept: Collection[str], found: dict[Any, Tensor] | None = None) -> bool:
        found = run(replace(modes, kept=kept), is_tried=True) if found is None else found
        return not any(ranks.gather(bool(unexplained(truth, found, (), 1e-5, ranks))))

    def has_branch(paths: list[str], is_scrambled: bool) -> bool:
        tried = partial(run, is_scrambled=is_scrambled, is_tried=is_scrambled)
        draws = (tried(replace(modes, kept=own + paths), seed=seed) for seed in range(_DRAWS))
        wrong = unexplained(tried(replace(modes, kept=own)), next(draws), draws, 0.2, ranks)
        return any(ranks.gather(bool(wrong)))

    in_eval, in_training = _Activity(), _Activity()
    present = run(modes, in_eval, is_tried=True)
    truth = run(replace(modes, kept=own), in_training)
    writing = on_any_rank({*own} & in_training.writing - in_eval.writing)
    drawing: list[str] = []
    # A module may draw for its parent, and then goes on in eval mode. The parent is found next.
    while found := on_any_rank(in_training.drawing(own, in_eval)):
        drawing, own = drawing + found, [path for path in own if path not in found]
        truth = run(replace(modes, kept=own), in_training := _Activity())
    writing = [path for path in writing if path in own]
    own = [path for path in own if path not in writing]
    # A whole network may be noisy, and also add a sigmoid in eval mode.
    networks = [path for path in drawing if _layers(modules[path])]
    if networks and (has_branch(networks, False) or has_branch(networks, True)):
        raise UnreadableError(
            f"In training mode {type(modules[networks[0]]).__name__} draws random numbers, and "
            "its eval mode does more than leave those out. "
            "Move the random part into a module of its own."
        )
    networks = [path for path in writing if {*_layers(modules[path])} - {modules[path]}]
    if networks and has_branch(networks, True):
        own, writing = own + networks, [path for path in writing if path not in networks]
    if drawing or writing:
        modes = replace(modes, noisy=[*modes.noisy, *drawing, *writing])
        truth, present = run(replace(modes, kept=own)), run(modes, is_tried=True)
    if is_true(modes.kept, present):
        return modes
    # Training mode may also checkpoint or synchronise, so as few modules as possible stay in it.
    for kind in dict.fromkeys(type(modules[path]) for path in own):
        fewer = [path for path in own if path in modes.kept or type(modules[path]) is not kind]
        own = fewer if is_true(fewer) else own
    return replace(modes, kept=own)


class _Activity:
    """The modules whose own code draws random numbers, and those that write to their buffers."""

    def __init__(self) -> None:
        self.writing: set[str] = set()
        self._draws: set[tuple[str, ...]] = set()  # Who was running, outermost first.
        self._running: list[str] = []
        self._mark = 0

    def drawing(self, among: Collection[str], usual: "_Activity") -> set[str]:
        """The innermost of these around each draw, less the draws of the ``usual`` activity."""
        found = set[str]()
        for running in self._draws - usual._draws:
            found |= {*[path for path in running if path in among][-1:]}
        return found

    def watch(self, stack: ExitStack, objective: Objective) -> None:
        self._device = objective.device
        own = Modes().own(objective.model)
        for path, module in by_path(objective.model):
            if path in own:
                intercept(stack, module, "forward", partial(self._call, module, path))

    def _call(
        self, module: nn.Module, path: str, forward: Callable[..., Any], /, *a: Any, **k: Any
    ) -> Any:
        generators, buffers = _generators(module), [x.clone() for x in _statistics(module)]
        self._note()
        self._running.append(path)
        result = forward(*a, **k)
        self._note()
        if generators != _generators(module):
            self._draws.add(tuple(self._running))
        self._running.pop()
        if not all(map(torch.equal, buffers, _statistics(module))):
            self.writing.add(path)
        return result

    def _note(self) -> None:
        last, self._mark = self._mark, random_mark(self._device)
        if last != self._mark:
            self._draws.add(tuple(self._running))


def _layers(module: nn.Module) -> list[nn.Module]:
    return [each for each in module.modules() if list(each.parameters(recurse=False))]


def _scrambled(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Fixed, large outputs hide all that comes before a layer, and show a clamp that follows it."""
    output = forward(*args, **kwargs)
    is_real = isinstance(output, Tensor) and output.is_floating_point() and not output.is_nested
    return 0 * output + 3 * normal_like(output.shape, output, seed=0) if is_real else output


def _generators(module: nn.Module) -> list[bytes]:
    held = [x for x in vars(module).values() if type(x) in COPIED and type(x) is not np.ndarray]
    states = (x.get_state().tolist() if isinstance(x, torch.Generator) else x for x in held)
    return [pickle.dumps(state) for state in states]


def _statistics(module: nn.Module) -> list[Tensor]:
    buffers = module.buffers(recurse=False)
    return [x for x in buffers if x.is_floating_point() and x.layout == torch.strided]


def _results(
    objective: Objective,
    batch: Snapshot,
    names: Collection[str],
    modes: Modes,
    activity: _Activity | None = None,
    *,
    seed: int = 0,
    is_tried: bool = False,
    is_scrambled: bool = False,
) -> dict[Any, Tensor]:
    """Sketches of what the step computes in these modes. If they are only tried, they may fail."""
    objective = objective.under(modes)
    failures = blamed(Exception if is_tried else (), lambda error: UnreadableError(error))
    try:
        with guarded(objective, names, Ranks(objective.device)), ExitStack() as stack, failures:
            seed_streams(objective.device, seed)
            random.seed(seed)
            np.random.seed(seed)
            if activity:
                activity.watch(stack, objective)
            for layer in _layers(objective.model) if is_scrambled else ():
                if is_standard(layer):
                    intercept(stack, layer, "forward", _scrambled)
            stack.enter_context(torch.enable_grad())
            if not isinstance(batch, Tape):
                terms = objective.declared_terms(batch.restored(objective.model))
                return dict(enumerate(map(sketch, tensors_in([t.output for t in terms]))))
            with Calm():
                values = batch.run(objective.model, modes)
            made = {slot for each in batch.operations for slot in each.results.values()}
            used = read_by(batch.operations) | {batch.loss}
            return {slot: sketch(values[slot]) for slot in made & used}
    except MarglikError as error:
        if isinstance(error, OutOfRoomError) or not is_tried:
            raise
        return {}
