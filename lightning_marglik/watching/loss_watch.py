"""Check some of a run's steps, and keep the loss's scale up to date from them."""

from dataclasses import replace
from typing import Any

from lightning_marglik.likelihoods import Likelihood
from lightning_marglik.objective import Objective
from lightning_marglik.ranks import Ranks
from lightning_marglik.tuning.state import LossScale, State
from lightning_marglik.watching.loss_check import LossCheck

# Near a uniform prediction many losses share a gradient, so some later steps are checked too.
_CHECKED_STEPS = (0, 1, 2, 16, 64)


class LossWatch:
    """Runs a :class:`LossCheck` on a few steps, across accumulated batches and ranks.

    An objective that is read from the step needs no check: its samples show the factor.

    Args:
        objective: What training is declared to minimise.
        likelihoods: Of its terms.
        ranks: They agree on the factor.
        compares: ``False`` only notes which likelihoods the step calls.
        first_step: One more step to check, where a tuner joins a run.
        first_factor: The one that start-up has read.
    """

    def __init__(
        self,
        objective: Objective,
        likelihoods: list[Likelihood],
        ranks: Ranks,
        compares: bool,
        first_step: int,
        first_factor: float,
    ) -> None:
        self._objective = objective
        self._likelihoods = likelihoods
        self._ranks = ranks
        self._compares = compares
        self._first_factor = first_factor
        self._steps = set() if objective.reader else {*_CHECKED_STEPS, first_step}
        self._check: LossCheck | None = None
        self._factors: list[float | None] = []
        self._gradient_norm = 0.0
        self._batches = 1  # The one that start-up has read.
        self._batches_in_a_step = 0

    def before_batch(self, batch: Any, step: int) -> None:
        """Start to watch, if ``step`` is one of the few."""
        self._batches += 1
        if step in self._steps:
            self._check = LossCheck(self._objective, self._likelihoods, batch, self._compares)

    def before_backward(self, scaler: Any) -> None:
        """Let the check see the gradients, which carry the scale of any gradient ``scaler``."""
        if self._check:
            self._check.before_backward(scaler.get_scale() if scaler else 1.0)

    def before_step(self, state: State) -> LossScale:
        """The loss's scale, with the first factor that a whole optimizer step has shown."""
        if self._objective.reader and not self._batches_in_a_step:
            self._batches_in_a_step = self._batches
            return state.loss if state.is_tuned else self.after_sample(state, self._first_factor)
        loss = (
            self.after_batch(state) if self._check and self._check.has_seen_a_loss else state.loss
        )
        factors = self._factors
        self._factors = []
        if loss.factor is not None or not factors or None in factors:
            return loss
        factor = sum(filter(None, factors))  # The accumulated batches' shares add up to the step's.
        return replace(loss, factor=factor if abs(factor - 1) > 0.02 else 1.0)

    def after_batch(self, state: State) -> LossScale:
        """The loss's scale, with the likelihoods that a watched batch has called."""
        if not (check := self._check):
            return state.loss
        self.close()
        with self._ranks.together():
            factors = self._ranks.gather(check.factor(state.covered, self._gradient_norm))
        known = [factor for factor in factors if factor is not None]
        self._factors.append(sum(known) / len(known) if known else None)
        self._gradient_norm = max(self._gradient_norm, check.gradient_norm)
        return replace(state.loss, called=[each in check.called for each in self._likelihoods])

    def after_sample(self, state: State, factor: float) -> LossScale:
        """The loss's scale, given the mean ``factor`` of the sampled steps if they were read."""
        if not self._objective.reader:
            return state.loss
        is_automatic = getattr(self._objective.model, "automatic_optimization", True)
        # Lightning divides the losses that it accumulates, after the step. Others add them up.
        return replace(
            state.loss, factor=factor * (1 if is_automatic else self._batches_in_a_step or 1)
        )

    def close(self) -> None:
        """Stop watching."""
        if self._check:
            self._check.close()
        self._check = None
