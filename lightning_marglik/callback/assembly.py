"""Make a fit's parts on its first step, because only a pass shows what the objective uses."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from lightning_marglik.callback import logs, trainers
from lightning_marglik.callback.parts import Parts, losses_of
from lightning_marglik.callback.schedule import Schedule
from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.errors import SetupError, TooLargeError
from lightning_marglik.estimators import LogDetEstimator
from lightning_marglik.estimators.probing import ProbingEstimator
from lightning_marglik.hyperparameters import declared, require_used
from lightning_marglik.laplace import Laplace
from lightning_marglik.likelihoods import Likelihood, NoisyLabels
from lightning_marglik.reading.modes import Modes
from lightning_marglik.reading.tape import Tape
from lightning_marglik.tuning import policy
from lightning_marglik.tuning.decay import Decay
from lightning_marglik.tuning.gauge import Gauge
from lightning_marglik.tuning.hyper_optimizer import HyperOptimizer
from lightning_marglik.tuning.optimizers import trained
from lightning_marglik.tuning.penalty import Penalty
from lightning_marglik.tuning.settings import Settings
from lightning_marglik.tuning.settling import Settling
from lightning_marglik.tuning.start import carried_over, first_state, resumed_state
from lightning_marglik.watching.reservoir import Reservoir, most_examples
from lightning_marglik.watching.sampler import Sampler
from lightning_marglik.watching.step import Step, start_from


def assembled(
    trainer: Any,
    settings: Settings,
    saved: dict[str, Any],
    kept: Collection[str] | None,
    schedule: Schedule,
    step: Step,
    tape: Tape,
    pieces: int,
) -> Parts:
    """For a new fit, or from a ``saved`` one. If its model has changed, ``kept`` weights remain."""
    objective, ranks = step.objective, trainers.ranks(trainer)
    trainable = trained(objective.parameters, trainer.optimizers)
    objective.modes = Modes(**saved["watched"]["modes"]) if saved else Modes()
    with ranks.together():
        factor = step.begin(tape, trainable, ranks, settings.check_loss, pieces)
        batch = tape if objective.reader else step.batch
        first = trainers.sample(trainer, settings, objective.pieces([batch], pieces))
        laplace = Laplace(objective, settings.subset, trainable, first)
        is_resumed = bool(saved) and kept is None
        offsets = saved["run"]["offsets"] if is_resumed else laplace.offsets(first, trainable)
        laplace.subset = [name for name in laplace.subset if name not in offsets]
        with laplace.open(first, trainable) as curvature:
            survey = curvature.survey()
            step.require_size(tape, survey.terms[0])
            require_used(objective.values, _differentiated(curvature))
            each = survey.n_examples / ranks.size
            most = ranks.agree(most_examples(settings.max_examples, first.batches[0], each))
            labels = saved.get("labels_per_example", survey.n_observations / survey.n_data)
            budget = schedule.budget(survey.n_data, labels)
            usual = most and round(min(most, budget))
            for_stand_in = policy.NOISE_EXAMPLES if objective.shares else policy.STAND_IN_EXAMPLES
            largest = most and round(min(most, max(budget, for_stand_in)))
            reservoir = Reservoir(settings.seed, survey.n_data, survey.n_examples, ranks.size)
            reservoir.hold(usual if saved.get("history") else largest)
            growth = reservoir.n_examples / survey.n_examples
            estimator = _estimator(settings)
            plan = estimator.prepare(curvature, growth)
        if objective.reader:
            factor = survey.loss_factor
        if objective.reader and pieces > 1:  # A piece has another sum. One layer's graph fits.
            whole = trainers.sample(trainer, settings, [batch])
            with laplace.open(whole, laplace.last_layer(first, trainable)) as curvature:
                factor = curvature.survey().loss_factor
        if trainers.may_unfreeze(trainer):
            _require_room_to_unfreeze(settings, laplace, first, growth)
        if not saved:
            start_from(objective, survey.terms[0][0].target, ranks)
        if is_resumed:
            state = resumed_state(settings, laplace, saved)
        else:
            state = first_state(settings, laplace, first, survey, trainer.optimizers, offsets)
        if kept is not None:
            state = carried_over(settings, saved, state, kept)
        objective.assign(state.values)
    losses = losses_of(objective, [term.likelihood for term in survey.terms[0]], step.called)
    if any(isinstance(likelihood, NoisyLabels) and not called for likelihood, called in losses):
        raise SetupError(
            "NoisyLabels changes training only if `training_step` calls it. Hold "
            "`self.loss = NoisyLabels()`, and return `self.loss(logits, labels)`."
        )
    loss = state.loss if state.loss.unit else state.loss.of(losses)
    state = replace(state, loss=replace(loss, factor=loss.factor or factor))

    hyper_optimizer = HyperOptimizer(
        objective, state.prior.precision.values, settings, survey.inner
    )
    kinds = [type(likelihood).__name__ for likelihood, _ in losses]
    schedule.start_sampling(step.draw.place, reservoir.capacity, is_resumed=bool(saved))

    decay = Decay(settings, objective.parameters, state, trainer.optimizers)
    sampling = f"on up to {reservoir.n_examples} examples, {schedule.describe()}"
    remark = objective.reader.remark if objective.reader else ""
    rank_zero_info(logs.summary(settings, decay, kinds, plan.estimator, sampling, remark))
    sampler = Sampler(step, reservoir, ranks, settings.check_loss, trainer.global_step)
    likelihoods = [likelihood for likelihood, _ in losses]
    penalty = Penalty(decay, Gauge(saved.get("gauge")))
    settling = Settling(saved.get("settling") if kept is None else None)
    return Parts(
        sampler, laplace, hyper_optimizer, penalty, settling, estimator, labels, usual, likelihoods
    )


def _estimator(settings: Settings) -> LogDetEstimator:
    estimator = settings.estimator
    return estimator.for_updates() if isinstance(estimator, ProbingEstimator) else estimator


def _differentiated(curvature: Curvature) -> set[str]:
    """The hyperparameters that the first batch depends on, or that a later loss may."""
    objective, terms = curvature.objective, curvature.survey().terms
    used = set(curvature.fit_gradient())
    if not all(curvature.ranks.gather(all(len(term.output) for each in terms for term in each))):
        return set(curvature.hyperparameters)
    idle = {x for x in objective.model.modules() if isinstance(x, Likelihood)}
    idle -= {term.likelihood for each in terms for term in each}
    waiting = declared(*idle).values() if objective.reader else ()
    return used | {name for name, h in objective.hyperparameters.items() if h in waiting}


def _require_room_to_unfreeze(
    settings: Settings, laplace: Laplace, first: Sample, growth: float
) -> None:
    try:
        with laplace.open(first, laplace.objective.floating) as curvature:
            settings.estimator.prepare(curvature, growth)
    except TooLargeError as error:
        raise TooLargeError(
            f"Once the fine-tuning callback has unfrozen every layer: {error} If some stay frozen, "
            "leave them out with `subset=`."
        ) from error
