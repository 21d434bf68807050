"""One summand of the training objective."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_marglik.errors import SetupError
from lightning_marglik.hyperparameters import Hyperparameter, current
from lightning_marglik.likelihoods import Likelihood


@dataclass(frozen=True)
class Term:
    """One summand of the training objective ``Σ weight × mean loss``, on one batch.

    Attributes:
        output: The network's output, with the examples along its first dimension.
        target: What ``likelihood`` compares it with.
        likelihood: The loss.
        n_data: The size of the data set that this term averages over. By default the tuner's.
        weight: The term's coefficient. A ``Hyperparameter`` is tuned.
        example_weight: One weight for each example, which makes the mean a weighted one. Only
            their ratios matter. With more of the output's leading dimensions, it has one for
            each token or pixel.

    Example:
        >>> from lightning_marglik.likelihoods import Laplace
        >>> errors, weights = torch.tensor([1.0, 9.0]), torch.tensor([3.0, 0.0])
        >>> Term(errors, 0 * errors, Laplace(0.5), example_weight=weights).log_likelihood()
        tensor(-6.)
    """

    output: Tensor
    target: Tensor
    likelihood: Likelihood
    n_data: int | None = None
    weight: float | Tensor | Hyperparameter = 1.0
    example_weight: Tensor | None = None

    def detached(self) -> "Term":
        """The same values, without the graph that made them."""
        return replace(self, output=self.output.detach(), target=self.target.detach())

    def first(self, rows: int) -> "Term":
        """The term on its first examples."""
        weights = None if self.example_weight is None else self.example_weight[:rows]
        return replace(
            self, output=self.output[:rows], target=self.target[:rows], example_weight=weights
        )

    def weighted(self, values: Tensor, power: float = 1.0) -> Tensor:
        """``values``, one for each observation or each output, times their examples' weights."""
        if (weights := self.example_weight) is None:
            return values
        if weights.shape != values.shape[: weights.ndim]:
            raise SetupError(
                f"`example_weight` has the shape {tuple(weights.shape)}, and the observations "
                f"{tuple(values.shape)}. Give one weight for each example."
            )
        return (
            values * weights.reshape(*weights.shape, *[1] * (values.ndim - weights.ndim)) ** power
        )

    def count(self) -> Tensor:
        """How many observations it holds, leaving out ignored ones."""
        if self.example_weight is None:
            return self.likelihood.count(self.output, self.target)
        masses = self.weighted(self.likelihood.masses(self.output, self.target))
        return masses.count_nonzero().to(masses)

    def mass(self) -> Tensor:
        """What its mean divides by."""
        if self.example_weight is None:
            return self.likelihood.mass(self.output, self.target)
        return self.weighted(self.likelihood.masses(self.output, self.target)).sum()

    def log_likelihood(self) -> Tensor:
        """The batch's sum. A tuned weight tempers the likelihood, which is then normalised."""
        weight = current(self.weight, self.output)
        each = weight * self.likelihood.log_prob(self.output, self.target)
        if isinstance(self.weight, Hyperparameter):
            each = each - self.likelihood.log_normalizer(self.output, self.target, weight)
        return self.weighted(each).sum()


def joined(terms: Sequence[Term]) -> Term:
    """One term for the examples of several, which are otherwise alike."""
    weights = [term.example_weight for term in terms if term.example_weight is not None]
    return replace(
        terms[0],
        output=torch.cat([term.output for term in terms]),
        target=torch.cat([term.target for term in terms]),
        example_weight=torch.cat(weights) if weights else None,
    )
