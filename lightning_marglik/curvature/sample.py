"""The curvature of a sample of batches: what an estimator consumes."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_marglik.batches import examples_in, prepared
from lightning_marglik.curvature.linearization import Linearization
from lightning_marglik.curvature.sites import SiteFinder
from lightning_marglik.curvature.survey import is_live, survey
from lightning_marglik.errors import SetupError
from lightning_marglik.objective import Objective, Term
from lightning_marglik.ranks import Ranks

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Sample:
    """This rank's batches, and the setting that they come from.

    Attributes:
        n_data: The size of the whole data set, or ``None`` if the batches are all of it.
        seed: For everything random in an estimate. The same on every rank.
        tick: Called after each batch of each pass, to show progress.
    """

    batches: Sequence[Any]
    ranks: Ranks
    n_data: int | None = None
    seed: int = 0
    tick: Callable[[], object] = field(default=lambda: None)

    def terms(self, objective: Objective) -> Iterator[list[Term]]:
        """Run the model on this rank's batches. Every pass gives the same outputs."""
        device = objective.device
        for index, stored in enumerate(self.batches):
            seed = self.seed + index * self.ranks.size + self.ranks.index
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(seed)
            with torch.enable_grad():
                terms = objective.terms(prepared(stored, objective.model))
            yield terms
            del terms  # Let this batch's graph go before the next one is built.
            self.tick()


class Curvature:
    """``G = Σ Jᵀ H J`` over a sample, scaled to the whole data set. Valid inside ``guarded``.

    Attributes:
        weights: The weights that the outputs depend on, by name.
        hyperparameters: The tensors in which an estimator owes the gradient, by name.
        survey: The sample's size and fit.
        ranks: Each holds a part of the sample.
    """

    def __init__(self, objective: Objective, weights: Mapping[str, Tensor], sample: Sample) -> None:
        self.objective, self.sample, self.ranks = objective, sample, sample.ranks
        sizes = [examples_in(batch) for batch in sample.batches]
        self.survey = survey(
            sample.terms(objective), sizes, objective, weights, sample.n_data, self.ranks
        )
        self.weights = {name: weights[name] for name in self.survey.used}
        if not self.weights:
            raise SetupError(
                f"The output depends on none of the trainable weights {list(weights)}. "
                "Check `subset`, and that `marglik_step` does not detach its output."
            )
        self.hyperparameters = {name: h.value for name, h in objective.hyperparameters.items()}
        self._finders = [SiteFinder() for _ in self.survey.scales]

    @property
    def n_weights(self) -> int:
        """The side of ``G``."""
        return sum(weight.numel() for weight in self.weights.values())

    def rows(self, kind: str) -> list[list[int]]:
        """How many rows each linearization of each rank adds to the root of ``G``."""
        return [[size[kind == "ggn"] for size in rank] for rank in self.survey.sizes]

    def first_batch(self, kind: str) -> list[Linearization]:
        """Linearise this rank's first batch, if it has one, to look at the network."""
        terms = next(self.sample.terms(self.objective), None)
        return list(self._linearize(terms, kind, self._sign_stream())) if terms else []

    def batches(self, kind: str) -> Iterator[Linearization]:
        """Linearise each term on each of this rank's batches. Every pass gives the same."""
        draw = self._sign_stream()
        for terms in self.sample.terms(self.objective):
            yield from self._linearize(terms, kind, draw)
            del terms

    def _linearize(
        self, terms: list[Term], kind: str, draw: Callable[[Tensor], Tensor]
    ) -> Iterator[Linearization]:
        for term, scale, finder in zip(terms, self.survey.scales, self._finders, strict=True):
            if is_live(term):
                signs = draw(term.output) if kind == "fisher" else None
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
