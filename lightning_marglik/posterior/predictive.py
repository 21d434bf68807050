"""The linearised Laplace predictive (Immer, Korzepa and Bauer, 2021)."""

import copy
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import Tensor, distributions, nn

from lightning_marglik.curvature import Linearization
from lightning_marglik.curvature.autograd.sites import SiteFinder
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.devices import chunk
from lightning_marglik.errors import SetupError, TooLargeError
from lightning_marglik.likelihoods import Gaussian
from lightning_marglik.objective import Objective
from lightning_marglik.posterior.covariances import Block, between, explained_by, widest_row
from lightning_marglik.posterior.inputs import Forward, in_pieces, picked, results_of, unpacked
from lightning_marglik.posterior.outputs import Outputs
from lightning_marglik.posterior.route import Route, follow
from lightning_marglik.posterior.targets import (
    DIRECTIONS_AT_ONCE,
    averaged,
    is_over_labels,
    predictive,
    variances,
)
from lightning_marglik.ranks import Ranks
from lightning_marglik.reading.interception import Listener
from lightning_marglik.reading.modes import Modes
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.term import Term
from lightning_marglik.trees import tensors_in

FORMAT = 3
_EXAMPLES_AT_ONCE = 128
_NUMBERS_AT_ONCE = 2**25
_MOST_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Posterior:
    """A Gaussian over the weights, seen through the network's Jacobian.

    Get one from :meth:`MarginalLikelihoodTuner.posterior`. It holds its own copy of the model.

    Attributes:
        model: The copy. Its weights are the mean.
        names: The weights that are uncertain.
        blocks: Their covariance.
        target: What kind of distribution the targets have, and its settings.
        forward: What to predict with in the place of the model's own, if anything.
        route: What a posterior of format 2 does after the network.
    """

    model: nn.Module
    names: list[str]
    blocks: list[Block]
    target: dict[str, Any]
    forward: Forward | None = None
    route: Route | None = None

    def predict(
        self, x: Any, *, method: str = "relative", samples: int = 1000
    ) -> distributions.Distribution:
        """The distribution of the targets, at a backward pass for each output of an example.

        Regression gives a ``Normal``, a ``Laplace`` or a ``StudentT`` that includes the noise, and
        counts a ``NegativeBinomial``. Classification gives a ``Categorical`` or a ``Bernoulli``.

        Args:
            x: As for :meth:`outputs`.
            method: For classification. ``"relative"`` is the calibrated network's prediction,
                flattened as far as the outputs are less certain than on 98% of the training data.
                ``"laplace"`` is the mean over the posterior, which is far too wary if it was tuned.
            samples: How many draws that mean takes.
        """
        if method not in ("relative", "laplace") or samples < 1:
            raise SetupError(
                f'`method` must be "relative" or "laplace", and `samples` at least 1. '
                f"Got {method!r} and {samples}."
            )
        if method == "laplace" and is_over_labels(self.target):
            return averaged(self.target, self.outputs(x), samples)
        return predictive(self.target, *self._moments(x, partial(_variances, self.target)))

    def outputs(self, x: Any, *, joint: bool = False) -> Outputs:
        """The distribution of the network's outputs, without the targets' noise.

        It is worked out on the posterior's device, and returned on that of the inputs. It can be
        differentiated in those of them that require a gradient.

        Args:
            x: What ``forward`` takes: one argument, a tuple of them, or a dict of keywords.
            joint: Whether to correlate the examples. One example's outputs always are.
        """
        return Outputs(*self._moments(x, partial(_covariances, joint), is_whole=joint))

    def _moments(
        self, x: Any, spread: Callable[..., Tensor], is_whole: bool = False
    ) -> list[Tensor]:
        """The outputs, and their ``spread``."""
        tensors = tensors_in(x)
        if not any(tensor.numel() for tensor in tensors):
            raise SetupError("`predict` was given no examples, or none in tensors.")
        is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        with torch.inference_mode(False), torch.set_grad_enabled(is_tracked):
            inputs = replace(Snapshot.around(x), keeps_graph=is_tracked)
            objective, finder = Objective(self.model, Gaussian(1.0)), SiteFinder()
            objective.modes = Modes(nested=self.target.get("nested", {}))
            fitting = _NUMBERS_AT_ONCE // (DIRECTIONS_AT_ONCE * widest_row(self.blocks))
            at_once = chunk(min(_EXAMPLES_AT_ONCE, max(4, fitting)), objective.device)
            parts = []
            with guarded(objective, self.names, Ranks(objective.device)) as weights:
                sizes = math.inf if is_whole else at_once, self.target["ndim"]
                for output, piece in in_pieces(self._run, inputs, *sizes):
                    # Flattened tokens go back to their examples, which are independent.
                    rows = (self.target.get("is_flat") and piece.examples) or len(output)
                    with torch.enable_grad():
                        is_flat = rows < len(output) and len(output) % rows == 0
                        grouped = output.unflatten(0, (rows, -1)) if is_flat else output
                    term = Term(grouped, grouped, Gaussian(1.0))
                    batch = Linearization(term, 1.0, weights, "jacobian", None, finder)
                    with torch.set_grad_enabled(is_tracked):
                        parts.append((output.clone(), spread(self.blocks, batch, len(output))))
            shapes = {output.shape[1:] for output, _ in parts}
            if len(shapes) > 1:  # Each piece was padded to its own length.
                return self._moments(x, spread, is_whole=True)
            return [torch.cat(each).to(tensors[0].device) for each in zip(*parts, strict=True)]

    def _run(self, batch: Snapshot) -> Tensor:
        def call(*args: Any, **kwargs: Any) -> Tensor:
            if self.route:
                return follow(self.route, self.model, *args, **kwargs)
            return picked(results_of(self.model, self.forward, *args, **kwargs), self.target)

        return unpacked(call, batch.restored(self.model))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the weights and their covariance, as tensors and plain values."""
        plain = {"model": self.model.state_dict(), "forward": bool(self.forward), "format": FORMAT}
        torch.save(vars(self) | plain, path)

    @classmethod
    def load(
        cls, path: str | PathLike[str], model: nn.Module, *, forward: Forward | None = None
    ) -> "Posterior":
        """Read what :meth:`save` wrote.

        Args:
            path: The file.
            model: It gives the architecture and the device.
            forward: The one that the posterior was made with, if any. A file holds no code.
        """
        with open(path, "rb") as file:
            try:
                state = torch.load(file, next(model.parameters()).device, weights_only=True)
            except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
                raise SetupError(f"{path} is cut short, or is no posterior: {error}") from error
        if not (isinstance(state, dict) and state.get("format") in range(1, FORMAT + 1)):
            raise SetupError(
                f"{path} is not a posterior, as `save` writes it, of format {FORMAT} or less."
            )
        if state.pop("format") < 3:
            state = _upgraded(state, keeps_route=not forward)
        elif state.pop("forward") != bool(forward):
            raise SetupError(
                f"Load {path} with the `forward=` that it was made with, or with none."
            )
        model = copy_of(model)
        model.load_state_dict(state.pop("model"))
        return cls(model, forward=forward, **state)


def _upgraded(state: dict[str, Any], keeps_route: bool) -> dict[str, Any]:
    """Formats 1 and 2 may hold examples' own gradients, and the first lacks two settings."""
    for block in state["blocks"]:
        if (rows := block.get("explained")) is not None:
            block["explained"] = explained_by(rows @ rows.T, rows, torch.ones_like)
    target = {"familiar": 1e30, "ndim": 0} | state["target"]
    route = state.get("route") if keeps_route else None
    return {key: state[key] for key in ("model", "names", "blocks")} | {
        "target": target,
        "route": route,
    }


