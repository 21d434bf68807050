"""A second device, ``"other"``. It computes on the CPU, under a GPU's rules.

Operations may not mix its tensors with the CPU's, it has a random stream of its own, and it takes
the fused kernels of CUDA. Importing this changes torch for the whole process.
"""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_marglik import devices

aten = torch.ops.aten
STATE = SimpleNamespace(
    stream=torch.Generator().manual_seed(7),
    has_float64=True,
    operations=Counter(),
    blocking_copies=0,  # To the CPU.
    copies=0,
    is_aliasing=False,
)


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return STATE.stream.get_state()

    def set_rng_state(self, state, device=None):
        STATE.stream.set_state(state)

    def manual_seed_all(self, seed):
        STATE.stream.manual_seed(seed)

    def synchronize(self, device=None):
        pass


backend_registration._setup_privateuseone_for_python_backend("other", backend_module=Backend())
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device("other:0")


class Stream(torch.Generator):
    """A backend in Python cannot make generators. This one only says where it is."""

    device = DEVICE


class Torch:
    """What ``lightning_marglik.devices`` takes for ``torch``."""

    def Generator(self, device):
        return torch.Generator() if device.type == "cpu" else Stream()

    def __getattr__(self, name):
        return getattr(torch, name)


devices.torch = Torch()


class Remote(torch.Tensor):
    """A tensor on the device. ``local`` has its numbers."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        if local.dtype == torch.float64 and not STATE.has_float64:
            raise TypeError("This device has no float64.")
        layout = {"strides": local.stride(), "storage_offset": local.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, local.shape, **layout, dtype=local.dtype, device=DEVICE
        )
        tensor.local = local
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return dispatch(operation, *args, **(kwargs or {}))

    def __repr__(self):
        return f"Remote({self.local})"

    def __deepcopy__(self, memo):
        copy = Remote(self.local.clone())
        return (
            torch.nn.Parameter(copy, self.requires_grad)
            if isinstance(self, torch.nn.Parameter)
            else copy
        )

    def __reduce_ex__(self, protocol):
        return self.local.__reduce_ex__(protocol)

    def tolist(self):
        return self.local.tolist()

    def untyped_storage(self):
        return super().untyped_storage() if STATE.is_aliasing else self.local.untyped_storage()


def require_one_device(operation, name, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    on_cpu = [x for x in tensors if not isinstance(x, Remote)]
    if name == "_pack_padded_sequence":
        is_allowed = not isinstance(args[1], Remote)
    elif name.startswith(("index_put", "_index_put")) or name == "index":
        is_allowed = isinstance(args[0], Remote)
    else:
        is_pointwise = torch.Tag.pointwise in operation.tags and not name.startswith("clamp")
        takes_scalars = is_pointwise or name.rstrip("_") in ("fill", "masked_fill")
        writes_to_cpu = name.endswith("_") and not isinstance(args[0], Remote)
        are_scalars = takes_scalars and not writes_to_cpu and not any(x.ndim for x in on_cpu)
        is_copy = name in ("copy_", "_to_copy", "_copy_from", "_has_compatible_shallow_copy_type")
        is_allowed = not on_cpu or are_scalars or is_copy
    if not is_allowed:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")


def dispatch(operation, *args, **kwargs):
    name = operation.overloadpacket.__name__
    require_one_device(operation, name, args, kwargs)
    STATE.operations[name] += 1
    leaves = kwargs.get("device") == torch.device("cpu")
    local = tree_map_only(Remote, lambda tensor: tensor.local, (args, kwargs))
    inputs, options = tree_map_only(torch.device, lambda _: torch.device("cpu"), local)
    options.pop("pin_memory", None)
    STATE.copies += leaves
    STATE.blocking_copies += leaves and not options.pop("non_blocking", False)
    is_random = torch.Tag.nondeterministic_seeded in operation.tags
    with own_stream(is_random):
        result = KERNELS.get(name, operation)(*inputs, **options)
    changes_layout = torch.Tag.inplace_view in operation.tags
    if leaves:
        return result
    if name == "_pack_padded_sequence":
        return Remote(result[0]), result[1]
    if name == "_copy_from" or "out" in kwargs:
        return kwargs["out"] if "out" in kwargs else args[1]
    if name.endswith("_") and not (changes_layout or name.startswith("_foreach")):
        return args[0]
    result = tree_map_only(torch.Tensor, Remote, result)
    if not changes_layout:
        return result
    STATE.is_aliasing = True
    try:
        return return_and_correct_aliasing(operation, args, kwargs, result)
    finally:
        STATE.is_aliasing = False


@contextmanager
def own_stream(is_random):
    if not is_random:
        yield
        return
    with torch.random.fork_rng([]):
        torch.set_rng_state(STATE.stream.get_state())
        yield
        STATE.stream.set_state(torch.get_rng_state())


def lstm_cell(from_input, from_hidden, cell, *biases):
    sums = from_input + from_hidden + sum(bias for bias in biases if bias is not None)
    admit, keep, new, show = sums.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, sums


def lstm_cell_backward(to_hidden, to_cell, cell, _, sums, has_bias):
    def cell_of(sums, cell):
        return lstm_cell(sums, 0, cell)[:2]

    given = [torch.zeros_like(cell) if g is None else g for g in (to_hidden, to_cell)]
    to_sums, to_cell = pulled(cell_of, [sums, cell], given)
    return to_sums, to_cell, to_sums.sum(0) if has_bias else None


def gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    (reset, keep, new), (reset_h, keep_h, new_h) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    new = (new + (reset + reset_h).sigmoid() * new_h).tanh()
    return new.lerp(hidden, (keep + keep_h).sigmoid()), torch.cat(
        [from_input, from_hidden, hidden], 1
    )


def gru_cell_backward(gradient, saved, has_bias):
    width = gradient.shape[1]
    inputs = saved.split([3 * width, 3 * width, width], 1)
    found = pulled(lambda *parts: gru_cell(*parts)[:1], inputs, [gradient])
    return *found, *(part.sum(0) if has_bias else None for part in found[:2])


def rms_norm(x, shape, weight, epsilon):
    epsilon = torch.finfo(x.dtype).eps if epsilon is None else epsilon
    inverse = (x.square().mean(tuple(range(-len(shape), 0)), True) + epsilon).rsqrt()
    return x * inverse * (1 if weight is None else weight), inverse


def rms_norm_backward(gradient, x, shape, inverse, weight, _):
    unit, scaled = x * inverse, gradient * (1 if weight is None else weight)
    to_x = inverse * (scaled - unit * (scaled * unit).mean(tuple(range(-len(shape), 0)), True))
    return to_x, None if weight is None else (gradient * unit).sum_to_size(weight.shape)


def pulled(function, inputs, gradients):
    """Autograd's gradient, from within a kernel, where autograd is off."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), keys),
        torch.enable_grad(),
    ):
        leaves = [x.detach().clone().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves), leaves, gradients)


