"""From an estimate to new hyperparameters."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_marglik.errors import NonFiniteError, SetupError
from lightning_marglik.evidence import Estimate
from lightning_marglik.hyperparameters import Hyperparameter
from lightning_marglik.likelihoods import Gaussian
from lightning_marglik.objective import Objective
from lightning_marglik.priors import Prior

_PRIOR = "prior_precision"
_MAX_FACTOR = 10.0  # The most that one update multiplies or divides a positive value by.
_PRECISIONS = (1e-8, 1e12)
_DAMPING = 0.8  # A full step would swing for ever where the effective parameters go as 1 / λ.


class Updater:
    """Moves the prior and the noise to their fixed points, and the rest by a hyper-optimizer.

    The optimizer climbs the exact log likelihood minus a log determinant that is linear in the
    leaves, so one curvature pass pays for all its steps. Its optimum in a precision or a noise
    level is that same fixed point.

    Args:
        objective: Holds the declared hyperparameters.
        prior: Holds the precisions.
        fixed_point: ``False`` hands the prior and the noise to the optimizer too.
        steps: The optimizer's steps in one update.
        clip: The largest norm of the gradient of the evidence per example.
        configure: Makes the optimizer, and maybe a scheduler, from the leaves.
    """

    def __init__(
        self,
        objective: Objective,
        prior: Prior,
        *,
        fixed_point: bool,
        steps: int,
        clip: float | None,
        configure: Callable[[list[Tensor]], Any] | None,
    ) -> None:
        self._prior, self._steps, self._clip = prior, steps, clip
        self._declared = objective.hyperparameters
        self._noises = _noises(objective) if fixed_point else []
        self._stepped = {n: h for n, h in self._declared.items() if n not in self._noises}
        if not fixed_point:
            self._stepped[_PRIOR] = Hyperparameter(prior.precision.values, positive=True)
        self._leaves = {
            name: h.to_leaf(h.value).clone().requires_grad_() for name, h in self._stepped.items()
        }
        self.optimizer, self.scheduler = None, None
        if self._leaves:
            made = (
                configure(list(self._leaves.values())) if configure else self._default_optimizer()
            )
            self.optimizer, self.scheduler = _optimizer_and_scheduler(made)

    def __call__(self, estimate: Estimate, lean: float) -> dict[str, Tensor]:
        """Return the new declared values, and the precisions as ``"prior_precision"``.

        The precisions' fixed point is multiplied by ``lean``. Call it inside ``guarded``. If it
        raises, the optimizer is as it was.
        """
        if missing := [name for name in self._declared if name not in estimate.evidence.gradient]:
            raise SetupError(
                f"The evidence does not depend on the hyperparameters {missing}. Use each as a "
                "tensor (`self.q()`, not `float(self.q)`) in the likelihood or the network, or "
                "make it a plain number."
            )
        precision = self._prior.precision.values
        target = lean * estimate.log_det.effective_parameters / estimate.squared_norms
        values = {_PRIOR: _toward(precision, target)} | self._noise_levels(estimate)
        if self.optimizer is not None:
            before = copy.deepcopy(self.optimizer.state_dict())
            try:
                values |= self._optimize(self.optimizer, estimate)
            except Exception:
                self.optimizer.load_state_dict(before)
                raise
        if isinstance(self.scheduler, ReduceLROnPlateau):
            evidence = estimate.evidence.value / estimate.evidence.n_data
            self.scheduler.step(evidence if self.scheduler.mode == "max" else -evidence)
        elif self.scheduler is not None:
            self.scheduler.step()
        return values | {_PRIOR: values[_PRIOR].clamp(*_PRECISIONS)}

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's and the scheduler's state."""
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` gave."""
        for name, part in self._parts().items():
            if name in state:
                part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Optimizer | LRScheduler]:
        parts = {"optimizer": self.optimizer, "scheduler": self.scheduler}
        return {name: part for name, part in parts.items() if part is not None}

    def _default_optimizer(self) -> Optimizer:
        return torch.optim.Adam(
            {"params": [self._leaves[name]], "lr": _reach(h) / 50}
            for name, h in self._stepped.items()
        )

    def _noise_levels(self, estimate: Estimate) -> dict[str, Tensor]:
        """MacKay's ``σ² = RSS / (n - d)``, for each element of each noise.

        The log likelihood's slope in ``log σ`` is ``RSS / σ² - n``. Two values of it give both
        numbers, whatever the terms, their weights and the noise's shape.
        """
        levels = {}
        for name in self._noises:
            hyperparameter = self._declared[name]
            std = hyperparameter.value.clone()
            slopes = []
            for trial in (2 * std, std):
                hyperparameter.value.copy_(trial)
                slopes.append(estimate.curvature.fit_gradient()[name] * trial)
            residual = (slopes[1] - slopes[0]) * 4 / 3
            count = residual - slopes[1]
            spare = (count + estimate.log_det.gradient[name] * std / 2).clamp(min=count / 100)
            # Bounding the variance as λ is bounded keeps the decay, σ²λ, from running away.
            variance = _toward(std**2, std**2 * residual.clamp(min=0) / spare)
            levels[name] = variance.sqrt().clamp(*hyperparameter.bounds)
        return levels

    def _optimize(self, optimizer: Optimizer, estimate: Estimate) -> dict[str, Tensor]:
        if _PRIOR in self._stepped:
            self._stepped[_PRIOR].value = self._prior.precision.values.clone()
        starts = {name: h.value.clone() for name, h in self._stepped.items()}
        limits = {name: _limits(h) for name, h in self._stepped.items()}
        for name, h in self._stepped.items():
            self._leaves[name].copy_(h.to_leaf(h.value))
        for _ in range(self._steps):
            for name, slope in self._slopes(estimate, starts).items():
                self._leaves[name].grad = -slope / estimate.evidence.n_data
            if self._clip is not None:
                torch.nn.utils.clip_grad_norm_(self._leaves.values(), self._clip)
            optimizer.step()
            for name, h in self._stepped.items():
                h.value.copy_(h.from_leaf(self._leaves[name].clamp_(*limits[name])))
        values = {name: h.value.clone() for name, h in self._stepped.items()}
        if not all(value.isfinite().all() for value in values.values()):
            raise NonFiniteError("The hyper-optimizer reached a value that is not finite.")
        return values

    def _slopes(self, estimate: Estimate, starts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The gradient in each leaf. The log determinant's part stays as it was at the start."""
        fit = estimate.curvature.fit_gradient() | {_PRIOR: -estimate.squared_norms / 2}
        prior_cost = -estimate.log_det.effective_parameters / self._prior.precision.values
        cost = estimate.log_det.gradient | {_PRIOR: prior_cost}
        slopes = {}
        for name, h in self._stepped.items():
            now, then = (h.value, starts[name]) if h.positive else (1, 1)
            zero = torch.zeros_like(h.value)
            slopes[name] = fit.get(name, zero) * now - cost.get(name, zero) * then / 2
        return slopes


def _noises(objective: Objective) -> list[str]:
    likelihoods = [*objective.model.modules(), objective.likelihood]
    noises = [own.noise for own in likelihoods if isinstance(own, Gaussian)]
    return [name for name, h in objective.hyperparameters.items() if any(h is n for n in noises)]


def _toward(value: Tensor, target: Tensor) -> Tensor:
    """Most of the way to ``target``, on a log scale. A target of 0 / 0 moves nothing."""
    factor = (target / value).nan_to_num(nan=1.0).clamp(min=0) ** _DAMPING
    return value * factor.clamp(1 / _MAX_FACTOR, _MAX_FACTOR)


def _reach(hyperparameter: Hyperparameter) -> float:
    """How far one update may move a leaf."""
    low, high = hyperparameter.bounds
    if hyperparameter.positive:
        return math.log(_MAX_FACTOR)
    width = (
        high - low if math.isfinite(high - low) else max(1, hyperparameter.value.abs().max().item())
    )
    return width / 4


def _limits(hyperparameter: Hyperparameter) -> tuple[Tensor, Tensor]:
    leaf, reach = hyperparameter.to_leaf(hyperparameter.value), _reach(hyperparameter)
    low, high = hyperparameter.bounds
    return (leaf - reach).clamp(min=low), (leaf + reach).clamp(max=high)


def _optimizer_and_scheduler(made: Any) -> tuple[Optimizer, LRScheduler | None]:
    """Accept the forms that ``configure_optimizers`` may return, for one optimizer."""

    def flatten(item: Any) -> list[Any]:
        children = item.values() if isinstance(item, Mapping) else item
        nested = isinstance(item, Mapping | list | tuple)
        return [leaf for child in children for leaf in flatten(child)] if nested else [item]

    optimizers = [item for item in flatten(made) if isinstance(item, Optimizer)]
    schedulers = [item for item in flatten(made) if isinstance(item, LRScheduler)]
    if len(optimizers) != 1 or len(schedulers) > 1:
        raise SetupError(
            "`configure_hyper_optimizer` must return one optimizer, or an optimizer and a "
            f"scheduler, got {made!r}."
        )
    return optimizers[0], schedulers[0] if schedulers else None
