"""A fit's parts, and the way of one update through them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from torch import nn

from lightning_marglik.augmentation import amounts_among
from lightning_marglik.callback import logs, trainers
from lightning_marglik.curvature import Curvature
from lightning_marglik.errors import NonFiniteError, OutdatedError
from lightning_marglik.estimators import LogDetEstimator
from lightning_marglik.evidence import Evidence
from lightning_marglik.laplace import Laplace, Measurement
from lightning_marglik.likelihoods import Likelihood
from lightning_marglik.objective import Objective
from lightning_marglik.residuals import watch_residuals
from lightning_marglik.saliency import measure_saliency
from lightning_marglik.tuning.hyper_optimizer import HyperOptimizer
from lightning_marglik.tuning.optimizers import trained
from lightning_marglik.tuning.penalty import Penalty
from lightning_marglik.tuning.relevance import to_sweep
from lightning_marglik.tuning.state import State
from lightning_marglik.tuning.update import Update
from lightning_marglik.watching.sampler import Sampler
from lightning_marglik.watching.step import read

T = TypeVar("T")


class Pace(NamedTuple):
    """How much work a run's updates do, as its first step has decided.

    Attributes:
        kinds: The names of that step's likelihoods.
        labels: Those of an average example.
        most_examples: In a sample.
        is_occasional: Whether K-FAC measures the curvature at only some updates.
        spacing: The schedule's.
    """

    kinds: list[str]
    labels: float
    most_examples: int | None
    is_occasional: bool
    spacing: tuple[int, int, bool]


@dataclass
class Parts:
    """What watches, measures, decides and applies. ``likelihoods`` are the first step's."""

    sampler: Sampler
    laplace: Laplace
    hyper_optimizer: HyperOptimizer
    penalty: Penalty
    estimator: LogDetEstimator
    pace: Pace
    likelihoods: list[Likelihood]

    @property
    def state(self) -> State:
        """The one in force."""
        return self.penalty.decay.state

    def following(self, work: Callable[[Any, int], T], trainer: Any, pieces: int) -> T:
        """Do :meth:`evidence` or :meth:`decide`, for the terms that the sampled steps have."""
        objective = self.laplace.objective
        if not (reader := objective.reader):
            return work(trainer, pieces)
        objective.reader = replace(reader, is_provisional=True)
        if objective.hyperparameters.keys() == self.state.values.keys():  # Unless it was resumed.
            with suppress(OutdatedError):
                return work(trainer, pieces)
        tapes = objective.pieces(self.sampler.reservoir.batches(), pieces)
        trainable = trained(objective.parameters, trainer.optimizers)
        reader = read(objective, tapes, trainable, trainers.ranks(trainer))
        reader.require_terms(NonFiniteError)
        objective.follow(reader)
        objective.assign(self.state.values)
        if (names := objective.hyperparameters.keys()) != self.state.values.keys():
            values = {name: value.clone() for name, value in objective.values.items()}
            self.adopt(trainer, replace(self.state, values=values, hyper_optimizer={}))
        if names != (old := self.hyper_optimizer).names:
            precision, settings = self.state.prior.precision.values, self.penalty.decay.settings
            self.hyper_optimizer = HyperOptimizer(objective, precision, settings, old.inner)
        return work(trainer, pieces)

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
            residuals = watch() if watch else None
            saliency = {}
            if residuals and (ratios := to_sweep(self.state, residuals)):
                saliency = measure_saliency(curvature, ratios)
            divisors = decay.measure_divisors(curvature.ranks)
            update = Update(decay, measurement, residuals, saliency, divisors, trainer.global_step)
            state, reasons = update.decide(self.hyper_optimizer)
        if pieces == 1 and self.laplace.objective.reader:
            factor = measurement.survey.loss_factor * self.sampler.losses_in_a_step
            state = replace(state, loss=replace(state.loss, factor=factor))
        if unused := sorted(state.values.keys() - measurement.evidence.gradient.keys()):
            reasons |= {"unused": unused}
        return measurement.evidence, state, reasons

    def adopt(self, trainer: Any, state: State) -> None:
        """Put ``state`` in force, for the optimizers that the Trainer has now."""
        self.penalty.decay = self.penalty.decay.under(state, trainer.optimizers)

    def adopt_values(self, trainer: Any, state: State) -> None:
        """The same for the state that an update has decided, whose noise may weigh the loss."""
        objective = self.laplace.objective
        objective.assign(state.values)
        losses = losses_of(objective, self.likelihoods, self.sampler.called)
        self.adopt(trainer, replace(state, loss=state.loss.of(losses)))

    def note_factor(self, trainer: Any, factor: float) -> None:
        """Adopt what has been learnt of the training loss's scale."""
        self.adopt(trainer, replace(self.state, loss=replace(self.state.loss, factor=factor)))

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


def losses_of(
    objective: Objective, declared: list[Likelihood], called: Collection[nn.Module]
) -> list[tuple[Likelihood, bool]]:
    """Each term's likelihood, and whether training's loss is in that likelihood's own nats."""
    if reader := objective.reader:
        return [(reader.likelihood(kind), kind.is_called) for kind, _ in reader.places]
    return [(likelihood, likelihood in called) for likelihood in declared]
