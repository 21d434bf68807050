"""The Laplace approximation to the log marginal likelihood."""

import math
from collections.abc import Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_marglik.cross_validation import bytes_per_fold, cross_validated
from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.errors import MarglikError, NonFiniteError
from lightning_marglik.estimators import Auto, LogDet, LogDetEstimator
from lightning_marglik.likelihoods import Gaussian, Likelihood
from lightning_marglik.objective import Objective
from lightning_marglik.priors import (
    Grouping,
    Patterns,
    Precision,
    Prior,
    group_labels,
    parameters_of,
)
from lightning_marglik.ranks import Ranks
from lightning_marglik.subsets import select


@dataclass(frozen=True)
class Evidence:
    """``value = log_likelihood - ½ θᵀΛθ - ½ log_det``, in nats, for the whole data set.

    Attributes:
        value: The log evidence. Higher is better.
        log_likelihood: How well the weights fit the data.
        log_det: ``log det(I + Λ^-1/2 G Λ^-1/2)``: how far the data narrow the prior.
        effective_parameters: How many directions in weight space the data determine.
        stderr: The standard error of ``log_det`` from an estimator's probes; 0 if it has none.
        effective_parameters_stderr: Likewise.
        by_group: The effective parameters of each group of the prior.
        gradient: Of ``value``, in each group's precision and in each hyperparameter that it
            depends on.
        n_data: The size of the data set.
        n_examples: How many examples the estimate saw.
        n_weights: How many weights it covers.
        scaling: What was scaled up because it saw only some examples: ``"curvature"``,
            ``"log_det"``, or ``None`` if it saw them all.
        estimator: The estimator's name and curvature.
        quantity: What was estimated. Evidences that differ in it cannot be compared.
        products: How many products with the curvature it took.
        converged: Whether the estimator met its tolerance.
        negative_eigenvalues: How many the curvature has. Only a Hessian can have any.
        cross_validated: The log likelihood of the data if each example is left out with a tenth
            of the others, by a Newton step in place of retraining. ``None`` unless asked for.
        cross_validated_stderr: Its standard error from the random split into tenths.
    """

    value: float
    log_likelihood: float
    log_det: float
    effective_parameters: float
    stderr: float
    effective_parameters_stderr: float
    by_group: dict[str, float]
    gradient: dict[str, Tensor]
    n_data: int
    n_examples: int
    n_weights: int
    scaling: str | None
    estimator: str
    quantity: str
    products: int
    converged: bool
    negative_eigenvalues: int
    cross_validated: float | None = None
    cross_validated_stderr: float | None = None

    @property
    def complexity(self) -> float:
        """What the evidence charges for the weights: ``log_likelihood - value``."""
        return self.log_likelihood - self.value

    @property
    def information(self) -> float:
        """``log_likelihood - effective_parameters``, an information criterion. Higher is better."""
        return self.log_likelihood - self.effective_parameters

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, counting every weight. Lower is better."""
        return self.n_weights * math.log(self.n_data) - 2 * self.log_likelihood


@torch.inference_mode(False)
def log_evidence(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    likelihood: str | Likelihood | None = None,
    prior_precision: float | Tensor | Mapping[str, float | Tensor] = 1.0,
    estimator: LogDetEstimator | None = None,
    subset: Patterns = "all",
    prior: Grouping | None = None,
    n_data: int | None = None,
    temperature: float = 1.0,
    seed: int = 0,
    cross_validate: bool = False,
) -> Evidence:
    """Estimate the log evidence of ``model`` at its present weights, without a Trainer.

    Args:
        model: Any module. It may define ``marglik_step``. It is left as it was.
        batches: All of them are read once, and held for the passes that follow.
        likelihood: A name, a ``Likelihood``, or ``None`` for the model's only one.
        prior_precision: One value, or one for each group by name, as in ``tuner.hyperparameters``.
        estimator: By default ``Exact`` if that is cheap, and ``SLQ`` if not.
        subset: ``"all"``, ``"last_layer"``, or parameter-name patterns.
        prior: The groups. By default one, or one per layer if ``prior_precision`` names layers.
        n_data: The size of the data set, if ``batches`` are only a sample of it.
        temperature: The log likelihood is divided by it.
        seed: For probes and the sampled Fisher.
        cross_validate: Also find ``Evidence.cross_validated``, at about 300 epochs' cost.

    Example:
        >>> model = nn.Linear(2, 3)
        >>> batch = torch.randn(10, 2), torch.randint(3, (10,))
        >>> evidence = log_evidence(model, [batch], likelihood="categorical")
        >>> evidence.value < evidence.log_likelihood < 0
        True
    """
    objective = Objective(model, likelihood, temperature)
    sample = Sample(list(batches), Ranks(objective.device), n_data, seed)
    trainable = [name for name, p in parameters_of(model).items() if p.requires_grad]
    chosen = select(objective, subset, trainable, replace(sample, batches=sample.batches[:1]))
    by_layer = isinstance(prior_precision, Mapping) and "prior_precision" not in prior_precision
    names = [name for name in chosen if name in trainable]
    labels = group_labels(names, prior or ("layerwise" if by_layer else "scalar"))
    gaussian = Prior(labels, objective.device)
    with guarded(objective, names, sample.ranks) as weights:
        curvature = Curvature(objective, weights, sample)
        gaussian.assign(prior_precision, gaussian.groups(curvature.weights))
        return assess(curvature, gaussian, estimator, cross_validate)


def assess(
    curvature: Curvature,
    prior: Prior,
    estimator: LogDetEstimator | None,
    cross_validate: bool | None,
) -> Evidence:
    """A trained model's evidence.

    With no word on ``estimator`` or ``cross_validate``, it is cross-validated if it can be.
    """
    chosen = (estimator or Auto(precise=True)).resolve(curvature)
    value = stderr = None
    if cross_validate or (cross_validate is None and estimator is None):
        # A ValueError is a likelihood's answer to outputs that have left its domain.
        with nullcontext() if cross_validate else suppress(MarglikError, ValueError):
            chosen.require_memory(bytes_per_fold(curvature), "`cross_validate=False`")
            precision, _ = prior.at(curvature.weights)
            value, stderr = cross_validated(curvature, precision, chosen.max_memory)
    evidence = Estimate(curvature, prior, chosen).evidence
    return replace(evidence, cross_validated=value, cross_validated_stderr=stderr)


class Estimate:
    """The evidence, and the parts of it that an update needs.

    Attributes:
        log_det: The estimator's result, scaled to the whole data set.
        squared_norms: ``‖θ - mean‖²`` for each group.
        evidence: The summary for users.
    """

    def __init__(self, curvature: Curvature, prior: Prior, estimator: LogDetEstimator) -> None:
        self.curvature = curvature
        estimator = estimator.resolve(curvature)
        per_weight = prior.precision
        self.squares = {
            n: o.square().sum()
            for n, o in zip(curvature.weights, prior.offsets(curvature.weights), strict=True)
        }
        self.squared_norms = per_weight.per_group(self.squares)
        self.log_det, scaling = _log_det(curvature, per_weight, estimator)
        precision, effective = prior.precision.values, self.log_det.effective_parameters
        survey = curvature.survey
        value = (
            survey.log_likelihood - (precision @ self.squared_norms + self.log_det.value).item() / 2
        )
        groups = prior.groups(curvature.weights)
        slopes = (effective / precision - self.squared_norms) / 2
        gradient = {name: slopes[index] for name, index in groups.items()} | self.gradient()
        sums = torch.stack([slope.sum() for slope in gradient.values()])
        if not (math.isfinite(value) and sums.isfinite().all()):
            raise NonFiniteError("The evidence or its gradient is not finite.")
        counts = effective.tolist()
        self.evidence = Evidence(
            value=value,
            log_likelihood=survey.log_likelihood,
            log_det=self.log_det.value,
            effective_parameters=sum(counts),
            stderr=self.log_det.stderr,
            effective_parameters_stderr=self.log_det.effective_parameters_stderr,
            by_group={name: counts[index] for name, index in groups.items()},
            gradient=gradient,
            n_data=survey.n_data,
            n_examples=survey.n_examples,
            n_weights=curvature.n_weights,
            scaling=scaling,
            estimator=estimator.name,
            quantity=_quantity(curvature, estimator),
            products=self.log_det.products,
            converged=self.log_det.converged,
            negative_eigenvalues=self.log_det.negative_eigenvalues,
        )

    def gradient(self) -> dict[str, Tensor]:
        """The evidence's gradient in each declared hyperparameter that it depends on."""
        fit, cost = self.curvature.fit_gradient(), self.log_det.gradient
        return fit | {name: fit.get(name, 0) - slope / 2 for name, slope in cost.items()}


