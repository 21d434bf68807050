"""What ``weight_decay`` means to each optimizer, and how to change it for one step."""

import math
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

Group = dict[str, Any]


class Kind(Enum):
    """Where an optimizer's own decay enters its step."""

    COUPLED = auto()  # Added to the gradient, which makes it a Gaussian prior.
    DECOUPLED = auto()  # Shrinks the weights beside a normalised step.
    IN_THE_STEP = auto()  # Added to a normalised step, which is then rescaled.
    UNKNOWN = auto()


# By the name of the class or of its nearest listed base, since several libraries have each.
_KINDS = {
    **dict.fromkeys(("sgd", "asgd", "lars", "rmsprop", "adagrad", "adadelta"), Kind.COUPLED),
    **dict.fromkeys(("adam", "adamax", "nadam", "radam", "sparseadam"), Kind.COUPLED),
    **dict.fromkeys(("adamw", "nadamw", "lion", "muon"), Kind.DECOUPLED),
    "lamb": Kind.IN_THE_STEP,
}


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer that takes the step for a wrapper such as Lookahead or ZeRO, or else itself."""
    inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    return innermost(inner[0]) if len(inner) == 1 else optimizer


def kind_of(optimizer: Optimizer, group: Group) -> Kind:
    """How ``optimizer`` decays the weights of ``group``."""
    if group.get("decoupled_weight_decay"):
        return Kind.DECOUPLED
    names = (base.__name__.lower() for base in type(innermost(optimizer)).__mro__)
    return next((_KINDS[name] for name in names if name in _KINDS), Kind.UNKNOWN)


def decay_of(group: Group) -> float:
    """A group's own ``weight_decay``."""
    return float(group.get("weight_decay") or 0)


def lacks_momentum(group: Group) -> bool:
    """Whether a group's momentum is set to zero."""
    return group.get("momentum", group.get("betas", [None])[0]) == 0


def rate_of(group: Group) -> float:
    """A group's learning rate. An optimizer that sets its own is taken to use a high one."""
    return 0.01 if group.get("lr") is None else float(group["lr"])


def trained(parameters: Mapping[str, Tensor], optimizers: Iterable[Optimizer]) -> list[str]:
    """The names of the parameters that require a gradient and are in an optimizer."""
    stepped = coupled_decay(optimizers)
    return [name for name, p in parameters.items() if p.requires_grad and p in stepped]


def coupled_decay(optimizers: Iterable[Optimizer]) -> dict[Tensor, float]:
    """The coupled weight decay of every parameter that an optimizer trains."""
    decays: dict[Tensor, float] = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            is_coupled = kind_of(optimizer, group) is Kind.COUPLED
            decays |= dict.fromkeys(group["params"], decay_of(group) if is_coupled else 0.0)
    return decays


def log_divisors(optimizer: Optimizer, group: Group, weight: Tensor) -> Tensor:
    """``Σθ² log s`` and ``Σθ²``, where ``s`` is what the optimizer divides a gradient by.

    A decoupled decay ``w`` balances the same gradient as a coupled decay ``w × s``. Elements that
    have had no gradient are left out, and so is a weight whose state is on another rank.
    """
    state = innermost(optimizer).state.get(weight, {})
    kind = kind_of(optimizer, group)
    divisor = _assumed_divisor(weight) if kind is Kind.UNKNOWN else _divisor(state, group, kind)
    if divisor is None:
        return weight.new_zeros(2, dtype=torch.float32)
    squares = weight.detach().float().square() * (divisor > 0)
    return torch.stack([torch.xlogy(squares, divisor).sum(), squares.sum()])


def _assumed_divisor(weight: Tensor) -> Tensor | None:
    """An unknown optimizer is taken to normalise as Adam does, which allows it the least decay.

    A noisy gradient's geometric mean is about half of its root mean square.
    """
    return None if weight.grad is None else 2 * weight.grad.to_dense().float().abs()


def _divisor(state: Mapping[str, Any], group: Group, kind: Kind) -> Tensor | None:
    if "exp_avg_sq" in state:
        steps = float(state.get("step", group.get("step", math.inf)))
        return (state["exp_avg_sq"].float() / (1 - group["betas"][1] ** steps)).sqrt()
    if "exp_inf" in state:  # Adamax
        return state["exp_inf"].float()
    squares = state.get("square_avg", state.get("sum"))  # RMSprop, Adagrad
    if squares is not None and "acc_delta" not in state:  # Adadelta scales its steps up again.
        return squares.float().sqrt()
    if kind is not Kind.DECOUPLED:
        return None
    # The others' factors turn a noisy momentum's typical size into the slope of its normalisation.
    if "exp_avg" in state:  # Lion takes its sign.
        return 2.5 * state["exp_avg"].float().abs()
    if (momentum := state.get("momentum_buffer")) is not None:  # Muon makes it orthogonal.
        return 2 * momentum.float().abs() * math.sqrt(max(momentum.shape, default=1))
    return None


class Override:
    """Gives some parameters another ``weight_decay``, for one step.

    Between steps the optimizer is as the user made it, so schedulers and checkpoints see no
    change. A group whose parameters now differ is split for the step.
    """

    def __init__(self, optimizer: Optimizer, decays: Mapping[Tensor, float]) -> None:
        self._optimizer = optimizer
        self._groups = len(optimizer.param_groups)
        self._saved: list[tuple[Group, Group]] = []
        for group in list(optimizer.param_groups):
            if not any(parameter in decays for parameter in group["params"]):
                continue
            by_decay: dict[float, list[Tensor]] = {}
            for parameter in group["params"]:
                by_decay.setdefault(decays.get(parameter, decay_of(group)), []).append(parameter)
            first, *rest = ({"weight_decay": d, "params": ps} for d, ps in by_decay.items())
            self._saved.append((group, {key: group[key] for key in first}))
            optimizer.param_groups.extend(group | part for part in rest)
            group.update(first)

    def end(self) -> None:
        """Put the optimizer back."""
        del self._optimizer.param_groups[self._groups :]
        for group, original in self._saved:
            group.update(original)
