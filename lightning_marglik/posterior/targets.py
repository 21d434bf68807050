"""From an uncertain output to a distribution over the targets.

A likelihood is described by plain values, so that a posterior can be saved weights-only.
"""

import math
from itertools import islice
from typing import Any

import torch
from torch import Tensor, distributions, nn

from lightning_marglik.curvature import Linearization
from lightning_marglik.devices import normal_like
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
from lightning_marglik.posterior.covariances import Block, between
from lightning_marglik.posterior.outputs import Outputs
from lightning_marglik.term import Term

DIRECTIONS_AT_ONCE = 16
_PART = 2**22
_PROBIT = 8 / math.pi  # The variance of the normal distribution that the sigmoid is nearest to.


def described(term: Term) -> dict[str, Any] | None:
    """What kind of distribution a term's targets have, if any that is known, and its settings."""
    return (kind := _kind(term)) and kind | {"ndim": term.output.ndim}


def rescaled(target: dict[str, Any], scale: Tensor) -> dict[str, Any]:
    """The same distribution, for outputs that are ``scale`` times as large."""
    keys = target.keys() & {"noise", "scale", "error", "typical"}
    sizes = {key: target[key] * scale.to(target[key]) for key in keys}
    familiar = (
        {"familiar": target["familiar"] * scale.square().mean().item()}
        if "familiar" in target
        else {}
    )
    return target | sizes | familiar


def _kind(term: Term) -> dict[str, Any] | None:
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
    return None


def predictive(
    target: dict[str, Any], mean: Tensor, variance: Tensor
) -> distributions.Distribution:
    """The targets' distribution, given each output's mean and its :func:`variances`."""
    match target["kind"]:
        case "gaussian":
            spread = _narrowed(target, variance + noise_of(target).to(mean))
            return distributions.Normal(mean, spread.sqrt())
        case "laplace":
            spread = _narrowed(target, variance + noise_of(target).to(mean))
            return distributions.Laplace(mean, (spread / 2).sqrt())
        case "student_t":
            scale = (_narrowed(target, variance) + target["scale"].to(mean) ** 2).sqrt()
            return distributions.StudentT(target["df"].to(mean), mean, scale)
        case "heteroscedastic":  # Sparse data leave the log variance very uncertain: take its mode.
            spread = _narrowed(target, variance[..., 0]) + mean[..., 1].exp()
            return distributions.Normal(mean[..., 0], spread.sqrt())
        case "poisson":  # The rate is given a gamma distribution with its mean and variance.
            is_log = target["log_input"]
            log_rate = mean + variance / 2 if is_log else mean.clamp(min=1e-8).log()
            dispersion = torch.expm1(variance) if is_log else variance / (2 * log_rate).exp()
            shape = 1 / dispersion.clamp(1e-4, 1e8)
            return distributions.NegativeBinomial(shape, logits=log_rate - shape.log())
    # The temperature calibrates a network near its data. Only a variance beyond theirs is news.
    sharpness = (_PROBIT + target["familiar"]) / (_PROBIT + variance)
    temperature = torch.as_tensor(target.get("temperature", 1.0)).to(mean)
    return over_labels(target, _finite(mean) / temperature * sharpness.clamp(max=1))


def noise_of(target: dict[str, Any]) -> Tensor:
    """The variance that is narrowed together with the outputs'. Heavy or varying noise is not."""
    match target["kind"]:
        case "gaussian":
            return target["noise"] ** 2
        case "laplace":
            return 2 * target["scale"] ** 2
    return torch.zeros(())


def _narrowed(target: dict[str, Any], variance: Tensor) -> Tensor:
    """A typical variance becomes the expected squared error, of which half keeps its shape.

    None grows, since the expected error is too high where there is little noise.
    """
    if "error" not in target:
        return variance
    error, typical = (target[key].to(variance) ** 2 for key in ("error", "typical"))
    return variance.minimum(error * (1 + variance / typical) / 2)


def is_over_labels(target: dict[str, Any]) -> bool:
    """Whether the targets are classes or binary labels."""
    return target["kind"] in ("categorical", "bernoulli")


def over_labels(target: dict[str, Any], logits: Tensor) -> distributions.Distribution:
    """Their distribution, if the outputs are certain."""
    if target["kind"] == "bernoulli":
        return distributions.Bernoulli(logits=logits)
    return distributions.Categorical(logits=logits.movedim(target["class_dim"], -1))


def averaged(target: dict[str, Any], outputs: Outputs, samples: int) -> distributions.Distribution:
    """The mean of that over uncertain outputs. The draws are the same in every call."""
    mean, root = _finite(outputs.mean), outputs.flat.scale_tril.to(outputs.mean)
    noise = normal_like((samples, root.shape[-1]), mean, seed=0)
    is_binary = target["kind"] == "bernoulli"
    sums = []
    for some in noise.split(max(1, _PART // mean.numel())):
        logits = mean[..., None] + (root @ some.T).view(*mean.shape, -1)
        if is_binary:
            logs = nn.functional.logsigmoid(torch.stack([logits, -logits]))
        else:
            logs = logits.log_softmax(target["class_dim"] % mean.ndim)
        sums.append(logs.logsumexp(-1))
    total = torch.stack(sums).logsumexp(0)
    return over_labels(target, total[0] - total[1] if is_binary else total)


def _finite(logits: Tensor) -> Tensor:
    """A mask of minus infinity would make every gradient NaN."""
    return logits.clamp(min=-1e30)


def variances(target: dict[str, Any], blocks: list[Block], batch: Linearization) -> Tensor:
    """Of each output or, over classes, the mean of those of the centred logits."""
    output, dim = batch.term.output, target.get("class_dim")
    directions = (d if dim is None else d - d.mean(dim, keepdim=True) for d in batch.directions())
    groups = iter(lambda: list(islice(directions, DIRECTIONS_AT_ONCE)), [])
    each = torch.cat([between(blocks, batch, group, "direction") for group in groups], 1)
    each = each.view(output.shape).clamp(min=0)
    return each if dim is None else each.mean(dim, keepdim=True)
