"""The linearised Laplace predictive (Immer, Korzepa and Bauer, 2021)."""

import copy
import math
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

import torch
from torch import Tensor, distributions, nn

from lightning_marglik.batches import logits_of, network_of
from lightning_marglik.curvature import Column, Curvature, Linearization
from lightning_marglik.curvature.autograd.sites import SiteFinder
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.devices import chunk
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, Exact, LogDetEstimator
from lightning_marglik.likelihoods import Gaussian
from lightning_marglik.objective import Objective
from lightning_marglik.posterior.covariances import Block, covariance, variance
from lightning_marglik.posterior.targets import described, predictive
from lightning_marglik.priors import Precision
from lightning_marglik.ranks import Ranks
from lightning_marglik.reading.route import Route, follow
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.term import Term
from lightning_marglik.trees import tensors_in

FORMAT = 2  # The first had no route.
_EXACT_SIDE = 4000
_EXACT_NUMBERS = 1e8
_EXAMPLES_AT_ONCE = 128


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
    """

    model: nn.Module
    names: list[str]
    blocks: list[Block]
    target: dict[str, Any]
    route: Route | None = None

    @torch.inference_mode(False)
    def predict(
        self, x: Tensor | Mapping[str, Tensor] | tuple[Tensor, ...]
    ) -> distributions.Distribution:
        """The distribution of the targets for a batch of inputs, at a backward pass per output.

        It is worked out on the posterior's device, and returned on that of the inputs.

        Regression gives a ``Normal``, a ``Laplace`` or a ``StudentT`` that includes the noise, and
        counts a ``NegativeBinomial``. Classification gives a ``Categorical`` or a ``Bernoulli``,
        by the probit approximation to each class's log odds.

        Args:
            x: What ``forward`` takes: a tensor, a tuple of arguments, or a dict of keywords. If
                ``training_step`` calls other modules instead, what it gives the first of them.
        """
        objective = Objective(self.model, Gaussian(1.0))
        with guarded(objective, self.names, Ranks(objective.device)) as weights:
            finder = SiteFinder()
            parts = [
                self._moments(self._linearize(part, objective, weights, finder))
                for part in _split(x, chunk(_EXAMPLES_AT_ONCE, objective.device))
            ]
        device = tensors_in(x)[0].device
        mean, spread = (torch.cat(tensors).to(device) for tensors in zip(*parts, strict=True))
        return predictive(self.target, mean, spread)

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
        model = copy_of(model)
        model.load_state_dict(state.pop("model"))
        return cls(model, **state)

    @classmethod
    def fit(
        cls,
        curvature: Curvature,
        precision: Precision,
        estimator: LogDetEstimator | None,
        model: nn.Module,
        route: Route | None,
    ) -> "Posterior":
        """Build it inside ``guarded``. ``model`` is a copy that was made outside."""
        rows = sum(map(sum, curvature.rows("ggn")))
        weights = curvature.n_weights
        side = min(rows, weights)
        is_small = side <= _EXACT_SIDE and side * weights <= _EXACT_NUMBERS
        estimator = estimator or (Exact() if is_small else KFAC(curvature="fisher"))
        target = described(curvature.survey().terms[0][0])
        blocks = covariance(curvature, precision, estimator)
        return cls(model, list(curvature.weights), blocks, target, route)

    def _linearize(
        self, x: Any, objective: Objective, weights: dict[str, Tensor], finder: SiteFinder
    ) -> Linearization:
        x = Snapshot.around(x).restored(self.model)
        args, kwargs = ((), x) if isinstance(x, Mapping) else (x, {})
        with torch.enable_grad():
            if self.route:
                output = follow(self.route, self.model, args, kwargs)
            else:
                output = logits_of(network_of(self.model)(*args, **kwargs))
            output = torch.atleast_1d(output)
        return Linearization(
            Term(output, output, Gaussian(1.0)), 1.0, weights, "jacobian", None, finder
        )

    def _moments(self, batch: Linearization) -> tuple[Tensor, Tensor]:
        """The mean and the variance of each output or, over classes, of each one's log odds."""
        output = batch.term.output
        means = []
        variances = []
        for direction in batch.directions():
            mean = (direction * output).reshape(len(output), -1).sum(1)
            if self.target["kind"] == "categorical":
                dim = self.target["class_dim"]
                position = direction.sum(dim, keepdim=True)
                rivals = output.masked_fill(direction > 0, -math.inf)
                mean -= (position * rivals.logsumexp(dim, keepdim=True)).flatten(1).sum(1)
                direction = direction - position * rivals.softmax(dim)
            means.append(mean)
            variances.append(
                variance(self.blocks, batch, Column(output, direction, batch.weights, batch.sites))
            )
        return torch.stack(means, 1).view(output.shape), torch.stack(variances, 1).view(
            output.shape
        )


def copy_of(model: nn.Module) -> nn.Module:
    """A deep copy. Tensors that a module caches with their graph would stop a plain one."""
    cached = [
        v for module in model.modules() for v in vars(module).values() if isinstance(v, Tensor)
    ]
    return copy.deepcopy(model, {id(v): v.detach().clone() for v in cached if not v.is_leaf})


def _split(x: Any, at_once: int) -> Iterator[Any]:
    """The arguments of ``forward``, a few examples at a time."""
    tensors = list(x.values()) if isinstance(x, Mapping) else [x] if isinstance(x, Tensor) else x
    if not len(tensors[0]):
        raise SetupError("`predict` was given no examples.")
    # Nearly equal parts: a lone last example would lose its dimension to `squeeze()`.
    count = math.ceil(len(tensors[0]) / at_once)
    for part in zip(*(tensor.tensor_split(count) for tensor in tensors), strict=True):
        yield dict(zip(x, part, strict=True)) if isinstance(x, Mapping) else part
