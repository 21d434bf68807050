"""Record what a model's modules give in ``training_step``, and play that back in another pass.

With the recorded outputs in place of their own, dropout and augmentation cannot make two passes
differ, and gradients at those outputs can be compared.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_marglik.curvature.autograd.graph import Graph
from lightning_marglik.curvature.isolation import detached_wide
from lightning_marglik.reading.interception import intercept
from lightning_marglik.trees import map_tensors, tensors_in


@dataclass
class Call:
    """One call of a module: its first input's mean and spread, its outputs, and their gradients."""

    moments: Tensor | None
    outputs: list[Tensor]
    gradients: dict[int, Tensor] = field(default_factory=dict)


class Recording:
    """The calls of a model and of its direct parts, until ``stack`` closes.

    Attributes:
        loss_scale: Set it before a backward pass, for that pass's gradients to be kept.
        is_coarse: Whether any output was in half precision.
    """

    def __init__(self, model: nn.Module, stack: ExitStack) -> None:
        self.model = model
        self.calls: dict[nn.Module, list[Call]] = {}
        self.loss_scale: float | None = None
        self.is_coarse = False
        self._is_in_step = False
        # Compiled code skips hooks that are added later.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in (model, *_parts(model)):
            stack.enter_context(module.register_forward_hook(self._record, with_kwargs=True))
        intercept(stack, model, "training_step", self._step)

    def _step(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        """DDP calls the step as if it were ``forward``, and that call gives no network's output."""
        self._is_in_step = True
        try:
            return step(*args, **kwargs)
        finally:
            self._is_in_step = False

    def _record(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not self._is_in_step:
            return
        tensors = _tensors(output)
        self.is_coarse |= any(t.dtype in (torch.float16, torch.bfloat16) for t in tensors)
        call = Call(_moments(args, kwargs), [detached_wide(t).clone() for t in tensors])
        self.calls.setdefault(module, []).append(call)
        # A backward pass of our own would upset DDP's static graph.
        for index, tensor in enumerate(tensors):
            if tensor.requires_grad:
                tensor.register_hook(partial(self._keep, call, index))

    def _keep(self, call: Call, index: int, gradient: Tensor | None) -> None:
        if self.loss_scale and gradient is not None:
            call.gradients[index] = (
                call.gradients.get(index, 0) + detached_wide(gradient) / self.loss_scale
            )


class Replay:
    """Puts recorded outputs in place of the modules' own, as leaves, until ``stack`` closes.

    Attributes:
        other_inputs: The network's inputs are scaled otherwise than in the recording.
    """

    def __init__(self, recording: Recording, stack: ExitStack) -> None:
        self.other_inputs = False
        calls = recording.calls
        if recording.model in calls:
            calls = {recording.model: calls[recording.model]}
        self._waiting = {module: list(made) for module, made in calls.items()}
        self._leaves: dict[Tensor, Tensor | None] = {}
        self._replaced: list[Tensor] = []
        self._is_aligned = True
        for module in calls:
            stack.enter_context(module.register_forward_hook(self._replace, with_kwargs=True))

    def gradients(self, loss: Tensor) -> tuple[Tensor, Tensor] | None:
        """Training's gradient and that of ``loss``, at the outputs that feed no further module."""
        inner = Graph(self._replaced)
        leaves = [leaf for leaf in self._leaves if leaf not in inner]
        if not (self._is_aligned and leaves and loss.requires_grad):
            return None
        actual = []
        expected = []
        for leaf, slope in zip(
            leaves, torch.autograd.grad(loss, leaves, allow_unused=True), strict=True
        ):
            if slope is not None:
                recorded = self._leaves[leaf]
                actual.append(_at_logits(0 * slope if recorded is None else recorded, leaf))
                expected.append(_at_logits(slope, leaf))
        return (torch.cat(actual), torch.cat(expected)) if actual else None

    def _replace(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        tensors = _tensors(output)
        moments = _moments(args, kwargs)
        waiting = self._waiting[module]
        # Given labels, a Hugging Face model puts its loss before the outputs that it always gives.
        shapes = [tensor.shape for tensor in tensors]
        fitting = [
            c
            for c in waiting
            if tensors and [t.shape for t in c.outputs[-len(tensors) :]] == shapes
        ]
        if not fitting:
            self._is_aligned = False
            return output
        call = next((call for call in fitting if _is_same(call.moments, moments)), fitting[0])
        waiting[:] = [other for other in waiting if other is not call]
        if not self._leaves and moments is not None and call.moments is not None:
            self.other_inputs = _is_rescaled(moments, call.moments)
        indices = iter(range(len(call.outputs) - len(tensors), len(call.outputs)))

        def swap(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            index = next(indices)
            leaf = call.outputs[index].requires_grad_()
            self._leaves[leaf] = call.gradients.get(index)
            self._replaced.append(tensor)
            return leaf.clone()

        return map_tensors(swap, output)


def _class_dim(p: Tensor) -> int | None:
    """The dimension along which ``p`` holds probabilities, if there is one."""
    for dim in (1, -1) if p.ndim > 1 and (p >= 0).all() else ():
        if p.shape[dim] > 1 and ((p.sum(dim) - 1).abs() < 0.01).all():
            return dim
    return None


def _at_logits(gradient: Tensor, output: Tensor) -> Tensor:
    """Log probabilities are logits too, once the gradient has passed their normalisation."""
    p = output.detach().exp()
    if (dim := _class_dim(p)) is not None:
        gradient = gradient - p * gradient.sum(dim, keepdim=True)
    return gradient.flatten()


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """The children with weights that take hooks, looking inside mere containers."""
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _parts(child)
        elif list(child.parameters()) and not isinstance(child, torch.jit.ScriptModule):
            yield child


def _tensors(tree: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(tree) if tensor.is_floating_point()]


def _moments(args: Any, kwargs: Any) -> Tensor | None:
    """The first input's mean and spread in each feature or channel."""
    inputs = _tensors((args, kwargs))
    if not inputs or inputs[0].is_sparse or not inputs[0].numel():
        return None
    x = detached_wide(inputs[0])
    features = x.transpose(0, 1).flatten(1) if x.ndim > 1 else x.reshape(1, -1)
    return torch.stack(torch.std_mean(features, 1, correction=0))


def _is_same(moments: Tensor | None, others: Tensor | None) -> bool:
    return moments is not None and others is not None and torch.equal(moments, others)


def _is_rescaled(moments: Tensor, others: Tensor) -> bool:
    """Augmentation keeps the moments of most features, and standardising changes them."""
    if moments.shape != others.shape:
        moments, others = moments.mean(1, keepdim=True), others.mean(1, keepdim=True)
    change = (moments - others).norm(dim=0)
    return bool(change.sum() > moments.norm(dim=0).sum() / 2)
