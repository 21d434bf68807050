"""Deciding: from a state and a measurement to the next state, by the rules in ``rules``."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from lightning_marglik.estimators import LogDet
from lightning_marglik.estimators.base import count_ratio
from lightning_marglik.estimators.occasional import CARRIED
from lightning_marglik.laplace import Measurement
from lightning_marglik.residuals import Residuals
from lightning_marglik.tuning import rules
from lightning_marglik.tuning.decay import Decay
from lightning_marglik.tuning.hyper_optimizer import PRIOR, HyperOptimizer
from lightning_marglik.tuning.relevance import with_new_ratios
from lightning_marglik.tuning.state import Dose, State


@dataclass(frozen=True)
class Update:
    """What one decision rests on."""

    decay: Decay  # What training has had since the last update.
    measurement: Measurement  # The evidence that it led to.
    residuals: Residuals | None  # Of the same sample, unless only a loss is tuned.
    saliency: dict[str, Tensor]  # Of each input, if it is time to sweep them.
    divisors: dict[str, float]  # What the optimizers now divide each weight's gradient by.
    steps: int  # The run's optimizer steps so far.

    def decide(self, hyper_optimizer: HyperOptimizer) -> tuple[State, dict[str, Any]]:
        """The state that follows ``decay.state``, and what the history keeps of the reasons."""
        decay, measurement, residuals = self.decay, self.measurement, self.residuals
        state, settings, survey = decay.state, decay.settings, measurement.survey
        whole, norms = self._anchored()
        log_det = whole.times(self._discount(whole, decay.is_deep))
        lean = 1.0
        if residuals and settings.chooses_estimator and settings.fixed_point:
            lean = rules.lean(residuals, decay.is_deep, is_moving=bool(survey.inner))

        seen = replace(log_det, gradient=self._slopes(whole))
        values, optimizer_state = hyper_optimizer.step(state, measurement, seen, norms)
        for name, bounds in hyper_optimizer.left_out.items():
            if name in measurement.fit_slopes:  # A sample may lack its term.
                values[name] = self._noise(name, log_det).clamp(*bounds)
        if residuals and not rules.has_begun_to_fit(residuals):
            values |= {name: measurement.values[name] for name in survey.inner}
        target = lean * log_det.effective_parameters / norms
        precision = values.pop(PRIOR, rules.toward(state.prior.precision.values, target))
        state = replace(
            state,
            prior=state.prior.with_values(precision.clamp(*rules.PRECISIONS)),
            values={name: values.get(name, value) for name, value in state.values.items()},
            is_tuned=not settings.is_fixed,
            covered=survey.used,
            n_data=survey.n_data,
            n_observations=survey.n_observations,
            estimator_memory=log_det.memory,
            hyper_optimizer=optimizer_state,
        )
        if residuals is None or settings.is_fixed:
            return state, {}
        if measurement.input_squares and rules.has_begun_to_fit(residuals):
            state = with_new_ratios(state, measurement, residuals, self.saliency)

        precision = state.prior.precision.values
        demand = max((precision @ norms).item(), 1e-30)  # θᵀΛθ, the pull that the evidence wants.
        felt = rules.felt(residuals, demand, has_mean=bool(state.prior.mean))
        share = rules.share_to_feel(residuals, demand / survey.n_observations, decay.is_deep)
        fraction = None
        if decay.is_changed() or not rules.is_near_enough(felt, share):
            fraction = rules.next_fraction(decay.fraction_of(precision, self.divisors), felt, share)
        dose = Dose(
            is_whole=settings.apply == "all",
            fraction=fraction,
            ceiling=rules.ceiling(residuals, backed=lean * log_det.count / demand),
            scale_free_share=rules.share_for_scale_free(residuals),
            fastest_shrink=rules.fastest_shrink(residuals, self.steps, decay.is_deep),
            divisors=self.divisors,
            decouples=rules.decouples(residuals),
        )
        is_urgent = rules.is_urgent(residuals, felt, share, self.steps)
        memory = {
            k: x for k, x in state.estimator_memory.items() if not (is_urgent and k == CARRIED)
        }
        return replace(state, dose=dose, estimator_memory=memory), {
            "is_urgent": is_urgent,
            "felt": felt,
            "hardness": residuals.hardness,
            "depth": residuals.depth,
            "has_begun_to_fit": rules.has_begun_to_fit(residuals),
            "training_accuracy": residuals.accuracy,
        }

    def _discount(self, log_det: LogDet, is_deep: bool) -> float:
        measurement = self.measurement
        if self.decay.settings.chooses_estimator and measurement.evidence.is_upper_estimate:
            return rules.discount(log_det.count, measurement.survey.rank, is_deep)
        return 1.0

    def _slopes(self, log_det: LogDet) -> dict[str, Tensor]:
        """The log determinant's slope in each declared value, for the hyper-optimizer."""
        decay, residuals = self.decay, self.residuals
        is_regression = residuals is not None and residuals.hardness is None
        slopes = log_det.times(self._discount(log_det, decay.is_deep and is_regression)).gradient
        inner = self.measurement.survey.inner
        of_the_loss = [name for name in slopes if name not in inner]
        matrices = sum(decay.parameters[name].ndim > 1 for name in self.measurement.squares)
        for name in inner & log_det.gradient.keys():
            is_deep = rules.is_deep_for(matrices, name in self.measurement.amounts)
            slopes[name] = self._discount(log_det, is_deep) * log_det.gradient[name]
        is_dosed = decay.settings.apply == "missing" and not decay.settings.is_fixed
        if not (residuals and of_the_loss and is_dosed):
            return slopes
        applied = decay.fraction_of(decay.state.prior.precision.values, self.divisors)
        cost = rules.cost_at_dose(residuals, applied, log_det.count, log_det.value)
        return slopes | {name: cost * slopes[name] for name in of_the_loss}

    def _anchored(self) -> tuple[LogDet, Tensor]:
        """The log determinant and each group's ``‖θ - mean‖²``, under ``rules.anchoring``.

        Inputs' ratios are left out. A dead unit has a huge one, and weights that no decay reaches.
        """
        log_det, squares = self.measurement.log_det, self.measurement.squares
        prior = self.decay.state.prior
        factors = {} if prior.mean else rules.anchoring(self.decay.state.anchors, squares)

        def per_group(values: dict[str, Any], factors: dict[str, float]) -> Tensor:
            return prior.precision.per_group({n: v * factors.get(n, 1) for n, v in values.items()})

        if not factors:
            return log_det, per_group(squares, {})
        sizes = {n: s.new_tensor(self.decay.parameters[n].numel()) for n, s in squares.items()}
        total = log_det.count
        # Multiplying a layer's squares is the same as multiplying its precision.
        kept = {name: count_ratio(f, total, log_det.value) for name, f in factors.items()}
        shares = per_group(sizes, kept) / per_group(sizes, {}).clamp(min=1)
        counts = log_det.effective_parameters * shares
        return replace(log_det, effective_parameters=counts), per_group(squares, factors)

    def _noise(self, name: str, log_det: LogDet) -> Tensor:
        """A step toward MacKay's ``σ² = RSS / (n - d)``, for each element of a noise.

        The log likelihood's slope in ``log σ`` is ``RSS / σ² - n``. Two values of it give both
        numbers, whatever the terms, their weights and the noise's shape.
        """
        std, fit_gradient = self.measurement.values[name], self.measurement.fit_gradient
        here, at_twice = (fit_gradient({name: s})[name] * s for s in (std, 2 * std))
        misfit = (here - at_twice) * 4 / 3
        count = misfit - here
        freedom = (count + log_det.gradient[name] * std / 2).clamp(min=count / 100)
        # Bounding the variance as λ is bounded keeps the decay, σ²λ, from running away.
        return rules.toward(std**2, std**2 * misfit.clamp(min=0) / freedom).sqrt()
