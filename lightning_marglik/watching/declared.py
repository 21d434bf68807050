"""Compare a declared objective with the tape of the step that it claims to describe.

The prior's strength is relative to the loss, so any other loss would be regularised wrongly.
"""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_marglik.curvature.autograd.graph import Graph
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.devices import seed_streams
from lightning_marglik.errors import SetupError, UnreadableError
from lightning_marglik.hyperparameters import current
from lightning_marglik.objective import Objective
from lightning_marglik.ranks import Ranks
from lightning_marglik.reading.modes import Calm
from lightning_marglik.reading.tape import OWN_STEP, Tape
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.term import Term


def declared_factor(
    objective: Objective,
    batch: Snapshot,
    tape: Tape,
    called: Collection[nn.Module],
    names: Collection[str],
) -> float | None:
    """The step's loss over the declared one, or ``None`` if this step cannot tell.

    The tape runs on the layers' outputs of the declared pass, so that augmentation cannot make the
    two differ. Their gradients are compared at the last of those, which other terms bypass.
    """
    outputs: list[tuple[nn.Module, Tensor]] = []
    taken: dict[Tensor, bool] = {}  # Whether the tape's own output was the same.

    def keep(layer: nn.Module, _: Any, output: Any) -> Any:
        if isinstance(output, Tensor) and output.requires_grad:
            outputs.append((layer, output))
            return output.clone()
        return output

    def swap(layer: nn.Module, _: Any, output: Any) -> Any:
        shape = getattr(output, "shape", None)
        free = [x for owner, x in outputs if owner is layer and x.shape == shape and x not in taken]
        if not free:
            return output
        nearest = min(free, key=lambda x: (x - output).norm().item())
        taken[nearest] = torch.allclose(nearest, output, 1e-3, 1e-5)
        return nearest.clone()

    model = objective.model
    with guarded(objective, names, Ranks(objective.device)), torch.enable_grad():
        with _hooked(objective, keep):
            terms = [_with_guesses(term, batch, tape) for term in objective.terms(batch)]
        try:
            with _hooked(objective, swap), Calm():
                total = tape.run(model, objective.modes)[tape.loss]
        except UnreadableError:
            return None
        if taken and not (hasattr(model, "marglik_step") or taken.get(outputs[0][1])):
            raise SetupError(
                "`training_step` changes the inputs before the network sees them, so `forward` "
                f"on the batch would give the evidence of other data. {OWN_STEP}"
            )
        graphs = [Graph([term.output]).consumers for term in terms]
        used = ([x for _, x in outputs if x.grad_fn in graph] for graph in graphs)
        last = list({each[-1]: None for each in used if each})
        if not (last and total.requires_grad and all(x in taken for x in last)):
            return None
        declared = torch.stack([_loss(term, called) for term in terms if len(term.output)]).sum()
        actual, expected = (_gradient(loss, last) for loss in (total.sum(), declared))
    if not all(each.isfinite().all() and each.norm() > 1e-5 for each in (actual, expected)):
        return None
    factor = ((actual @ expected) / (expected @ expected)).item()
    if (actual - max(factor, 0) * expected).norm() > 0.005 * actual.norm():
        kinds = " + ".join(type(term.likelihood).__name__ for term in terms)
        raise SetupError(
            f"The loss in `training_step` is not that of the declared likelihood, {kinds}: their "
            "gradients at the network's output differ. The output must be logits (for Gaussian, "
            "the mean). Class weights, label smoothing and the weights of terms must be declared. "
            "With neither `likelihood=` nor `marglik_step`, the tuner reads the step as it is "
            "written. Otherwise make `marglik_step` describe the same objective."
        )
    return factor if abs(factor - 1) > 0.02 else 1.0


def _hooked(objective: Objective, hook: Any) -> ExitStack:
    """Put a hook on each layer that has weights to train, and start the same random numbers."""
    seed_streams(objective.device, 0)
    stack = ExitStack()
    for layer in objective.model.modules():
        if any(weight.requires_grad for weight in layer.parameters(recurse=False)):
            stack.enter_context(layer.register_forward_hook(hook))
    return stack


def _with_guesses(term: Term, batch: Snapshot, tape: Tape) -> Term:
    """The term with the step's own targets and weights, if the network or chance made those."""

    constants = tape.tree.build()
    calls = (each.inputs for each in tape.operations if isinstance(each.function, str))
    inputs = {slot for slots in calls if {*slots} <= constants.keys() for slot in slots}
    # A noisy input is no target, unless nothing else has that shape.
    others = [x for slot, x in constants.items() if slot not in inputs]
    shapes = {x.shape for x in others}
    candidates = others + [
        constants[slot] for slot in inputs if constants[slot].shape not in shapes
    ]

    def is_given(tensor: Tensor) -> bool:
        given = (x.flatten().double() for x in batch.tree.tensors if x.layout == torch.strided)
        return any(x.equal(tensor.cpu().flatten().double()) for x in given)

    def as_in_the_step(own: Tensor) -> Tensor:
        alike = [x.to(own.device) for x in candidates if x.shape == own.shape]
        nearest = min(alike, key=lambda x: (x.float() - own.float()).norm().item(), default=own)
        return own if is_given(own) or is_given(nearest) else nearest.to(own)

    weights = None if term.example_weight is None else as_in_the_step(term.example_weight)
    return replace(term, target=as_in_the_step(term.target), example_weight=weights)


def _loss(term: Term, called: Collection[nn.Module]) -> Tensor:
    likelihood, output = term.likelihood, term.output
    loss = likelihood.forward if likelihood in called else likelihood.usual_loss
    if term.example_weight is not None:  # The same gradient as the weighted mean's.
        shares = term.weighted(torch.ones_like(output)) * likelihood.mass(output, term.target)
        output = output.detach() + (output - output.detach()) * (shares / term.mass()).detach()
    return current(term.weight, output) * loss(output, term.target)


def _gradient(loss: Tensor, outputs: list[Tensor]) -> Tensor:
    slopes = torch.autograd.grad(loss, outputs, retain_graph=True, materialize_grads=True)
    return torch.cat([slope.flatten() for slope in slopes])
