"""Measuring a trained model on all its data, with no Trainer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_marglik.batches import transferred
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
from lightning_marglik.sharing import shared
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.spool import Spool
from lightning_marglik.tuning.settings import Settings
from lightning_marglik.tuning.state import State
from lightning_marglik.watching.first_step import reading
from lightning_marglik.watching.rehearsal import rehearsed
from lightning_marglik.watching.size import counted, distinct_examples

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
    kept: Sequence[Snapshot] = Spool(map(Snapshot.around, batches))
    if _has_only_its_step(objective):
        objective, kept = read_step(objective, kept, seed, checks=True)
    sample = Sample(kept, Ranks(objective.device), n_data, seed)
    trainable = [name for name, p in objective.parameters.items() if p.requires_grad]
    laplace = Laplace(objective, subset, trainable, sample)
    by_layer = isinstance(prior_precision, Mapping) and "prior_precision" not in prior_precision
    names = [name for name in laplace.subset if name in trainable]
    labels = group_labels(names, prior or ("layerwise" if by_layer else "scalar"))
    with laplace.open(sample, names) as curvature:
        gaussian = Prior.over(labels, objective.device).at(prior_precision, curvature.weights)
        evidence = laplace.measure(curvature, gaussian, estimator or Auto(precise=True)).evidence
    if cross_validate is None and estimator:
        return evidence
    task = Trained(laplace, gaussian, trainable, Origin(), sample, sample, kept[0])
    return task.cross_validated(evidence, estimator, cross_validate, initial)


@dataclass(frozen=True)
class Trained:
    """A trained model, its prior and its data.

    Attributes:
        laplace: Over the weights that are uncertain.
        prior: Over those.
        moved: All the weights that training has moved.
        origin: Where they began.
        sample: This rank's part of the data.
        whole: All of it.
        first_batch: As the loader gave it.
    """

    laplace: Laplace
    prior: Prior
    moved: list[str]
    origin: Origin
    sample: Sample
    whole: Sample
    first_batch: Snapshot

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
            value, stderr = cross_validated(
                objective, self.moved, origin, self.whole, memory, self.sample.ranks
            )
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
    request: str,
    tick: Callable[[], object],
) -> Trained:
    """Read all of ``loader``, and take the prior from a tuner's ``saved`` state.

    Ranks that make the same ``request`` share the work. ``tick`` is called after each batch.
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
    given: Spool[Snapshot] = Spool()
    for index, batch in enumerate(loader):
        kept = Snapshot.of(transferred(batch, model, objective.device), waits=True)
        given.append(kept if settings.n_data else counted(kept, loader, index))
        tick()
    batches: Sequence[Snapshot] = given
    if state.loss.is_read or _has_only_its_step(objective):
        objective, batches = read_step(objective, given, settings.seed, checks=settings.check_loss)
    held = declared(model).values()  # The model's own values go with its weights.
    objective.assign(
        {n: state.values[n] for n, h in objective.hyperparameters.items() if h not in held}
    )

    size = _examples_in(loader, batches)
    if settings.n_data and size > 1.1 * settings.n_data:
        raise SetupError(
            f"The loader holds {size} examples, and the tuner's `n_data` is {settings.n_data}. "
            "Pass each training example once, or use `log_evidence` for other data."
        )
    n_data = state.n_data if settings.n_data else max(size, state.n_data)
    whole = Sample(batches, Ranks(objective.device), n_data, settings.seed, tick=tick)
    sample = shared(whole, model, loader, f"{request} {subset} {state.hyperparameters()}")
    laplace = Laplace(objective, subset or "all", state.covered, sample)
    laplace.subset = [name for name in laplace.subset if name in state.covered]
    parameters = objective.parameters.items()
    moved = [name for name, p in parameters if p.requires_grad or name in state.covered]
    began = {name: x for name, x in state.prior.mean.items() if name in (state.pretrained or ())}
    origin = Origin(began, state.pretrained)
    return Trained(laplace, state.prior, moved, origin, sample, whole, given[0])


def _by_name(initial: Initial, names: list[str]) -> dict[str, Tensor]:
    weights = parameters_of(initial) if isinstance(initial, nn.Module) else initial
    if missing := [name for name in names if name not in weights]:
        raise SetupError(f"`initial` must be built as the model is, and it lacks {missing[:3]}.")
    return {name: weights[name].detach() for name in names}


def _has_only_its_step(objective: Objective) -> bool:
    is_declared = objective.likelihood or hasattr(objective.model, "marglik_step")
    return hasattr(objective.model, "training_step") and not is_declared


def read_step(
    objective: Objective, batches: Sequence[Snapshot], seed: int, checks: bool
) -> tuple[Objective, Sequence[Snapshot]]:
    """The objective as ``training_step`` has it, and the step's tapes."""
    if not (tapes := rehearsed(objective, batches, seed)):
        raise SetupError("There are no batches with a loss to estimate the evidence from.")
    ranks = Ranks(objective.device)
    objective = reading(objective, tapes[0], objective.floating, ranks, checks=checks)
    return objective, tapes if objective.reader else batches


def _examples_in(loader: Iterable[Any], batches: Sequence[Snapshot]) -> int:
    """How many distinct examples the ``batches`` from ``loader`` can hold."""
    if isinstance(size := distinct_examples(loader), int):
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
