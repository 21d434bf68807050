"""Tune hyperparameters in one run, with no validation set, by the marginal likelihood."""

from lightning_marglik.callback import MarginalLikelihoodTuner
from lightning_marglik.evidence import Evidence, log_evidence
from lightning_marglik.hyperparameters import Hyperparameter
from lightning_marglik.objective import Term
from lightning_marglik.posterior import Posterior
from lightning_marglik.selection import Ranking, compare

__all__ = [
    "Evidence",
    "Hyperparameter",
    "MarginalLikelihoodTuner",
    "Posterior",
    "Ranking",
    "Term",
    "compare",
    "log_evidence",
]
