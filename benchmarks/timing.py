"""Time pieces of work side by side, and find their peak tensor memory."""

import gc
import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Measured(NamedTuple):
    result: Any
    seconds: float
    megabytes: float


def measure(*work: Callable[[], Any], repeats: int = 3) -> list[Measured]:
    """Warm each up while tracing its memory. Then time them in turn, and keep each one's best."""
    warm = [_traced(function) for function in work]
    rounds = [[timed(function)[1] for function in work] for _ in range(repeats)]
    times = map(min, zip(*rounds, strict=True))
    return [Measured(result, t, peak / 1e6) for (result, peak), t in zip(warm, times, strict=True)]


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    result = function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def random_batches(
    shape: Sequence[int], n: int, size: int, device: str = "cpu"
) -> list[tuple[Tensor, Tensor]]:
    x, y = torch.randn(n, *shape, device=device), torch.randint(10, (n,), device=device)
    return list(zip(x.split(size), y.split(size), strict=True))


def gradient_pass(net: nn.Module, batches: list[tuple[Tensor, Tensor]]) -> None:
    for x, y in batches:
        torch.autograd.grad(F.cross_entropy(net(x), y), list(net.parameters()))


def _traced(function: Callable[[], Any]) -> tuple[Any, int]:
    gc.collect()  # Earlier work's garbage would count against this one's peak.
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), function()
        return result, torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = function()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return result, max(accumulate(changes, initial=0))
