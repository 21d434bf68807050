"""The contract between the evidence and a log-determinant estimator."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_marglik.curvature import Curvature, Linearization
from lightning_marglik.errors import NonFiniteError, SetupError, TooLargeError
from lightning_marglik.priors import Precision

Statistics = dict[Any, Tensor]
"""Tensors under keys of the estimator's choosing."""


@dataclass(frozen=True)
class LogDet:
    """An estimate of ``log det(I + Λ^-1/2 G Λ^-1/2)``, with its gradient and its diagnostics.

    Attributes:
        value: The estimate.
        effective_parameters: ``-∂value/∂log λ`` for each group of the prior.
        by_input: The same for each input of the weights that have ``Precision.ratios``.
        gradient: ``∂value/∂φ`` for each hyperparameter that it depends on.
        stderr: The standard error of ``value``.
        effective_parameters_stderr: The standard error of their sum.
        products: How many products with ``G`` it took.
        converged: Whether the estimator met its own tolerance.
        negative_eigenvalues: How many the curvature has. Only a Hessian can have any.
        fallbacks: The weights that did not get the estimator's usual treatment, and what they got.
        memory: Plain values for the run's next update, which finds them in ``Curvature.memory``.
            Checkpoints hold them.
    """

    value: float
    effective_parameters: Tensor
    gradient: dict[str, Tensor] = field(default_factory=dict)
    stderr: float = 0.0
    effective_parameters_stderr: float = 0.0
    products: int = 0
    converged: bool = True
    negative_eigenvalues: int = 0
    fallbacks: dict[str, str] = field(default_factory=dict)
    memory: dict[str, Any] = field(default_factory=dict)
    by_input: dict[str, Tensor] = field(default_factory=dict)

    @property
    def count(self) -> float:
        """The effective parameters of all groups together."""
        return self.effective_parameters.sum().item()

    def times(self, factor: float) -> "LogDet":
        """The estimate of ``factor`` times this log determinant."""
        return replace(
            self,
            value=self.value * factor,
            effective_parameters=self.effective_parameters * factor,
            gradient={name: slope * factor for name, slope in self.gradient.items()},
            by_input={name: counts * factor for name, counts in self.by_input.items()},
            stderr=self.stderr * factor,
            effective_parameters_stderr=self.effective_parameters_stderr * factor,
        )


@dataclass(frozen=True)
class Plan:
    """How a problem will be estimated.

    Attributes:
        estimator: The one that does the work.
    """

    estimator: "LogDetEstimator"


@dataclass(kw_only=True)
class LogDetEstimator(ABC):
    """Settings for estimating the log determinant. A subclass defines :meth:`estimate`.

    :meth:`prepare` is called once for a problem, and :meth:`estimate` at every update. Neither
    changes the estimator. If the estimate follows from sums over examples, subclass
    :class:`AdditiveEstimator`.

    Attributes:
        curvature: ``"ggn"`` is exact in the outputs, at one backward pass for each output of an
            example. ``"fisher"`` takes one random direction per example, which gives the GGN on
            average. ``"empirical_fisher"`` takes the loss's gradient as that direction.
        max_memory: The bytes beyond which the estimator refuses to run.
    """

    curvature: str = "ggn"
    max_memory: int = 4 * 2**30

    curvatures: ClassVar[tuple[str, ...]] = ("ggn", "fisher", "empirical_fisher")
    sees_rank: ClassVar[bool] = False
    """Whether a sample with few examples caps the estimate, as it does the true value."""
    errs_high: ClassVar[bool] = False
    """Whether it leaves out correlations between weights, which makes it an upper estimate."""

    def __post_init__(self) -> None:
        if self.curvature not in self.curvatures:
            raise SetupError(f"`curvature` must be in {self.curvatures}, got {self.curvature!r}.")

    @property
    def name(self) -> str:
        """How summaries and results refer to this estimator."""
        return f"{type(self).__name__}({self.curvature})"

    def prepare(self, curvature: Curvature, growth: float = 1.0) -> Plan:
        """Plan for a sample ``growth`` times as large as this one, or refuse it.

        A run asks again only when the weights in use, or the sample's size, have changed.
        """
        return Plan(self)

    @abstractmethod
    def estimate(self, curvature: Curvature, precision: Precision) -> LogDet:
        """Estimate the log determinant over ``curvature.weights``."""

    def require_memory(self, size: float, alternative: str) -> None:
        """Refuse if ``size`` bytes are more than ``max_memory``."""
        if size > self.max_memory:
            raise TooLargeError(
                f"{type(self).__name__} would need {size / 2**30:.3g} GiB, and its `max_memory` "
                f"is {self.max_memory / 2**30:.3g} GiB. Use {alternative}."
            )


