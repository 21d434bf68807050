"""Regression with heavier tails than a Gaussian's.

Their Hessians are zero or negative in the tails, so the curvature is the Fisher information.
"""

import math
from abc import abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_marglik.devices import widest_float
from lightning_marglik.errors import SetupError
from lightning_marglik.hyperparameters import (
    Hyperparameter,
    Setting,
    current,
    on_cpu,
    positive_setting,
)
from lightning_marglik.likelihoods.base import (
    Likelihood,
    LinearMap,
    for_each_output,
    has_large_mean,
    paired,
)


class AroundTheOutput(Likelihood):
    """Noise of some ``scale`` that is added to the output.

    Args:
        scale: One value, or a shape that broadcasts to one example's output. Numbers stay fixed,
            and a ``Hyperparameter`` is tuned. The default is one tuned value, which starts at the
            spread of the first batch's targets.
    """

    def __init__(self, scale: Setting | None = None) -> None:
        super().__init__()
        self._has_default_scale = scale is None
        self.scale = positive_setting(scale, 1.0, "`scale`")

    @abstractmethod
    def misfit(self, output: Tensor, target: Tensor) -> Tensor:
        """Each observation's loss, which a perfect fit makes zero."""

    @abstractmethod
    def log_width(self, scale: Tensor) -> Tensor:
        """The logarithm of ``∫ exp(-misfit) dy``."""

    @abstractmethod
    def information(self, scale: Tensor) -> Tensor:
        """The Fisher information in the output."""

    def start_from(self, target: Tensor) -> None:
        target = target.double()
        spread = (target - target.median()).abs().mean()
        if self._has_default_scale and isinstance(self.scale, Hyperparameter) and spread > 0:
            self.scale.value.fill_(self._scale_at(spread.item()))

    def errors(self, output: Tensor, target: Tensor) -> Tensor:
        return paired(output, target) - output

    def is_far_from_zero(self, target: Tensor) -> bool:
        return has_large_mean(target)

    def log_prob(self, output: Tensor, target: Tensor) -> Tensor:
        return -self.misfit(output, target) - self.log_width(self._scale_for(output))

    def hessian_root(self, output: Tensor, target: Tensor) -> LinearMap:
        return self.information(self._scale_for(output)).sqrt().mul

    def common_factor(self, like: Tensor) -> Tensor | None:
        if type(self).hessian_root is not AroundTheOutput.hessian_root:
            return None
        information = self.information(current(self.scale, like))
        return information.reshape(()) if information.numel() == 1 else None

    def _scale_at(self, spread: float) -> float:
        return spread

    def _scale_for(self, output: Tensor) -> Tensor:
        return for_each_output("scale", current(self.scale, output), output)


class Laplace(AroundTheOutput):
    """``p ∝ exp(-|y - output| / scale)``. A ``training_step`` may use ``F.l1_loss``.

    Example:
        >>> Laplace(scale=0.5)(torch.zeros(2), torch.tensor([1.0, -3.0]))
        tensor(4.)
    """

    def misfit(self, output: Tensor, target: Tensor) -> Tensor:
        return (paired(output, target) - output).abs() / self._scale_for(output)

    def log_width(self, scale: Tensor) -> Tensor:
        return (2 * scale).log()

    def information(self, scale: Tensor) -> Tensor:
        return scale**-2

    def usual_loss(self, output: Tensor, target: Tensor) -> Tensor:
        return F.l1_loss(output, paired(output, target))

    def usual_scale(self) -> float:
        return 1 / on_cpu(self.scale).reciprocal().mean().item()


class Huber(AroundTheOutput):
    """``p ∝ exp(-huber(y - output) / scale²)``: Gaussian up to ``delta``, and Laplace beyond.

    A ``training_step`` may use ``F.huber_loss`` with that ``delta``, or ``F.smooth_l1_loss`` with
    that ``beta``.

    Example:
        >>> Huber(1.0, delta=2.0).misfit(torch.zeros(2), torch.tensor([1.0, 5.0]))
        tensor([0.5000, 8.0000])
    """

    def __init__(self, scale: Setting | None = None, *, delta: float = 1.0) -> None:
        super().__init__(scale)
        if not delta > 0:
            raise SetupError(f'`delta` must be above 0, got {delta}. Its limit is "laplace".')
        self.delta = delta

    def misfit(self, output: Tensor, target: Tensor) -> Tensor:
        loss = F.huber_loss(output, paired(output, target), reduction="none", delta=self.delta)
        return loss / self._scale_for(output) ** 2

    def log_width(self, scale: Tensor) -> Tensor:
        return torch.add(*self._masses(scale)).log()

    def information(self, scale: Tensor) -> Tensor:
        core, tails = self._masses(scale)
        return core / (core + tails) / scale**2

    def variance(self, scale: Tensor) -> Tensor:
        """Of the noise."""
        core, tails = self._masses(scale)
        return scale**2 * (core + 2 * tails * (1 + (scale / self.delta) ** 2)) / (core + tails)

    def usual_loss(self, output: Tensor, target: Tensor) -> Tensor:
        return F.huber_loss(output, paired(output, target), delta=self.delta)

    def usual_scale(self) -> float:
        return 1 / on_cpu(self.scale).pow(-2).mean().item()

    def _scale_at(self, spread: float) -> float:
        return math.sqrt(spread * min(spread, self.delta))

    def _masses(self, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The integrals of ``exp(-misfit)`` within ``delta``, and beyond."""
        edge = self.delta / scale
        core = scale * math.sqrt(2 * math.pi) * torch.erf(edge / math.sqrt(2))
        return core, 2 * scale / edge * torch.exp(-(edge**2) / 2)


class StudentT(AroundTheOutput):
    """Student's t, which all but ignores gross outliers. ``training_step`` must call it.

    Args:
        scale: As for :class:`Laplace`.
        df: The degrees of freedom. The default is tuned, from 4.

    Example:
        >>> StudentT(1.0, df=1.0)(torch.zeros(1), torch.zeros(1)).exp()  # Cauchy's peak is 1 / π.
        tensor(3.1416)
    """

    def __init__(self, scale: Setting | None = None, df: Setting | None = None) -> None:
        super().__init__(scale)
        self.df = positive_setting(df, 4.0, "`df`")

    def misfit(self, output: Tensor, target: Tensor) -> Tensor:
        df = current(self.df, output)
        squares = ((paired(output, target) - output) / self._scale_for(output)).square()
        return (df + 1) / 2 * torch.log1p(squares / df)

    def log_width(self, scale: Tensor) -> Tensor:
        df = current(self.df, scale).to(widest_float(scale.device))  # The gammas nearly cancel.
        unit = (math.pi * df).log() / 2 + torch.lgamma(df / 2) - torch.lgamma((df + 1) / 2)
        return scale.log() + unit.to(scale)

    def information(self, scale: Tensor) -> Tensor:
        df = current(self.df, scale)
        return (df + 1) / (df + 3) / scale**2
