"""Tape the next call of ``training_step``, and change nothing that it computes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_marglik.curvature.autograd.graph import version_of
from lightning_marglik.hyperparameters import Hyperparameter
from lightning_marglik.likelihoods import Likelihood
from lightning_marglik.reading.interception import Listener, intercept
from lightning_marglik.reading.tape import Operation, Slot, Tape, read_by
from lightning_marglik.snapshots import Snapshot, examples_in
from lightning_marglik.trees import Tree, tensors_in

_DETACHING = {"detach", "__get__", "backward", "register_hook"}
_VIEWS = {Tensor.T, Tensor.mT}


class Recorder(Listener):
    """Records the calls that the step makes itself. Inside a module it does not listen.

    A tensor is live if it comes from a weight or a hyperparameter. Only calls that take or make a
    live one are kept, and their other tensors are copied.

    Args:
        model: The LightningModule.
        batch: The one that the step is about to get.
        likelihood: One that the step may call, though the model does not hold it.

    Attributes:
        backward_passes: How many losses the step has backpropagated itself.
    """

    def __init__(self, model: nn.Module, batch: Any, likelihood: Likelihood | None) -> None:
        super().__init__()
        self.backward_passes = 0
        self._model = model
        self._likelihood = likelihood
        self._is_automatic = getattr(model, "automatic_optimization", True)
        self._examples = examples_in(Tree.of(batch))
        self._paths: dict[Tensor, str] = {
            parameter: name for name, parameter in model.named_parameters()
        }
        self._live: dict[Tensor, Slot] = {}
        self._copied: dict[tuple[int, int], tuple[Slot, Tensor]] = {}  # Holding it keeps its id.
        self._constants: dict[Slot, Tensor] = {}
        self._weights: dict[Slot, str] = {}
        self._untraced: set[Slot] = set()
        self._differentiable: set[Slot] = set()
        self._slots = 0
        self._operations: list[Operation] = []
        self._loss: Slot | None = None
        self._is_listening = False
        self._waiting = ExitStack()
        intercept(self._waiting, model, "training_step", self._step)

    def close(self) -> None:
        """Stop waiting for a step that has not come."""
        self._waiting.close()

    def tape(self, *, waits: bool = False) -> Tape | None:
        """Up to the step's loss or, before it has one, the latest scalar. ``None`` with neither."""
        scalars = [slot for tensor, slot in self._live.items() if not tensor.ndim]
        if not (loss := self._loss or (self._is_listening and scalars and scalars[-1])):
            return None
        whole = Tape(Tree.of({}), None, [], operations=self._operations, loss=loss)
        operations = whole.leading_to([loss]).operations
        used = read_by(operations) | {loss}
        with self.paused():
            constants = {slot: tensor for slot, tensor in self._constants.items() if slot in used}
            kept = Snapshot.of(constants, copy=False, waits=waits)
        return Tape(
            kept.tree,
            self._examples,
            kept.on_host,
            operations=operations,
            weights={slot: path for slot, path in self._weights.items() if slot in used},
            untraced=self._untraced & used,
            differentiable=self._differentiable & used,
            loss=loss,
        )

    def tape_of(self, compute: Callable[[], Tensor]) -> Tape | None:
        """Record ``compute`` in the step's place. Its result stands for the loss."""
        self._is_automatic = True
        self._step(compute)
        return self.tape(waits=True)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let code run unrecorded, and at its full speed."""
        if not self._is_listening:
            yield
            return
        self._is_listening = False
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()
            self._is_listening = True

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        self._is_listening = False  # A mode is off while it handles a call.
        try:
            if name == "backward" and not self._is_automatic:
                self._end(args[0])
            if not torch.is_grad_enabled() and _changes_its_first(name):
                self._forget(args[0])
            if "dropout" in name and kwargs.get("training"):  # A module would follow its mode.
                return self._record(
                    lambda *_, **__: function(*args, **kwargs),
                    function,
                    None,
                    args,
                    kwargs | {"training": False},
                )
            if name in _DETACHING and getattr(function, "__self__", None) not in _VIEWS:
                return function(*args, **kwargs)
            return self._record(function, function, None, args, kwargs)
        finally:
            self._is_listening = True

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.close()  # An optimizer's closure may run the step again.
        with ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            self._intercept_modules(stack)
            if hasattr(self._model, "manual_backward"):
                intercept(stack, self._model, "manual_backward", self._backward)
            stack.enter_context(self)
            stack.callback(setattr, self, "_is_listening", False)
            self._is_listening = True
            result = step(*args, **kwargs)
        if self._is_automatic:
            loss = result.get("loss") if isinstance(result, Mapping) else result
            self._loss = self._slot(loss) if isinstance(loss, Tensor) else None
        self._live = {}
        self._copied = {}
        return result

    def _intercept_modules(self, stack: ExitStack) -> None:
        """Both ``module(x)``, with its hooks, and ``module.forward(x)``."""
        modules: dict[nn.Module, Any] = (
            {self._likelihood: self._likelihood} if self._likelihood else {}
        )
        modules |= {module: path for path, module in self._model.named_modules()}
        for module, path in modules.items():
            directly = f"{path}.forward" if isinstance(path, str) else module
            intercept(stack, module, "_call_impl", partial(self._module, module, path))
            if hasattr(module, "forward"):
                intercept(stack, module, "forward", partial(self._module, module, directly))

    def _module(
        self, module: nn.Module, path: Any, method: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_listening:
            return method(*args, **kwargs)
        with self.paused():
            if any(weight not in self._paths for weight in module.parameters()):
                return method(*args, **kwargs)  # `functional_call` has given it other weights.
            return self._record(method, path, module, args, kwargs)

    def _backward(self, backward: Any, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        with self.paused():
            self._end(loss)
            return backward(loss, *args, **kwargs)

    def _end(self, loss: Tensor) -> None:
        self.backward_passes += 1
        if self.backward_passes == 1:
            self._loss = self._slot(loss)

    def _record(
        self, run: Any, function: Any, module: nn.Module | None, args: Any, kwargs: Any
    ) -> Any:
        if self.backward_passes or not torch.is_grad_enabled():
            return run(*args, **kwargs)
        arguments = Tree.of((args, kwargs))
        is_live = any(
            x in self._live or x in self._paths or x.requires_grad for x in arguments.tensors
        )
        if not (is_live or (module is not None and _has_weights(module))):
            return run(*args, **kwargs)
        arguments = arguments.map(self._slot)
        result = run(*args, **kwargs)
        first = args[0] if args and module is None and isinstance(args[0], Tensor) else None
        is_in_place = first is not None and _changes_its_first(function.__name__)
        results = {
            index: self._result(tensor, arguments.leaves[0] if is_in_place else None)
            for index, tensor in enumerate(tensors_in(first if is_in_place else result))
            if tensor.is_floating_point() or tensor.is_complex()
        }
        if results:
            self._operations.append(Operation(function, arguments, results, is_in_place))
        return result

    def _forget(self, changed: Any) -> None:
        """A tensor that is changed outside autograd no longer follows from the tape."""
        for tensor in (changed, changed._base) if isinstance(changed, Tensor) else ():
            if tensor is not None and tensor not in self._paths:
                self._live.pop(tensor, None)

    def _slot(self, tensor: Tensor) -> Slot:
        """Where an argument comes from."""
        if tensor in self._live:
            return self._live[tensor]
        if tensor in self._paths:
            self._weights[self._result(tensor, None)] = self._paths[tensor]
            return self._live[tensor]
        key = id(tensor), 0 if tensor.is_inference() else version_of(tensor)
        if key not in self._copied:
            slot = self._new_slot()
            self._copied[key] = slot, tensor
            self._constants[slot] = tensor.detach().clone()
            if tensor.grad_fn:
                self._untraced.add(slot)
            if tensor.requires_grad:
                self._differentiable.add(slot)
        return self._copied[key][0]

    def _result(self, tensor: Tensor, slot: Slot | None) -> Slot:
        self._live.pop(tensor, None)  # The latest comes last.
        self._live[tensor] = slot or self._new_slot()
        return self._live[tensor]

    def _new_slot(self) -> Slot:
        self._slots += 1
        return Slot(self._slots)


def _has_weights(module: nn.Module) -> bool:
    has_hyperparameters = (isinstance(each, Hyperparameter) for each in module.modules())
    return any(True for _ in module.parameters()) or any(has_hyperparameters)


def _changes_its_first(name: str) -> bool:
    operators = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")
    return name in operators or (name.endswith("_") and not name.endswith("__"))
