"""Ways to estimate the log determinant in the evidence."""

from lightning_marglik.estimators.auto import Auto
from lightning_marglik.estimators.backpack import BackPACK
from lightning_marglik.estimators.base import AdditiveEstimator, LogDet, LogDetEstimator, Plan
from lightning_marglik.estimators.chebyshev import Chebyshev
from lightning_marglik.estimators.diagonal import Diagonal
from lightning_marglik.estimators.exact import Exact
from lightning_marglik.estimators.kfac import KFAC
from lightning_marglik.estimators.slq import SLQ

__all__ = [
    "KFAC",
    "SLQ",
    "AdditiveEstimator",
    "Auto",
    "BackPACK",
    "Chebyshev",
    "Diagonal",
    "Exact",
    "LogDet",
    "LogDetEstimator",
    "Plan",
]
