"""The state in which a fit begins."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_marglik.curvature import Sample
from lightning_marglik.curvature.survey import Survey
from lightning_marglik.errors import SetupError
from lightning_marglik.laplace import Laplace
from lightning_marglik.priors import Prior, group_labels
from lightning_marglik.tuning.optimizers import coupled_decay
from lightning_marglik.tuning.settings import Settings
from lightning_marglik.tuning.state import Dose, LossScale, State


def first_state(
    settings: Settings,
    laplace: Laplace,
    first: Sample,
    survey: Survey,
    optimizers: Sequence[Optimizer],
) -> State:
    """For a new fit, from the ``survey`` of its ``first`` batch. Every precision is 1."""
    objective = laplace.objective
    weights = {name: objective.parameters[name].detach() for name in laplace.subset}
    if objective.likelihood and objective.hyperparameters:
        targets = first.ranks.gather(survey.terms[0][0].target.flatten().cpu())
        objective.likelihood.start_from(torch.cat(targets))

    if settings.is_fixed:  # One group for each weight decay that the optimizers use.
        decay = coupled_decay(optimizers)
        labels = {name: f"decay_{decay.get(objective.parameters[name], 0):g}" for name in weights}
        labels = labels if len(set(labels.values())) > 1 else group_labels(weights, "scalar")
    else:
        labels = group_labels(weights, settings.prior)
    prior = Prior.over(labels, objective.device)

    anchors = []
    if settings.prior_mean == "initial":
        prior = replace(prior, mean={name: weight.clone() for name, weight in weights.items()})
    if not settings.is_fixed:
        anchors = [
            {name: weights[name].float().square().sum().item() for name in layer}
            for layer in laplace.scale_free_layers(first)
        ]
    return State(
        prior=prior,
        values={name: h.value.clone() for name, h in objective.hyperparameters.items()},
        dose=Dose(is_whole=settings.prior_precision is not None),
        covered=survey.used,
        anchors=[layer for layer in anchors if sum(layer.values()) > 0],
        n_data=survey.n_data,
        n_observations=survey.n_observations,
        loss=LossScale(called=[False] * len(survey.scales)),
        estimator_memory={},
        hyper_optimizer={},
    )


def resumed_state(settings: Settings, laplace: Laplace, saved: dict[str, Any]) -> State:
    """From a checkpoint, which must have the prior that ``settings`` describe."""
    objective = laplace.objective
    state = State.loaded(saved, objective.device)
    prior = state.prior
    is_same = bool(prior.mean) == (settings.prior_mean == "initial")
    if settings.is_fixed:  # Its groups follow the optimizers, which may have gained some since.
        is_same &= list(prior.precision.group_of) == laplace.subset
    else:
        expected = Prior.over(group_labels(laplace.subset, settings.prior), objective.device)
        is_same &= expected.names == prior.names
        is_same &= expected.precision.group_of == prior.precision.group_of
    if not is_same:
        raise SetupError(
            f"The checkpoint's prior, with the groups {prior.names}, is not this tuner's. Resume "
            "with the same `prior`, `prior_mean` and `subset`, or load the weights alone with "
            "`load_from_checkpoint`."
        )
    mean = {name: value.to(objective.parameters[name]) for name, value in prior.mean.items()}
    values = {n: state.values.get(n, h.value).clone() for n, h in objective.hyperparameters.items()}
    is_tuned = bool(saved["history"]) and not settings.is_fixed
    return replace(state, prior=replace(prior, mean=mean), values=values, is_tuned=is_tuned)