def _quantity(curvature: Curvature, estimator: LogDetEstimator) -> str:
    """``Exact``, ``SLQ`` and ``Chebyshev`` aim at one number. Each other estimator has its own."""
    aim = f"exact {estimator.curvature}" if estimator.sees_rank else estimator.name
    return f"{aim}, temperature {curvature.objective.temperature:g}"


def _log_det(
    curvature: Curvature, precision: Precision, estimator: LogDetEstimator
) -> tuple[LogDet, str | None]:
    noise = _lone_noise(curvature) if estimator.curvature != "empirical_fisher" else None
    if noise:
        curvature.hyperparameters = {}
    result, scaling = _scaled_up(curvature, precision, estimator)
    if noise:  # G is proportional to 1 / σ², which spares the pass for the gradient.
        std = curvature.objective.hyperparameters[noise].value.detach()
        result = replace(result, gradient={noise: -2 * result.effective_parameters.sum() / std})
    return result, scaling


def _lone_noise(curvature: Curvature) -> str | None:
    """The name of the only hyperparameter, if it is one noise level that all terms share."""
    objective = curvature.objective
    if len(objective.hyperparameters) != 1 or curvature.survey.inner:
        return None
    likelihoods = [term.likelihood for terms in curvature.survey.terms for term in terms]
    ((name, hyperparameter),) = objective.hyperparameters.items()
    shared = all(type(own) is Gaussian and own.noise is hyperparameter for own in likelihoods)
    return (
        name if all(curvature.ranks.gather(shared)) and hyperparameter.value.numel() == 1 else None
    )


def _scaled_up(
    curvature: Curvature, precision: Precision, estimator: LogDetEstimator
) -> tuple[LogDet, str | None]:
    """Let a sample stand for the data set.

    Scaling ``G`` is right once the sample has found every direction that matters, and too low
    before. Scaling the sample's own log determinant is right while each example adds new
    directions, and too high after.
    """
    result, survey = estimator.estimate(curvature, precision), curvature.survey
    if survey.n_examples >= survey.n_data:
        return result, None
    growth = survey.n_data / survey.n_examples
    observations = survey.n_observations / growth
    saturated = curvature.ranks.agree(result.effective_parameters.sum().item() > observations / 2)
    if not (estimator.sees_rank and saturated and growth > 1.1):
        return result, "curvature"
    own = estimator.estimate(curvature, replace(precision, values=precision.values * growth))
    return replace(own.times(growth), products=own.products + result.products), "log_det"
