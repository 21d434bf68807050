"""Deciding: from a state and a measurement to the next state."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_marglik.estimators import LogDet
from lightning_marglik.estimators.base import count_ratio
from lightning_marglik.laplace import Measurement
from lightning_marglik.residuals import Fit
from lightning_marglik.tuning import dosing, policy
from lightning_marglik.tuning.decay import Decay
from lightning_marglik.tuning.fixed_points import anchored, next_noise, toward
from lightning_marglik.tuning.hyper_optimizer import PRIOR, HyperOptimizer
from lightning_marglik.tuning.relevance import with_new_ratios
from lightning_marglik.tuning.state import Dose, State


@dataclass(frozen=True)
class Update:
    """What one decision rests on."""

    decay: Decay  # What training has had since the last update, with its optimizers' new gains.
    measurement: Measurement  # The evidence that it led to.
    fit: Fit | None  # Of the same sample, unless that has no spread of targets.
    saliency: dict[str, Tensor]  # Of each input, if it is time to sweep them.
    peaks: dict[str, float]  # The highest learning rate of each of the optimizers' groups.
    last: str | None  # The matrix that the network applies last.
    step: int  # The run's optimizer steps so far.
    pace: float  # The steps since the last update over the usual number, up to 1.
    robust: Collection[str]  # The declared values that are a generalized cross-entropy's `q`.

    def next_values(self, hyper_optimizer: HyperOptimizer) -> State:
        """The state with the next precisions, noise and declared values."""
        state = self._stepped(hyper_optimizer)
        if self.measurement.input_squares and self.fit and self._has_begun:
            return with_new_ratios(state, self.measurement, self.fit, self.saliency)
        return state

    def next_dose(self, decay: Decay) -> tuple[Dose, dict[str, Any]]:
        """How much of the prior to apply under those values, and the reasons for the history."""
        settings, fit = decay.settings, self.fit
        dose = replace(decay.state.dose, is_whole=settings.apply == "all" and not settings.is_fixed)
        if not fit:
            return dose, {}
        reasons = {"misfit": fit.misfit, "training_accuracy": fit.accuracy}
        if (goal := dose.goal) is None:
            return dose, reasons
        weights, is_loose = self._weights(decay), fit.misfit > goal
        fraction = dosing.next_fraction(dose.fraction, fit.misfit, goal, self.pace)
        dose = replace(dose, fraction=fraction, changes=dosing.changes(weights, fraction, is_loose))
        limit = dosing.limit(weights.values(), fraction, is_loose)
        return dose, {**reasons, "goal": goal, "limit": limit}

    @property
    def _has_begun(self) -> bool:
        """Whether the network has begun to fit. Until then, views would blur all its labels."""
        return self.fit is None or self.fit.misfit < policy.BEGUN

    @property
    def _held(self) -> Collection[str]:
        """The declared values that must not move yet.

        A robust loss would ignore the labels that a network has yet to learn. So no classification
        loss changes before the fit has begun, and ``q`` waits until it is closer than its goal.
        """
        fit, goal, inner = self.fit, self.decay.state.dose.goal, self.measurement.survey.inner
        if fit and not self._has_begun:
            return inner if fit.accuracy is None else self.measurement.values.keys()
        return self.robust if fit and goal is not None and fit.misfit > goal else ()

    def _stepped(self, hyper_optimizer: HyperOptimizer) -> State:
        state, measurement = self.decay.state, self.measurement
        survey, estimate = measurement.survey, measurement.estimate
        whole, norms = anchored(measurement, state, self.decay.parameters)
        log_det = whole.times(self._discount(whole))
        seen = replace(log_det, gradient=self._slopes(whole, hyper_optimizer.left_out))
        values, optimizer_state = hyper_optimizer.step(state, measurement, seen, norms)
        for name, bounds in hyper_optimizer.left_out.items():
            if name in measurement.fit_slopes:  # A sample may lack its term.
                values[name] = next_noise(measurement, name, seen).clamp(*bounds)
        values |= {name: measurement.values[name] for name in self._held}
        for name, found in state.confusions.items():
            if not self.fit or dosing.memorises(self.fit.misfit, found):
                values[name] = state.values[name].new_tensor(found["share"])
        target = log_det.effective_parameters / norms
        precision = values.pop(PRIOR, toward(state.prior.precision.values, target))
        return replace(
            state,
            prior=state.prior.with_values(precision.clamp(*policy.PRECISIONS)),
            values={name: values.get(name, value) for name, value in state.values.items()},
            is_tuned=not self.decay.settings.is_fixed,
            covered=survey.used,
            n_data=survey.n_data,
            n_observations=survey.n_observations,
            estimator_memory=log_det.memory if estimate else state.estimator_memory,
            estimate=asdict(estimate) | {"step": self.step} if estimate else state.estimate,
            hyper_optimizer=optimizer_state,
        )

    def _weights(self, decay: Decay) -> dict[str, dosing.Weight]:
        squares = self.measurement.squares
        sizes = torch.stack([*squares.values()]).tolist()
        return decay.weights(dict(zip(squares, sizes, strict=True)), self.peaks, self.last)

    def _discount(self, log_det: LogDet) -> float:
        """What keeps the default's upper estimate from counting more parameters than outputs.

        An estimator that the user chose is taken at its word.
        """
        measurement = self.measurement
        if not (self.decay.settings.chooses_estimator and measurement.evidence.is_upper_estimate):
            return 1.0
        return min(1.0, measurement.survey.rank / max(log_det.count, 1e-30))

    def _slopes(self, log_det: LogDet, noises: Collection[str]) -> dict[str, Tensor]:
        """The log determinant's slope in each declared value, as a decision takes it."""
        is_regression = self.fit and self.fit.accuracy is None
        plain = log_det.gradient if is_regression else {*noises, *self.measurement.survey.inner}
        return {
            name: self._discount(log_det)
            * (x if name in plain else x * self._cost_at_dose(log_det))
            for name, x in log_det.gradient.items()
        }

    def _cost_at_dose(self, log_det: LogDet) -> float:
        """What the slope in a classification loss's settings is multiplied by.

        It is measured at the evidence's precision, of which only a share is in force. A robust loss
        would otherwise leave to the prior work that the prior is not allowed to do.
        """
        if self.decay.state.dose.goal is None:
            return 1.0
        share = dosing.share_in_force(self._weights(self.decay).values())
        share = min(1.0, max(share, policy.LEAST_IN_FORCE))
        return count_ratio(share, log_det.count, log_det.value)
