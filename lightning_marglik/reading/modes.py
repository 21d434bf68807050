"""Run a model as training did, less only its randomness and its batch statistics.

Eval mode does that for nearly every module. One whose eval mode does something else, such as
adding a sigmoid, stays in training mode, and its calls of dropout are switched off one by one.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _NormBase

from lightning_marglik.hyperparameters import clean_name
from lightning_marglik.reading.interception import Listener, intercept

_ATTENTION = (F.scaled_dot_product_attention, F.multi_head_attention_forward)


@dataclass(frozen=True)
class Modes:
    """Which mode each module is in, by its path. Any that is not ``kept`` is in eval mode.

    Attributes:
        resting: Those that training itself had in eval mode.
        noisy: Those whose training mode draws random numbers or updates statistics.
        kept: Those that stay in training mode, since their eval mode computes something else.
        nested: The resting ``nn.TransformerEncoder`` modules, and whether each is frozen. Where no
            gradient passes through one, it gives zeros at padded positions.
    """

    resting: Collection[str] = ()
    noisy: Collection[str] = ()
    kept: Collection[str] = ()
    nested: Mapping[str, bool] = field(default_factory=dict)

    def own(self, model: nn.Module) -> list[str]:
        """The modules that training has in training mode, and that torch did not write."""
        modules = by_path(model)
        return [path for path, m in modules if not (is_standard(m) or path in self.resting)]

    def apply(self, stack: ExitStack, model: nn.Module) -> None:
        """Set the modes until ``stack`` closes."""
        for path, module in by_path(model):
            stack.callback(setattr, module, "training", module.training)
            module.training = path in self.kept
            if path in self.nested:
                intercept(stack, module, "forward", partial(_as_nested, self.nested[path]))


class Calm(Listener):
    """Switches off the dropout and the batch statistics of torch's functions."""

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("training") and not (function is F.batch_norm and args[1] is None):
            kwargs = kwargs | {"training": False}
        if function is F.dropout and kwargs["p"] and not kwargs["inplace"]:
            return args[0].clone()  # In training it is another tensor, which may be written to.
        if function not in _ATTENTION:
            return function(*args, **kwargs)
        with sdpa_kernel(SDPBackend.MATH):  # A model may pin one that has no second derivative.
            return function(*args, **kwargs | ({"dropout_p": 0.0} if "dropout_p" in kwargs else {}))


def by_path(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Its modules, by paths that do not depend on what is compiled."""
    return ((clean_name(f"{path}.")[:-1], module) for path, module in model.named_modules())


def is_standard(module: nn.Module) -> bool:
    """Whether it is one of torch's own layers, whose eval mode can be trusted."""
    source = getattr(type(module).forward, "__module__", "") or ""
    return isinstance(module, _NormBase) or (source.startswith("torch.") and not _is_bare(module))


def _is_bare(module: nn.Module) -> bool:
    """A module with no ``forward`` may have methods that read its mode."""
    return type(module).forward is nn.Module.forward and type(module).__module__[:6] != "torch."


def _as_nested(is_frozen: bool, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Let the encoder take its fast path, which the tuner's passes otherwise rule out."""
    is_fast = is_frozen or not torch.is_grad_enabled()
    with ExitStack() as stack, torch._C.DisableTorchFunction() if is_fast else nullcontext():
        stack.callback(torch.backends.mha.set_fastpath_enabled, False)
        torch.backends.mha.set_fastpath_enabled(is_fast)
        return forward(*args, **kwargs)
