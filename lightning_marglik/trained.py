"""Measuring a trained model on all its data, with no Trainer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from lightning_marglik.batches import batches_of, transferred
from lightning_marglik.cross_validation import Origin, cross_validated
from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.errors import (
    MarglikError,
    SetupError,
)
from lightning_marglik.estimators import Auto, LogDetEstimator
from lightning_marglik.evidence import Evidence
from lightning_marglik.hyperparameters import declared
from lightning_marglik.laplace import Laplace
from lightning_marglik.objective import Objective
from lightning_marglik.priors import (
    Grouping,
    Patterns,
    Prior,
    group_labels,
    layer_of,
    parameters_of,
)
from lightning_marglik.ranks import Ranks
from lightning_marglik.reading.modes import Modes
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.spool import Spool
from lightning_marglik.tuning.settings import Settings
from lightning_marglik.tuning.state import State
from lightning_marglik.watching.branches import as_in_training, modes_for
from lightning_marglik.watching.rehearsal import read_step
from lightning_marglik.watching.reservoir import Draw, without_padding
from lightning_marglik.watching.size import Counting, loaders_in

Initial = nn.Module | Mapping[str, Tensor]


@torch.inference_mode(False)
def log_evidence(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    likelihood: str | nn.Module | None = None,
    prior_precision: float | Tensor | Mapping[str, float | Tensor] = 1.0,
    estimator: LogDetEstimator | None = None,
    subset: Patterns = "all",
    prior: Grouping | None = None,
    n_data: int | None = None,
    temperature: float = 1.0,
    seed: int = 0,
    cross_validate: bool | None = None,
    initial: Initial | None = None,
) -> Evidence:
    """Estimate the log evidence of ``model`` at its present weights, without a Trainer.

    Args:
        model: Any module. It may define ``marglik_step``. It is left as it was.
        batches: They are read once. Beyond 64 MiB they wait in a temporary file.
        likelihood: A name, a torch loss, a ``Likelihood``, or ``None`` for the model's only one.
            With none at all, the loss is read from ``training_step``.
        prior_precision: One value, or one for each group by name, as in ``tuner.hyperparameters``.
        estimator: By default ``Exact`` if that is cheap, and ``SLQ`` if not.
        subset: ``"all"``, ``"last_layer"``, or parameter-name patterns.
        prior: The groups. By default one, or one per layer if ``prior_precision`` names layers.
        n_data: The size of the data set, if ``batches`` are only a sample of it.
        temperature: The log likelihood is divided by it.
        seed: For probes and the sampled Fisher.
        cross_validate: Whether to find ``Evidence.cross_validated``, by which ``compare`` ranks.
            By default only with the default estimator, and only where it can be done.
        initial: For that, the model or its ``state_dict`` before training, if it was pretrained.

    Example:
        >>> model = nn.Linear(2, 3)
        >>> batch = torch.randn(10, 2), torch.randint(3, (10,))
        >>> evidence = log_evidence(model, [batch], likelihood="categorical")
        >>> evidence.value < evidence.log_likelihood < 0
        True
    """
    objective = Objective(model, likelihood, temperature)
    counting = Counting(n_data)
    given = enumerate(map(Snapshot.around, batches_of(batches)))
    kept: Sequence[Snapshot] = Spool(counting.counted(x, batches, i) for i, x in given)
    trainable = [name for name, p in objective.parameters.items() if p.requires_grad]
    objective.modes = as_in_training(model, Modes()) if model.training else Modes()
    kept = _as_trained(objective, kept, trainable, counting, False, loader=batches, seed=seed)
    sample = Sample(kept, Ranks(objective.device), n_data, seed)
    laplace = Laplace(objective, subset, trainable, sample)
    by_layer = isinstance(prior_precision, Mapping) and "prior_precision" not in prior_precision
    names = [name for name in laplace.subset if name in trainable]
    labels = group_labels(names, prior or ("layerwise" if by_layer else "scalar"))
    with laplace.open(sample, names) as curvature:
        gaussian = Prior.over(labels, objective.device).at(prior_precision, curvature.weights)
        evidence = laplace.measure(curvature, gaussian, estimator or Auto(precise=True)).evidence
    if cross_validate is None and estimator:
        return evidence
    task = Trained(
        laplace, gaussian, trainable, Origin(), sample, kept[0], _repeats(batches, sample)
    )
    return task.cross_validated(evidence, estimator, cross_validate, initial)


@dataclass(frozen=True)
class Trained:
    """A trained model, its prior and its data.

    Attributes:
        laplace: Over the weights that are uncertain.
        prior: Over those.
        moved: All the weights that training has moved.
        origin: Where they began.
        sample: This rank's data.
        first_batch: As the loader gave it.
        has_repeats: Whether the batches hold some examples several times, and lack others.
    """

    laplace: Laplace
    prior: Prior
    moved: list[str]
    origin: Origin
    sample: Sample
    first_batch: Snapshot
    has_repeats: bool

    @contextmanager
    def open(self) -> Iterator[tuple[Curvature, Prior]]:
        """The curvature, and the prior with a group for each layer, to read results by."""
        with self.laplace.open(self.sample, self.moved) as curvature:
            yield curvature, _by_layer(self.prior, list(curvature.weights))

    def evidence(self, estimator: LogDetEstimator | None) -> Evidence:
        """By default with an accurate estimator."""
        with self.open() as (curvature, prior):
            return self.laplace.measure(curvature, prior, estimator or Auto(precise=True)).evidence

    def cross_validated(
        self,
        evidence: Evidence,
        estimator: LogDetEstimator | None,
        is_wanted: bool | None,
        initial: Initial | None,
    ) -> Evidence:
        """``evidence`` with that score. With no word on it, a failure is noted and not raised."""
        if is_wanted is False:
            return evidence
        objective, memory = self.laplace.objective, (estimator or Auto()).max_memory
        origin = self.origin if initial is None else Origin(_by_name(initial, self.moved), [])
        try:
            if self.has_repeats:
                raise SetupError(
                    "Cross-validation needs each example once, which several loaders or rows that "
                    "the step draws at random do not give."
                )
            value, stderr = cross_validated(objective, self.moved, origin, self.sample, memory)
        except MarglikError as error:
            if is_wanted:
                raise
            return replace(evidence, cross_validation_failure=str(error))
        return replace(evidence, cross_validated=value, cross_validated_stderr=stderr)


def at_tuned_values(
    model: nn.Module,
    loader: Iterable[Any],
    settings: Settings,
    saved: dict[str, Any],
    subset: Patterns | None,
    tick: Callable[[], object],
) -> Trained:
    """Read all of ``loader``, and take the prior from a tuner's ``saved`` state.

    Ranks whose loaders are shards work together. ``tick`` is called after each batch.
    """
    if not saved:
        raise SetupError(
            "The tuner has not been fitted in this process. Run `trainer.fit`, or give it its "
            "state from a checkpoint with `load_state_dict`."
        )
    objective = Objective(model, settings.likelihood, settings.temperature)
    state = State.loaded(saved, objective.device)
    if missing := [name for name in state.covered if name not in objective.parameters]:
        raise SetupError(f"This is not the model that was tuned: it lacks {missing}.")
    counting, watched = Counting(settings.n_data and int(settings.n_data)), saved["watched"]
    counting.is_time_major = watched["is_time_major"]
    ranks = _sharing(loader, model)
    given: Spool[Snapshot] = Spool()
    for index, batch in enumerate(batches_of(loader)):
        kept = Snapshot.of(transferred(batch, model, objective.device), waits=True)
        kept = counting.counted(kept, loader, index)
        kept = without_padding(kept, Draw(0, index, loader)) if ranks.size > 1 else kept
        if kept.real != 0:
            given.append(kept)
        tick()
    parameters = objective.parameters.items()
    moved = [name for name, p in parameters if p.requires_grad or name in state.covered]
    objective.modes = Modes(**watched["modes"])
    options = {"last": watched["last"], "seed": settings.seed, "checks": settings.check_loss}
    batches = _as_trained(
        objective, given, moved, counting, state.loss.is_read, loader=loader, **options
    )
    held = declared(model).values()  # The model's own values go with its weights.
    objective.assign(
        {n: x for n, x in state.values.items() if objective.hyperparameters.get(n) not in held}
    )

    size = _examples_in(loader, batches)
    if settings.n_data and len(loaders_in(loader)) < 2 and size > 1.1 * settings.n_data:
        raise SetupError(
            f"The loader holds {size} examples, and the tuner's `n_data` is {settings.n_data}. "
            "Pass each training example once, or use `log_evidence` for other data."
        )
    n_data = state.n_data if settings.n_data else max(size, state.n_data)
    sample = Sample(batches, ranks, n_data, settings.seed, tick=tick)
    laplace = Laplace(objective, subset or "all", state.covered, sample)
    laplace.subset = [name for name in laplace.subset if name in state.covered]
    began = {name: x for name, x in state.prior.mean.items() if name in (state.pretrained or ())}
    origin = Origin(began, state.pretrained)
    return Trained(laplace, state.prior, moved, origin, sample, given[0], _repeats(loader, sample))


def _by_name(initial: Initial, names: list[str]) -> dict[str, Tensor]:
    weights = parameters_of(initial) if isinstance(initial, nn.Module) else initial
    if missing := [name for name in names if name not in weights]:
        raise SetupError(f"`initial` must be built as the model is, and it lacks {missing[:3]}.")
    return {name: weights[name].detach() for name in names}


def _repeats(data: Any, sample: Sample) -> bool:
    is_cycled = len(loaders := loaders_in(data)) > 1 and not Counting().size(loaders)
    return is_cycled or bool(getattr(sample.batches[0], "drawn", None))


def _sharing(loader: Any, model: nn.Module) -> Ranks:
    """All ranks if ``loader`` gives each a shard of the data, and otherwise this one alone."""
    device, sampler = next(model.parameters()).device, getattr(loader, "sampler", None)
    if not (isinstance(sampler, DistributedSampler) and dist.is_initialized()):
        return Ranks(device)
    ranks = Ranks(device, dist.get_rank(), dist.get_world_size())
    if len({*ranks.gather(str([weight.sum().item() for weight in model.parameters()]))}) > 1:
        raise SetupError(
            "The ranks have shards of one data set, but models with different weights. Give each "
            "a loader with all the data."
        )
    return ranks


def _as_trained(
    objective: Objective,
    batches: Sequence[Snapshot],
    names: list[str],
    counting: Counting,
    is_read: bool,
    **options: Any,
) -> Sequence[Snapshot]:
    """Make the objective the one that training had, and give its ``batches`` or their tapes."""
    model = objective.model
    if not (batches and hasattr(model, "training_step")):
        return batches
    if not hasattr(model, "marglik_step") and (is_read or not objective.likelihood):
        batches = read_step(objective, batches, names, counting, **options)
    if not objective.reader:
        objective.modes = modes_for(objective, batches[0], names, Ranks(objective.device))
    return batches


def _examples_in(loader: Iterable[Any], batches: Sequence[Snapshot]) -> int:
    """How many distinct examples the ``batches`` from ``loader`` can hold."""
    if size := Counting().size(loader):
        return size
    drawn = sum(batch.examples or 0 for batch in batches)
    dataset = getattr(loader, "dataset", None)
    return min(drawn, len(dataset)) if isinstance(dataset, Sized) else drawn


def _by_layer(prior: Prior, names: list[str]) -> Prior:
    """The same prior with a group for each layer, so that results can be read layer by layer."""
    layers: dict[str, list[str]] = {}
    for name in names:
        layers.setdefault(layer_of(name), []).append(name)
    labels = {
        name: layer if prior.precision.is_shared(*members) else name
        for layer, members in layers.items()
        for name in members
    }
    regrouped = replace(Prior.over(labels, prior.precision.values.device), mean=prior.mean)
    values = {labels[name]: prior.precision.of_group(name) for name in names}
    return regrouped.at(values, names).with_ratios(prior.precision.ratios)
