"""The state in which a fit begins."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_marglik.curvature import Sample
from lightning_marglik.curvature.survey import Survey
from lightning_marglik.errors import SetupError
from lightning_marglik.hyperparameters import declared
from lightning_marglik.laplace import Laplace
from lightning_marglik.likelihoods import Gaussian
from lightning_marglik.likelihoods.robust import AroundTheOutput
from lightning_marglik.priors import BY_INPUT, Prior, group_labels, looks_trained
from lightning_marglik.term import Term
from lightning_marglik.tuning.optimizers import coupled_decay
from lightning_marglik.tuning.settings import Settings
from lightning_marglik.tuning.state import Dose, Inputs, LossScale, State

_MOST_INITIAL = 2**28


def first_state(
    settings: Settings,
    laplace: Laplace,
    first: Sample,
    survey: Survey,
    optimizers: Sequence[Optimizer],
    offsets: list[str],
) -> State:
    """For a new fit, from the ``survey`` of its ``first`` batch."""
    objective = laplace.objective
    weights = {name: objective.parameters[name].detach() for name in laplace.subset}
    if settings.is_fixed:  # One group for each weight decay that the optimizers use.
        decay = coupled_decay(optimizers)
        labels = {name: f"decay_{decay.get(objective.parameters[name], 0):g}" for name in weights}
        labels = labels if len(set(labels.values())) > 1 else group_labels(weights, "scalar")
    else:
        labels = group_labels(weights, settings.prior)
    depth = sum(weights[name].ndim > 1 for name in survey.used)
    precision = first.ranks.agree(_first_precision(survey.terms[0][0], depth))
    prior = Prior.over(labels, objective.device).at(precision, weights)

    if settings.prior_mean == "initial":
        prior = replace(prior, mean={name: weight.clone() for name, weight in weights.items()})
    shapes = laplace.input_shapes(first) if settings.prior in BY_INPUT else {}
    shapes = {n: s for n, s in shapes.items() if settings.prior == "unitwise" or not s.is_hidden}
    if settings.prior in BY_INPUT and not shapes:
        raise SetupError(
            f'`prior="{settings.prior}"` needs a dense layer or an ungrouped convolution with '
            "several inputs or channels, and the subset has none in that place. Use another prior."
        )
    prior = prior.with_ratios({name: torch.ones(each.shape) for name, each in shapes.items()})
    layers = [] if settings.is_fixed else laplace.scale_free_layers(first)
    anchors = [{n: weights[n].float().square().sum().item() for n in layer} for layer in layers]
    pretrained = [name for name in objective.floating if looks_trained(objective.parameters[name])]
    return State(
        prior=prior,
        values={name: h.value.clone() for name, h in objective.hyperparameters.items()},
        dose=Dose(is_whole=settings.prior_precision is not None),
        covered=survey.used,
        anchors=[layer for layer in anchors if sum(layer.values()) > 0],
        n_data=survey.n_data,
        n_observations=survey.n_observations,
        loss=LossScale(called=[], is_read=bool(objective.reader)),
        offsets=offsets,
        pretrained=pretrained,
        initial=_initial(objective.parameters, pretrained, prior.mean),
        inputs=Inputs([name for name, each in shapes.items() if each.is_hidden]),
    )


def _initial(
    weights: Mapping[str, torch.Tensor], pretrained: list[str], mean: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Copies of the trainable weights, if most of the network is pretrained and they are few."""
    trainable = {name: weight for name, weight in weights.items() if weight.requires_grad}
    known, total, size = (
        sum(weights[name].numel() for name in names) for names in (pretrained, weights, trainable)
    )
    if 2 * known <= total or size > _MOST_INITIAL:
        return {}
    return {  # A checkpoint holds a tensor once, however often it occurs.
        name: mean[name] if name in mean else weight.detach().to("cpu", copy=True)
        for name, weight in trainable.items()
    }


def _first_precision(term: Term, depth: int) -> float:
    """1, unless a regression's targets have units that its layers must make up between them."""
    spread = term.target.cpu().double().std(correction=0).item() if term.target.numel() else 0
    if not (isinstance(term.likelihood, Gaussian | AroundTheOutput) and spread > 0):
        return 1.0
    return 10.0 ** int(-2 * math.log10(spread) / max(depth, 1))


def resumed_state(settings: Settings, laplace: Laplace, saved: dict[str, Any]) -> State:
    """From a checkpoint, which must have the prior that ``settings`` describe."""
    objective = laplace.objective
    state = State.loaded(saved, objective.device)
    prior = state.prior
    is_same = bool(prior.mean) == (settings.prior_mean == "initial")
    is_same &= bool(prior.precision.ratios) == (settings.prior in BY_INPUT)
    is_same &= settings.prior == "unitwise" or not state.inputs.hidden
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
    # The step at hand may have other terms than the last update had. The next one follows them.
    held = declared(objective.model) if objective.reader else objective.hyperparameters
    values = {name: state.values.get(name, h.value) for name, h in held.items()}
    values = {
        n: x.clone() for n, x in (values | state.values if objective.reader else values).items()
    }
    is_tuned = bool(saved["history"]) and not settings.is_fixed
    return replace(state, prior=replace(prior, mean=mean), values=values, is_tuned=is_tuned)


def carried_over(
    settings: Settings, saved: dict[str, Any], new: State, kept: Collection[str]
) -> State:
    """For a model that has had all but the ``kept`` weights replaced in the middle of its run."""
    old = State.loaded(saved, new.prior.precision.values.device)

    def merged(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
        return {name: before.get(name, x) if name in kept else x for name, x in after.items()}

    values = dict(zip(new.prior.names, new.prior.precision.values, strict=True))
    values |= zip(old.prior.names, old.prior.precision.values, strict=True)
    prior = new.prior.at(values, new.prior.precision.group_of)
    prior = prior.with_ratios(merged({**old.prior.precision.ratios}, {**prior.precision.ratios}))
    anchors = {name: size for layer in old.anchors for name, size in layer.items()}
    return replace(
        old,
        prior=replace(prior, mean=merged(old.prior.mean, prior.mean)),
        values={name: old.values.get(name, value) for name, value in new.values.items()},
        covered=[name for name in new.covered if name in kept] or new.covered,
        anchors=[merged(anchors, layer) for layer in new.anchors],
        offsets=new.offsets,
        pretrained=[name for name in old.pretrained or () if name in kept],
        initial=merged(old.initial, new.initial),
        dose=replace(old.dose, goal_is_for=None),
        estimator_memory={},
        estimate={},
        hyper_optimizer={},
        inputs=new.inputs,
        is_tuned=bool(saved["history"]) and not settings.is_fixed,
    )
