"""What the tuner tells its user: the start-up summary, metrics and the history."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_marglik.callback.run import Run
from lightning_marglik.evidence import Evidence

EVIDENCE = "marglik/log_evidence"
_MOST_ELEMENTS = 16  # A larger hyperparameter is logged as its mean.


def summary(run: Run, plan: Mapping[str, str], how: str) -> str:
    """Say what is tuned, on which weights, and how."""
    tuned = [*([] if run.is_fixed else ["the weight decay"]), *run.objective.hyperparameters]
    losses = " + ".join(type(likelihood).__name__ for likelihood in run.likelihoods)
    sizes = {name: parameter.numel() for name, parameter in run.parameters.items()}
    lines = [
        f"MarginalLikelihoodTuner tunes {_some(tuned) or 'nothing'}.",
        f"Evidence: {losses}, N = {run.survey.n_data:,}, over "
        f"{sum(sizes[name] for name in plan):,} of {sum(sizes.values()):,} weights.",
        f"Estimator: {how}.",
    ]
    return "\n  ".join(lines if run.is_fixed else [*lines, f"Decay: {_decay_plan(run)}."])


def _decay_plan(run: Run) -> str:
    start = "the given precision" if run.decay.state.is_whole else "your optimizer's own"
    if run.settings.apply == "all":
        return f"{start} until the first update, then the whole prior in its place"
    return f"{start} until the first update, then only what training lacks is added"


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
    left_out = ("gradient", "cross_validated", "cross_validated_stderr")
    fields = {name: value for name, value in vars(evidence).items() if name not in left_out}
    return {
        "epoch": epoch,
        "step": step,
        "log_evidence": evidence.value / evidence.n_data,
        "hyperparameters": {name: value.tolist() for name, value in values.items()},
    } | fields


def _some(names: Sequence[str], most: int = 4) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
