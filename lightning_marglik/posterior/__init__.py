"""Predictions with error bars, from the curvature that the evidence uses."""

from lightning_marglik.posterior.outputs import Outputs
from lightning_marglik.posterior.predictive import Posterior

__all__ = ["Outputs", "Posterior"]
