"""Make a fit's parts on its first step, because only a pass shows what the objective uses."""

from dataclasses import replace
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from lightning_marglik.callback import logs, trainers
from lightning_marglik.callback.budget import Budget
from lightning_marglik.callback.parts import Parts
from lightning_marglik.callback.schedule import Schedule
from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.curvature.survey import Survey
from lightning_marglik.errors import TooLargeError
from lightning_marglik.estimators import Auto, LogDetEstimator, Plan
from lightning_marglik.estimators.occasional import Occasional, OccasionalKFAC
from lightning_marglik.estimators.probing import ProbingEstimator
from lightning_marglik.hyperparameters import require_used
from lightning_marglik.laplace import Laplace
from lightning_marglik.objective import Objective
from lightning_marglik.ranks import Ranks
from lightning_marglik.reading.parts import FoundTerm
from lightning_marglik.reading.tape import Tape
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.tuning.decay import Decay
from lightning_marglik.tuning.hyper_optimizer import HyperOptimizer
from lightning_marglik.tuning.optimizers import trained
from lightning_marglik.tuning.penalty import Penalty
from lightning_marglik.tuning.settings import Settings
from lightning_marglik.tuning.start import first_state, resumed_state
from lightning_marglik.watching.first_step import FirstStep, forward_gives, reading, start_from
from lightning_marglik.watching.loss_watch import LossWatch
from lightning_marglik.watching.reservoir import Draw, Reservoir, most_examples
from lightning_marglik.watching.sampler import Sampler
from lightning_marglik.watching.size import counted, require_certain


def assembled(
    trainer: Any,
    settings: Settings,
    saved: dict[str, Any],
    schedule: Schedule,
    step: FirstStep,
    batch: Snapshot,
    pieces: int,
) -> Parts:
    """For a new fit, or from a ``saved`` one. ``batch`` is the step's tape, if it was taped."""
    objective = step.objective
    ranks = trainers.ranks(trainer)
    trainable = trained(objective.parameters, trainer.optimizers)
    with ranks.together():
        if isinstance(tape := batch.pieces(pieces)[0], Tape):
            objective = reading(objective, tape, trainable, ranks, checks=settings.check_loss)
        batch = batch if objective.reader else step.batch
        if not settings.n_data:
            batch = counted(batch, trainer.train_dataloader, step.index)
        first = trainers.sample(trainer, settings, objective.pieces([batch], pieces))
        laplace = Laplace(objective, settings.subset, trainable, first)
        offsets = saved["run"]["offsets"] if saved else laplace.offsets(first, trainable)
        laplace.subset = [name for name in laplace.subset if name not in offsets]
        with laplace.open(first, trainable) as curvature:
            survey = curvature.survey()
            _require_size(trainer, settings, survey, step.index)
            require_used(objective.hyperparameters, _differentiated(curvature))
            each = survey.n_examples / ranks.size
            most = ranks.agree(most_examples(settings.max_examples, first.batches[0], each))
            reservoir = _reservoir(settings, survey, ranks, most)
            growth = reservoir.n_examples / survey.n_examples
            estimator = _estimator(trainer, settings, objective)
            plan = estimator.prepare(curvature, growth)
            labels = saved.get("labels_per_example", survey.n_observations / survey.n_data)
            budget = Budget(schedule.epochs, survey.n_data, labels)
            if isinstance(plan.estimator, OccasionalKFAC) and most:
                estimator = replace(plan.estimator, examples=budget.curvature)
                reservoir = _reservoir(settings, survey, ranks, round(min(most, budget.sample)))
            is_read = bool(objective.reader) and not _is_as_declared(step, survey)
        factor = survey.loss_factor
        if pieces > 1:  # A piece has another sum. The whole fits, with one layer's graph.
            whole = trainers.sample(trainer, settings, [batch])
            with laplace.open(whole, laplace.last_layer(first, trainable)) as curvature:
                factor = curvature.survey().loss_factor
        if trainers.may_unfreeze(trainer):
            _require_room_to_unfreeze(settings, laplace, first, growth)
        if saved:
            state = resumed_state(settings, laplace, saved)
            objective.assign(state.values)
        else:
            start_from(objective, survey.terms[0][0].target, ranks)
            state = first_state(settings, laplace, first, survey, trainer.optimizers, offsets)
    terms = survey.terms[0]
    loss = replace(state.loss, is_read=is_read)
    if objective.reader:
        called = [isinstance(term, FoundTerm) and term.is_called for term in terms]
        loss = replace(loss, called=called, factor=loss.factor or factor)
    state = replace(state, loss=loss)

    likelihoods = [term.likelihood for term in terms]
    compares = settings.check_loss and bool(state.values or not settings.is_fixed)
    joined = 0 if saved else trainer.global_step + bool(step.recorder)
    decay = Decay(settings, objective.parameters, likelihoods, state, trainer.optimizers)
    parts = Parts(
        Sampler(objective, reservoir),
        LossWatch(objective, likelihoods, ranks, compares, joined, factor),
        laplace,
        HyperOptimizer(objective, state.prior.precision.values, settings, survey.inner),
        Penalty(decay),
        estimator,
        budget,
    )
    if step.recorder:
        reservoir.keep(batch, Draw(trainer.current_epoch, step.index, trainer.train_dataloader))
    schedule.start_sampling(step.index, reservoir.capacity, is_resumed=bool(saved))
    _space_out(schedule, settings, parts, plan)
    sampling = f"on {reservoir.n_examples} examples, {schedule.describe()}"
    leaves_out = bool(objective.reader and objective.reader.has_other_terms)
    rank_zero_info(logs.summary(settings, decay, likelihoods, plan.estimator, sampling, leaves_out))
    return parts


