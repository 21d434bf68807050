"""Tune hyperparameters in one run, with no validation set, by the marginal likelihood."""

from lightning_marglik.assessment import Assessment, assess
from lightning_marglik.callback import MarginalLikelihoodTuner
from lightning_marglik.evidence import Evidence
from lightning_marglik.hyperparameters import Hyperparameter
from lightning_marglik.posterior import Posterior
from lightning_marglik.selection import Ranking, compare
from lightning_marglik.term import Term
from lightning_marglik.trained import log_evidence
from lightning_marglik.tuning.report import Report

__version__ = "0.2.0"
__all__ = [
    "Assessment",
    "Evidence",
    "Hyperparameter",
    "MarginalLikelihoodTuner",
    "Posterior",
    "Ranking",
    "Report",
    "Term",
    "assess",
    "compare",
    "log_evidence",
]
