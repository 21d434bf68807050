"""What an optimizer's own ``weight_decay`` is, and how to change it for one step."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, optim
from torch.optim import Optimizer

Group = dict[str, Any]

_COUPLED = (optim.SGD, optim.ASGD, optim.Adadelta, optim.Adagrad, optim.RMSprop)
_COUPLED += (optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam)  # type: ignore[assignment]


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer that takes the step for a wrapper such as Lookahead or ZeRO, or else itself."""
    inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    return innermost(inner[0]) if len(inner) == 1 else optimizer


def is_coupled(optimizer: Optimizer, group: Group) -> bool:
    """Whether a group's decay is added to its gradient, which makes it a Gaussian prior.

    That is so in torch's older optimizers. Any other is taken to shrink the weights as AdamW does.
    """
    return isinstance(innermost(optimizer), _COUPLED) and not group.get("decoupled_weight_decay")


def decay_of(group: Group) -> float:
    """A group's own ``weight_decay``."""
    return float(group.get("weight_decay") or 0)


def rate_of(group: Group) -> float:
    """A group's learning rate, or 1 if its optimizer sets its own."""
    return 1.0 if group.get("lr") is None else float(group["lr"])


def trained(parameters: Mapping[str, Tensor], optimizers: Iterable[Optimizer]) -> list[str]:
    """The names of the parameters that require a gradient and are in an optimizer."""
    stepped = coupled_decay(optimizers)
    return [name for name, p in parameters.items() if p.requires_grad and p in stepped]


def coupled_decay(optimizers: Iterable[Optimizer]) -> dict[Tensor, float]:
    """The coupled weight decay of every parameter that an optimizer trains."""
    decays: dict[Tensor, float] = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            decays |= dict.fromkeys(group["params"], decay_of(group) * is_coupled(optimizer, group))
    return decays


class Override:
    """Gives some parameters another ``weight_decay``, for one step.

    Between steps the optimizer is as the user made it, so schedulers and checkpoints see no
    change. A group whose parameters now differ is split for the step.
    """

    def __init__(self, optimizer: Optimizer, decays: Mapping[Tensor, float]) -> None:
        self._optimizer = optimizer
        self._added: list[Group] = []
        self._changed: list[tuple[Group, Group, Group]] = []
        for group in list(optimizer.param_groups):
            if not any(parameter in decays for parameter in group["params"]):
                continue
            by_decay: dict[float, list[Tensor]] = {}
            for parameter in group["params"]:
                by_decay.setdefault(decays.get(parameter, decay_of(group)), []).append(parameter)
            first, *rest = ({"weight_decay": d, "params": ps} for d, ps in by_decay.items())
            self._changed.append((group, {key: group[key] for key in first}, first))
            self._added += [group | part for part in rest]
            group.update(first)
        optimizer.param_groups.extend(self._added)

    def end(self) -> None:
        """Put the optimizer back, but for what the user has set or added meanwhile."""
        groups, added = self._optimizer.param_groups, set(map(id, self._added))
        groups[:] = [group for group in groups if id(group) not in added]
        for group, original, ours in self._changed:
            group.update({key: x for key, x in original.items() if group[key] is ours[key]})
