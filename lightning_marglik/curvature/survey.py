"""What one forward pass over a sample reveals: its size, its fit, and what it depends on."""

from collections.abc import Hashable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_marglik.curvature.autograd.graph import Graph
from lightning_marglik.errors import NonFiniteError, SetupError
from lightning_marglik.hyperparameters import current, declared
from lightning_marglik.likelihoods import Gaussian
from lightning_marglik.likelihoods.base import paired
from lightning_marglik.objective import Objective
from lightning_marglik.ranks import Ranks
from lightning_marglik.reading.parts import FoundTerm
from lightning_marglik.spool import Spool
from lightning_marglik.term import Term, joined

_SMALL = 2**14  # Numbers.


@dataclass(frozen=True)
class Survey:
    """Facts about a sample, over all ranks.

    Attributes:
        n_data: N, the size of the largest term's data set.
        n_examples: How many of that term's examples the sample holds.
        n_observations: N times the labels, tokens or numbers in an average example.
        scales: What each term's sums are multiplied by to stand for the whole data set.
        sizes: The examples and the output elements of each term on each batch of each rank.
        log_likelihood: Of the whole data set.
        loss_factor: The training loss over the terms' own, on average, if they were read from it.
        used: The weights that the outputs depend on.
        inner: The hyperparameters that act before the likelihood does.
        terms: This rank's terms, detached, with batches joined where they fit. Only the first
            batch's, unless a likelihood has hyperparameters to evaluate them for.
    """

    n_data: int
    n_examples: int
    n_observations: float
    scales: list[float]
    sizes: list[list[tuple[int, int]]]
    log_likelihood: float
    loss_factor: float
    used: list[str]
    inner: set[str]
    terms: Sequence[list[Term]]

    @property
    def rank(self) -> float:
        """How many outputs the whole data set has, which the rank of ``G`` cannot exceed."""
        outputs = sum(size for process in self.sizes for _, size in process)
        return outputs * self.n_data / self.n_examples


class Surveyor:
    """Takes note of one batch after another. Its length is how many it has seen.

    It keeps few small tensors. With one for each batch, malloc could not reuse the space between
    them, and the process would grow with the data.

    Attributes:
        used: The weights that their outputs depend on.
        inner: The hyperparameters that those depend on.
    """

    def __init__(self, objective: Objective, weights: Mapping[str, Tensor]) -> None:
        self._objective = objective
        self._weights = weights
        self.used: set[str] = set()
        self.inner: set[str] = set()
        self._sums: list[list[list[float]]] = []
        self._sizes: list[tuple[int, int]] = []
        self._kept: Spool[list[Term]] = Spool()
        self._small: list[list[Term]] = []

    def __len__(self) -> int:
        return len(self._sums)

    @torch.no_grad()
    def add(self, terms: list[Term], examples: int | None) -> None:
        """Note the terms of a batch that has this many ``examples``."""
        objective = self._objective
        tuned = self._objective.hyperparameters
        if tuned or len(self.used) < len(self._weights):
            with torch.enable_grad():
                graph = Graph(part for term in terms for part in _tensors(term))
            self.used |= {name for name, weight in self._weights.items() if weight in graph}
            self.inner |= {name for name, h in tuned.items() if h.value in graph}
        self._sizes += [(len(t.output), t.output.numel()) for t in terms if is_live(t)]
        sums = torch.stack([_sums(term, objective, examples) for term in terms]).cpu()
        if not sums.isfinite().all():
            raise NonFiniteError("The log likelihood of a sampled batch is not finite.")
        self._sums.append(sums.tolist())
        _require_same_terms([self._sums[0], self._sums[-1]])
        if not self._kept:
            self._kept.append([term.detached() for term in terms])
        elif tuned.keys() - self.inner:
            self._small = _joined([*self._small, [_condensed(term) for term in terms]])
            if sum(term.output.numel() for each in self._small for term in each) > _SMALL:
                self._flush()

    def finish(self, n_data: int | None, ranks: Ranks) -> Survey:
        """Sum up every rank's batches. With no ``n_data``, they are the whole data set."""
        self._flush()
        declared_sizes = [term.n_data for terms in self._kept[:1] for term in terms]
        shares = ranks.gather((self._sums, self._sizes, self.used, self.inner, declared_sizes))
        all_sums, sizes, used, inner, all_sizes = zip(*shares, strict=True)
        if not (sums := [batch for rank in all_sums for batch in rank]):
            raise SetupError("There are no batches to estimate the evidence from.")
        _require_same_terms(sums)
        table = torch.tensor(sums, dtype=torch.float64)
        examples, counts, masses, fits, factors = table.sum(0).T
        pairs = zip(max(all_sizes, key=len), examples, strict=True)
        sets = [int(size or n_data or seen) for size, seen in pairs]
        observations = torch.tensor(sets) * counts / examples.clamp(min=1)
        n_observations, factor = observations.max(), factors[0].item() / len(sums)
        scales = torch.where(masses > 0, 1 / masses, 0) / self._objective.temperature
        if self._objective.reader:
            # A step's terms are weighed against the first of its largest loader, however wide they
            # are, and by how many steps take them.
            steps, largest = (table[..., 2] > 0).sum(0), sets.index(max(sets))
            n_observations = observations[largest]
            scales *= steps / steps[largest]
            factor *= (steps[largest] / table[:, 0, 4].count_nonzero()).item()
        scales *= n_observations
        if n_observations == 0:
            raise NonFiniteError("The sampled batches hold no observation.")
        return Survey(
            n_data=max(sets),
            n_examples=int(examples[sets.index(max(sets))]),
            n_observations=n_observations.item(),
            scales=scales.tolist(),
            sizes=list(sizes),
            log_likelihood=(scales @ fits).item(),
            loss_factor=factor,
            used=[name for name in self._weights if any(name in rank for rank in used)],
            inner=set().union(*inner),
            terms=_joined(self._kept) if self._kept.is_in_memory else self._kept,
        )

    def _flush(self) -> None:
        while self._small:
            self._kept.append(self._small.pop(0))