class AdditiveEstimator(LogDetEstimator):
    """An estimator that needs only sums over examples.

    A subclass writes :meth:`statistics` and :meth:`log_det` in differentiable torch. The sum
    over ranks and the gradient in every hyperparameter then come from this class.
    """

    needs_only_ratio: ClassVar[bool] = False
    """Whether scaling ``G`` and ``Λ`` alike leaves the estimate as it is. If so, ``G`` is summed
    before its scale is known, which saves a forward pass over the sample. It is not inherited."""

    @abstractmethod
    def statistics(self, batch: Linearization) -> Statistics:
        """One batch's share of the sums."""

    @abstractmethod
    def log_det(self, statistics: Statistics, precision: Precision) -> Tensor:
        """The estimate, from the sums over all batches."""

    def moves(self, key: Any) -> bool:
        """Whether a statistic can depend on the hyperparameters. Saying no saves work."""
        return True

    def totals(self, curvature: Curvature) -> Statistics:
        """The sums over all batches and ranks."""
        totals = curvature.total(map(self.statistics, curvature.batches(self.curvature)))
        require_finite(*totals.values())
        return totals

    def estimate(self, curvature: Curvature, precision: Precision) -> LogDet:
        summed = curvature.unscaled() if vars(type(self)).get("needs_only_ratio") else curvature
        totals = self.totals(summed)
        scale = 1.0 if summed is curvature else curvature.survey().scales[0]
        values = precision.values.clone().requires_grad_()
        ratios = {name: ratio.clone().requires_grad_() for name, ratio in precision.ratios.items()}
        tracked = {
            k: v.requires_grad_()
            for k, v in totals.items()
            if curvature.hyperparameters and self.moves(k)
        }
        with torch.enable_grad():
            value = self.log_det(totals, replace(precision, values=values / scale, ratios=ratios))
        slope, *slopes = torch.autograd.grad(
            value, [values, *tracked.values(), *ratios.values()], materialize_grads=True
        )
        by_input = {n: -g * ratios[n] for n, g in zip(ratios, slopes[len(tracked) :], strict=True)}
        # The chain rule, batch by batch: a second pass differentiates each batch's share.
        cotangents = dict(zip(tracked, slopes, strict=False))
        gradient = curvature.hypergradient(
            inner(self.statistics(batch), cotangents) for batch in summed.batches(self.curvature)
        )
        return LogDet(value.item(), -slope * precision.values, gradient, by_input=by_input)


def count_ratio[Number: (float, Tensor)](factor: Number, count: float, log_det: float) -> Number:
    """How effective parameters change if their precision is multiplied by ``factor``.

    Where the curvature's spectrum is a power law, they go as ``λ`` to the ``-count / log_det``.
    """
    return factor ** -min(1.0, count / max(log_det, 1e-30))


def inner(statistics: Statistics, cotangents: Statistics) -> Tensor:
    """The inner product of two dicts of tensors."""
    return sum(
        ((value * cotangents[key]).sum() for key, value in statistics.items() if key in cotangents),
        torch.zeros(()),
    )


def require_finite(*tensors: Tensor) -> None:
    """Raise before a factorisation fails on NaN with a message that says less."""
    if tensors and not torch.stack([tensor.sum() for tensor in tensors]).isfinite().all():
        raise NonFiniteError("The curvature of the sampled batches is not finite.")


def add_to(statistics: Statistics, key: Any, value: Tensor) -> None:
    """``statistics[key] += value``, starting from nothing and out of place."""
    statistics[key] = statistics[key] + value if key in statistics else value
