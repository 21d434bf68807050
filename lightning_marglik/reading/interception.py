"""See the calls that other code makes, and change none of them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode


class Listener(TorchFunctionMode):
    """While it is entered, every call of a torch function goes through :meth:`call`."""

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Must call ``function``, and return its result."""
        raise NotImplementedError

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.call(
            function, args, _with_weight(kwargs) if function is F.l1_loss else kwargs or {}
        )


def intercept(stack: ExitStack, owner: Any, name: str, through: Callable[..., Any]) -> None:
    """Until ``stack`` closes, calls of a method go to ``through(method, *args, **kwargs)``."""
    attributes = vars(owner)
    if name in attributes:
        stack.callback(attributes.__setitem__, name, attributes[name])
    else:
        stack.callback(attributes.pop, name)
    method = getattr(owner, name)
    attributes[name] = Detour(through, method)
    # Lightning looks at a hook's signature, through one wrapper.
    attributes[name].__wrapped__ = getattr(method, "__wrapped__", method)


@contextmanager
def eagerly() -> Iterator[None]:
    """Compile nothing, since compiled code skips hooks. ``torch.cond`` then simply branches."""
    with torch.compiler.set_stance("force_eager"), ExitStack() as stack:
        intercept(stack, import_module("torch._higher_order_ops.cond"), "cond_op", _branch)
        yield


def _branch(_: Any, condition: Any, if_so: Any, otherwise: Any, operands: Any) -> Any:
    return (if_so if condition else otherwise)(*operands)


def nothing(*_: Any, **__: Any) -> None:
    """Stands for a method that must not run."""


class Detour(partial[Any]):
    """An intercepted method. A module that is copied meanwhile gets the method itself."""

    def __reduce__(self) -> Any:
        return itemgetter(0), (self.args[-1:],)


def _with_weight(kwargs: dict[str, Any]) -> dict[str, Any]:
    """``F.l1_loss`` forgets to pass its ``weight`` to a mode, which would change the loss."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not F.l1_loss.__code__:
        frame = frame.f_back
    weight = frame.f_locals.get("weight") if frame else None
    return kwargs if weight is None else kwargs | {"weight": weight}
