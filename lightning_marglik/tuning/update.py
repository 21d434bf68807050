"""Deciding: from a state and a measurement to the next state, by the rules in ``rules``."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_marglik.estimators import LogDet
from lightning_marglik.laplace import Measurement
from lightning_marglik.likelihoods import Likelihood
from lightning_marglik.residuals import Residuals
from lightning_marglik.tuning import rules
from lightning_marglik.tuning.decay import Decay
from lightning_marglik.tuning.hyper_optimizer import PRIOR, HyperOptimizer
from lightning_marglik.tuning.optimizers import coupled_decay
from lightning_marglik.tuning.settings import Settings
from lightning_marglik.tuning.start import require_used
from lightning_marglik.tuning.state import Dose, State

_PRECISIONS = (1e-16, 1e16)


def update(
    decay: Decay,
    measurement: Measurement,
    residuals: Residuals | None,
    divisors: dict[str, float],
    steps: int,
    settings: Settings,
    hyper_optimizer: HyperOptimizer,
) -> tuple[State, dict[str, Any]]:
    """The state that follows ``decay.state``, and what the history keeps of the reasons.

    Args:
        decay: The decay that training has had since the last update.
        measurement: The evidence that it led to.
        residuals: Of the same sample. ``None`` if the decay is not tuned.
        divisors: What the optimizers now divide each weight's gradient by.
        steps: How many optimizer steps the run has taken.
        settings: The tuner's.
        hyper_optimizer: Moves the values that have no fixed point.
    """
    state, survey = decay.state, measurement.survey
    require_used(state.values, measurement.evidence.gradient)
    log_det, norms = _anchored(decay, measurement)
    slopes = _slopes(decay, measurement, log_det, residuals, divisors, settings)
    if settings.chooses_estimator and measurement.evidence.is_upper_estimate:
        log_det = log_det.times(rules.discount(log_det.count, survey.rank, decay.is_deep))
    leans = settings.chooses_estimator and settings.fixed_point
    lean = rules.lean(residuals, decay.is_deep) if residuals and leans else 1.0

    present = measurement.values | {PRIOR: state.prior.precision.values}
    values, optimizer_state = hyper_optimizer.step(
        state.hyper_optimizer, present, measurement, replace(log_det, gradient=slopes), norms
    )
    for name, bounds in hyper_optimizer.left_out.items():
        values[name] = _noise(name, measurement, log_det).clamp(*bounds)
    fixed_point = rules.toward(present[PRIOR], lean * log_det.effective_parameters / norms)
    precision = values.pop(PRIOR, fixed_point).clamp(*_PRECISIONS)
    state = replace(
        state,
        prior=replace(state.prior, precision=replace(state.prior.precision, values=precision)),
        values={name: values[name] for name in state.values},
        is_tuned=not settings.is_fixed,
        covered=survey.used,
        n_data=survey.n_data,
        n_observations=survey.n_observations,
        estimator_memory=log_det.memory,
        hyper_optimizer=optimizer_state,
    )
    if residuals is None:
        return state, {}

    demand = max((precision @ norms).item(), 1e-30)  # θᵀΛθ, the pull that the evidence asks for.
    felt = rules.felt(residuals, demand, has_mean=bool(state.prior.mean))
    share = rules.share_to_feel(residuals, demand / survey.n_observations, decay.is_deep)
    fraction = None
    if decay.is_changed() or not rules.is_near_enough(felt, share):
        fraction = rules.next_fraction(decay.fraction_of(precision, divisors), felt, share)
    dose = Dose(
        is_whole=settings.apply == "all",
        fraction=fraction,
        ceiling=rules.ceiling(residuals, backed=lean * log_det.count / demand),
        scale_free_share=rules.share_for_scale_free(residuals),
        fastest_shrink=rules.fastest_shrink(residuals, steps, decay.is_deep),
        divisors=divisors,
    )
    return replace(state, dose=dose), {
        "felt": felt,
        "hardness": residuals.hardness,
        "depth": residuals.depth,
        "has_begun_to_fit": rules.has_begun_to_fit(residuals),
        "training_accuracy": residuals.accuracy,
    }


def in_force(
    settings: Settings,
    parameters: Mapping[str, Tensor],
    likelihoods: Sequence[Likelihood],
    state: State,
    optimizers: Sequence[Optimizer],
) -> Decay:
    """The decay under ``state``. Until an update has tuned the precision, that is the user's.

    It is the one that they gave, or else what their optimizers' coupled decay amounts to.
    """
    scale = state.loss.per_nat(likelihoods) * settings.temperature / state.n_observations
    prior = state.prior
    if not state.is_tuned and settings.prior_precision is not None:
        prior = prior.at(settings.prior_precision, state.covered)
    elif not state.is_tuned:
        decays = coupled_decay(optimizers)
        own = {name: decays.get(parameters[name], 0) for name in prior.precision.group_of}
        names = sorted(filter(own.get, own), key=own.__getitem__)  # A group takes its largest.
        implied = {prior.names[prior.precision.group_of[n]]: own[n] / scale for n in names}
        prior = prior.at(implied, names)
    return Decay(replace(state, prior=prior), parameters, optimizers, scale, settings.is_fixed)


def _slopes(
    decay: Decay,
    measurement: Measurement,
    log_det: LogDet,
    residuals: Residuals | None,
    divisors: dict[str, float],
    settings: Settings,
) -> dict[str, Tensor]:
    """The log determinant's slope in each declared value, as the hyper-optimizer is to see it."""
    survey = measurement.survey
    count = log_det.count
    is_upper = settings.chooses_estimator and measurement.evidence.is_upper_estimate
    is_regression = residuals is not None and residuals.hardness is None
    share = rules.discount(count, survey.rank, decay.is_deep and is_regression) if is_upper else 1
    slopes = log_det.times(share).gradient
    of_the_loss = [name for name in slopes if name not in survey.inner]
    if not (residuals and of_the_loss and settings.apply == "missing"):
        return slopes
    applied = decay.fraction_of(decay.state.prior.precision.values, divisors)
    cost = rules.cost_at_dose(residuals, applied, count, log_det.value)
    return slopes | {name: cost * slopes[name] for name in of_the_loss}


