"""The default: the most accurate estimator that the problem's size allows."""

from dataclasses import dataclass

from lightning_marglik.curvature import Curvature
from lightning_marglik.curvature.products import has_second_derivative
from lightning_marglik.estimators.base import LogDet, LogDetEstimator, Plan
from lightning_marglik.estimators.calibrated import Calibrated
from lightning_marglik.estimators.exact import Exact
from lightning_marglik.estimators.example_space import row_length
from lightning_marglik.estimators.kfac import KFAC
from lightning_marglik.estimators.occasional import OccasionalExact, OccasionalKFAC
from lightning_marglik.estimators.slq import SLQ
from lightning_marglik.priors import Precision

_EXACT_WORK = 5e9  # Multiplications: a fraction of a second on one core.
_SLIGHT_WORK = 1e7  # Less than the pass over the sample that every update makes.
_EXACT_OUTPUTS = 32
_SLQ_WEIGHTS = 5_000_000


@dataclass(kw_only=True)
class Auto(LogDetEstimator):
    """Picks an estimator from the sizes of the model and the data, never from the clock.

    1. :class:`Exact`, if that takes at most 5e9 multiplications and an example has at most 32
       outputs. If it is ``frugal``, and that work is not slight, at a few of a run's updates.
    2. If it is ``frugal``, :class:`KFAC` on the sampled Fisher, at a few of a run's updates.
    3. :class:`KFAC` corrected now and then by :class:`SLQ`, if the sample holds nearly all
       the data, there are at most 5 million weights, and no hyperparameter is inside the network.
    4. Otherwise :class:`KFAC` on the sampled Fisher, which is an upper estimate.

    Attributes:
        precise: For a single estimate rather than an update: allow ``Exact`` 40 times the work,
            and then take ``SLQ`` with its own defaults, whatever the size.
        frugal: For a run that needs only the decay. The tuner sets it.

    Example:
        >>> import math, torch
        >>> from lightning_marglik import log_evidence
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> batch = torch.tensor([[3.0, 0.0], [3.0, 1.0]]), torch.zeros(2)  # I + G = [19 3; 3 2]
        >>> found = log_evidence(model, [batch], likelihood="gaussian", estimator=Auto())
        >>> found.estimator, round(math.exp(found.log_det))
        ('Exact(ggn)', 29)
    """

    precise: bool = False
    frugal: bool = False

    curvatures = ("ggn",)

    def prepare(self, curvature: Curvature, growth: float = 1.0) -> Plan:
        return self._choice(curvature, growth).prepare(curvature, growth)

    def estimate(self, curvature: Curvature, precision: Precision) -> LogDet:
        return self._choice(curvature, 1.0).estimate(curvature, precision)

    def _choice(self, curvature: Curvature, growth: float) -> LogDetEstimator:
        survey = curvature.survey()
        memory = self.max_memory
        if _exact_is_cheap(curvature, growth, _EXACT_WORK * (40 if self.precise else 1)):
            is_occasional = self.frugal and not _exact_is_cheap(curvature, growth, _SLIGHT_WORK)
            return (OccasionalExact if is_occasional else Exact)(max_memory=memory)
        if self.frugal:
            return OccasionalKFAC(curvature="fisher", max_memory=memory)
        sees_all = 1.1 * growth * survey.n_examples >= survey.n_data
        is_small = curvature.n_weights <= _SLQ_WEIGHTS
        suits_slq = self.precise or (sees_all and is_small and not survey.inner)
        if not (suits_slq and has_second_derivative(curvature)):
            return KFAC(curvature="fisher", max_memory=memory)
        if self.precise:
            return SLQ(max_memory=memory)
        return Calibrated(curvature="fisher", max_memory=memory)


def _exact_is_cheap(curvature: Curvature, growth: float, work: float) -> bool:
    rows, examples = (growth * curvature.n_rows(kind) for kind in ("ggn", "fisher"))
    weights = curvature.n_weights
    if rows > _EXACT_OUTPUTS * examples or min(rows, weights) ** 2 * rows > work:
        return False
    return weights <= rows or rows * (rows + 100) * row_length(curvature) <= work
