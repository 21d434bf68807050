"""The log determinant itself, in whichever space is smaller."""

import math

from lightning_marglik.curvature import Curvature
from lightning_marglik.estimators.base import (
    LogDet,
    LogDetEstimator,
    Plan,
)
from lightning_marglik.estimators.checks import require_right_gradients
from lightning_marglik.estimators.example_space import in_example_space, row_length
from lightning_marglik.estimators.hessian import Hessian
from lightning_marglik.estimators.weight_space import WeightSpace
from lightning_marglik.priors import Precision

_ALTERNATIVES = '`SLQ()`, `KFAC()`, `subset="last_layer"` or fewer `max_examples`'


class Exact(LogDetEstimator):
    """A Cholesky factorisation, in float64, with no approximation beyond the ``curvature``.

    With ``G = Mᵀ M``, ``det(I + Λ^-1/2 G Λ^-1/2) = det(I + M Λ⁻¹ Mᵀ)``. The first matrix has a
    row for each weight, and the second one for each example and output. Time is cubic, and
    memory quadratic, in the smaller of the two.

    For small networks it also takes ``curvature="hessian"``. The result then counts the Hessian's
    negative eigenvalues, and holds the logarithm of the determinant's absolute value.

    Example:
        >>> import math, torch
        >>> from lightning_marglik import log_evidence
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> batch = torch.tensor([[3.0, 0.0], [3.0, 1.0]]), torch.zeros(2)  # I + G = [19 3; 3 2]
        >>> found = log_evidence(model, [batch], likelihood="gaussian", estimator=Exact())
        >>> round(math.exp(found.log_det))  # 19 × 2 - 3 × 3
        29
    """

    curvatures = (*LogDetEstimator.curvatures, "hessian")
    sees_rank = True

    def prepare(self, curvature: Curvature, growth: float = 1.0) -> Plan:
        self.in_weight_space(curvature, growth)
        require_right_gradients(curvature)
        return Plan(self)

    def estimate(self, curvature: Curvature, precision: Precision) -> LogDet:
        if self.in_weight_space(curvature):
            if self.curvature == "hessian":
                return Hessian(curvature="fisher", weights=curvature.weights).estimate(
                    curvature, precision
                )
            return WeightSpace(curvature=self.curvature, weights=curvature.weights).estimate(
                curvature, precision
            )
        return in_example_space(curvature, precision, self.curvature)

    def in_weight_space(self, curvature: Curvature, growth: float = 1.0) -> bool:
        """Whether there are fewer weights than rows. Refuses if the smaller space is too large."""
        rows = growth * curvature.n_rows(self.curvature)
        rows = math.inf if self.curvature == "hessian" else rows
        side = min(curvature.n_weights, rows)
        stored = 0 if side < rows else rows * row_length(curvature)
        self.require_memory(8 * (5 * side**2 + 2 * stored), _ALTERNATIVES)
        return curvature.n_weights <= rows
