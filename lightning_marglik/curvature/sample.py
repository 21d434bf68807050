"""The curvature of a sample of batches: what an estimator consumes."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from lightning_marglik.curvature.autograd.sites import SiteFinder
from lightning_marglik.curvature.linearization import PER_OUTPUT, Linearization, Root
from lightning_marglik.curvature.passes import Passes, Sample
from lightning_marglik.curvature.survey import Survey, is_live
from lightning_marglik.devices import generator
from lightning_marglik.errors import SetupError
from lightning_marglik.objective import Objective
from lightning_marglik.term import Term


class Curvature:
    """``G = Σ Jᵀ H J`` over a sample, scaled to the whole data set. Valid inside ``guarded``.

    Attributes:
        weights: The weights that the outputs depend on, by name.
        hyperparameters: The tensors in which an estimator owes the gradient, by name.
        ranks: Each holds a part of the sample.
        memory: What the estimator left in ``LogDet.memory`` at the run's previous update.
    """

    def __init__(self, objective: Objective, weights: Mapping[str, Tensor], sample: Sample) -> None:
        self.objective = objective
        self.sample = sample
        self.ranks = sample.ranks
        self.memory = sample.memory
        self.passes = Passes(objective, weights, sample)
        self._finders: dict[int, SiteFinder] = defaultdict(SiteFinder)
        self._scales: list[float] | None = None
        first = self.ranks.gather((len(self.passes.first()), self.passes.surveyor.used))
        self._has_one_term = all(terms == 1 for terms, _ in first)
        uses_all = any(len(used) == len(weights) for _, used in first if used)
        self.weights = {
            name: weights[name] for name in (weights if uses_all else self.survey().used)
        }
        if not self.weights:
            raise SetupError(
                f"The output depends on none of the trainable weights {list(weights)}. "
                "Check `subset`, and that `marglik_step` does not detach its output."
            )
        self.hyperparameters = objective.values
        self._fit_slopes = self._watch_fit() if self.passes.surveyor.inner else None

    def survey(self) -> Survey:
        """The sample's size and fit. It costs a forward pass, unless a pass has come before.

        Every rank must call it at the same point.
        """
        return self.passes.survey()

    @property
    def n_weights(self) -> int:
        """The side of ``G``."""
        return sum(weight.numel() for weight in self.weights.values())

    def rows(self, kind: str) -> list[list[int]]:
        """How many rows each linearization of each rank adds to the root of ``G``."""
        return [[size[kind in PER_OUTPUT] for size in rank] for rank in self.survey().sizes]

    def n_rows(self, kind: str) -> int:
        """How many that makes in all."""
        return sum(map(sum, self.rows(kind)))

    def first_batch(self, kind: str) -> list[Linearization]:
        """Linearise this rank's first batch, if it has one, to look at the network.

        Its curvature is not scaled to the data set.
        """
        return list(self._each(self._linearization, kind, first_only=True))

    def batches(self, kind: str) -> Iterator[Linearization]:
        """Linearise each term on each of this rank's batches. Every pass gives the same."""
        return self._each(self._linearization, kind, first_only=False)

    def of_term(self, index: int, batches: Collection[int]) -> Iterator[Linearization]:
        """Linearise one term's outputs alone, unscaled, on some of this rank's batches."""
        terms = (terms[index] for terms in self.passes.only(batches) if is_live(terms[index]))
        return (self._linearization(index, t, 1.0, self.weights, "jacobian", None) for t in terms)

    def roots(self, kind: str, *, first_only: bool = False) -> Iterator[Root]:
        """The same as :meth:`batches` or :meth:`first_batch`, but quicker, for products alone."""
        return self._each(lambda _, *arguments: Root(*arguments), kind, first_only)

    def unscaled(self) -> "Curvature":
        """``G`` before it is scaled to the data set, which can be summed without a survey first.

        Several terms have a scale each, which cannot be applied afterwards, so then it is ``self``.
        """
        if not self._has_one_term:
            return self
        unscaled = copy.copy(self)
        unscaled._scales = [1.0]
        return unscaled

    def without_hyperparameters(self) -> "Curvature":
        """The same ``G``, for an estimate that owes no gradient."""
        constant = copy.copy(self)
        constant.hyperparameters = {}
        return constant

    def _each[R: Root](self, make: Callable[..., R], kind: str, first_only: bool) -> Iterator[R]:
        scales = repeat(1.0) if first_only else self._scales or self.survey().scales
        draw = self._sign_stream()
        for terms in [self.passes.first()] if first_only else self.passes:
            yield from (
                make(
                    index, term, scale, self.weights, kind, draw(term) if kind == "fisher" else None
                )
                for index, (term, scale) in enumerate(zip(terms, scales, strict=False))
                if is_live(term)
            )
            del terms  # Let this batch's graph go before the next one is built.

    def _linearization(self, index: int, *arguments: Any) -> Linearization:
        return Linearization(*arguments, find_sites=self._finders[index])  # type: ignore[misc]

    def _sign_stream(self) -> Callable[[Term], Tensor]:
        """Random signs for the sampled Fisher: this rank's own, and the same for any batch size."""
        device = self.objective.device
        stream = generator(device, self.sample.seed + 7919 * (self.ranks.index + 1))
        draw = partial(torch.randint, 2, generator=stream, device=device)
        return lambda term: draw(term.output.shape).to(term.output) * 2 - 1

    def total[K: Hashable](self, parts: Iterable[Mapping[K, Tensor]]) -> dict[K, Tensor]:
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
        if not self.hyperparameters:
            return {}
        with torch.enable_grad():
            return self.total(_gradient(part, self.hyperparameters) for part in parts)

    def fit_gradient(self, values: Mapping[str, Tensor] = {}) -> dict[str, Tensor]:
        """The log likelihood's gradient in the hyperparameters.

        With some at other ``values`` it leaves out those inside the network, and so takes no pass.
        """
        survey = self.survey()
        leaves = self.objective.values
        if not leaves:
            return {}
        present = {name: leaves[name].clone() for name in values}
        for name, value in values.items():
            leaves[name].copy_(value)
        if survey.inner and not values:
            found = self.passes.completed(self._fit_slopes or self._watch_fit())
        else:
            found = [_fit_slopes(leaves, terms) for terms in survey.terms]
        for name, value in present.items():
            leaves[name].copy_(value)
        return self.total(
            {name: scale * slope for name, slope in slopes.items()}
            for batch in found
            for slopes, scale in zip(batch, survey.scales, strict=True)
        )

    def _watch_fit(self) -> list[list[dict[str, Tensor]]]:
        return self.passes.alongside(partial(_fit_slopes, self.objective.values))


@torch.enable_grad()
def _fit_slopes(leaves: Mapping[str, Tensor], terms: list[Term]) -> list[dict[str, Tensor]]:
    return [_gradient(t.log_likelihood(), leaves) if len(t.output) else {} for t in terms]


def _gradient(scalar: Tensor, leaves: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if not scalar.requires_grad:
        return {}
    found = torch.autograd.grad(scalar, [*leaves.values()], retain_graph=True, allow_unused=True)
    return {name: g for name, g in zip(leaves, found, strict=True) if g is not None}
