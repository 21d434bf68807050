"""From batches to the curvature that estimators consume."""

from lightning_marglik.curvature.columns import Column
from lightning_marglik.curvature.linearization import Linearization, Root
from lightning_marglik.curvature.passes import Sample
from lightning_marglik.curvature.sample import Curvature

__all__ = ["Column", "Curvature", "Linearization", "Root", "Sample"]
