"""Run extra passes through a model and leave no trace on it."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_marglik.hyperparameters import Hyperparameter
from lightning_marglik.likelihoods import Likelihood
from lightning_marglik.objective import Objective
from lightning_marglik.ranks import Ranks


@contextmanager
def guarded(
    objective: Objective, names: Collection[str], ranks: Ranks
) -> Iterator[dict[str, Tensor]]:
    """Put the model in eval mode, on stand-in tensors, and yield the named stand-in weights.

    Only those weights and the hyperparameters require gradients, which are off until a pass turns
    them on. Everything runs eagerly, in
    float32 or better, on kernels that can be differentiated twice. Modes, buffers, gradients,
    backend switches and torch's random state are the same afterwards.
    """
    model, device = objective.model, objective.device
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        _use_plain_kernels(stack, model, device)
        for module in model.modules():
            if not isinstance(module, Likelihood):  # It may remember where its classes are.
                stack.callback(_restore_attributes, module, dict(vars(module)))
            _replace(stack, module, "training", False)
        for hyperparameter in objective.hyperparameters.values():
            leaf = hyperparameter.value.detach().clone().requires_grad_()
            _replace(stack, hyperparameter, "value", leaf)
        weights = _use_stand_ins(stack, objective, names)
        with torch.no_grad(), ranks.together():
            _share_running_statistics(model, ranks)
            yield weights


def widen(tensor: Tensor) -> Tensor:
    """``tensor``, detached, in float32 if it was in half precision, and usable by autograd."""
    if tensor.dtype in (torch.float16, torch.bfloat16):
        return tensor.detach().float()
    return tensor.clone() if tensor.is_inference() else tensor.detach()


def _replace(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _restore_attributes(module: nn.Module, attributes: dict[str, Any]) -> None:
    """A forward pass may set some, such as a hidden state that is carried between batches."""
    vars(module).clear()
    vars(module).update(attributes)


def _use_stand_ins(
    stack: ExitStack, objective: Objective, names: Collection[str]
) -> dict[str, Tensor]:
    model, originals = objective.model, objective.parameters
    chosen = {originals[name] for name in names}
    stand_ins = {p: nn.Parameter(widen(p), p in chosen) for p in model.parameters()}
    for module in list(model.modules()):
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            _replace(stack, module, name, stand_ins[parameter])
        if not isinstance(module, Hyperparameter):
            for name, buffer in list(module.named_buffers(recurse=False)):
                _replace(stack, module, name, widen(buffer).clone())
    return {name: stand_ins[originals[name]] for name in names}


def _share_running_statistics(model: nn.Module, ranks: Ranks) -> None:
    """Each rank has its own until DDP's next broadcast. Checkpoints hold the first rank's."""
    if ranks.size > 1:
        buffers = [b for name, b in model.named_buffers() if name.endswith(("_mean", "_var"))]
        for own, shared in zip(buffers, ranks.agree([b.cpu() for b in buffers]), strict=True):
            own.copy_(shared)


def _use_plain_kernels(stack: ExitStack, model: nn.Module, device: torch.device) -> None:
    stack.enter_context(torch.autocast(device.type, enabled=False))
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
    stack.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)
    if any(isinstance(module, nn.RNNBase) for module in model.modules()):
        _replace(stack, torch.backends.mkldnn, "enabled", False)
        _replace(stack, torch.backends.cudnn, "enabled", False)
    if device.type == "cuda":
        stack.enter_context(without_tf32())


@contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 keeps ten bits, which is too few for Lanczos and for telling examples apart."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    with ExitStack() as stack:
        # From torch 2.9, reading the older switches fails once the newer ones have been set.
        if convolution := getattr(cudnn, "conv", None):
            _replace(stack, matmul, "fp32_precision", "ieee")
            _replace(stack, convolution, "fp32_precision", "ieee")
        else:
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
            _replace(stack, cudnn, "allow_tf32", False)
        yield
