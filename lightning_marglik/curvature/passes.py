"""Run the model on a sample's batches, as few times as flat memory allows."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_marglik.curvature.autograd.graph import Graph, storages, version_of
from lightning_marglik.curvature.growth import growth, without_growth
from lightning_marglik.curvature.survey import Survey, Surveyor
from lightning_marglik.devices import seed_streams
from lightning_marglik.objective import Objective
from lightning_marglik.priors import layer_of
from lightning_marglik.ranks import Ranks
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.term import Term

_FEATURE_BYTES = 2**27


@dataclass(frozen=True)
class Sample:
    """This rank's batches, and the setting that they come from.

    Attributes:
        n_data: The size of the whole data set, or ``None`` if the batches are all of it.
        seed: For everything random in an estimate. The same on every rank.
        memory: What the estimator left in ``LogDet.memory`` at the run's previous update.
        tick: Called after each batch of each pass, to show progress.
        amounts: The hyperparameters whose gradients leave out their effect on the outputs' size.
    """

    batches: Sequence[Snapshot]
    ranks: Ranks
    n_data: int | None = None
    seed: int = 0
    memory: Mapping[str, Any] = field(default_factory=dict)
    tick: Callable[[], object] = field(default=lambda: None)
    amounts: Collection[str] = ()

    def run(self, objective: Objective, index: int) -> list[Term]:
        """Run the model on one batch. It gives the same outputs every time."""
        seed_streams(objective.device, self.seed + index * self.ranks.size + self.ranks.index)
        with torch.enable_grad():
            return objective.terms(self.batches[index])


class Passes:
    """Iterates over each batch's terms, and surveys a batch the first time that it runs.

    One batch's graph is alive at a time. The graphs of a single layer hold little but its input
    features, so they are kept while they fit in 128 MiB, and the layers below run only once.
    """

    def __init__(self, objective: Objective, weights: Mapping[str, Tensor], sample: Sample) -> None:
        self._objective = objective
        self._sample = sample
        self.surveyor = Surveyor(objective, weights)
        self._room = _FEATURE_BYTES if len(set(map(layer_of, weights))) == 1 else 0
        self._kept: dict[int, tuple[list[Term], dict[Tensor, int]]] = {}
        self._latest: dict[int, list[Term]] = {}
        self._survey: Survey | None = None
        self._growth: dict[int, list[dict[str, Tensor]]] = {}
        self._riders: list[tuple[Callable[[list[Term]], Any], list[Any]]] = []

    def __iter__(self) -> Iterator[list[Term]]:
        return self._from(0)

    def only(self, indices: Collection[int]) -> Iterator[list[Term]]:
        """The terms of some batches. Those between them that have never run are surveyed."""
        return self._from(0, indices)

    def first(self) -> list[Term]:
        """The first batch's terms, if this rank has a batch."""
        return self._terms(0) if self._sample.batches else []

    def survey(self) -> Survey:
        """Run the batches that no pass has reached, and sum up all of them, over all ranks."""
        if self._survey is None:
            deque(self._from(len(self.surveyor)), maxlen=0)
            self._survey = self.surveyor.finish(self._sample.n_data, self._sample.ranks)
        return self._survey

    def alongside[T](self, function: Callable[[list[Term]], T]) -> list[T]:
        """What ``function`` makes of each batch's terms. The list fills as passes reach them."""
        results: list[T] = []
        self._riders.append((function, results))
        self.first()
        return results

    def completed[T](self, results: list[T]) -> list[T]:
        """Such a list, after running the batches that it lacks."""
        deque(self._from(len(results)), maxlen=0)
        return results

    def forget(self) -> None:
        """Let go of the graphs, for a caller that must see the model run."""
        self._room = 0
        self._kept = {}
        self._latest = {}

    def _from(self, start: int, wanted: Collection[int] | None = None) -> Iterator[list[Term]]:
        for index in range(start, len(self._sample.batches)):
            if wanted is None or index in wanted:
                yield self._terms(index)
            elif index == len(self.surveyor):
                self._terms(index)
            if index:  # The first batch's graph stays until the next is built, to be looked at.
                self._latest.clear()
            self._sample.tick()

    def _terms(self, index: int) -> list[Term]:
        terms = self._kept_or_run(index)
        with torch.no_grad():
            for function, results in self._riders:
                if len(results) == index:
                    results.append(function(terms))
        return terms

    def _kept_or_run(self, index: int) -> list[Term]:
        terms, versions = self._kept.get(index, ([], {}))
        if any(version_of(tensor) != version for tensor, version in versions.items()):
            self.forget()  # The model changes a tensor in place as it runs.
        elif terms := terms or self._latest.get(index, []):
            return terms
        self._latest.clear()
        self._latest[index] = terms = self._run(index)
        if index == len(self.surveyor):
            self.surveyor.add(terms, self._sample.batches[index].counted)
            if self._room > 0:
                self._keep(index, terms)
        return terms

    def _run(self, index: int) -> list[Term]:
        terms = self._sample.run(self._objective, index)
        if not self._sample.amounts:
            return terms
        values = {name: self._objective.values[name] for name in self._sample.amounts}
        if index not in self._growth:
            self._growth[index] = [growth(term, values) for term in terms]
        pairs = zip(terms, self._growth[index], strict=False)
        return [without_growth(term, values, slopes) for term, slopes in pairs]

    def _keep(self, index: int, terms: list[Term]) -> None:
        saved = Graph(term.output for term in terms).saved_tensors()
        held = storages([*saved, *(part for term in terms for part in (term.output, term.target))])
        weights = storages(self._objective.model.parameters())
        self._room -= sum(size for address, size in held.items() if address not in weights)
        if self._room > 0:
            self._kept[index] = terms, {tensor: version_of(tensor) for tensor in saved}
