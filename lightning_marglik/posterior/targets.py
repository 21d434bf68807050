"""From an uncertain output to a distribution over the targets.

A likelihood is described by plain values, so that a posterior can be saved weights-only.
"""

import math
from typing import Any

import torch
from torch import Tensor, distributions, nn

from lightning_marglik.errors import SetupError
from lightning_marglik.hyperparameters import Setting, current
from lightning_marglik.likelihoods import (
    Bernoulli,
    Gaussian,
    Heteroscedastic,
    Huber,
    Laplace,
    Poisson,
    StudentT,
)
from lightning_marglik.likelihoods.classes import OverClasses
from lightning_marglik.term import Term


def described(term: Term) -> dict[str, Any]:
    """What kind of distribution a term's targets have, and its settings."""

    def value(setting: Setting) -> Tensor:
        return current(setting, term.output).detach().clone()

    match likelihood := term.likelihood:
        case Gaussian():
            return {"kind": "gaussian", "noise": value(likelihood.noise)}
        case Huber():
            return {
                "kind": "gaussian",
                "noise": likelihood.variance(value(likelihood.scale)).sqrt(),
            }
        case Laplace():
            return {"kind": "laplace", "scale": value(likelihood.scale)}
        case StudentT():
            return {
                "kind": "student_t",
                "scale": value(likelihood.scale),
                "df": value(likelihood.df),
            }
        case Heteroscedastic():
            return {"kind": "heteroscedastic"}
        case Poisson():
            return {"kind": "poisson", "log_input": likelihood.log_input}
        case Bernoulli():
            return {"kind": "bernoulli"}
        case OverClasses():
            class_dim = likelihood.find_classes(term.output, term.target)
            return {"kind": "categorical", "class_dim": class_dim}
    raise SetupError(
        f"There is no predictive for {type(likelihood).__name__}. "
        "Make the supervised term the first that `marglik_step` returns."
    )


def predictive(
    target: dict[str, Any], mean: Tensor, variance: Tensor
) -> distributions.Distribution:
    """The targets' distribution, given the moments of each output or of each class's log odds."""
    match target["kind"]:
        case "gaussian":
            return distributions.Normal(mean, (variance + target["noise"].to(mean) ** 2).sqrt())
        case "laplace":
            return distributions.Laplace(
                mean, (variance / 2 + target["scale"].to(mean) ** 2).sqrt()
            )
        case "student_t":
            scale = (variance + target["scale"].to(mean) ** 2).sqrt()
            return distributions.StudentT(target["df"].to(mean), mean, scale)
        case "heteroscedastic":  # Sparse data leave the log variance very uncertain: take its mode.
            spread = variance[..., 0] + mean[..., 1].exp()
            return distributions.Normal(mean[..., 0], spread.sqrt())
        case "poisson":  # The rate is given a gamma distribution with its mean and variance.
            is_log = target["log_input"]
            log_rate = mean + variance / 2 if is_log else mean.clamp(min=1e-8).log()
            dispersion = torch.expm1(variance) if is_log else variance / (2 * log_rate).exp()
            shape = 1 / dispersion.clamp(1e-4, 1e8)
            return distributions.NegativeBinomial(shape, logits=log_rate - shape.log())
    log_odds = mean / (1 + math.pi / 8 * variance).sqrt()
    if target["kind"] == "bernoulli":
        return distributions.Bernoulli(logits=log_odds)
    classes_last = log_odds.movedim(target["class_dim"], -1)
    return distributions.Categorical(logits=nn.functional.logsigmoid(classes_last))