def _anchored(decay: Decay, measurement: Measurement) -> tuple[LogDet, Tensor]:
    """The log determinant and each group's ``‖θ - mean‖²``, under ``rules.anchoring``."""
    log_det = measurement.log_det
    squares = measurement.squares
    per_group = decay.state.prior.precision.per_group
    factors = {} if decay.state.prior.mean else rules.anchoring(decay.state.anchors, squares)
    norms = per_group({name: square * factors.get(name, 1) for name, square in squares.items()})
    if not factors:
        return log_det, norms
    counts = log_det.effective_parameters
    total = log_det.count
    sizes = {name: torch.tensor(float(decay.parameters[name].numel())) for name in squares}
    kept = {
        name: size * rules.count_at_anchor(factors.get(name, 1), total, log_det.value)
        for name, size in sizes.items()
    }
    counts = counts * per_group(kept) / per_group(sizes).clamp(min=1)
    return replace(log_det, effective_parameters=counts), norms


def _noise(name: str, measurement: Measurement, log_det: LogDet) -> Tensor:
    """A step toward MacKay's ``σ² = RSS / (n - d)``, for each element of a noise.

    The log likelihood's slope in ``log σ`` is ``RSS / σ² - n``. Two values of it give both
    numbers, whatever the terms, their weights and the noise's shape.
    """
    std = measurement.values[name]
    here, at_twice = (measurement.fit_gradient({name: s})[name] * s for s in (std, 2 * std))
    misfit = (here - at_twice) * 4 / 3
    count = misfit - here
    freedom = (count + log_det.gradient[name] * std / 2).clamp(min=count / 100)
    # Bounding the variance as λ is bounded keeps the decay, σ²λ, from running away.
    return rules.toward(std**2, std**2 * misfit.clamp(min=0) / freedom).sqrt()
