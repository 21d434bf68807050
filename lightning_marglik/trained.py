"""Measuring a trained model on all its data, with no Trainer."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_marglik.batches import transferred
from lightning_marglik.cross_validation import bytes_per_fold, cross_validated
from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.errors import (
    NonFiniteError,
    SetupError,
    TooLargeError,
    numerical_failures,
    room_failures,
)
from lightning_marglik.estimators import Auto, LogDetEstimator
from lightning_marglik.evidence import Evidence
from lightning_marglik.hyperparameters import declared
from lightning_marglik.laplace import Laplace
from lightning_marglik.objective import Objective
from lightning_marglik.priors import Grouping, Patterns, Prior, group_labels, layer_of
from lightning_marglik.ranks import Ranks
from lightning_marglik.reading.route import Route
from lightning_marglik.reading.tape import Tape
from lightning_marglik.sharing import shared
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.tuning.settings import Settings
from lightning_marglik.tuning.state import State
from lightning_marglik.watching.first_step import forward_gives, reading
from lightning_marglik.watching.rehearsal import rehearsed
from lightning_marglik.watching.size import counted, distinct_examples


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
    cross_validate: bool = False,
) -> Evidence:
    """Estimate the log evidence of ``model`` at its present weights, without a Trainer.

    Args:
        model: Any module. It may define ``marglik_step``. It is left as it was.
        batches: All of them are read once, and held for the passes that follow.
        likelihood: A name, a torch loss, a ``Likelihood``, or ``None`` for the model's only one.
            With none at all, the loss is read from ``training_step``.
        prior_precision: One value, or one for each group by name, as in ``tuner.hyperparameters``.
        estimator: By default ``Exact`` if that is cheap, and ``SLQ`` if not.
        subset: ``"all"``, ``"last_layer"``, or parameter-name patterns.
        prior: The groups. By default one, or one per layer if ``prior_precision`` names layers.
        n_data: The size of the data set, if ``batches`` are only a sample of it.
        temperature: The log likelihood is divided by it.
        seed: For probes and the sampled Fisher.
        cross_validate: Also find ``Evidence.cross_validated``, at about 300 epochs' cost.

    Example:
        >>> model = nn.Linear(2, 3)
        >>> batch = torch.randn(10, 2), torch.randint(3, (10,))
        >>> evidence = log_evidence(model, [batch], likelihood="categorical")
        >>> evidence.value < evidence.log_likelihood < 0
        True
    """
    objective = Objective(model, likelihood, temperature)
    kept = [Snapshot.around(batch) for batch in batches]
    if _has_only_its_step(objective):
        objective, kept = _read(objective, kept, seed, checks=True)
    sample = Sample(kept, Ranks(objective.device), n_data, seed)
    trainable = [name for name, p in objective.parameters.items() if p.requires_grad]
    laplace = Laplace(objective, subset, trainable, sample)
    by_layer = isinstance(prior_precision, Mapping) and "prior_precision" not in prior_precision
    names = [name for name in laplace.subset if name in trainable]
    labels = group_labels(names, prior or ("layerwise" if by_layer else "scalar"))
    with laplace.open(sample, names) as curvature:
        gaussian = Prior.over(labels, objective.device).at(prior_precision, curvature.weights)
        return assess(laplace, curvature, gaussian, estimator, cross_validate, sample)


def assess(
    laplace: Laplace,
    curvature: Curvature,
    prior: Prior,
    estimator: LogDetEstimator | None,
    cross_validate: bool | None,
    whole: Sample,
) -> Evidence:
    """A trained model's evidence. ``whole`` has the batches of which ranks may each take a part.

    With no word on ``estimator`` or ``cross_validate``, it is cross-validated if it can be.
    """
    chosen = estimator or Auto(precise=True)
    evidence = laplace.measure(curvature, prior, chosen).evidence
    if cross_validate or (cross_validate is None and estimator is None):
        optional = (
            nullcontext() if cross_validate else suppress(SetupError, TooLargeError, NonFiniteError)
        )
        ranks = curvature.ranks
        with optional, ranks.together(), room_failures():
            if ranks.size > 1:
                curvature = Curvature(curvature.objective, curvature.weights, whole)
            chosen.require_memory(bytes_per_fold(curvature), "`cross_validate=False`")
            with numerical_failures():  # Outputs may leave the likelihood's domain.
                value, stderr = cross_validated(
                    curvature, prior.precision, chosen.max_memory, ranks
                )
            return replace(evidence, cross_validated=value, cross_validated_stderr=stderr)
    return evidence


@dataclass(frozen=True)
class Tuned:
    """A trained model's open curvature, under its tuned prior."""

    laplace: Laplace
    curvature: Curvature
    prior: Prior
    whole: Sample
    first_batch: Snapshot

    def route(self) -> Route | None:
        """From an input to the likelihood's output, unless ``forward`` is that."""
        objective = self.laplace.objective
        tape = self.whole.batches[0]
        if not (objective.reader and isinstance(tape, Tape)):
            return None
        if forward_gives(self.whole.run(objective, 0)[0], objective.model, self.first_batch):
            return None
        return objective.reader.route(objective.model, tape)


@contextmanager
def at_tuned_values(
    model: nn.Module,
    loader: Iterable[Any],
    settings: Settings,
    saved: dict[str, Any],
    subset: Patterns | None,
    request: str,
) -> Iterator[Tuned]:
    """Open the curvature over all of ``loader``, with the prior in a tuner's ``saved`` state.

    Ranks that make the same ``request`` share the work.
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
    given = [
        Snapshot.of(transferred(batch, model, objective.device), waits=True) for batch in loader
    ]
    if not settings.n_data:
        given = [counted(batch, loader, index) for index, batch in enumerate(given)]
    batches = given
    if state.loss.is_read or _has_only_its_step(objective):
        objective, batches = _read(objective, given, settings.seed, checks=settings.check_loss)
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
    whole = Sample(batches, Ranks(objective.device), n_data, settings.seed)
    sample = shared(whole, model, loader, f"{request} {subset} {state.hyperparameters()}")
    laplace = Laplace(objective, subset or "all", state.covered, sample)
    with laplace.open(sample, state.covered) as curvature:
        yield Tuned(
            laplace, curvature, _by_layer(state.prior, list(curvature.weights)), whole, given[0]
        )


def _has_only_its_step(objective: Objective) -> bool:
    is_declared = objective.likelihood or hasattr(objective.model, "marglik_step")
    return hasattr(objective.model, "training_step") and not is_declared


def _read(
    objective: Objective, batches: list[Snapshot], seed: int, *, checks: bool
) -> tuple[Objective, list[Snapshot]]:
    """The objective as ``training_step`` has it, and the step's tapes."""
    if not (tapes := rehearsed(objective, batches, seed)):
        raise SetupError("There are no batches with a loss to estimate the evidence from.")
    ranks = Ranks(objective.device)
    objective = reading(objective, tapes[0], objective.floating, ranks, checks=checks)
    return objective, [*tapes] if objective.reader else batches


def _examples_in(loader: Iterable[Any], batches: list[Snapshot]) -> int:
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
