"""Measuring a trained model on all its data, with no Trainer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from lightning_marglik.batches import batches_of
from lightning_marglik.cross_validation import cross_validated
from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.errors import (
    MarglikError,
    SetupError,
)
from lightning_marglik.estimators import Auto, LogDetEstimator
from lightning_marglik.evidence import Evidence
from lightning_marglik.finished import Finished, Initial
from lightning_marglik.laplace import Laplace
from lightning_marglik.loaders import without_repeats
from lightning_marglik.priors import (
    Grouping,
    Patterns,
    Prior,
    group_labels,
    layer_of,
)
from lightning_marglik.ranks import Ranks
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.spool import Spool
from lightning_marglik.watching.reservoir import Draw, without_padding
from lightning_marglik.watching.size import Counting, loaders_in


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
    run = Finished.untuned(model, likelihood, temperature=temperature, n_data=n_data, seed=seed)
    objective, trainable, batches = run.objective, run.moved, without_repeats(batches)
    given = enumerate(map(Snapshot.around, batches_of(batches)))
    kept = run.as_trained(Spool(run.counting.counted(x, batches, i) for i, x in given), batches)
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
    task = Trained(laplace, gaussian, run, sample, kept[0], batches, _repeats(batches, sample))
    return task.cross_validated(evidence, estimator, cross_validate, initial)


@dataclass(frozen=True)
class Trained:
    """A trained model, its prior and its data.

    Attributes:
        laplace: Over the weights that are uncertain.
        prior: Over those.
        run: That trained it.
        sample: This rank's data.
        first_batch: As the loader gave it.
        loader: Which that was.
        has_repeats: Whether the batches hold some examples several times, and lack others.
    """

    laplace: Laplace
    prior: Prior
    run: Finished
    sample: Sample
    first_batch: Snapshot
    loader: Iterable[Any]
    has_repeats: bool

    @contextmanager
    def open(self) -> Iterator[tuple[Curvature, Prior]]:
        """The curvature, and the prior with a group for each layer, to read results by."""
        with self.laplace.open(self.sample, self.run.moved) as curvature:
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
        origin = self.run.began(initial)
        try:
            if self.has_repeats:
                raise SetupError(
                    "Cross-validation needs each example once, which several loaders or rows that "
                    "the step draws at random do not give."
                )
            found = cross_validated(objective, self.run.moved, origin, self.sample, memory)
        except MarglikError as error:
            if is_wanted:
                raise
            return replace(evidence, cross_validation_failure=str(error))
        value, stderr, spread = found
        return replace(
            evidence, cross_validated=value, cross_validated_stderr=stderr, target_spread=spread
        )


def at_tuned_values(
    run: Finished, loader: Iterable[Any], subset: Patterns | None, tick: Callable[[], object]
) -> Trained:
    """Read all of ``loader``, and take the prior from the run's tuner.

    Ranks whose loaders are shards work together. ``tick`` is called after each batch.
    """
    assert run.state
    objective, state, stated = run.objective, run.state, run.counting.n_data
    loader = without_repeats(loader)
    ranks = _sharing(loader, objective.model)
    given: Spool[Snapshot] = Spool()
    for index, batch in enumerate(run.batches(loader, tick)):
        kept = without_padding(batch, Draw(0, index, loader)) if ranks.size > 1 else batch
        if kept.real != 0:
            given.append(kept)
    batches = run.as_trained(given, loader)
    size = _examples_in(loader, batches)
    if stated and len(loaders_in(loader)) < 2 and size > 1.1 * stated:
        raise SetupError(
            f"The loader holds {size} examples, and the tuner's `n_data` is {stated}. "
            "Pass each training example once, or use `log_evidence` for other data."
        )
    n_data = state.n_data if stated else max(size, state.n_data)
    sample = Sample(batches, ranks, n_data, run.seed, tick=tick)
    laplace = Laplace(objective, subset or "all", state.covered, sample)
    laplace.subset = [name for name in laplace.subset if name in state.covered]
    return Trained(laplace, state.prior, run, sample, given[0], loader, _repeats(loader, sample))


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
