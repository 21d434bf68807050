"""Losses as distributions over targets."""

from lightning_marglik.errors import SetupError
from lightning_marglik.likelihoods.base import Likelihood
from lightning_marglik.likelihoods.bernoulli import Bernoulli
from lightning_marglik.likelihoods.categorical import Categorical
from lightning_marglik.likelihoods.fixmatch import FixMatch
from lightning_marglik.likelihoods.from_loss import FromLoss
from lightning_marglik.likelihoods.gaussian import Gaussian
from lightning_marglik.likelihoods.generalized import GeneralizedCrossEntropy

__all__ = [
    "Bernoulli",
    "Categorical",
    "FixMatch",
    "FromLoss",
    "Gaussian",
    "GeneralizedCrossEntropy",
    "Likelihood",
]

_BY_NAME: dict[str, type[Likelihood]] = {
    "categorical": Categorical,
    "bernoulli": Bernoulli,
    "gaussian": Gaussian,
}


def as_likelihood(likelihood: str | Likelihood) -> Likelihood:
    """The likelihood itself, or a new one of that name."""
    if isinstance(likelihood, Likelihood):
        return likelihood
    if likelihood not in _BY_NAME:
        raise SetupError(
            f"`likelihood` must be one of {list(_BY_NAME)} or a Likelihood, got {likelihood!r}."
        )
    return _BY_NAME[likelihood]()
