"""The loss functions that the tuner knows, and the likelihood that each one stands for."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_marglik.errors import UnreadableError
from lightning_marglik.likelihoods import (
    Bernoulli,
    Categorical,
    Gaussian,
    Heteroscedastic,
    Huber,
    Laplace,
    Likelihood,
    Poisson,
)

Arguments = Mapping[str, Any]

FUSED: Any = getattr(F, "linear_cross_entropy", None)  # Older versions of torch lack it.


@dataclass(frozen=True)
class Loss:
    """One call of a loss.

    Attributes:
        kind: Its likelihood's class.
        sources: What the network gave it.
        target: What that was compared with.
        options: For the class.
        link: The name in ``LINKS`` of the way from the sources to the likelihood's output.
        weight: The function's own weight for each observation.
        divisor: Of the sum of the observations' usual losses. ``None`` stands for their mass.
        likelihood: The object, if the step called one.
    """

    kind: type[Likelihood]
    sources: tuple[Tensor, ...]
    target: Tensor
    options: dict[str, Any] = field(default_factory=dict)
    link: str = "identity"
    weight: Tensor | None = None
    divisor: float | Tensor | None = None
    likelihood: Likelihood | None = None


def _mean_and_log_variance(mean: Tensor, variance: Tensor) -> Tensor:
    variance = variance[..., None] if variance.ndim == mean.ndim - 1 else variance
    return torch.stack([mean, variance.clamp(min=1e-30).log().expand_as(mean)], -1)


LINKS: dict[str, Callable[..., Tensor]] = {
    "identity": lambda output: output,
    "exp": torch.exp,
    "log": lambda p: p.clamp(min=torch.finfo(p.dtype).tiny).log(),
    "classes_last": lambda output: output.movedim(1, -1),
    "logit": lambda p: torch.logit(p, torch.finfo(p.dtype).eps),
    "variance": _mean_and_log_variance,
    "pairs": lambda pairs: _mean_and_log_variance(pairs[..., 0], pairs[..., -1]),
}


def read_loss(function: Callable[..., Any], args: Any, kwargs: Arguments) -> Loss:
    """What a call of a function in ``LOSSES`` means."""
    bound = _signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    loss = LOSSES[function](given)
    if given["reduction"] != "mean" or False in (given.get("size_average"), given.get("reduce")):
        loss = replace(loss, divisor=1.0)
    if function is F.smooth_l1_loss and given["beta"]:  # It is Huber's loss over `beta`.
        loss = replace(loss, divisor=given["beta"] * (loss.divisor or loss.target.numel()))
    return loss


def unfused(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The logits, the target and the options in a call of ``F.linear_cross_entropy``."""
    given = _signature(FUSED).bind(*args, **kwargs).arguments
    weight, bias = given["linear_weight"], given.get("linear_bias")
    logits = F.linear(
        given["input"], weight.flatten(0, -2), None if bias is None else bias.flatten()
    )
    names = "weight", "reduction", "ignore_index", "label_smoothing"
    options = {name: given[name] for name in names if given.get(name) is not None}
    return logits.unflatten(-1, weight.shape[:-1]), given["target"], options


def symmetric(kind: type[Likelihood], first: Tensor, second: Tensor, **options: Any) -> Loss:
    """A loss of the difference, which may be given the target first."""
    output, target = (
        (second, first) if second.requires_grad > first.requires_grad else (first, second)
    )
    return Loss(kind, (output,), target, options)


def _cross_entropy(given: Arguments) -> Loss:
    output, target = given["input"], given["target"]
    options = {
        name: given[name] for name in ("weight", "ignore_index", "label_smoothing") if name in given
    }
    positions = output.numel() // output.shape[output.ndim > 1] if output.numel() else 1
    return Loss(
        Categorical,
        (output,),
        target,
        options,
        divisor=positions if target.is_floating_point() else None,
    )


def _nll(given: Arguments) -> Loss:
    output = given["input"]
    if output.requires_grad and (output.logsumexp(int(output.ndim > 1)).abs() > 0.05).any():
        raise UnreadableError(
            "`nll_loss` is given something other than log probabilities, so it is no likelihood. "
            "Use `F.cross_entropy(logits, target)`, or end the network with `log_softmax`."
        )
    return _cross_entropy(given)


def _binary(given: Arguments) -> Loss:
    pos_weight = given.get("pos_weight")
    return Loss(
        Bernoulli,
        (given["input"],),
        given["target"],
        {} if pos_weight is None else {"pos_weight": pos_weight},
        link="identity" if "pos_weight" in given else "logit",
        weight=given["weight"],
        divisor=None if given["weight"] is None else given["input"].numel(),
    )


def _of_difference(kind: type[Likelihood], given: Arguments, **options: Any) -> Loss:
    loss = symmetric(kind, given["input"], given["target"], **options)
    if (weight := given.get("weight")) is None:
        return loss
    return replace(loss, weight=weight, divisor=weight.numel() if kind is Huber else weight.sum())


def _gaussian_nll(given: Arguments) -> Loss:
    mean = given["input"]
    variance = torch.as_tensor(given["var"], device=mean.device)
    variance = variance + (variance.clamp(min=given["eps"]) - variance).detach()  # As torch does.
    return Loss(Heteroscedastic, (mean, variance), given["target"], link="variance")


LOSSES: dict[Callable[..., Any], Callable[[Arguments], Loss]] = {
    F.cross_entropy: _cross_entropy,
    F.nll_loss: _nll,
    F.binary_cross_entropy_with_logits: _binary,
    F.binary_cross_entropy: _binary,
    F.mse_loss: lambda given: _of_difference(Gaussian, given),
    F.l1_loss: lambda given: _of_difference(Laplace, given),
    F.huber_loss: lambda given: _of_difference(Huber, given, delta=given["delta"]),
    F.smooth_l1_loss: lambda given: (
        _of_difference(Huber, given, delta=given["beta"])
        if given["beta"]
        else _of_difference(Laplace, given)
    ),
    F.poisson_nll_loss: lambda given: Loss(
        Poisson, (given["input"],), given["target"], {"log_input": given["log_input"]}
    ),
    F.gaussian_nll_loss: _gaussian_nll,
}

_signature = cache(inspect.signature)
