"""The tuner's arguments, checked."""

from dataclasses import dataclass

from torch import nn

from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import Auto, LogDetEstimator
from lightning_marglik.estimators.probing import require_positive
from lightning_marglik.likelihoods import as_likelihood
from lightning_marglik.priors import PRIORS, Grouping, Patterns, unknown_prior


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See :class:`~lightning_marglik.MarginalLikelihoodTuner` for what each one means."""

    likelihood: str | nn.Module | None
    apply: str
    prior: Grouping
    prior_precision: float | dict[str, float] | None
    prior_mean: str
    estimator: LogDetEstimator
    subset: Patterns
    n_data: int | None
    burn_in: int | float | None
    every_n_epochs: int | None
    every_n_steps: int | None
    hyper_steps: int
    max_examples: int | None
    fixed_point: bool
    gradient_clip_val: float | None
    check_loss: bool
    temperature: float
    seed: int

    @property
    def is_fixed(self) -> bool:
        """Whether training's own weight decay is left alone."""
        return self.prior == "fixed"

    @property
    def chooses_estimator(self) -> bool:
        """Whether the estimator is the tuner's choice. One that the user chose is not corrected."""
        return isinstance(self.estimator, Auto)

    @property
    def reuses_estimates(self) -> bool:
        """Whether an update may skip the pass for the curvature, as by default it may."""
        return self.chooses_estimator and not (self.every_n_epochs or self.every_n_steps)

    @property
    def is_dosed(self) -> bool:
        """Whether training gets only the part of the prior that it lacks."""
        return self.apply == "missing" and not self.is_fixed

    def __post_init__(self) -> None:
        if self.likelihood is not None:
            as_likelihood(self.likelihood)
        if isinstance(self.prior, str) and self.prior not in PRIORS:
            raise unknown_prior(self.prior)
        if self.apply not in ("missing", "all"):
            raise SetupError(f'`apply` must be "missing" or "all", got {self.apply!r}.')
        if self.prior_mean not in ("zero", "initial"):
            raise SetupError(f'`prior_mean` must be "zero" or "initial", got {self.prior_mean!r}.')
        if self.prior_mean == "initial" and self.prior == "fixed":
            raise SetupError('`prior_mean="initial"` needs a tuned prior: "fixed" applies none.')
        if not isinstance(self.estimator, LogDetEstimator):
            raise SetupError(
                f"`estimator` must be an object such as KFAC(), got {self.estimator!r}."
            )
        if (self.burn_in or 0) < 0 or (isinstance(self.burn_in, float) and self.burn_in >= 1):
            raise SetupError(
                f"`burn_in` must be a fraction below 1 or a number of epochs, got {self.burn_in}."
            )
        if self.every_n_epochs and self.every_n_steps:
            raise SetupError("Give `every_n_epochs` or `every_n_steps`, not both.")
        counts = ("n_data", "every_n_epochs", "every_n_steps", "hyper_steps", "max_examples")
        sizes = (*counts, "gradient_clip_val", "temperature")
        require_positive(**{name: getattr(self, name) for name in sizes})
        if not isinstance(self.prior_precision, dict):
            require_positive(prior_precision=self.prior_precision)
