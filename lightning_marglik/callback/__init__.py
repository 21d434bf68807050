"""The only part of the package that knows Lightning."""

from lightning_marglik.callback import namespaces  # noqa: F401 (before anything imports Lightning)
from lightning_marglik.callback.tuner import MarginalLikelihoodTuner

__all__ = ["MarginalLikelihoodTuner"]
