"""Losses as distributions over targets."""

from collections.abc import Callable
from typing import Any

from torch import nn

from lightning_marglik.errors import SetupError
from lightning_marglik.likelihoods.base import Likelihood
from lightning_marglik.likelihoods.bernoulli import Bernoulli
from lightning_marglik.likelihoods.categorical import Categorical
from lightning_marglik.likelihoods.fixmatch import FixMatch
from lightning_marglik.likelihoods.from_loss import FromLoss
from lightning_marglik.likelihoods.gaussian import Gaussian
from lightning_marglik.likelihoods.generalized import GeneralizedCrossEntropy
from lightning_marglik.likelihoods.heteroscedastic import Heteroscedastic
from lightning_marglik.likelihoods.noisy import NoisyLabels
from lightning_marglik.likelihoods.poisson import Poisson
from lightning_marglik.likelihoods.quantile import Quantile
from lightning_marglik.likelihoods.robust import Huber, Laplace, StudentT

__all__ = [
    "Bernoulli",
    "Categorical",
    "FixMatch",
    "FromLoss",
    "Gaussian",
    "GeneralizedCrossEntropy",
    "Heteroscedastic",
    "Huber",
    "Laplace",
    "Likelihood",
    "NoisyLabels",
    "Poisson",
    "Quantile",
    "StudentT",
]

_BY_NAME: dict[str, type[Likelihood]] = {
    "categorical": Categorical,
    "bernoulli": Bernoulli,
    "gaussian": Gaussian,
    "laplace": Laplace,
    "huber": Huber,
    "student_t": StudentT,
    "quantile": Quantile,
    "poisson": Poisson,
    "heteroscedastic": Heteroscedastic,
}
_BY_LOSS: dict[type[nn.Module], Callable[[Any], Likelihood]] = {
    nn.CrossEntropyLoss: lambda loss: Categorical(
        weight=loss.weight, ignore_index=loss.ignore_index, label_smoothing=loss.label_smoothing
    ),
    nn.BCEWithLogitsLoss: lambda loss: Bernoulli(
        pos_weight=1.0 if loss.pos_weight is None else loss.pos_weight
    ),
    nn.GaussianNLLLoss: lambda _: Heteroscedastic(),
    nn.MSELoss: lambda _: Gaussian(),
    nn.L1Loss: lambda _: Laplace(),
    nn.HuberLoss: lambda loss: Huber(delta=loss.delta),
    nn.SmoothL1Loss: lambda loss: Huber(delta=loss.beta) if loss.beta else Laplace(),
    nn.PoissonNLLLoss: lambda loss: Poisson(log_input=loss.log_input),
}


def as_likelihood(likelihood: str | nn.Module) -> Likelihood:
    """The likelihood itself, or a new one of that name or for that torch loss."""
    if isinstance(likelihood, Likelihood):
        return likelihood
    if type(likelihood) in _BY_LOSS:
        return _BY_LOSS[type(likelihood)](likelihood)  # type: ignore[index]
    if not (isinstance(likelihood, str) and likelihood in _BY_NAME):
        losses = ", ".join(f"nn.{kind.__name__}" for kind in _BY_LOSS)
        raise SetupError(
            f"`likelihood` must be one of {list(_BY_NAME)}, a Likelihood, or an instance of "
            f"{losses}; got {likelihood!r}."
        )
    return _BY_NAME[likelihood]()
