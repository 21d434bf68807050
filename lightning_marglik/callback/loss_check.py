"""Check that ``training_step`` minimises the declared likelihood, and find the factor between them.

The prior's strength is relative to the loss, so any other loss would be regularised wrongly.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_marglik.curvature import Sample
from lightning_marglik.curvature.guard import guarded, widen
from lightning_marglik.errors import SetupError
from lightning_marglik.hyperparameters import Hyperparameter, current
from lightning_marglik.likelihoods import Likelihood
from lightning_marglik.objective import Objective, Term

_WAY_OUT = (
    "Describe the objective in `marglik_step`, or pass `check_loss=False` if it is close enough "
    "(mixup, distillation)."
)


@dataclass
class _Call:
    """One call of a module in ``training_step``."""

    inputs: tuple[float, float] | None
    outputs: list[Tensor]
    edges: list[GradientEdge | None]
    gradients: dict[int, Tensor] = field(default_factory=dict)


class LossCheck:
    """Watches one ``training_step``, and then compares gradients at the network's output.

    Afterwards the objective runs on the same batch with each module's recorded output put in
    place of its own, so dropout and augmentation cannot make the two differ.

    Attributes:
        called: The likelihoods that the step used as its loss.
        has_seen_a_loss: Whether anything was backpropagated.
        gradient_norm: The size of the gradient that was compared.
    """

    def __init__(self, objective: Objective, likelihoods: list[Likelihood], record: bool) -> None:
        self.called: set[nn.Module] = set()
        self.has_seen_a_loss, self.gradient_norm = False, 0.0
        self._objective = objective
        self._calls: dict[nn.Module, list[_Call]] = {}
        self._coarse = False
        self._stack = ExitStack()
        if record:  # Compiled code skips hooks that are added later.
            self._stack.enter_context(torch.compiler.set_stance("force_eager"))
        for likelihood in set(likelihoods):
            self._stack.enter_context(likelihood.register_forward_hook(self._note_likelihood))
        for module in [objective.model, *_parts(objective.model)] if record else ():
            self._stack.enter_context(module.register_forward_hook(self._record, with_kwargs=True))

    def close(self) -> None:
        """Stop watching."""
        self._stack.close()

    def observe(self, loss: Tensor, loss_scale: float) -> None:
        """Take the gradient of a loss that is about to be backpropagated."""
        self.has_seen_a_loss = True
        places = [
            (call, index, edge)
            for calls in self._calls.values()
            for call in calls
            for index, edge in enumerate(call.edges)
            if edge is not None
        ]
        if self._objective.model in self._calls:  # Nothing deeper is needed: spare the pass.
            places = [
                p for p in places if any(p[0] is c for c in self._calls[self._objective.model])
            ]
        if not places or not loss.requires_grad:
            return
        edges = [edge for _, _, edge in places]
        found = torch.autograd.grad(loss, edges, retain_graph=True, allow_unused=True)
        for (call, index, _), gradient in zip(places, found, strict=True):
            if gradient is not None:
                call.gradients[index] = call.gradients.get(index, 0) + widen(gradient) / loss_scale

    def factor(self, sample: Sample, names: list[str], usual_norm: float) -> float | None:
        """The training loss over the declared one, or ``None`` if this step cannot tell.

        Differences that are small beside ``usual_norm`` pass: they may be mere rounding.
        """
        if not any(call.gradients for calls in self._calls.values() for call in calls):
            return None
        with (
            guarded(self._objective, names, sample.ranks),
            ExitStack() as stack,
            torch.enable_grad(),
        ):
            replay = _Replay(self._calls, stack)
            terms = next(sample.terms(self._objective))
            loss = torch.stack([self._declared_loss(term) for term in terms]).sum()
            pair = replay.gradients(loss)
        if replay.other_inputs and not hasattr(self._objective.model, "marglik_step"):
            raise SetupError(
                "`training_step` changes the inputs before the network sees them, so the evidence "
                f"would be for other data. {_WAY_OUT}"
            )
        if pair is None or not all(g.isfinite().all() and g.any() for g in pair):
            return None
        actual, expected = pair
        factor = ((actual @ expected) / (expected @ expected)).item()
        self.gradient_norm = actual.norm().item()
        tolerance = (0.05 if self._coarse else 0.005) * max(self.gradient_norm, usual_norm)
        if (actual - max(factor, 0) * expected).norm() > tolerance:
            declared = " + ".join(type(term.likelihood).__name__ for term in terms)
            raise SetupError(
                f"The loss in `training_step` is not that of the declared likelihood, {declared}: "
                "their gradients at the network's output differ. The output must be logits (for "
                "Gaussian, the mean), and the likelihood needs the loss's class weights and label "
                f"smoothing. {_WAY_OUT}"
            )
        return factor

    def _declared_loss(self, term: Term) -> Tensor:
        own = term.likelihood
        loss = own.forward if own in self.called else own.usual_loss
        return current(term.weight, term.output) * loss(term.output, term.target)

    def _note_likelihood(self, likelihood: nn.Module, _: Any, loss: Tensor) -> None:
        if loss.requires_grad:
            self.called.add(likelihood)

    def _record(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        tensors = _tensors(output)
        self._coarse |= any(t.dtype in (torch.float16, torch.bfloat16) for t in tensors)
        edges = [get_gradient_edge(t) if t.requires_grad else None for t in tensors]
        call = _Call(_moments(args, kwargs), [widen(t).clone() for t in tensors], edges)
        self._calls.setdefault(module, []).append(call)


class _Replay:
    """Puts recorded outputs in place of the modules' own, as leaves."""

    def __init__(self, calls: dict[nn.Module, list[_Call]], stack: ExitStack) -> None:
        self.other_inputs = False
        self._waiting = {module: list(own) for module, own in calls.items()}
        self._leaves: list[tuple[Tensor, Tensor | None]] = []
        self._aligned = True
        for module in calls:
            stack.enter_context(module.register_forward_hook(self._replace, with_kwargs=True))

    def gradients(self, loss: Tensor) -> tuple[Tensor, Tensor] | None:
        """Training's gradient and that of ``loss``, at the last output that ``loss`` uses."""
        if not (self._aligned and self._leaves and loss.requires_grad):
            return None
        found = torch.autograd.grad(loss, [leaf for leaf, _ in self._leaves], allow_unused=True)
        for (leaf, actual), expected in reversed(list(zip(self._leaves, found, strict=True))):
            if expected is not None:
                return (
                    None
                    if actual is None
                    else (_at_logits(actual, leaf), _at_logits(expected, leaf))
                )
        return None

    def _replace(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        waiting = self._waiting[module]
        if not waiting or not _same_sizes(waiting[0].outputs, _tensors(output)):
            self._aligned = False
            return output
        call = waiting.pop(0)
        if not self._leaves and call.inputs and (own := _moments(args, kwargs)):
            self.other_inputs = math.dist(own, call.inputs) > math.hypot(*own) / 2
        recorded = iter(
            enumerate(
                call.outputs[-len(_tensors(output)) :], len(call.outputs) - len(_tensors(output))
            )
        )

        def swap(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            index, value = next(recorded)
            self._leaves.append((value.requires_grad_(), call.gradients.get(index)))
            return value.clone()

        return tree_map_only(Tensor, swap, output)


def _at_logits(gradient: Tensor, output: Tensor) -> Tensor:
    """Log probabilities are logits too, once the gradient has passed their normalisation."""
    p = output.detach().exp()
    for dim in (1, -1) if output.ndim > 1 else ():
        if ((p.sum(dim) - 1).abs() < 0.01).all():
            return (gradient - p * gradient.sum(dim, keepdim=True)).flatten()
    return gradient.flatten()


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """The children with weights that a step may call, looking inside mere containers."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _parts(child)
        elif list(child.parameters()) and not isinstance(child, Hyperparameter):
            yield child


def _tensors(tree: Any) -> list[Tensor]:
    return [t for t in tree_leaves(tree) if isinstance(t, Tensor) and t.is_floating_point()]


def _same_sizes(recorded: list[Tensor], own: list[Tensor]) -> bool:
    """Given labels, a Hugging Face model puts its loss before the outputs that it always gives."""
    return bool(own) and [t.shape for t in recorded[-len(own) :]] == [t.shape for t in own]


def _moments(args: Any, kwargs: Any) -> tuple[float, float] | None:
    """The first input's mean and spread, which augmentation keeps and rescaling does not."""
    inputs = _tensors((args, kwargs))
    if not inputs or inputs[0].is_sparse:
        return None
    std, mean = torch.std_mean(widen(inputs[0]), correction=0)
    return mean.item(), std.item()
