"""The Laplace approximation to the log marginal likelihood."""

import math
from dataclasses import dataclass, field

from torch import Tensor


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
        is_upper_estimate: Whether the estimator is one whose ``log_det`` errs high, often by a
            factor of two, so that ``value`` errs low.
        fallbacks: The weights that K-FAC could not factor or keep whole, and what each got.
        cross_validated: An estimate of the log likelihood of ``n_data`` new examples, by which
            ``compare`` ranks. ``None`` if it was not asked for, or cannot be had.
        cross_validated_stderr: Its standard error.
        cross_validation_failure: Why it cannot be had, and the way out.
        target_spread: With that score, the standard deviation of a regression's targets.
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
    is_upper_estimate: bool = False
    fallbacks: dict[str, str] = field(default_factory=dict)
    cross_validated: float | None = None
    cross_validated_stderr: float | None = None
    cross_validation_failure: str | None = None
    target_spread: float | None = None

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
