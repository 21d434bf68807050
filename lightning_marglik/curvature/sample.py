"""The curvature of a sample of batches: what an estimator consumes."""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from lightning_marglik.curvature.linearization import PER_OUTPUT, Linearization
from lightning_marglik.curvature.passes import Passes, Sample
from lightning_marglik.curvature.sites import SiteFinder
from lightning_marglik.curvature.survey import Survey, is_live
from lightning_marglik.errors import SetupError
from lightning_marglik.objective import Objective, Term

K = TypeVar("K", bound=Hashable)


class Curvature:
    """``G = Σ Jᵀ H J`` over a sample, scaled to the whole data set. Valid inside ``guarded``.

    Attributes:
        weights: The weights that the outputs depend on, by name.
        hyperparameters: The tensors in which an estimator owes the gradient, by name.
        ranks: Each holds a part of the sample.
    """

    def __init__(self, objective: Objective, weights: Mapping[str, Tensor], sample: Sample) -> None:
        self.objective, self.sample, self.ranks = objective, sample, sample.ranks
        self.passes = Passes(objective, weights, sample)
        self._finders: dict[int, SiteFinder] = defaultdict(SiteFinder)
        self._scales: list[float] | None = None
        first = self.ranks.gather((len(self.passes.first()), self.passes.surveyor.used))
        self._has_one_term = all(terms == 1 for terms, _ in first)
        uses_all = any(len(used) == len(weights) for _, used in first if used)
        self.weights = {name: weights[name] for name in (weights if uses_all else self.survey.used)}
        if not self.weights:
            raise SetupError(
                f"The output depends on none of the trainable weights {list(weights)}. "
                "Check `subset`, and that `marglik_step` does not detach its output."
            )
        self.hyperparameters = {name: h.value for name, h in objective.hyperparameters.items()}

    @cached_property
    def survey(self) -> Survey:
        """The sample's size and fit. It costs a forward pass, unless a pass has come before.

        Every rank must ask for it at the same point.
        """
        return self.passes.survey()

    @property
    def n_weights(self) -> int:
        """The side of ``G``."""
        return sum(weight.numel() for weight in self.weights.values())

    def rows(self, kind: str) -> list[list[int]]:
        """How many rows each linearization of each rank adds to the root of ``G``."""
        return [[size[kind in PER_OUTPUT] for size in rank] for rank in self.survey.sizes]

    def first_batch(self, kind: str) -> list[Linearization]:
        """Linearise this rank's first batch, if it has one, to look at the network.

        Its curvature is not scaled to the data set.
        """
        terms = self.passes.first()
        return list(self._linearize(terms, [1.0] * len(terms), kind, self._sign_stream()))

    def batches(self, kind: str) -> Iterator[Linearization]:
        """Linearise each term on each of this rank's batches. Every pass gives the same."""
        scales, draw = self._scales or self.survey.scales, self._sign_stream()
        for terms in self.passes:
            yield from self._linearize(terms, scales, kind, draw)
            del terms  # Let this batch's graph go before the next one is built.

    def unscaled(self) -> "Curvature":
        """``G`` over its one term's scale, which needs no survey first. With more terms, itself."""
        if not self._has_one_term:
            return self
        own = copy.copy(self)
        own._scales = [1.0]
        return own

    def _linearize(
        self, terms: list[Term], scales: list[float], kind: str, draw: Callable[[Tensor], Tensor]
    ) -> Iterator[Linearization]:
        for index, (term, scale) in enumerate(zip(terms, scales, strict=True)):
            if is_live(term):
                signs = draw(term.output) if kind == "fisher" else None
                finder = self._finders[index]
                yield Linearization(term, scale, self.weights, kind, signs, finder)

    def _sign_stream(self) -> Callable[[Tensor], Tensor]:
        """Random signs for the sampled Fisher: this rank's own, and the same for any batch size."""
        generator = torch.Generator().manual_seed(self.sample.seed + 7919 * (self.ranks.index + 1))
        return lambda like: torch.randint(2, like.shape, generator=generator).to(like) * 2 - 1

    def total(self, parts: Iterable[Mapping[K, Tensor]]) -> dict[K, Tensor]:
        """Sum dicts of tensors, one for each batch, over the batches and the ranks."""
        totals: dict[K, Tensor] = {}
        for part in parts:
            for key, value in part.items():
                totals[key] = totals[key].add_(value) if key in totals else value.clone()
            del part  # It is as large as the totals.
        return self.ranks.sum_each(totals)

    def hypergradient(self, parts: Iterable[Tensor]) -> dict[str, Tensor]:
        """The gradient of a sum of scalars over the batches and the ranks.

        ``parts`` is consumed with gradients enabled, and only if there are hyperparameters.
        A hyperparameter that no part depends on is left out.
        """
        return self._gradient(parts, self.hyperparameters)

    def fit_gradient(self) -> dict[str, Tensor]:
        """The log likelihood's gradient, at the hyperparameters' present values."""
        batches = self.sample.terms(self.objective) if self.survey.inner else self.survey.terms
        parts = (
            scale * term.log_likelihood()
            for terms in batches
            for term, scale in zip(terms, self.survey.scales, strict=True)
            if len(term.output)
        )
        return self._gradient(
            parts, {n: h.value for n, h in self.objective.hyperparameters.items()}
        )

    def _gradient(self, parts: Iterable[Tensor], leaves: Mapping[str, Tensor]) -> dict[str, Tensor]:
        def of(part: Tensor) -> dict[str, Tensor]:
            found = torch.autograd.grad(
                part, [*leaves.values()], retain_graph=True, allow_unused=True
            )
            return {name: g for name, g in zip(leaves, found, strict=True) if g is not None}

        with torch.enable_grad():
            return self.total(of(part) for part in parts if part.requires_grad) if leaves else {}
