"""K-FAC and the diagonal as BackPACK computes them (Dangel, Kunstner and Hennig, 2020)."""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_marglik.curvature import Curvature, Linearization
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators.base import (
    AdditiveEstimator,
    LogDet,
    LogDetEstimator,
    Plan,
    Statistics,
)
from lightning_marglik.estimators.factors import spectrum
from lightning_marglik.priors import Precision

_INSTEAD = "Use `KFAC()` or `Diagonal()`, which take any network."


@dataclass(kw_only=True)
class BackPACK(LogDetEstimator):
    """The estimators of ``backpack-for-pytorch``, for comparison. Needs the ``backpack`` extra.

    The network must be one ``nn.Sequential`` of layers that BackPACK knows, and it runs on a
    copy. BackPACK's K-FAC differs from :class:`KFAC`: each bias has a block of its own, and a
    convolution's output gradients are summed over positions before they are squared.

    Attributes:
        structure: ``"kfac"`` or ``"diagonal"``.

    Example:
        >>> import math, torch
        >>> from lightning_marglik import log_evidence
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> batch = torch.tensor([[3.0, 0.0], [3.0, 1.0]]), torch.zeros(2)  # I + G = [19 3; 3 2]
        >>> diagonal = BackPACK(structure="diagonal")
        >>> found = log_evidence(model, [batch], likelihood="gaussian", estimator=diagonal)
        >>> round(math.exp(found.log_det))  # 19 × 2
        38
    """

    structure: str = "kfac"

    errs_high = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.structure not in ("kfac", "diagonal"):
            raise SetupError(f'`structure` must be "kfac" or "diagonal", got {self.structure!r}.')

    @property
    def name(self) -> str:
        return f"BackPACK({self.structure}, {self.curvature})"

    def estimate(self, curvature: Curvature, precision: Precision) -> LogDet:
        with self._on_a_copy(curvature) as estimator:
            return estimator.estimate(curvature, precision)

    def prepare(self, curvature: Curvature, growth: float = 1.0) -> Plan:
        with self._on_a_copy(curvature) as estimator:
            for batch in curvature.first_batch("fisher"):
                estimator.statistics(batch)
        return Plan(self)

    @contextmanager
    def _on_a_copy(self, curvature: Curvature) -> Iterator["_OnCopy"]:
        from backpack import extend

        if curvature.survey().inner:
            raise SetupError(
                f"BackPACK cannot differentiate the network in {sorted(curvature.survey().inner)}. "
                + _INSTEAD
            )
        network = _network(curvature)
        copies: dict[int, Any] = {}
        for layer in network.modules():
            if not (
                isinstance(layer, nn.Sequential)
                or type(layer).__module__.startswith(("torch.nn", "backpack"))
            ):
                raise SetupError(f"BackPACK lacks a layer: {type(layer).__name__}. {_INSTEAD}")
        # `extend` leaves hooks that break ordinary training, and that refuse in-place layers.
        extended = extend(copy.deepcopy(network, copies))
        for module in extended.modules():
            if getattr(module, "inplace", False):
                module.inplace = False
        weights = {name: copies[id(weight)] for name, weight in curvature.weights.items()}
        calls: deque[tuple[Tensor, Tensor]] = deque(maxlen=4 * len(curvature.survey().scales))
        curvature.passes.forget()
        with network.register_forward_hook(lambda _, args, output: calls.append((args[0], output))):
            yield _OnCopy(
                curvature=self.curvature,
                structure=self.structure,
                network=extended,
                weights=weights,
                calls=calls,
            )


class _Columns(nn.MSELoss):
    """Stands where BackPACK expects a loss, and hands it the root of any likelihood's curvature."""

    columns: Tensor


@dataclass(kw_only=True)
class _OnCopy(AdditiveEstimator):
    structure: str
    network: nn.Module
    weights: dict[str, Tensor]
    calls: deque[tuple[Tensor, Tensor]]

    def statistics(self, batch: Linearization) -> Statistics:
        field = self._backpropagate(batch)
        if self.structure == "diagonal":
            return {
                (name, "whole"): getattr(w, field).reshape(1, -1)
                for name, w in self.weights.items()
            }
        sums: Statistics = {"examples": batch.term.output.new_tensor(batch.shape[0])}
        for name, weight in self.weights.items():
            outputs, *inputs = getattr(weight, field)
            sums[name, "whole"] = outputs[None]
            if inputs:
                sums[name, "inputs"] = batch.shape[0] * inputs[0][None]
        return sums

    def log_det(self, statistics: Statistics, precision: Precision) -> Tensor:
        if precision.ratios:
            raise SetupError(f"BackPACK cannot give each input a precision. {_INSTEAD}")
        parts = []
        for name in self.weights:
            values = spectrum(statistics[name, "whole"]) / precision[name]
            if (name, "inputs") in statistics:
                values = values.T * spectrum(statistics[name, "inputs"] / statistics["examples"])
            parts.append(values.log1p().sum())
        return torch.stack(parts).sum()

    def _backpropagate(self, batch: Linearization) -> str:
        """Run BackPACK, and return the attribute under which it left each weight's result."""
        from backpack import backpack, extend
        from backpack.extensions import KFLR, DiagGGNExact
        from backpack.extensions.module_extension import ModuleExtension

        class HandOver(ModuleExtension):
            def backpropagate(self, extension: Any, module: _Columns, *_: Any) -> Tensor:
                return module.columns

        matching = [x for x, output in self.calls if torch.equal(output, batch.term.output)]
        if not matching:
            raise SetupError(f"BackPACK needs the output of its Sequential, unchanged. {_INSTEAD}")
        extension = KFLR() if self.structure == "kfac" else DiagGGNExact()
        extension.set_module_extension(_Columns, HandOver())
        loss = extend(_Columns())
        loss.columns = torch.stack(list(batch.directions()))
        differentiable = torch.is_grad_enabled()
        with torch.enable_grad():
            output = self.network(matching[-1].detach())
            value = loss(output, output.detach())
        try:
            with backpack(extension):
                torch.autograd.grad(value, [*self.weights.values()], create_graph=differentiable)
        except NotImplementedError as error:
            raise SetupError(f"BackPACK lacks a layer: {error}. {_INSTEAD}") from error
        return extension.savefield


def _network(curvature: Curvature) -> nn.Module:
    """The outermost Sequential, or the one layer, that holds every weight once."""
    weights = set(curvature.weights.values())
    holders = [m for m in curvature.objective.model.modules() if weights <= set(m.parameters())]
    network = next((m for m in holders if isinstance(m, nn.Sequential)), holders[-1])
    uses = [p for _, p in holders[0].named_parameters(remove_duplicate=False) if p in weights]
    if len(uses) > len(weights):
        raise SetupError(f"BackPACK cannot take tied weights. {_INSTEAD}")
    return network
