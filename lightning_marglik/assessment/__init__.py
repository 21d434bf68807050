"""What a validation set would say about a trained model, from its training data alone."""

from lightning_marglik.assessment.making import assess, assessed
from lightning_marglik.assessment.result import Assessment

__all__ = ["Assessment", "assess", "assessed"]
