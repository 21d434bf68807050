"""A fit's parts, and the way of one update through them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from lightning_marglik.augmentation import amounts_among
from lightning_marglik.callback import logs, trainers
from lightning_marglik.callback.budget import Budget
from lightning_marglik.curvature import Curvature
from lightning_marglik.estimators import LogDetEstimator
from lightning_marglik.evidence import Evidence
from lightning_marglik.hyperparameters import require_used
from lightning_marglik.laplace import Laplace, Measurement
from lightning_marglik.residuals import watch_residuals
from lightning_marglik.saliency import measure_saliency
from lightning_marglik.tuning.hyper_optimizer import HyperOptimizer
from lightning_marglik.tuning.optimizers import trained
from lightning_marglik.tuning.penalty import Penalty
from lightning_marglik.tuning.relevance import to_sweep
from lightning_marglik.tuning.state import LossScale, State
from lightning_marglik.tuning.update import Update
from lightning_marglik.watching.loss_watch import LossWatch
from lightning_marglik.watching.sampler import Sampler


class Parts(NamedTuple):
    """What watches, measures, decides and applies."""

    sampler: Sampler
    loss_watch: LossWatch
    laplace: Laplace
    hyper_optimizer: HyperOptimizer
    penalty: Penalty
    estimator: LogDetEstimator
    budget: Budget

    @property
    def state(self) -> State:
        """The one in force."""
        return self.penalty.decay.state

    def evidence(self, trainer: Any, pieces: int) -> Evidence:
        """On the sampled batches, each in this many ``pieces``. It changes nothing."""
        with self._sampled(trainer, pieces) as curvature:
            return self._measure(curvature).evidence

    def decide(self, trainer: Any, pieces: int) -> tuple[Evidence, State, dict[str, Any]]:
        """The evidence, the state that follows from it, and the reasons."""
        with self._sampled(trainer, pieces) as curvature:
            decay, prior = self.penalty.decay, self.state.prior
            watch = None
            if self.hyper_optimizer.inner or not decay.settings.is_fixed:
                watch = watch_residuals(curvature, prior, self.state.scale_free)
            measurement = self._measure(curvature)
            require_used(self.state.values, measurement.evidence.gradient)
            residuals = watch() if watch else None
            saliency = {}
            if residuals and (ratios := to_sweep(self.state, residuals)):
                saliency = measure_saliency(curvature, ratios)
            divisors = decay.measure_divisors(curvature.ranks)
            update = Update(decay, measurement, residuals, saliency, divisors, trainer.global_step)
            state, reasons = update.decide(self.hyper_optimizer)
        if pieces == 1:
            loss = self.loss_watch.after_sample(state, measurement.survey.loss_factor)
            state = replace(state, loss=loss)
        return measurement.evidence, state, reasons

    def adopt(self, trainer: Any, state: State) -> None:
        """Put ``state`` in force, for the optimizers that the Trainer has now."""
        self.penalty.decay = self.penalty.decay.under(state, trainer.optimizers)

    def note_loss(self, trainer: Any, loss: LossScale) -> None:
        """Adopt what has been learnt of the training loss."""
        if loss != self.state.loss:
            self.adopt(trainer, replace(self.state, loss=loss))

    def _measure(self, curvature: Curvature) -> Measurement:
        return self.laplace.measure(curvature, self.state.prior, self.estimator)

    @contextmanager
    def _sampled(self, trainer: Any, pieces: int) -> Iterator[Curvature]:
        self.adopt(trainer, self.state)  # The user's own decay may have moved.
        objective, settings = self.laplace.objective, self.penalty.decay.settings
        batches = objective.pieces(self.sampler.reservoir.batches(), pieces)
        sample = trainers.sample(trainer, settings, batches)
        trainable = trained(objective.parameters, trainer.optimizers)
        with logs.progress(trainer) as tick:
            # Layers that feed a normalisation have no size to restore.
            held = {} if self.state.anchors else objective.hyperparameters
            amounts = amounts_among(held, objective.model)
            sample = replace(sample, memory=self.state.estimator_memory, tick=tick, amounts=amounts)
            with self.laplace.open(sample, trainable, is_skippable=True) as curvature:
                yield curvature
