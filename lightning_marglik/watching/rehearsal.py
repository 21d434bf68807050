"""Tape ``training_step`` outside a fit, where no Trainer runs it."""

import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
from torch.utils._pytree import tree_map

from lightning_marglik.curvature.guard import guarded
from lightning_marglik.devices import seed_streams
from lightning_marglik.errors import SetupError, blamed
from lightning_marglik.objective import Objective
from lightning_marglik.ranks import Ranks
from lightning_marglik.reading.attributes import TrainerAsItWas
from lightning_marglik.reading.interception import intercept, nothing
from lightning_marglik.reading.modes import Calm
from lightning_marglik.reading.tape import OWN_STEP, Tape
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.spool import Spool
from lightning_marglik.watching.branches import modes_for
from lightning_marglik.watching.recorder import Recorder
from lightning_marglik.watching.size import Counting
from lightning_marglik.watching.step import first_reader, start_reading
from lightning_marglik.watching.witness import Witness

_FAILURES = AttributeError, TypeError, RuntimeError
_SILENCED = ("toggle_optimizer", "untoggle_optimizer", "clip_gradients")


def read_step(
    objective: Objective,
    batches: Sequence[Snapshot],
    names: Collection[str],
    counting: Counting,
    *,
    loader: Any = None,
    last: tuple[int, int] | None = None,
    seed: int = 0,
    checks: bool = True,
) -> Sequence[Snapshot]:
    """Let the objective follow ``training_step``, and give the step's tapes for ``batches``.

    The step runs on copied weights, logs nothing and steps no optimizer. It is told that it is in
    the ``last`` epoch and step of training. If it draws its rows at random, it runs until it has
    drawn as many as there are.
    """
    model: Any = objective.model
    ranks, witness = Ranks(objective.device), Witness(objective, is_rehearsed=True)
    takes_index = len(inspect.signature(model.training_step).parameters) > 1
    in_training = objective.under(replace(objective.modes, kept=objective.modes.own(model)))
    tapes: Spool[Tape] = Spool()
    with guarded(in_training, names, ranks), ExitStack() as stack:
        trainer = _idle_trainer(stack, model, last)
        seed_streams(objective.device, seed)
        last_step, count, drawn = trainer.global_step, 0, 0
        while count < len(batches) or 0 < drawn < (counting.n_data or 0):
            kept = batches[index := count % len(batches)]
            trainer.global_step = max(0, last_step + 1 - len(batches)) + index
            batch = kept.restored(model)
            origins = counting.origins(batch, loader)
            recorder = Recorder(objective, batch, origins, None if tapes else witness)
            with closing(recorder), torch.enable_grad(), Calm(), blamed(_FAILURES, _failed):
                model.training_step(*(batch, index)[: 1 + takes_index])
            count += 1
            if tape := recorder.tape(waits=True):
                counts = {"examples": kept.examples, "is_time_major": kept.is_time_major}
                tapes.append(replace(tape, real=kept.real, **counts))  # type: ignore[arg-type]
            drawn = drawn + tape.drawn if tape and tape.drawn else 0
    if not tapes:
        raise SetupError("There are no batches with a loss to estimate the evidence from.")
    objective.reader = first_reader(objective, checks=checks)
    objective.modes = modes_for(objective, tapes[0], names, ranks)
    if checks:
        witness.verify(objective, tapes[0], names, ranks)
    start_reading(objective, tapes, names, ranks, is_new=False)
    return tapes if objective.reader else batches


def _idle_trainer(stack: ExitStack, model: Any, last: tuple[int, int] | None) -> Any:
    """Give the model a Trainer that seems to be training, and optimizers that do nothing."""
    real = getattr(model, "_trainer", None)
    alone = SimpleNamespace(
        current_epoch=0, global_step=0, global_rank=0, local_rank=0, world_size=1
    )
    epoch, step = last or ((real or alone).current_epoch, (real or alone).global_step)
    logger = MagicMock() if getattr(real, "logger", None) else None
    model._trainer = TrainerAsItWas(
        real or alone,
        current_epoch=epoch,
        global_step=step,
        training=True,
        state=SimpleNamespace(stage="train", fn="fit"),
        logger=logger,
        loggers=[logger] if logger else [],
    )
    for name in _SILENCED:
        intercept(stack, model, name, nothing)
    intercept(stack, model, "manual_backward", _backward)
    for name in "optimizers", "lr_schedulers":
        intercept(stack, model, name, lambda made, *a, **k: tree_map(_idle, made(*a, **k)))
    return model._trainer


def _backward(_: Any, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    """The step may go on to read the gradients, as sharpness-aware training does."""
    if loss.requires_grad:
        loss.backward(*args, **kwargs)


def _idle(real: Any) -> Any:
    def step(closure: Callable[[], Any] | None = None, *_: Any, **__: Any) -> Any:
        return closure() if callable(closure) else None

    return real and MagicMock(
        step=step, param_groups=[*map(dict, getattr(real, "param_groups", ()))]
    )


def _failed(error: Exception) -> SetupError:
    return SetupError(f"`training_step` failed outside a fit: {error}\n{OWN_STEP}")