def copy_of(model: nn.Module) -> nn.Module:
    """A deep copy. Tensors that a module caches with their graph would stop a plain one."""
    with _Detaching():
        return copy.deepcopy(model)


class _Detaching(Listener):
    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_cached = function is Tensor.__deepcopy__ and not args[0].is_leaf
        return args[0].detach().clone() if is_cached else function(*args, **kwargs)


def _variances(
    target: dict[str, Any], blocks: list[Block], batch: Linearization, rows: int
) -> Tensor:
    found = variances(target, blocks, batch)
    return found if len(found) == rows else found.flatten(0, 1)


def _covariances(is_joint: bool, blocks: list[Block], batch: Linearization, rows: int) -> Tensor:
    examples, width = batch.shape
    side = width * examples if is_joint else width
    size = 24 * examples * width * max(side, widest_row(blocks))
    if size > _MOST_BYTES:
        raise TooLargeError(
            f"The covariance of {examples} examples with {width} outputs each would take "
            f"{size / 2**30:.3g} GiB, and the limit is {_MOST_BYTES >> 30}. Pass fewer examples."
        )
    matrix = between(blocks, batch, list(batch.directions()), "all" if is_joint else "example")
    if not is_joint and (each := rows // examples) > 1:  # A block for each token.
        by_token = matrix.unflatten(2, (each, -1)).unflatten(1, (each, -1)).diagonal(0, 1, 3)
        matrix = by_token.movedim(-1, 1).flatten(0, 1)
    return (matrix + matrix.mT) / 2