def linear_backward(x, gradient, weight, wanted):
    rows = gradient.reshape(-1, len(weight))
    found = gradient @ weight, rows.T @ x.reshape(len(rows), -1), rows.sum(0)
    return tuple(part if is_wanted else None for part, is_wanted in zip(found, wanted, strict=True))


def convolution_backward(gradient, x, weight, *geometry):
    return aten.convolution_backward(gradient, x, weight, [gradient.shape[1]], *geometry)


KERNELS = {
    "_copy_from": lambda source, target, *_: target.copy_(source),
    "convolution_overrideable": aten.convolution,
    "convolution_backward_overrideable": convolution_backward,
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
    "_thnn_fused_gru_cell": gru_cell,
    "_thnn_fused_gru_cell_backward": gru_cell_backward,
    "_fused_rms_norm": rms_norm,
    "_fused_rms_norm_backward": rms_norm_backward,
    "miopen_batch_norm": aten.native_batch_norm,
    "cudnn_batch_norm": lambda *args: (
        *aten.native_batch_norm(*args),
        torch.empty(0, dtype=torch.uint8),
    ),
    "linear": F.linear,
    "linear_backward": linear_backward,
}


def register(library, *names):
    for name in names:
        packet, _, overload = name.partition(".")
        operation = getattr(getattr(aten, packet), overload or "default")
        library.impl(
            name, lambda *a, operation=operation, **k: dispatch(operation, *a, **k), "PrivateUse1"
        )


LIBRARY = torch.library.Library("aten", "IMPL")
register(
    LIBRARY, "empty.memory_format", "empty_strided", "_copy_from", "_fused_rms_norm", "eye", "eye.m"
)
register(LIBRARY, "arange", "arange.start", "arange.start_step", "randperm.generator")


@contextmanager
def as_on_apples_gpus():
    """No float64, and ``linear`` as one operation."""
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        pytest.MonkeyPatch.context() as patch,
    ):
        register(library, "linear")
        patch.setattr(STATE, "has_float64", False)
        patch.setattr(devices, "_WITHOUT_FLOAT64", {"other"})
        yield


@contextmanager
def counted():
    """How often the device runs each operation, from now on."""
    STATE.operations = Counter()
    yield STATE.operations


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_options():
    return {"accelerator": "auto", "strategy": SingleDeviceStrategy(DEVICE, Accelerator())}
