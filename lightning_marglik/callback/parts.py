"""A fit's parts, and the way of one update through them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from torch import nn

from lightning_marglik.augmentation import amounts_among
from lightning_marglik.callback import logs, trainers
from lightning_marglik.cross_validation.ridge import Ridge, ridge_on
from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.errors import NonFiniteError, OutdatedError, numerical_failures
from lightning_marglik.estimators import LogDetEstimator
from lightning_marglik.estimators.reuse import Earlier
from lightning_marglik.evidence import Evidence
from lightning_marglik.laplace import Laplace, last_matrix
from lightning_marglik.likelihoods import Likelihood
from lightning_marglik.objective import Objective
from lightning_marglik.residuals import Fit, watch_fit
from lightning_marglik.saliency import measure_saliency
from lightning_marglik.tuning import dosing, policy
from lightning_marglik.tuning.hyper_optimizer import HyperOptimizer
from lightning_marglik.tuning.optimizers import trained
from lightning_marglik.tuning.penalty import Penalty
from lightning_marglik.tuning.relevance import to_sweep
from lightning_marglik.tuning.settling import Settling
from lightning_marglik.tuning.state import State
from lightning_marglik.tuning.update import Update
from lightning_marglik.watching.sampler import Sampler
from lightning_marglik.watching.step import read


@dataclass
class Parts:
    """What watches, measures, decides and applies.

    Attributes:
        labels: Those of an average example in the run's first step. They set the budget.
        most_examples: In a sample, but for the first update's.
        likelihoods: The first step's.
    """

    sampler: Sampler
    laplace: Laplace
    hyper_optimizer: HyperOptimizer
    penalty: Penalty
    settling: Settling
    estimator: LogDetEstimator
    labels: float
    most_examples: int | None
    likelihoods: list[Likelihood]

    @property
    def state(self) -> State:
        """The one in force."""
        return self.penalty.decay.state

    def following[T](self, work: Callable[[Any, int], T], trainer: Any, pieces: int) -> T:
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
            values = {name: h.value.clone() for name, h in objective.hyperparameters.items()}
            self.adopt(trainer, replace(self.state, values=values, hyper_optimizer={}))
        if names != (old := self.hyper_optimizer).names:
            precision, settings = self.state.prior.precision.values, self.penalty.decay.settings
            self.hyper_optimizer = HyperOptimizer(objective, precision, settings, old.inner)
        return work(trainer, pieces)

    def evidence(self, trainer: Any, pieces: int) -> Evidence:
        """On the sampled batches, each in this many ``pieces``. It changes nothing."""
        with self._sampled(trainer, pieces) as curvature:
            return self.laplace.measure(curvature, self.state.prior, self.estimator).evidence

    def decide(self, pace: float, trainer: Any, pieces: int) -> tuple[Update, State]:
        """What has been measured, and the state with the values that follow. It changes nothing."""
        gains = trainers.ranks(trainer).agree(self.penalty.gains())
        known = self._with_stand_in(trainer, pieces)
        state = replace(known, dose=replace(known.dose, gains=gains))
        with self._sampled(trainer, pieces) as curvature:
            watch, last = cache(watch_fit(curvature)), last_matrix(curvature)
            earlier = self._earlier(trainer.global_step, watch)
            measurement = self.laplace.measure(curvature, state.prior, self.estimator, earlier)
            fit, saliency = watch(), {}
            if fit and (ratios := to_sweep(state, fit)):
                saliency = measure_saliency(curvature, ratios)
            decay = self.penalty.decay.under(state, trainer.optimizers)
            peaks, step = self.penalty.gauge.peaks, trainer.global_step
            robust = self.laplace.objective.robust
            update = Update(decay, measurement, fit, saliency, peaks, last, step, pace, robust)
            state = update.next_values(self.hyper_optimizer)
        if pieces == 1 and self.laplace.objective.reader:
            factor = measurement.survey.loss_factor * self.sampler.losses_in_a_step
            state = replace(state, loss=replace(state.loss, factor=factor))
        return update, state

    def adopt(self, trainer: Any, state: State) -> None:
        """Put ``state`` in force, for the optimizers that the Trainer has now."""
        self.penalty.decay = self.penalty.decay.under(state, trainer.optimizers)

    def conclude(self, trainer: Any, update: Update, state: State) -> dict[str, Any]:
        """Adopt an update's values, then the dose that they lead to, and give the reasons."""
        objective = self.laplace.objective
        objective.assign(state.values)
        objective.assign_patterns(state.confusions)
        losses = losses_of(objective, self.likelihoods, self.sampler.called)
        self.adopt(trainer, replace(state, loss=state.loss.of(losses)))
        dose, reasons = update.next_dose(self.penalty.decay)
        self.adopt(trainer, replace(self.state, dose=dose))
        self.penalty.gauge.restart()
        self.sampler.reservoir.hold(self.most_examples)
        used = {*update.measurement.evidence.gradient, *state.confusions}
        if unused := sorted(state.values.keys() - used):
            reasons |= {"unused": unused}
        decays = self.penalty.decay.in_force()
        return reasons | {"weight_decay": decays, "distance": self.penalty.gauge.distance}

    def settle(self, is_over: bool) -> None:
        """After each of the run's last steps: average its weights, if decay is being added."""
        model, changes = self.laplace.objective.model, self.state.dose.changes
        if self.settling.has_begun or any(change > 0 for change in changes.values()):
            self.settling.add(model)
            if is_over:
                self.settling.finish(model)

    def note_factor(self, trainer: Any, factor: float) -> None:
        """Adopt what has been learnt of the training loss's scale."""
        self.adopt(trainer, replace(self.state, loss=replace(self.state.loss, factor=factor)))

    def _earlier(self, step: int, fit: Callable[[], Fit | None]) -> Earlier | None:
        """The default estimator's last estimate, if that will do. Only an old one needs the fit."""
        state, settings = self.state, self.penalty.decay.settings
        if not (state.estimate and settings.reuses_estimates):
            return None
        fields = dict(state.estimate)
        is_recent = step < policy.MOST_AGE * fields.pop("step")
        factor, earlier = self.laplace.objective.common_factor(), Earlier(**fields)
        strengths = state.prior.precision.values / (1 if factor is None else factor.item())
        if earlier.drift(strengths) > policy.MOST_DRIFT:
            return None
        if is_recent:
            return earlier
        # While no decay is added and no other value is tuned, nothing in training depends on it.
        goal = None if state.dose.fraction or self.laplace.objective.values else state.dose.goal
        return earlier if goal is not None and (now := fit()) and now.misfit > goal else None

    def _with_stand_in(self, trainer: Any, pieces: int) -> State:
        """The state with the goal and the wrong labels, if it lacks either."""
        objective, state, ranks = self.laplace.objective, self.state, trainers.ranks(trainer)
        losses = [loss for loss, _ in losses_of(objective, self.likelihoods, ())]
        shares = objective.shares.items()
        unset = {losses.index(x): n for n, x in shares if x in losses and n not in state.confusions}

        @cache
        def ridge(term: int) -> Ridge | None:
            names = trained(objective.parameters, trainer.optimizers)
            most = policy.NOISE_EXAMPLES if term in unset else policy.STAND_IN_EXAMPLES
            return ridge_on(
                objective, names, state.origin, self._sample(trainer, pieces), most, term
            )

        with numerical_failures():
            for term, name in unset.items():
                if found := ridge(term):
                    confusions = state.confusions | {name: ranks.agree(found.wrong_labels())}
                    state = replace(state, confusions=confusions)
            leading = type(losses[0]).__name__
            if self.penalty.decay.settings.is_dosed and state.dose.goal_is_for != leading:
                found = ridge(0)
                misfit = ranks.agree(found.misfit(policy.STAND_IN_EXAMPLES) if found else None)
                goal = (None, None) if misfit is None else (dosing.goal(misfit), leading)
                state = replace(state, dose=replace(state.dose, goal=goal[0], goal_is_for=goal[1]))
        return state

    def _sample(self, trainer: Any, pieces: int) -> Sample:
        batches = self.laplace.objective.pieces(self.sampler.reservoir.batches(), pieces)
        return trainers.sample(trainer, self.penalty.decay.settings, batches)

    @contextmanager
    def _sampled(self, trainer: Any, pieces: int) -> Iterator[Curvature]:
        self.adopt(trainer, self.state)  # The user's own decay may have moved.
        objective, sample = self.laplace.objective, self._sample(trainer, pieces)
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
