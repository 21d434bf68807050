"""The objective that training minimises, as terms."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_marglik.batches import logits_of, output_and_target
from lightning_marglik.errors import SetupError
from lightning_marglik.hyperparameters import declared
from lightning_marglik.likelihoods import (
    Gaussian,
    GeneralizedCrossEntropy,
    Likelihood,
    NoisyLabels,
    as_likelihood,
)
from lightning_marglik.likelihoods.base import at_least_float32
from lightning_marglik.priors import parameters_of
from lightning_marglik.reading.modes import Calm, Modes
from lightning_marglik.reading.reader import Reader
from lightning_marglik.reading.tape import Tape
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.term import Term


class Objective:
    """A model, and how to turn its batches into terms.

    Attributes:
        likelihood: The one given. A name of the model's only one, or none, means that one.
        is_given: Whether it was given, and is not merely the one that the model holds.
        is_only_named: Whether it was made from a name, and so has no options of the user's.
        reader: What turns tapes into terms, if the objective is read from ``training_step``.
        modes: Which of its modules run in which mode. By default all are in eval mode.
        parameters: By the names that they have now. Pruning renames them later.
        hyperparameters: Those of the model and of the likelihood.
    """

    def __init__(
        self, model: nn.Module, likelihood: str | nn.Module | None, temperature: float = 1.0
    ) -> None:
        if not 0 < temperature < float("inf"):
            raise SetupError(f"`temperature` must be above 0, got {temperature}.")
        held = [module for module in model.modules() if isinstance(module, Likelihood)]
        self.model = model
        self.temperature = temperature
        self.likelihood = held[0] if len(held) == 1 else None
        self.is_given = likelihood is not None
        self.is_only_named = False
        self.modes = Modes()
        self.reader: Reader | None = None
        self.parameters = parameters_of(model)
        if likelihood is not None:
            given = as_likelihood(likelihood)
            if not (isinstance(likelihood, str) and type(given) is type(self.likelihood)):
                self.likelihood = given.to(self.device)
                self.is_only_named = isinstance(likelihood, str)
        self.hyperparameters = declared(model, *filter(None, [self.likelihood]))
        if names := [
            name for name, p in self.parameters.items() if p.is_complex() and p.requires_grad
        ]:
            raise SetupError(
                f"The weights {names} are complex. Hold each as real pairs, and use "
                "`torch.view_as_complex` in `forward`."
            )

    def follow(self, reader: Reader) -> None:
        """From now on, have the terms and the likelihood that ``reader`` finds in tapes."""
        self.reader = reader
        likelihoods = [reader.likelihood(place.kind) for place in reader.places]
        self.likelihood = likelihoods[0]
        self.hyperparameters = declared(self.model, *likelihoods)

    def under(self, modes: Modes) -> "Objective":
        """The same, in other modes."""
        objective = copy.copy(self)
        objective.modes = modes
        return objective

    @property
    def is_stale(self) -> bool:
        """Whether the model has gained, lost or replaced a parameter."""
        return {*self.model.parameters()} != {*self.parameters.values()}

    @property
    def device(self) -> torch.device:
        """Where the model's weights are."""
        for parameter in self.model.parameters():
            return parameter.device
        raise SetupError(f"{type(self.model).__name__} has no parameters.")

    @property
    def floating(self) -> list[str]:
        """The parameters that could have a gradient, frozen ones included."""
        return [name for name, p in self.parameters.items() if p.is_floating_point()]

    @property
    def values(self) -> dict[str, Tensor]:
        """The tensors that the declared hyperparameters hold now, if the evidence tunes them."""
        shares = self.shares
        return {name: h.value for name, h in self.hyperparameters.items() if name not in shares}

    @property
    def shares(self) -> dict[str, NoisyLabels]:
        """The hyperparameters that are a share of wrong labels, and the loss that has each."""
        return self._settings(NoisyLabels, "share")

    @property
    def noises(self) -> list[str]:
        """The hyperparameters that are a Gaussian's noise."""
        return list(self._settings(Gaussian, "noise"))

    @property
    def robust(self) -> list[str]:
        """The hyperparameters that are a generalized cross-entropy's ``q``."""
        return list(self._settings(GeneralizedCrossEntropy, "q"))

    def _settings[L: Likelihood](self, kind: type[L], attribute: str) -> dict[str, L]:
        losses = [x for x in (*self.model.modules(), self.likelihood) if isinstance(x, kind)]
        held = self.hyperparameters.items()
        return {name: x for name, h in held for x in losses if getattr(x, attribute) is h}

    def common_factor(self) -> Tensor | None:
        """The likelihood's, if there are hyperparameters and all of them are its own."""
        held = self.hyperparameters.values()
        if not (held and self.likelihood and {*declared(self.likelihood).values()} == {*held}):
            return None
        return self.likelihood.common_factor(next(iter(held)).value)

    def assign(self, values: Mapping[str, Tensor]) -> None:
        """Write these values into the declared hyperparameters that have their names."""
        for name in values.keys() & self.hyperparameters.keys():
            self.hyperparameters[name].value.copy_(values[name])

    def assign_patterns(self, found: Mapping[str, Mapping[str, Any]]) -> None:
        """Give each loss with a share of wrong labels its errors' pattern, or none."""
        for name, loss in self.shares.items():
            loss.follow(**found.get(name, {}).get("pattern", {}))

    def pieces(self, batches: list[Snapshot], count: int) -> list[Snapshot]:
        """Each of ``batches`` in up to ``count`` pieces."""
        if count > 1 and self.reader and len(self.reader.places) > 1:
            raise SetupError("the step's terms might be weighed otherwise in a smaller batch.")
        return [piece for batch in batches for piece in batch.pieces(count)]

    def terms(self, batch: Snapshot) -> list[Term]:
        """Run the model on ``batch``."""
        if self.reader and isinstance(batch, Tape):
            found: Sequence[Term] = self.reader.terms(self.model, self.modes, batch)
        else:
            found = self.declared_terms(batch.restored(self.model))
        terms = [self.checked(term) for term in found]
        if batch.real is None:
            return terms
        return [t.first(batch.real) if len(t.output) == batch.examples else t for t in terms]

    def declared_terms(self, batch: object) -> list[Term]:
        """As ``marglik_step`` or ``forward`` gives them, unchecked."""
        step = getattr(self.model, "marglik_step", None)
        with Calm():
            result = step(batch) if step else output_and_target(self.model, batch)
        items = list(result) if isinstance(result, list | tuple) else [result]
        if len(items) == 2 and not any(isinstance(item, Term) for item in items):
            if self.likelihood is None:
                raise SetupError(
                    'Pass `likelihood=`, such as "categorical", or return a Term from '
                    "`marglik_step`: the module does not have exactly one Likelihood attribute."
                )
            items = [Term(items[0], items[1], self.likelihood)]
        if not items or not all(isinstance(item, Term) for item in items):
            raise SetupError(
                "`marglik_step` must return `(output, target)`, a Term or a list of terms, "
                f"got {[type(item).__name__ for item in items]}."
            )
        return items

    def checked(self, term: Term) -> Term:
        """``term`` with tensors that have their examples along the first dimension."""
        if not isinstance(term.likelihood, Likelihood):
            raise SetupError(f"A Term takes a Likelihood object, got {term.likelihood!r}.")
        if not isinstance(term.target, Tensor):
            raise SetupError(
                f"The target is a {type(term.target).__name__}. Return a tensor in `marglik_step`."
            )
        output = at_least_float32(logits_of(term.output))
        if output.dtype == torch.float64:  # As after a product with a float64 constant.
            output = at_least_float32(output.to(next(self.model.parameters()).dtype))
        if term.target.shape[:1] == (1,) and output.shape[:1] != (1,):
            output = output.unsqueeze(0)  # `squeeze()` took the dimension of a lone example.
        term.likelihood.require_meaningful(output, term.target)
        weights = term.example_weight
        return replace(
            term,
            output=torch.atleast_1d(output),
            target=torch.atleast_1d(term.target),
            example_weight=None if weights is None else _one_each(weights.detach().to(output)),
        )


def _one_each(weights: Tensor) -> Tensor:
    if not (weights >= 0).all():
        raise SetupError(f"`example_weight` must be at least 0, got {weights.min():g}.")
    return weights.flatten() if weights.numel() == len(torch.atleast_1d(weights)) else weights
