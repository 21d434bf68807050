"""Tape ``training_step`` outside a fit, where no Trainer runs it."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any
from unittest.mock import MagicMock

import torch

from lightning_marglik.curvature.guard import guarded
from lightning_marglik.curvature.isolation import set_until_exit
from lightning_marglik.devices import seed_streams
from lightning_marglik.errors import SetupError, blamed
from lightning_marglik.objective import Objective
from lightning_marglik.ranks import Ranks
from lightning_marglik.reading.interception import intercept
from lightning_marglik.reading.tape import OWN_STEP, Tape
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.spool import Spool
from lightning_marglik.watching.recorder import Recorder


class _LossReachedError(Exception):
    """Ends a step that is about to backpropagate."""


def rehearsed(objective: Objective, batches: Sequence[Snapshot], seed: int) -> Spool[Tape]:
    """Run the step once on each batch: in eval mode, on copied weights, and with no logging."""
    model: Any = objective.model
    takes_index = len(inspect.signature(model.training_step).parameters) > 1
    tapes: Spool[Tape] = Spool()
    with guarded(objective, objective.floating, Ranks(objective.device)), ExitStack() as stack:
        for weight in model.parameters():
            weight.data = weight.data.clone()  # A step may clip them, or update an average.
        for name in ("log", "log_dict", "print"):
            intercept(stack, model, name, _nothing)
        intercept(stack, model, "manual_backward", _stop)
        if trainer := model._trainer:
            set_until_exit(stack, trainer, "loggers", [MagicMock()])
            for config in trainer.lr_scheduler_configs:
                intercept(stack, config.scheduler, "step", _nothing)
        seed_streams(objective.device, seed)
        for index, kept in enumerate(batches):
            batch = kept.restored(model)
            recorder = Recorder(model, batch, objective.likelihood)
            failures = blamed((AttributeError, TypeError, RuntimeError), _failed)
            with torch.enable_grad(), failures, suppress(_LossReachedError):
                model.training_step(*(batch, index)[: 1 + takes_index])
            if tape := recorder.tape(waits=True):
                tapes.append(replace(tape, examples=kept.examples))
    return tapes


def _failed(error: Exception) -> SetupError:
    return SetupError(f"`training_step` failed outside a fit: {error}\n{OWN_STEP}")


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _stop(*_: Any, **__: Any) -> None:
    raise _LossReachedError
