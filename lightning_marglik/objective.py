"""The objective that training minimises, as terms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_marglik.batches import logits_of, output_and_target
from lightning_marglik.errors import SetupError
from lightning_marglik.hyperparameters import Hyperparameter, current, declared
from lightning_marglik.likelihoods import Likelihood, as_likelihood
from lightning_marglik.likelihoods.base import at_least_float32
from lightning_marglik.priors import parameters_of


@dataclass(frozen=True)
class Term:
    """One summand of the training objective ``Σ weight × mean loss``, on one batch.

    Attributes:
        output: The network's output, with the examples along its first dimension.
        target: What ``likelihood`` compares it with.
        likelihood: The loss.
        n_data: The size of the data set that this term averages over. By default the tuner's.
        weight: The term's coefficient. A ``Hyperparameter`` is tuned.
    """

    output: Tensor
    target: Tensor
    likelihood: Likelihood
    n_data: int | None = None
    weight: float | Tensor | Hyperparameter = 1.0

    def detached(self) -> "Term":
        """The same values, without the graph that made them."""
        return replace(self, output=self.output.detach(), target=self.target.detach())

    def log_likelihood(self) -> Tensor:
        """The batch's sum. A tuned weight tempers the likelihood, which is then normalised."""
        weight = current(self.weight, self.output)
        total = weight * self.likelihood.log_prob(self.output, self.target).sum()
        if isinstance(self.weight, Hyperparameter):
            total = total - self.likelihood.log_normalizer(self.output, self.target, weight).sum()
        return total


class Objective:
    """A model, and how to turn its batches into terms.

    Attributes:
        likelihood: The one given. A name of the model's only one, or none, means that one.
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
        if likelihood is not None:
            given = as_likelihood(likelihood)
            if not (isinstance(likelihood, str) and type(given) is type(self.likelihood)):
                self.likelihood = given
        self.parameters = parameters_of(model)
        self.hyperparameters = declared(model, *filter(None, [self.likelihood]))

    @property
    def device(self) -> torch.device:
        """Where the model's weights are."""
        for parameter in self.model.parameters():
            return parameter.device
        raise SetupError(f"{type(self.model).__name__} has no parameters.")

    def assign(self, values: Mapping[str, Tensor]) -> None:
        """Write these values into the declared hyperparameters."""
        for name, value in values.items():
            self.hyperparameters[name].value.copy_(value)

    def terms(self, batch: Any) -> list[Term]:
        """Run the model on ``batch``."""
        step = getattr(self.model, "marglik_step", None)
        result = step(batch) if step else output_and_target(self.model, batch)
        items = list(result) if isinstance(result, list | tuple) else [result]
        if len(items) == 2 and not any(isinstance(item, Term) for item in items):
            if self.likelihood is None:
                raise SetupError(
                    'Pass `likelihood=`, such as "categorical": '
                    "the module does not have exactly one Likelihood attribute."
                )
            items = [Term(items[0], items[1], self.likelihood)]
        if not items or not all(isinstance(item, Term) for item in items):
            raise SetupError(
                "`marglik_step` must return `(output, target)`, a Term or a list of terms, "
                f"got {[type(item).__name__ for item in items]}."
            )
        return [self._checked(term) for term in items]

    def _checked(self, term: Term) -> Term:
        if not isinstance(term.likelihood, Likelihood):
            raise SetupError(f"A Term takes a Likelihood object, got {term.likelihood!r}.")
        if not isinstance(term.target, Tensor):
            raise SetupError(
                f"The target is a {type(term.target).__name__}. Return a tensor in `marglik_step`."
            )
        output = at_least_float32(logits_of(term.output))
        if term.target.shape[:1] == (1,) and output.shape[:1] != (1,):
            output = output.unsqueeze(0)  # `squeeze()` took the dimension of a lone example.
        return replace(term, output=torch.atleast_1d(output), target=torch.atleast_1d(term.target))
