"""MacKay's fixed points for the precision and the noise, and the counts that they rest on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_marglik.estimators import LogDet
from lightning_marglik.estimators.base import count_ratio
from lightning_marglik.laplace import Measurement
from lightning_marglik.tuning import policy
from lightning_marglik.tuning.state import State


def toward(value: Tensor, target: Tensor) -> Tensor:
    """Most of the way to a fixed point, on a log scale. A target of 0 / 0 moves nothing."""
    factor = (target / value).nan_to_num(nan=1.0).clamp(min=0) ** policy.DAMPING
    return value * factor.clamp(1 / policy.MOST_FACTOR, policy.MOST_FACTOR)


def next_noise(measurement: Measurement, name: str, log_det: LogDet) -> Tensor:
    """A step toward ``σ² = RSS / (n - d)``, for each element of a noise.

    The log likelihood's slope in ``log σ`` is ``RSS / σ² - n``. Two values of it give both
    numbers, whatever the terms, their weights and the noise's shape.
    """
    std = measurement.values[name]
    here, at_twice = (measurement.fit_gradient({name: s})[name] * s for s in (std, 2 * std))
    misfit = (here - at_twice) * 4 / 3
    count = misfit - here
    freedom = (count + log_det.gradient[name] * std / 2).clamp(min=count / 100)
    # Bounding the variance as λ is bounded keeps the decay, σ²λ, from running away.
    return toward(std**2, std**2 * misfit.clamp(min=0) / freedom).sqrt()


def anchored(
    measurement: Measurement, state: State, weights: Mapping[str, Tensor]
) -> tuple[LogDet, Tensor]:
    """The log determinant and each group's ``‖θ - mean‖²``, with anchored layers at first size.

    Decay shrinks a layer that feeds a normalisation at no cost to the fit. The evidence would read
    that as a wish for more decay, without end (Antorán et al., 2022). So it is judged at the scale
    that it began with, which describes the same function.

    Inputs' ratios are left out. A dead unit has a huge one, and weights that no decay reaches.
    """
    log_det, squares, prior = measurement.log_det, measurement.squares, state.prior
    factors = {} if prior.mean else _to_first_size(state.anchors, squares)

    def per_group(values: dict[str, Any], factors: dict[str, float]) -> Tensor:
        return prior.precision.per_group({n: v * factors.get(n, 1) for n, v in values.items()})

    if not factors:
        return log_det, per_group(squares, {})
    sizes = {name: square.new_tensor(weights[name].numel()) for name, square in squares.items()}
    # Multiplying a layer's squares is the same as multiplying its precision.
    total = log_det.count
    kept = {name: count_ratio(factor, total, log_det.value) for name, factor in factors.items()}
    shares = per_group(sizes, kept) / per_group(sizes, {}).clamp(min=1)
    counts = log_det.effective_parameters * shares
    return replace(log_det, effective_parameters=counts), per_group(squares, factors)


def _to_first_size(
    anchors: Sequence[Mapping[str, float]], squares: Mapping[str, Tensor]
) -> dict[str, float]:
    """What each anchored weight's square is multiplied by, to give its layer its first norm."""
    now = dict(zip(squares, torch.stack([*squares.values()]).tolist(), strict=True))
    factors: dict[str, float] = {}
    for layer in anchors:
        names = [name for name in layer if name in now]
        norm = max(sum(now[name] for name in names), 1e-30)
        factors |= dict.fromkeys(names, max(sum(layer[name] for name in names), 1e-30) / norm)
    return factors