def _reservoir(settings: Settings, survey: Survey, ranks: Ranks, most: int | None) -> Reservoir:
    is_n_given = bool(settings.n_data)
    return Reservoir(settings.seed, most, survey.n_data, survey.n_examples, is_n_given, ranks.size)


def _space_out(schedule: Schedule, settings: Settings, parts: Parts, plan: Plan) -> None:
    """An update moves a stepped value only so far, and decay toward a mean soon does harm."""
    state, budget, n_examples = parts.state, parts.budget, parts.sampler.reservoir.n_examples
    stepped = state.values.keys() - parts.hyper_optimizer.left_out.keys()
    if not settings.chooses_estimator and (stepped or not settings.wants_only_decay):
        return
    is_frugal = isinstance(plan.estimator, Occasional)
    steps_a_loss = bool(stepped - set(parts.hyper_optimizer.inner))
    schedule.space_out(budget.interval(plan, n_examples, needs_many=steps_a_loss and not is_frugal))
    if is_frugal and not (stepped or state.prior.mean):
        schedule.thin_out(budget.frugal_interval(n_examples), ends_with_one=bool(state.values))


def _estimator(trainer: Any, settings: Settings, objective: Objective) -> LogDetEstimator:
    """The default does the least work that the decay needs, unless more is asked of the run."""
    estimator = settings.estimator
    if isinstance(estimator, ProbingEstimator):
        return estimator.for_updates()
    others = objective.hyperparameters.keys() - objective.noises
    has_settings = others and objective.common_factor() is None
    is_plain = settings.wants_only_decay and not (has_settings or logs.is_monitored(trainer))
    if is_plain and isinstance(estimator, Auto) and not estimator.precise:
        return replace(estimator, frugal=True)
    return estimator


def _require_size(trainer: Any, settings: Settings, survey: Survey, index: int) -> None:
    if not settings.n_data and any(term.n_data is None for term in survey.terms[0]):
        drawn = survey.n_examples if index == 0 else None
        size = trainers.training_size(trainer)
        require_certain(size, trainer.train_dataloader, trainer.world_size, drawn)


def _differentiated(curvature: Curvature) -> set[str]:
    """The hyperparameters that the first batch depends on. A term that it lacks may use any."""
    is_whole = all(len(term.output) for terms in curvature.survey().terms for term in terms)
    used = set(curvature.fit_gradient())
    return used if all(curvature.ranks.gather(is_whole)) else set(curvature.hyperparameters)


def _is_as_declared(step: FirstStep, survey: Survey) -> bool:
    """Whether ``forward`` and the declared likelihood give the step's one term."""
    declared: Objective = step.objective
    term, *others = survey.terms[0]
    plain = forward_gives(term, declared.model, step.batch) if declared.likelihood else None
    if others or not (plain and declared.likelihood) or plain.target.numel() != term.target.numel():
        return False
    value = declared.checked(replace(plain, likelihood=declared.likelihood)).log_likelihood()
    return bool(value.isclose(term.log_likelihood()))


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
