"""The optimizers' own weight decay: read it, and keep it off the weights that the prior covers."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

# These add `weight_decay × θ` to the gradient, which is a Gaussian prior. Others shrink θ directly.
_COUPLED = (
    *(
        torch.optim.SGD,
        torch.optim.Adam,
        torch.optim.RMSprop,
        torch.optim.Adagrad,
        torch.optim.ASGD,
    ),
    *(torch.optim.Adadelta, torch.optim.Adamax, torch.optim.NAdam, torch.optim.RAdam),
)


def own_decay(optimizers: Iterable[Optimizer], *, coupled_only: bool) -> dict[Tensor, float]:
    """The weight decay of every parameter that an optimizer trains."""
    return {
        parameter: float(group.get("weight_decay") or 0)
        if _is_coupled(optimizer, group) or not coupled_only
        else 0.0
        for optimizer in optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    }


class Suspension:
    """Turns weight decay off for some parameters, for one step.

    Between steps the optimizer is as the user made it, so schedulers and checkpoints see no
    change. A group that also holds other parameters is split for the step, and they keep theirs.
    """

    def __init__(self, optimizer: Optimizer, covered: Collection[Tensor]) -> None:
        self._optimizer, self._groups = optimizer, len(optimizer.param_groups)
        self._saved: list[tuple[dict[str, Any], dict[str, Any]]] = []
        for group in list(optimizer.param_groups):
            if not group.get("weight_decay"):
                continue
            self._saved.append((group, {key: group[key] for key in ("params", "weight_decay")}))
            if others := [p for p in group["params"] if p.requires_grad and p not in covered]:
                optimizer.param_groups.append(group | {"params": others})
                group["params"] = [p for p in group["params"] if p in covered]
            group["weight_decay"] = 0.0

    def end(self) -> None:
        """Put the optimizer back."""
        del self._optimizer.param_groups[self._groups :]
        for group, original in self._saved:
            group.update(original)


def _is_coupled(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    decoupled = isinstance(optimizer, torch.optim.AdamW) or group.get("decoupled_weight_decay")
    return isinstance(optimizer, _COUPLED) and not decoupled
