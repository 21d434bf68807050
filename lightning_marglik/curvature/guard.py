"""Run extra passes through a model and leave no trace on it."""

import random
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_marglik.curvature.isolation import detached_wide, isolate, set_until_exit
from lightning_marglik.objective import Objective
from lightning_marglik.ranks import Ranks


@contextmanager
def guarded(
    objective: Objective, names: Collection[str], ranks: Ranks
) -> Iterator[dict[str, Tensor]]:
    """Put the model in eval mode, on stand-in tensors, and yield the named stand-in weights.

    Only those weights and the hyperparameters require gradients, which are off until a pass turns
    them on. Everything runs eagerly, in float32 or better, on kernels that can be differentiated
    twice. The model's state, backend switches and the global random states are the same afterwards.
    """
    model = objective.model
    device = objective.device
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        _use_plain_kernels(stack, model, device)
        chosen = {objective.parameters[name] for name in names}
        stand_ins: dict[Tensor, Tensor] = {
            p: nn.Parameter(detached_wide(p), p in chosen) for p in model.parameters()
        }
        isolate(stack, model, stand_ins)
        for module in model.modules():
            set_until_exit(stack, module, "training", False)
        for hyperparameter in objective.hyperparameters.values():
            leaf = hyperparameter.value.detach().clone().requires_grad_()
            set_until_exit(stack, hyperparameter, "value", leaf)
        with torch.no_grad(), ranks.together():
            _share_running_statistics(model, ranks)
            yield {name: stand_ins[objective.parameters[name]] for name in names}


def _share_running_statistics(model: nn.Module, ranks: Ranks) -> None:
    """Each rank has its own until DDP's next broadcast. Checkpoints hold the first rank's."""
    if ranks.size > 1:
        buffers = [b for name, b in model.named_buffers() if name.endswith(("_mean", "_var"))]
        for local, shared in zip(buffers, ranks.agree([b.cpu() for b in buffers]), strict=True):
            local.copy_(shared)


def _use_plain_kernels(stack: ExitStack, model: nn.Module, device: torch.device) -> None:
    stack.enter_context(torch.autocast(device.type, enabled=False))
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
    stack.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)
    if any(isinstance(module, nn.RNNBase) for module in model.modules()):
        set_until_exit(stack, torch.backends.mkldnn, "enabled", False)
        set_until_exit(stack, torch.backends.cudnn, "enabled", False)
    if device.type == "cuda":
        stack.enter_context(without_tf32())


@contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 keeps ten bits, which is too few for Lanczos and for telling examples apart."""
    matmul = torch.backends.cuda.matmul
    cudnn = torch.backends.cudnn
    with ExitStack() as stack:
        # From torch 2.9, reading the older switches fails once the newer ones have been set.
        if convolution := getattr(cudnn, "conv", None):
            set_until_exit(stack, matmul, "fp32_precision", "ieee")
            set_until_exit(stack, convolution, "fp32_precision", "ieee")
        else:
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
            set_until_exit(stack, cudnn, "allow_tf32", False)
        yield
