"""An estimate of the log likelihood of new data, by which trained models are ranked."""

from lightning_marglik.cross_validation.forgetting import Origin
from lightning_marglik.cross_validation.refit import cross_validated

__all__ = ["Origin", "cross_validated"]