def is_live(term: Term) -> bool:
    """Whether a term adds curvature on this batch."""
    return term.output.requires_grad and term.output.numel() > 0


def examples_of(term: Term, in_batch: int | None) -> int:
    """The tuner's N counts the loader's examples, also where tokens are flattened or masked."""
    if isinstance(term, FoundTerm) and term.examples:
        return term.examples
    return len(term.output) if term.n_data or in_batch is None else in_batch


def _tensors(term: Term) -> list[Tensor]:
    return [part for part in (term.output, term.target, term.weight) if isinstance(part, Tensor)]


def _condensed(term: Term) -> Term:
    """A term with the same log likelihood at any settings: under one Gaussian noise, one number."""
    likelihood, output = term.likelihood, term.output
    if (
        type(likelihood) is not Gaussian
        or current(likelihood.noise, output).numel() > 1
        or not len(output)
    ):
        return term.detached()
    mass = term.mass()[None]
    squares = term.weighted((output - paired(output, term.target)).square()).sum()
    residual = (squares / mass).nan_to_num(0).sqrt()
    return replace(term.detached(), output=residual, target=0 * residual, example_weight=mass)


def _joined(batches: Sequence[list[Term]]) -> list[list[Term]]:
    """Fewer, larger batches, so that a hyper-step is a few tensor operations."""
    alike: dict[Hashable, list[list[Term]]] = {}
    for terms in batches:
        alike.setdefault(tuple(map(_kind, terms)), []).append(terms)
    return [[joined(parts) for parts in zip(*group, strict=True)] for group in alike.values()]


def _kind(term: Term) -> Hashable:
    weights = None if term.example_weight is None else term.example_weight.shape[1:]
    return term.likelihood, term.weight, term.output.shape[1:], term.target.shape[1:], weights


def _sums(term: Term, objective: Objective, in_batch: int | None) -> Tensor:
    """Examples, observations, their weight, their log likelihood, and the loss's factor."""
    known = objective.hyperparameters.values()
    if strays := [name for name, h in declared(term.likelihood).items() if h not in known]:
        raise SetupError(
            f"A Term's {type(term.likelihood).__name__} holds the hyperparameters {strays}, which "
            "the module does not. Build the likelihood once, as an attribute of the module."
        )
    output = term.output
    examples = output.new_tensor(examples_of(term, in_batch))
    factor = output.new_tensor(term.factor if isinstance(term, FoundTerm) else 1.0)
    if not len(output):
        return torch.stack([examples, *output.new_zeros(3), factor])
    return torch.stack([examples, term.count(), term.mass(), term.log_likelihood(), factor])


def _require_same_terms(sums: Sequence[Sized]) -> None:
    if len({len(batch) for batch in sums}) > 1:
        raise SetupError(
            "`marglik_step` must return the same terms, in the same order, for every batch. "
            "Give a term that is absent from a batch an empty output."
        )
