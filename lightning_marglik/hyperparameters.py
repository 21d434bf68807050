"""Values that the evidence tunes and the model's optimizer never sees."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor, nn

from lightning_marglik.devices import widest_float
from lightning_marglik.errors import SetupError


class Hyperparameter(nn.Module):
    """A scalar or tensor to tune, declared as an attribute at any depth of a module.

    The value is a float64 buffer: checkpoints hold it, ``parameters()`` does not yield it, and
    casting the model to half precision does not round it.

    Args:
        value: Where tuning starts.
        bounds: The closed interval to stay in. The hyper-optimizer steps the value itself, which
            is projected back after each step, so it may start on a bound.
        positive: Keep the value above zero, and within any bounds. The hyper-optimizer steps its
            logarithm.

    Example:
        >>> q = Hyperparameter(0.25, bounds=(0.0, 1.0))
        >>> q(), float(q)
        (tensor(0.2500), 0.25)
    """

    value: Tensor
    is_frozen = False  # If so, it is not tuned.

    def __init__(
        self,
        value: float | Sequence[float] | Tensor,
        *,
        bounds: tuple[float, float] | None = None,
        positive: bool = False,
    ) -> None:
        super().__init__()
        start = torch.as_tensor(value, dtype=torch.float64).detach().clone()
        low, high = bounds or (-math.inf, math.inf)
        if positive and not (start > 0).all():
            raise SetupError(f"A positive Hyperparameter must start above 0, got {value}.")
        if not (low < high and (start.isfinite() & (low <= start) & (start <= high)).all()):
            raise SetupError(f"A Hyperparameter must start within [{low}, {high}], got {value}.")
        self.bounds = (low, high)
        self.positive = positive
        self.dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        self.register_buffer("value", start)

    def forward(self) -> Tensor:
        """The current value, in the model's precision or float32, whichever is wider."""
        return self.value.to(self.dtype)

    def __float__(self) -> float:
        return self.value.item()

    def to_leaf(self, value: Tensor) -> Tensor:
        """The coordinates in which the hyper-optimizer steps."""
        return value.log() if self.positive else value

    def from_leaf(self, leaf: Tensor) -> Tensor:
        """The inverse of :meth:`to_leaf`."""
        return leaf.exp() if self.positive else leaf

    def extra_repr(self) -> str:
        return str(self.value.tolist())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Hyperparameter":
        like = fn(self.value.new_empty(0, dtype=self.dtype))
        self.dtype = torch.promote_types(like.dtype, torch.float32)
        self.value = self.value.to(like.device, widest_float(like.device))
        return self


Setting = float | Sequence[float] | Tensor | Hyperparameter
"""A number that stays fixed, or a :class:`Hyperparameter` that is tuned."""


def current(setting: Setting, like: Tensor) -> Tensor:
    """The value of ``setting`` with the dtype and device of ``like``."""
    value = setting.value if isinstance(setting, Hyperparameter) else setting
    return torch.as_tensor(value, dtype=like.dtype, device=like.device)


def on_cpu(setting: Setting) -> Tensor:
    """The value of ``setting`` in float64, on the CPU, to check or to print."""
    return current(setting, torch.empty(0, dtype=torch.float64)).detach()


def positive_setting(setting: Setting | None, start: float, subject: str) -> Setting:
    """``setting``, which must be above zero, or else a tuned value that begins at ``start``."""
    if setting is None:
        return Hyperparameter(start, positive=True)
    if not (on_cpu(setting) > 0).all():
        raise SetupError(f"{subject} must be above 0, got {setting}.")
    return setting


def declared(*modules: nn.Module) -> dict[str, Hyperparameter]:
    """Every hyperparameter to tune in ``modules``, once, under its shortest attribute path."""
    names: dict[Hyperparameter, str] = {}
    for module in modules:
        paths = [(clean_name(n), c) for n, c in module.named_modules(remove_duplicate=False)]
        for name, child in sorted(paths, key=lambda pair: pair[0].count(".")):
            if isinstance(child, Hyperparameter) and not child.is_frozen:
                names.setdefault(child, f"likelihood.{name}" if name in names.values() else name)
    return {name: child for child, name in names.items()}


def require_used(names: Iterable[str], used: Collection[str]) -> None:
    """Refuse a hyperparameter that could never move."""
    if missing := [name for name in names if name not in used]:
        raise SetupError(
            f"The evidence does not depend on the hyperparameters {missing}. Use each as a "
            "tensor (`self.q()`, not `float(self.q)`) in the likelihood or the network, in eval "
            "mode too, or make it a plain number. A term's weight is declared in `marglik_step`."
        )


def clean_name(name: str) -> str:
    """An attribute path as the user wrote it, without the step that ``torch.compile`` adds."""
    return name.replace("._orig_mod", "").removeprefix("_orig_mod.")
