"""What depends on the device: random streams, precision, the size of chunks, and its memory."""

import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

_WITHOUT_FLOAT64 = {"mps"}
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|_ALLOC_FAILED")


def generator(device: torch.device, seed: int) -> torch.Generator:
    """A random stream of our own, on ``device``."""
    return torch.Generator(device).manual_seed(seed)


def normal_like(shape: tuple[int, ...], like: Tensor, seed: int) -> Tensor:
    """Standard normal numbers, the same for one ``seed`` in any precision."""
    stream = generator(like.device, seed)
    return torch.randn(shape, generator=stream, device=like.device).to(like.dtype)


def random_states(device: torch.device) -> list[Any]:
    """Of the global streams that a model on ``device`` draws from: Python's, NumPy's, torch's."""
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [random.getstate(), np.random.get_state(), torch.get_rng_state(), *own]


def set_random_states(device: torch.device, states: list[Any]) -> None:
    """The inverse of :func:`random_states`."""
    random.setstate(states[0])
    np.random.set_state(states[1])
    _set_torchs(device, states[2:])


def random_mark(device: torch.device) -> int:
    """A number that changes whenever one of those streams is drawn from."""
    pythons, (_, keys, *place), *torchs = random_states(device)
    return hash((pythons, keys.tobytes(), *place, *(x.numpy().tobytes() for x in torchs)))


def seed_streams(device: torch.device, seed: int) -> None:
    """Seed torch's streams on the CPU and on ``device``, and no other device's."""
    places = dict.fromkeys([torch.device("cpu"), device])
    _set_torchs(device, [generator(place, seed).get_state() for place in places])


def _set_torchs(device: torch.device, states: list[Tensor]) -> None:
    torch.set_rng_state(states[0])
    for state in states[1:]:
        torch.get_device_module(device).set_rng_state(state, device)


def wait_for(device: torch.device) -> None:
    """Until copies from ``device`` have arrived."""
    if device.type != "cpu":
        which = () if device.type == "mps" else (device,)  # Apple has only one.
        torch.get_device_module(device).synchronize(*which)


def chunk(on_cpu: int, device: torch.device) -> int:
    """How much to work on at once. A CPU's cache sets that; an accelerator wants few kernels."""
    return on_cpu if device.type == "cpu" else 16 * on_cpu


def widest_float(device: torch.device) -> torch.dtype:
    """float64, except on Apple's GPUs, which lack it."""
    return torch.float32 if device.type in _WITHOUT_FLOAT64 else torch.float64


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's own allocator has a class for it."""
    is_worded = isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
    return is_worded or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def moved(model: torch.nn.Module, device: torch.device | None) -> Iterator[None]:
    """Put a model that Lightning has taken to the CPU back on ``device``, for a block."""
    if device is None or not all(weight.is_cpu for weight in model.parameters()):
        yield
        return
    try:
        model.to(device)
        yield
    finally:
        model.cpu()
