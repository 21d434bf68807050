"""Run extra passes through a model and leave no trace on it."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_marglik.devices import random_states, set_random_states
from lightning_marglik.errors import room_failures
from lightning_marglik.objective import Objective
from lightning_marglik.ranks import Ranks
from lightning_marglik.reading.interception import eagerly, intercept, nothing
from lightning_marglik.reading.isolation import detached_wide, isolate, set_until_exit


@contextmanager
def guarded(
    objective: Objective,
    names: Collection[str],
    ranks: Ranks,
    earlier: Mapping[Tensor, Tensor] = {},
) -> Iterator[dict[str, Tensor]]:
    """Put the model in the objective's modes, on copies of its tensors, and yield the named ones.

    Only those weights and the hyperparameters require gradients, which are off until a pass turns
    them on. Everything runs eagerly, in float32 or better, on kernels that can be differentiated
    twice. The model's state, backend switches and the global random states are the same afterwards.
    A weight or a buffer that has an ``earlier`` value gets that.
    """
    model = objective.model
    device = objective.device
    with ranks.together(), room_failures(), ExitStack() as stack:
        stack.callback(set_random_states, device, random_states(device))
        _use_plain_kernels(stack, model, device)
        chosen = {objective.parameters[name] for name in names}
        stand_ins = {t: detached_wide(x).to(t.device, copy=True) for t, x in earlier.items()}
        for p in model.parameters():  # A pass may write into them, as `max_norm` does.
            copy = stand_ins[p] if p in earlier else detached_wide(p).clone()
            stand_ins[p] = nn.Parameter(copy, p in chosen)
        isolate(stack, model, stand_ins)
        objective.modes.apply(stack, model)
        for name in ("log", "log_dict", "print") if hasattr(model, "log_dict") else ():
            intercept(stack, model, name, nothing)
        for hyperparameter in objective.hyperparameters.values():
            leaf = hyperparameter.value.detach().clone().requires_grad_()
            set_until_exit(stack, hyperparameter, "value", leaf)
        with torch.no_grad():
            share_running_statistics(model, ranks)
            yield {name: stand_ins[objective.parameters[name]] for name in names}


def share_running_statistics(model: nn.Module, ranks: Ranks) -> None:
    """Each rank has its own until DDP's next broadcast. Checkpoints hold the first rank's."""
    if ranks.size > 1:
        buffers = [b for name, b in model.named_buffers() if name.endswith(("_mean", "_var"))]
        for local, shared in zip(buffers, ranks.agree([b.cpu() for b in buffers]), strict=True):
            local.copy_(shared)


def _use_plain_kernels(stack: ExitStack, model: nn.Module, device: torch.device) -> None:
    stack.enter_context(torch.autocast(device.type, enabled=False))
    stack.enter_context(eagerly())
    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
    stack.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)
    if torch.are_deterministic_algorithms_enabled():  # CUDA's `grid_sample` could not go backward.
        is_lenient = torch.is_deterministic_algorithms_warn_only_enabled()
        stack.callback(torch.use_deterministic_algorithms, True, warn_only=is_lenient)
        torch.use_deterministic_algorithms(True, warn_only=True)
    if any(isinstance(module, nn.RNNBase) for module in model.modules()):
        set_until_exit(stack, torch.backends.mkldnn, "enabled", False)
        set_until_exit(stack, torch.backends.cudnn, "enabled", False)
    if device.type == "cuda":
        stack.enter_context(without_tf32())


@contextmanager
def without_tf32() -> Iterator[None]:
    """TF32 keeps ten bits, which is too few for Lanczos and for telling examples apart."""
    backends = torch.backends
    # Torch has two sets of switches. It refuses to read the older once they disagree, as they do if
    # the user has set the newer. Models read them too, so both are set wherever both can be read.
    cudnn: Any = backends.cudnn
    newer = cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul  # type: ignore[attr-defined]
    with ExitStack() as stack:
        for switch in newer:
            stack.callback(_put_back, switch, switch.fp32_precision)
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            set_until_exit(stack, backends.cudnn, "allow_tf32", False)
        for switch in newer:
            switch.fp32_precision = "ieee"
        yield


def _put_back(switch: Any, precision: str) -> None:
    """A switch reads as its parent's until it is set, and should go on following that."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision
