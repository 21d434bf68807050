"""The default: the most accurate estimator that the problem's size allows."""

from dataclasses import dataclass

from lightning_marglik.curvature import Curvature
from lightning_marglik.curvature.products import has_second_derivative
from lightning_marglik.estimators.base import LogDet, LogDetEstimator, Plan
from lightning_marglik.estimators.exact import Exact
from lightning_marglik.estimators.example_space import row_length
from lightning_marglik.estimators.kfac import KFAC
from lightning_marglik.estimators.slq import SLQ
from lightning_marglik.priors import Precision

# Multiplications, each about what the next estimator would cost for a problem of that size.
_EXACT_WORK = 5e8
_PRECISE_WORK = 2e10
_INNER_COST = 100  # The gradient in a value inside the network takes a second pass for each row.
_EXACT_OUTPUTS = 32


@dataclass(kw_only=True)
class Auto(LogDetEstimator):
    """Picks an estimator from the sizes of the model and the data, never from the clock.

    It takes :class:`Exact` if that is cheap and an example has at most 32 outputs. Otherwise it
    takes :class:`KFAC` on the sampled Fisher, which is an upper estimate.

    Attributes:
        precise: For a single estimate rather than an update: allow ``Exact`` 40 times the work,
            and then take :class:`SLQ` with its own defaults.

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

    curvatures = ("ggn",)

    def prepare(self, curvature: Curvature, growth: float = 1.0) -> Plan:
        return self._choice(curvature, growth).prepare(curvature, growth)

    def estimate(self, curvature: Curvature, precision: Precision) -> LogDet:
        return self._choice(curvature, 1.0).estimate(curvature, precision)

    def _choice(self, curvature: Curvature, growth: float) -> LogDetEstimator:
        if _exact_is_cheap(curvature, growth, _PRECISE_WORK if self.precise else _EXACT_WORK):
            return Exact(max_memory=self.max_memory)
        if self.precise and has_second_derivative(curvature):
            return SLQ(max_memory=self.max_memory)
        return KFAC(curvature="fisher", max_memory=self.max_memory)


def _exact_is_cheap(curvature: Curvature, growth: float, work: float) -> bool:
    rows, examples = (growth * curvature.n_rows(kind) for kind in ("ggn", "fisher"))
    weights = curvature.n_weights
    work /= _INNER_COST if curvature.survey().inner else 1
    if rows > _EXACT_OUTPUTS * examples or min(rows, weights) ** 2 * rows > work:
        return False
    return weights <= rows or rows * (rows + 100) * row_length(curvature) <= work
