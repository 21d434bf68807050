"""Tape the next call of ``training_step``, and change nothing that it computes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode

from lightning_marglik.curvature.autograd.graph import version_of
from lightning_marglik.devices import random_mark
from lightning_marglik.hyperparameters import Hyperparameter
from lightning_marglik.objective import Objective
from lightning_marglik.reading.attributes import LEFT, Attributes, Traced, copied
from lightning_marglik.reading.interception import Listener, eagerly, intercept
from lightning_marglik.reading.modes import by_path
from lightning_marglik.reading.tape import Operation, Origin, Slot, Tape, read_by
from lightning_marglik.snapshots import Snapshot, examples_in, shapes_in
from lightning_marglik.trees import Tree, occurrences, tensors_in
from lightning_marglik.watching.witness import Witness

_DETACHING = {"detach", "detach_", "__get__", "backward", "register_hook"}
_VIEWS = {Tensor.T, Tensor.mT}


class Recorder(Listener):
    """Records the calls that the step makes itself. Inside a module it does not listen.

    A tensor is live if it comes from a weight or a hyperparameter. Only calls that take or make a
    live one are kept, and their other tensors are copied.

    Args:
        objective: With the LightningModule.
        batch: The one that the step is about to get.
        origins: With several loaders, the one that each of its tensors comes from.
        witness: It notes what the calls give, to check a replay by.

    Attributes:
        has_rivals: Whether the step backpropagated further losses, for other optimizers.
        is_time_major: Whether a layer took the batch's first dimension for time.
    """

    def __init__(
        self,
        objective: Objective,
        batch: Any,
        origins: Mapping[Tensor, Origin] = {},
        witness: Witness | None = None,
    ) -> None:
        super().__init__()
        self.witness = witness
        self.has_rivals = self.is_time_major = False
        self._objective = objective
        self._model = model = objective.model
        self._is_automatic = getattr(model, "automatic_optimization", True)
        self._shapes = shapes_in(Tree.of(batch))
        self._origins = dict(origins)
        self._paths: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        self._module_paths = {module: path for path, module in by_path(model)}
        self._called: set[nn.Module] = set()
        self._live: dict[Tensor, Slot] = {}
        self._copied: dict[tuple[int, int], tuple[Slot, Tensor]] = {}  # Holding it keeps its id.
        self._constants: dict[Slot, Tensor] = {}
        self._weights: dict[Slot, str] = {}
        self._untraced: set[Slot] = set()
        self._differentiable: set[Slot] = set()
        self._slots: dict[Slot, Origin | None] = {}
        self._operations: list[Operation] = []
        self._losses: list[Tensor] = []
        self._loss: Slot | None = None
        self._mark = 0
        self._drawn: int | None = None
        self._is_listening = False
        self._waiting = ExitStack()
        intercept(self._waiting, model, "training_step", self._step)
        # From now on, since DDP may call the step from inside a compiled module.
        self._eager = ExitStack()
        self._eager.enter_context(eagerly())

    def close(self) -> None:
        """Stop waiting for a step that has not come."""
        self._waiting.close()
        self._eager.close()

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
            examples_in(self._shapes),
            kept.on_host,
            shapes=self._shapes,
            operations=operations,
            weights={slot: path for slot, path in self._weights.items() if slot in used},
            untraced=self._untraced & used,
            differentiable=self._differentiable & used,
            loss=loss,
            origins={slot: origin for slot, origin in self._slots.items() if origin},
            drawn=self._drawn,
        )

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let code run unrecorded, and at its full speed unless the step has a mode of its own."""
        was_listening, self._is_listening = self._is_listening, False
        is_on_top = was_listening and _get_current_function_mode() is self
        if is_on_top:
            self.__exit__(None, None, None)
        try:
            yield
        finally:
            if is_on_top:
                self.__enter__()
            self._is_listening = was_listening

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._is_listening:
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        with self.paused():
            if name == "backward" and not self._is_automatic:
                self._end(args[0])
            is_init = getattr(function, "__module__", "") == "torch.nn.init"
            if name == "detach_":
                self._live.pop(args[0], None)
            elif is_init or (not torch.is_grad_enabled() and _changes_its_first(name)):
                self._forget(next(iter((*args, *kwargs.values()))))
            if is_init or (name in _DETACHING and getattr(function, "__self__", 0) not in _VIEWS):
                return self._tracked(function, args, kwargs)
            return self._record(function, function, None, args, kwargs)

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._waiting.close()  # An optimizer's closure may run the step again.
        self._mark = random_mark(self._objective.device)
        with self._eager, ExitStack() as stack:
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
        self._live, self._copied, self._origins, self._losses = {}, {}, {}, []
        return result

    def _intercept_modules(self, stack: ExitStack) -> None:
        """Both ``module(x)``, with its hooks, and ``module.forward(x)``."""
        reader, given = self._objective.reader, self._objective.likelihood
        modules: dict[nn.Module, Any] = {
            x: x for x in (reader.callable if reader else [given]) if x
        }
        modules |= {module: path for path, module in self._model.named_modules()}
        for module, path in modules.items():
            directly = f"{path}.forward" if isinstance(path, str) else module
            intercept(stack, module, "_call_impl", partial(self._module, module, path))
            if hasattr(module, "forward"):
                intercept(stack, module, "forward", partial(self._module, module, directly))

    def _module(
        self, module: nn.Module, path: Any, method: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.witness and not vars(module).get("batch_first", True) and args:
            shape = getattr(args[0], "shape", ())[:2]
            self.is_time_major |= len({*shape}) > 1 and any(x[:2] == shape for x in self._shapes)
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
        """Several losses for one optimizer, as in truncated backpropagation, are averaged."""
        if self.witness:
            self.witness.is_open = False  # An optimizer may step before the next call.
        if self._losses and len(getattr(self._model._trainer, "optimizers", ())) > 1:
            self.has_rivals = True
            return
        self._losses.append(loss)
        if len(self._losses) > 1:
            with torch.enable_grad():
                loss = self._record(_mean, _mean, None, self._losses, {})
        self._loss = self._slot(loss)

    def _record(
        self, run: Any, function: Any, module: nn.Module | None, args: Any, kwargs: Any
    ) -> Any:
        if self.has_rivals or not torch.is_grad_enabled():
            return self._tracked(run, args, kwargs)
        given = Tree.of((args, kwargs))
        is_live = any(x in self._live or x in self._paths or x.requires_grad for x in given.tensors)
        if not (is_live or (module is not None and _has_weights(module))):
            return self._tracked(run, args, kwargs)
        if not self._operations:
            self._note_rows(given.tensors)
        first = args[0] if args and module is None and isinstance(args[0], Tensor) else None
        is_in_place = first is not None and _changes_its_first(getattr(function, "__name__", ""))
        if (
            first is not None
            and is_in_place
            and first._base is not None
            and first not in self._live
        ):
            self._result(first._base, self._slot(first._base))  # The write makes that live too.
        arguments, assigned = given.map(self._slot), list[Slot]()
        attributes = self._attributes(module, assigned) if isinstance(function, str) else None
        device = getattr(_get_current_function_mode(), "device", None) if attributes else None
        held = chain(given.tensors, () if module is None else module.parameters())
        weights = ((self._paths[x], x) for x in held if x in self._paths)
        with self.witness.watching(weights) if self.witness else nullcontext() as note:
            result = self._tracked(run, args, kwargs)
        tensors = occurrences(first if is_in_place else result)
        results = {
            index: self._result(tensor, arguments.leaves[0] if is_in_place else None)
            for index, tensor in enumerate(tensors)
            if tensor.is_floating_point() or tensor.is_complex()
        }
        if results:
            described = is_in_place, attributes, assigned, device
            self._operations.append(Operation(function, arguments, results, *described))
            if note:
                note(self._operations[-1], tensors)
        return result

    def _tracked(self, run: Any, args: Any, kwargs: Any) -> Any:
        """Make a call, and pass on to its results the largest loader that it draws on."""
        result = run(*args, **kwargs)
        given = tensors_in((args, kwargs)) if self._origins else []
        if origins := [self._origins[x] for x in given if x in self._origins]:
            self._origins |= dict.fromkeys(tensors_in(result), max(origins, key=lambda x: x.n_data))
        return result

    def _note_rows(self, given: list[Tensor]) -> None:
        shapes = [x.shape for x in given if x.ndim and x not in self._paths and not x.is_nested]
        if not shapes or random_mark(self._objective.device) == self._mark:
            return
        rows, each = shapes[0][0], shapes[0][1:].numel()
        of_batch = (  # All of its rows, or some that are whole.
            x[0] == rows or (x[0] > rows and x[1:].numel() == each) for x in self._shapes if x
        )
        if not any(of_batch):
            self._drawn = rows

    def _attributes(self, module: Any, assigned: list[Slot]) -> Attributes:
        def traced(tensor: Tensor, owner: nn.Module) -> Any:
            if tensor in self._live:
                assigned.append(self._live[tensor])
                return Traced(assigned[-1])
            # The graph is of an earlier step, or else of a call that a replay makes too.
            return LEFT if owner in self._called or not tensor.grad_fn else copied(tensor)

        parts = {self._module_paths.get(part, ""): part for part in module.modules()}
        attributes = Attributes(parts, traced)
        self._called.update(parts.values())
        return attributes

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
        base = tensor._base
        if base is not None and base in self._live and base in self._written():
            layout = tensor.shape, tensor.stride(), tensor.storage_offset()
            arguments = Tree.of(((base, *layout), {})).map(self._slot)
            results = {0: self._result(tensor, None)}
            self._operations.append(Operation(Tensor.as_strided, arguments, results))
            return results[0]
        key = id(tensor), 0 if tensor.is_inference() else version_of(tensor)
        if key not in self._copied:
            slot = self._new_slot(tensor)
            self._copied[key] = slot, tensor
            self._constants[slot] = tensor.detach().clone()
            if tensor.grad_fn:
                self._untraced.add(slot)
            if tensor.requires_grad:
                self._differentiable.add(slot)
        return self._copied[key][0]

    def _written(self) -> set[Tensor]:
        """The constants that have become live, by a write into them."""
        return {tensor for slot, tensor in self._copied.values() if self._live.get(tensor) == slot}

    def _result(self, tensor: Tensor, slot: Slot | None) -> Slot:
        self._live.pop(tensor, None)  # The latest comes last.
        self._live[tensor] = slot or self._new_slot(tensor)
        return self._live[tensor]

    def _new_slot(self, tensor: Tensor) -> Slot:
        slot = Slot(len(self._slots) + 1)
        self._slots[slot] = self._origins.get(tensor)
        return slot


def _mean(*losses: Tensor) -> Tensor:
    return torch.stack([loss.sum() for loss in losses]).mean()


def _has_weights(module: nn.Module) -> bool:
    has_hyperparameters = (isinstance(each, Hyperparameter) for each in module.modules())
    return any(True for _ in module.parameters()) or any(has_hyperparameters)


def _changes_its_first(name: str) -> bool:
    operators = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")
    return name in operators or (name.endswith("_") and not name.endswith("__"))
