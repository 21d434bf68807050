"""A precision for each input of a layer: automatic relevance determination (MacKay, 1994)."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_marglik.errors import SetupError
from lightning_marglik.laplace import Measurement
from lightning_marglik.priors import layer_of
from lightning_marglik.residuals import Fit
from lightning_marglik.tuning import policy
from lightning_marglik.tuning.fixed_points import toward
from lightning_marglik.tuning.state import Inputs, State


def with_new_ratios(
    state: State, measurement: Measurement, fit: Fit, saliency: Mapping[str, Tensor]
) -> State:
    """Move each input's precision toward MacKay's fixed point. With a ``saliency``, sweep too."""
    evidence, by_input, inputs = measurement.evidence, measurement.log_det.by_input, state.inputs
    if set(measurement.input_squares) - set(by_input):
        raise SetupError(
            f"{evidence.estimator} cannot give each input a precision. Use `Exact()`, `KFAC()`, "
            "`Diagonal()` or `SLQ()`."
        )
    total = max(evidence.effective_parameters, 1e-30)
    raised = sweep(saliency, by_input, total)
    ratios = dict(state.prior.precision.ratios)
    relevance, haste = dict(inputs.relevance), dict(inputs.haste)
    for name, squares in measurement.input_squares.items():
        counts, is_hidden = by_input[name].clamp(min=0), name in inputs.hidden
        target = (ratios_of_units if is_hidden else ratios_of_features)(counts, squares.to(counts))
        ratios[name] = (toward(ratios[name], target) + raised.get(name, 0)).clamp(
            1, policy.MOST_RATIO
        )
        relevance[name] = (counts / ratios[name]).flatten()
        haste[name] = haste_for(fit, evidence.n_weights / total if is_hidden else None)
    inputs = Inputs(inputs.hidden, relevance, haste, inputs.is_swept or bool(saliency))
    return replace(state, prior=state.prior.with_ratios(ratios), inputs=inputs)


def by_layer(saved: Mapping[str, Any]) -> dict[str, Tensor]:
    """The relevance in a tuner's ``saved`` state, as shares of each layer's or each matrix's."""
    if not (found := saved.get("run", {}).get("inputs", {}).get("relevance")):
        raise SetupError(
            'Relevance comes from a fit with `prior="inputwise"` or `"unitwise"`, once an '
            "update has found that the network has begun to fit. Frozen layers have none."
        )
    layers = [layer_of(name) for name in found]
    keys = [x if layers.count(x) == 1 else name for x, name in zip(layers, found, strict=True)]
    return {key: (v / v.sum()).float().cpu() for key, v in zip(keys, found.values(), strict=True)}


def ratios_of_features(counts: Tensor, squares: Tensor) -> Tensor:
    """MacKay's ``count / ‖w‖²`` for each input, over that of the inputs that carry the layer.

    A ReLU network can move scale from one layer to the next. If the inputs' precisions were free
    to rise together, their layer would shrink without end.
    """
    precisions, weights = counts / squares, counts * squares
    return precisions / (weights.xlogy(precisions).nansum() / weights.sum()).exp()


def ratios_of_units(counts: Tensor, squares: Tensor) -> Tensor:
    """The same over the middle unit's, so that nearly half are spared. A dead unit's is infinite.

    Units can stand in for each other, so against the strongest all but a few would be given up.
    """
    precisions = (counts / squares).where(counts > 0, torch.inf)
    middle = precisions.flatten().sort().values[int(policy.SPARED_UNITS * (precisions.numel() - 1))]
    return precisions / middle


def haste_for(fit: Fit, weights_per_count: float | None) -> float:
    """What an input's further decay is multiplied by, short of the whole prior.

    A short run would end long before an idle input's weights had come down to their optimum. But a
    classifier loses accuracy if its features' decay is fast. A hidden unit can be given up the
    sooner, the more weights the network has for each effective parameter.
    """
    if weights_per_count is not None:
        usual, most = policy.UNIT_HASTE
        return min(most, (weights_per_count / usual) ** 2)
    return policy.HASTE[fit.accuracy is None]


def to_sweep(state: State, fit: Fit) -> dict[str, Tensor]:
    """The first layers' ratios, once half the misfit is gone. Before, idle may mean unlearnt."""
    is_due = not state.inputs.is_swept and fit.misfit < policy.SWEEP_MISFIT
    ratios = state.prior.precision.ratios.items()
    first = set(state.covered) - set(state.inputs.hidden)
    return {name: each for name, each in ratios if is_due and name in first}


def sweep(
    saliency: Mapping[str, Tensor], counts: Mapping[str, Tensor], total: float
) -> dict[str, Tensor]:
    """What is added to the ratios of idle inputs, if these take most of the effective parameters.

    An idle input keeps its random first weights, which the network uses to memorise, and MacKay's
    step takes their size for a signal. From above, the step lets back in the inputs that help.
    Where few are idle, some of those are weak and real, and their random weights serve the fit.
    """
    idleness = {name: (1 - s / s.mean()).nan_to_num().clamp(min=0) for name, s in saliency.items()}
    share = sum(counts[name][x > 0].sum().item() for name, x in idleness.items()) / total
    least, most = policy.IDLE_SHARES
    strength = min(1.0, max(0.0, (share - least) / (most - least)))
    return {name: policy.SWEEP_RATIO * strength * x for name, x in idleness.items()}
