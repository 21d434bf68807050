"""What the tuner tells its user: the start-up summary, metrics and the history."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_marglik.callback.decay import own_decay
from lightning_marglik.callback.run import Run
from lightning_marglik.evidence import Evidence

EVIDENCE = "marglik/log_evidence"
_MOST_ELEMENTS = 16  # A larger hyperparameter is logged as its mean.


def summary(run: Run, optimizers: Sequence[Optimizer], plan: Mapping[str, str], how: str) -> str:
    """Say what is tuned and how, and account for every parameter."""
    tuned = list(run.objective.hyperparameters) if run.is_fixed else list(run.values)
    losses = " + ".join(type(likelihood).__name__ for likelihood in run.likelihoods)
    lines = [
        f"MarginalLikelihoodTuner tunes {_some(tuned) or 'nothing'}",
        f"likelihood: {losses}, N = {run.survey.n_data}",
        f"estimator: {how}",
    ]
    decay, subset = own_decay(optimizers, coupled_only=False), set(run.subset)
    treatments: dict[str, list[str]] = {}
    for name, parameter in run.parameters.items():
        if name in plan:
            treatment = plan[name]
        elif not parameter.requires_grad or parameter not in decay:
            treatment = "left out, not trained"
        else:
            treatment = "left out, " + ("not used" if name in subset else "not in the subset")
        treatments.setdefault(treatment, []).append(name)
    for treatment, names in treatments.items():
        count = sum(run.parameters[name].numel() for name in names)
        lines.append(f"{treatment}: {count:,} weights in {_some(names)}")
    if anchored := [name for layer in run.prior.anchors for name in layer if name in plan]:
        lines.append(f"judged at their first norm, as they feed a normalisation: {_some(anchored)}")
    replaced = sorted({decay[run.parameters[name]] for name in plan} - {0})
    if replaced and not run.is_fixed:
        values = ", ".join(f"{value:g}" for value in replaced)
        lines.append(f"The tuned prior takes over from the optimizer's weight_decay ({values}).")
    return "\n  ".join(lines)


def log(trainer: Trainer, evidence: Evidence, values: Mapping[str, Tensor]) -> None:
    """Report to the loggers, the progress bar and ``trainer.callback_metrics``, at once.

    ``LightningModule.log`` would drop a mid-epoch value that misses ``log_every_n_steps``.
    """
    logged = {
        EVIDENCE: evidence.value / evidence.n_data,
        "marglik/effective_parameters": evidence.effective_parameters,
    }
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


def _some(names: Sequence[str], most: int = 8) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
