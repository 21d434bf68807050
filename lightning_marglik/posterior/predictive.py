"""The linearised Laplace predictive (Immer, Korzepa and Bauer, 2021)."""

import copy
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass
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
from lightning_marglik.posterior.covariances import Block, between, widest_row
from lightning_marglik.posterior.inputs import Inputs
from lightning_marglik.posterior.outputs import Outputs
from lightning_marglik.posterior.targets import (
    DIRECTIONS_AT_ONCE,
    averaged,
    is_over_labels,
    predictive,
    variances,
)
from lightning_marglik.ranks import Ranks
from lightning_marglik.reading.route import Route
from lightning_marglik.term import Term
from lightning_marglik.trees import tensors_in

FORMAT = 2  # The first had no route and no form.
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
        route: What the training step did between the network's input and the loss, unless
            ``forward`` is just that.
        form: That of a whole training batch.
    """

    model: nn.Module
    names: list[str]
    blocks: list[Block]
    target: dict[str, Any]
    route: Route | None = None
    form: list[str] | None = None

    def predict(
        self, x: Any, *, method: str = "relative", samples: int = 1000
    ) -> distributions.Distribution:
        """The distribution of the targets, at a backward pass for each output of an example.

        Regression gives a ``Normal``, a ``Laplace`` or a ``StudentT`` that includes the noise, and
        counts a ``NegativeBinomial``. Classification gives a ``Categorical`` or a ``Bernoulli``.

        Args:
            x: As for :meth:`outputs`.
            method: For classification. ``"relative"`` is the network's own prediction, flattened as
                far as the outputs are less certain than on 98% of the training data. ``"laplace"``
                is the mean prediction over the posterior, which is far too wary if it was tuned.
            samples: How many draws that mean takes.
        """
        if method not in ("relative", "laplace") or samples < 1:
            raise SetupError(
                f'`method` must be "relative" or "laplace", and `samples` at least 1. '
                f"Got {method!r} and {samples}."
            )
        if method == "laplace" and is_over_labels(self.target):
            return averaged(self.target, self.outputs(x), samples)
        return predictive(self.target, *self._moments(x, partial(variances, self.target)))

    def outputs(self, x: Any, *, joint: bool = False) -> Outputs:
        """The distribution of the network's outputs, without the targets' noise.

        It is worked out on the posterior's device, and returned on that of the inputs. It can be
        differentiated in those of them that require a gradient.

        Args:
            x: What ``forward`` takes: one argument, a tuple of them, or a dict of keywords. If the
                step calls other modules instead, what it gives the first of them. Or a whole batch,
                as ``training_step`` gets it, with any targets.
            joint: Whether to correlate the examples. One example's outputs always are.
        """
        return Outputs(*self._moments(x, partial(_covariances, joint), is_whole=joint))

    def _moments(
        self, x: Any, spread: Callable[[list[Block], Linearization], Tensor], is_whole: bool = False
    ) -> list[Tensor]:
        """The outputs, and their ``spread``."""
        tensors = tensors_in(x)
        is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        with torch.inference_mode(False), torch.set_grad_enabled(is_tracked):
            inputs = Inputs.of(x, self.model, self.route, self.form)
            objective, finder = Objective(self.model, Gaussian(1.0)), SiteFinder()
            fitting = _NUMBERS_AT_ONCE // (DIRECTIONS_AT_ONCE * widest_row(self.blocks))
            at_once = chunk(min(_EXAMPLES_AT_ONCE, max(4, fitting)), objective.device)
            parts = []
            with guarded(objective, self.names, Ranks(objective.device)) as weights:
                for output in inputs.outputs(
                    math.inf if is_whole else at_once, self.target["ndim"]
                ):
                    term = Term(output, output, Gaussian(1.0))
                    batch = Linearization(term, 1.0, weights, "jacobian", None, finder)
                    with torch.set_grad_enabled(is_tracked):
                        parts.append((output.clone(), spread(self.blocks, batch)))
            shapes = {output.shape[1:] for output, _ in parts}
            if len(shapes) > 1:  # Each piece was padded to its own length.
                return self._moments(x, spread, is_whole=True)
            return [torch.cat(each).to(tensors[0].device) for each in zip(*parts, strict=True)]

    def save(self, path: str | PathLike[str]) -> None:
        """Write the weights and their covariance, as tensors and plain values."""
        torch.save(vars(self) | {"model": self.model.state_dict(), "format": FORMAT}, path)

    @classmethod
    def load(cls, path: str | PathLike[str], model: nn.Module) -> "Posterior":
        """Read what :meth:`save` wrote. ``model`` gives the architecture and the device."""
        with open(path, "rb") as file:
            try:
                state = torch.load(file, next(model.parameters()).device, weights_only=True)
            except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
                raise SetupError(f"{path} is cut short, or is no posterior: {error}") from error
        if not (isinstance(state, dict) and state.pop("format", None) in range(1, FORMAT + 1)):
            raise SetupError(
                f"{path} is not a posterior, as `save` writes it, of format {FORMAT} or less."
            )
        state["target"] = {"familiar": 1e30, "ndim": 0} | state["target"]  # Format 1 lacks both.
        model = copy_of(model)
        model.load_state_dict(state.pop("model"))
        return cls(model, **state)


def copy_of(model: nn.Module) -> nn.Module:
    """A deep copy. Tensors that a module caches with their graph would stop a plain one."""
    cached = [
        v for module in model.modules() for v in vars(module).values() if isinstance(v, Tensor)
    ]
    return copy.deepcopy(model, {id(v): v.detach().clone() for v in cached if not v.is_leaf})


def _covariances(is_joint: bool, blocks: list[Block], batch: Linearization) -> Tensor:
    examples, width = batch.shape
    side = width * examples if is_joint else width
    size = 24 * examples * width * max(side, widest_row(blocks))
    if size > _MOST_BYTES:
        raise TooLargeError(
            f"The covariance of {examples} examples with {width} outputs each would take "
            f"{size / 2**30:.3g} GiB, and the limit is {_MOST_BYTES >> 30}. Pass fewer examples."
        )
    matrix = between(blocks, batch, list(batch.directions()), "all" if is_joint else "example")
    return (matrix + matrix.mT) / 2
