"""After training: the curvature of a model, under the prior that a tuner reached."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.core.hooks import DataHooks
from torch import nn

from lightning_marglik.callback.data import snapshot
from lightning_marglik.callback.settings import Settings
from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.errors import SetupError
from lightning_marglik.hyperparameters import declared
from lightning_marglik.objective import Objective
from lightning_marglik.priors import Patterns, Prior, layer_of, parameters_of
from lightning_marglik.ranks import Ranks
from lightning_marglik.subsets import select


@contextmanager
def at_tuned_values(
    model: nn.Module,
    loader: Iterable[Any],
    settings: Settings,
    state: dict[str, Any],
    subset: Patterns | None,
) -> Iterator[tuple[Curvature, Prior]]:
    """Yield the curvature over all of ``loader``, and the prior, from the tuner's saved state.

    The prior has a group for each layer, so that results can be read layer by layer.
    """
    if not state:
        raise SetupError(
            "The tuner has not been fitted in this process. Run `trainer.fit`, or give it its "
            "state from a checkpoint with `load_state_dict`."
        )
    run, objective = state["run"], Objective(model, settings.likelihood, settings.temperature)
    if missing := [name for name in run["covered"] if name not in parameters_of(model)]:
        raise SetupError(f"This is not the model that was tuned: it lacks {missing}.")
    for name, hyperparameter in objective.hyperparameters.items():
        if hyperparameter not in declared(model).values():
            hyperparameter.value.copy_(state["hyperparameters"][name])

    batches = [snapshot(_transferred(model, batch, objective.device)) for batch in loader]
    sample = Sample(batches, Ranks(objective.device), run["n_data"], settings.seed)
    chosen = select(objective, subset or "all", run["covered"], sample)
    names = [name for name in run["covered"] if name in chosen]

    layers: dict[str, dict[int, list[str]]] = {}
    for name in names:
        layers.setdefault(layer_of(name), {}).setdefault(run["group_of"][name], []).append(name)
    labels = {
        name: layer if len(groups) == 1 else name
        for layer, groups in layers.items()
        for members in groups.values()
        for name in members
    }
    prior, values = Prior(labels, objective.device), list(run["precision"].values())
    prior.assign(
        {labels[name]: values[run["group_of"][name]] for name in names}, prior.groups(names)
    )
    prior.mean = {name: mean.to(objective.device) for name, mean in run["mean"].items()}
    with guarded(objective, names, sample.ranks) as weights:
        yield Curvature(objective, weights, sample), prior


def _transferred(model: nn.Module, batch: Any, device: torch.device) -> Any:
    """Pass a batch through the transfer hooks, as training did. A DataModule's come first."""
    holders = getattr(getattr(model, "_trainer", None), "datamodule", None), model
    hooks = {
        "on_before_batch_transfer": (),
        "transfer_batch_to_device": (device,),
        "on_after_batch_transfer": (),
    }
    for name, arguments in hooks.items():
        having = [holder for holder in holders if hasattr(holder, name)]
        overriding = [
            h
            for h in having
            if getattr(h, name).__qualname__ != getattr(DataHooks, name).__qualname__
        ]
        for holder in (overriding or having)[:1]:
            batch = getattr(holder, name)(batch, *arguments, 0)
    return batch
