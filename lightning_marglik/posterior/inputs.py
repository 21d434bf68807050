"""From whatever a user gives ``predict`` to the outputs that the likelihood takes."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_marglik.batches import logits_of, network_of
from lightning_marglik.errors import SetupError, blamed
from lightning_marglik.likelihoods import Gaussian
from lightning_marglik.objective import Objective
from lightning_marglik.reading.route import Route, follow
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.trained import read_step
from lightning_marglik.trees import tensors_in


def form_of(batch: Any) -> list[str] | None:
    """What tells a training batch from the network's input, unless it is only that."""
    if len(tensors_in(batch)) < 2:
        return None
    if isinstance(batch, Mapping):
        return sorted(map(str, batch))
    if isinstance(batch, list | tuple):
        return [f"{x.ndim} {x.is_floating_point()}" if torch.is_tensor(x) else "" for x in batch]
    return [type(batch).__name__]


@dataclass(frozen=True)
class Inputs:
    """A batch, and the function that gives its outputs. Run it inside ``guarded``."""

    batch: Snapshot
    run: Callable[[Snapshot], Tensor]

    @classmethod
    def of(cls, x: Any, model: nn.Module, route: Route | None, form: list[str] | None) -> "Inputs":
        """A batch of the training ``form`` goes through the step, and the rest to the network."""
        batch = replace(Snapshot.around(x), keeps_graph=torch.is_grad_enabled())
        if not any(tensor.numel() for tensor in batch.tree.tensors):
            raise SetupError("`predict` was given no examples, or none in tensors.")
        through_network = partial(_through_network, model, route)
        if form is None or form_of(x) != form:
            return cls(batch, through_network)
        with ExitStack() as stack:
            if not isinstance(x, list | tuple | Mapping):  # A graph may lack its labels.
                stack.enter_context(suppress(SetupError))
            return cls._for_step(batch, model, route)
        return cls(batch, through_network)

    @classmethod
    def _for_step(cls, batch: Snapshot, model: nn.Module, route: Route | None) -> "Inputs":
        objective = Objective(model, Gaussian(1.0))
        if route and not hasattr(model, "marglik_step"):
            if batch.keeps_graph:
                raise SetupError(
                    "A gradient cannot be followed through `training_step`. Give the network's "
                    "input alone, without the targets."
                )
            objective, (batch, again) = read_step(Objective(model, None), [batch] * 2, 0, False)
            pairs = zip(batch.tree.tensors, again.tree.tensors, strict=False)
            if not all(first.equal(second) for first, second in pairs):
                raise SetupError(
                    "`training_step` changes its batch at random. Give `predict` the network's "
                    "input alone, without the targets."
                )
        return cls(batch, lambda part: objective.terms(part)[0].output)

    def outputs(self, at_once: float, ndim: int) -> Iterator[Tensor]:
        """With their graphs, for about ``at_once`` examples at a time if that changes nothing.

        ``ndim`` is that of training's outputs.
        """
        count = max(1, math.ceil((self.batch.examples or 0) / at_once))
        # The pieces are nearly equal: a lone last example would lose its dimension to `squeeze()`.
        for piece in self.batch.pieces(count if count == 1 or self._can_be_cut(count) else 1):
            with torch.enable_grad():
                output = self.run(piece)
                is_squeezed = piece.examples == 1 and output.ndim < ndim
                output = torch.atleast_1d(output[None] if is_squeezed else output)
            yield output

    def _can_be_cut(self, count: int) -> bool:
        """Whether two pieces give apart what they give together."""
        both = self.batch.pieces(math.ceil(count / 2))[0]
        with suppress(SetupError), blamed(Exception, SetupError):
            together, apart = self.run(both), torch.cat([self.run(x) for x in both.pieces(2)])
            tolerance = 1e-5 * together.nan_to_num(0, 0, 0).abs().median().item()
            return apart.shape == together.shape and apart.allclose(together, 1e-5, 10 * tolerance)
        return False


def _through_network(model: nn.Module, route: Route | None, batch: Snapshot) -> Tensor:
    """A tuple is first taken for several arguments, a dict for keywords, and a list for one."""

    def call(*args: Any, **kwargs: Any) -> Tensor:
        if route:
            return follow(route, model, args, kwargs)
        return logits_of(network_of(model)(*args, **kwargs))

    x = batch.restored(model)
    if not isinstance(x, list | tuple | Mapping):
        return call(x)
    ways = [lambda: call(**x) if isinstance(x, Mapping) else call(*x), lambda: call(x)]
    first, second = ways if type(x) is tuple or isinstance(x, Mapping) else ways[::-1]
    try:
        return first()
    except (TypeError, AttributeError):
        return second()
