"""What the tuner tells its user: the start-up summary, metrics and the history."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from tqdm.auto import tqdm

from lightning_marglik.estimators import LogDetEstimator
from lightning_marglik.evidence import Evidence
from lightning_marglik.tuning.decay import Decay
from lightning_marglik.tuning.report import some
from lightning_marglik.tuning.settings import Settings

EVIDENCE = "marglik/log_evidence"
_MOST_ELEMENTS = 16  # A larger hyperparameter is logged as its mean.


def summary(
    settings: Settings,
    decay: Decay,
    kinds: Sequence[str],
    estimator: LogDetEstimator,
    sampling: str,
    remark: str,
) -> str:
    """Say what is tuned, on which weights, and how."""
    state = decay.state
    tuned = [*([] if settings.is_fixed else ["the weight decay"]), *state.values]
    losses = " + ".join(kinds)
    sizes = {name: parameter.numel() for name, parameter in decay.parameters.items()}
    lines = [
        f"MarginalLikelihoodTuner tunes {some(tuned) or 'nothing'}.",
        f"Evidence: {losses}, N = {state.n_data:,}, over "
        f"{sum(sizes[name] for name in state.covered):,} of {sum(sizes.values()):,} weights.",
        f"Estimator: {estimator.name}{', an upper estimate' * estimator.errs_high}, {sampling}.",
    ]
    lines += [remark] if remark else []
    if not settings.is_fixed:
        start = "the given precision" if state.dose.is_whole else "your optimizer's own"
        is_all = settings.apply == "all"
        then = "the whole prior in its place" if is_all else "only what training lacks is added"
        lines.append(f"Decay: {start} until the first update, then {then}.")
    return "\n  ".join(lines)


@contextmanager
def progress(trainer: Trainer | None) -> Iterator[Callable[[], object]]:
    """A function to call after each batch. It shows a bar once they have taken a while.

    A model that has a Trainer follows that one's choice of whether to show bars.
    """
    quiet = False
    if trainer:
        bar = trainer.progress_bar_callback
        quiet = not (bar and trainer.is_global_zero and getattr(bar, "is_enabled", True))
    with tqdm(desc="Evidence", unit=" batches", delay=2, leave=False, disable=quiet) as shown:
        yield shown.update


def is_monitored(trainer: Any) -> bool:
    """Whether a callback or a scheduler needs the evidence in every epoch."""
    watchers = [*trainer.callbacks, *trainer.lr_scheduler_configs]
    return any(str(getattr(each, "monitor", "")).startswith("marglik/") for each in watchers)


def log(
    trainer: Trainer, evidence: Evidence, values: Mapping[str, Tensor], decay: Mapping[str, float]
) -> None:
    """Report to the loggers, the progress bar and ``trainer.callback_metrics``, at once.

    ``LightningModule.log`` would drop a mid-epoch value that misses ``log_every_n_steps``.
    """
    logged = {
        EVIDENCE: evidence.value / evidence.n_data,
        "marglik/effective_parameters": evidence.effective_parameters,
    } | {f"marglik/{name}": value for name, value in decay.items()}
    for name, value in values.items():
        logged[f"marglik/{name}"] = value.mean().item()
        if 1 < value.numel() <= _MOST_ELEMENTS:
            logged |= {f"marglik/{name}/{i}": v for i, v in enumerate(value.flatten().tolist())}
    for logger in trainer.loggers:
        logger.log_metrics(logged | {"epoch": trainer.current_epoch}, step=trainer.global_step - 1)
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in logged.items()})
    trainer.progress_bar_metrics[EVIDENCE] = logged[EVIDENCE]


def record(
    evidence: Evidence, values: Mapping[str, Tensor], epoch: int, step: int
) -> dict[str, Any]:
    """One entry of the history, in plain values that a checkpoint can hold."""
    left_out = ("gradient", "cross_valid")
    fields = {name: x for name, x in vars(evidence).items() if not name.startswith(left_out)}
    return {
        "epoch": epoch,
        "step": step,
        "log_evidence": evidence.value / evidence.n_data,
        "hyperparameters": {name: value.tolist() for name, value in values.items()},
    } | fields
