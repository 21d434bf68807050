"""Augmentation whose amounts are tuned (Immer et al., 2022).

A loss on augmented examples is always lowest with no augmentation. So the views are made part of
the model, which gives their mean output. The evidence can then reward an invariance, because the
network needs fewer effective parameters with it.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import count
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_marglik.batches import logits_of
from lightning_marglik.errors import SetupError
from lightning_marglik.hyperparameters import Hyperparameter, Setting, current, on_cpu

MARK = "lightning_marglik.views"
"""On the operation that averages them. K-FAC reads it."""

_SHIFT = 0.5

Draw = Callable[..., Tensor]
"""``draw(*shape)`` gives ``(views, *shape)`` numbers that spread evenly over (-1, 1)."""


class Averaged(nn.Module):
    """A network's mean output over several views of its input.

    A step costs ``views`` times the network's. The views are random in training mode. In eval mode
    they are always the same, whatever else is in the batch.

    Args:
        net: Takes one tensor, and gives one with the examples along its first dimension.
        transforms: Applied in turn, as ``transform(x, draw)``. ``x`` has the views in front of the
            examples, or a dimension of 1 there, and ``draw`` is a :data:`Draw`.
        views: Too few make a noisy mean, which holds the amounts down.

    Example:
        >>> net = nn.Sequential(nn.Flatten(), nn.Linear(25, 3))
        >>> upright = Averaged(net, Affine(rotation=180.0, others=0.0), views=4).eval()
        >>> x = torch.randn(2, 1, 5, 5)
        >>> torch.allclose(upright(x), upright(x.rot90(1, (2, 3))), atol=1e-5)
        True
    """

    def __init__(self, net: nn.Module, *transforms: nn.Module, views: int = 8) -> None:
        super().__init__()
        if views < 2 or not transforms:
            raise SetupError(
                "`Averaged` needs at least 2 views and a transform such as `Affine()`."
            )
        self.net = net
        self.transforms = nn.ModuleList(transforms)
        self.views = views

    def forward(self, x: Tensor) -> Tensor:
        """The mean of the network's outputs, which for a classifier are logits."""
        outputs = logits_of(self.net(self.viewed(x).flatten(0, 1)))
        mean = outputs.unflatten(0, (self.views, x.shape[0])).mean(0)
        if not torch.compiler.is_compiling() and mean.grad_fn:
            mean.grad_fn.metadata[MARK] = True
        return mean

    def freeze(self) -> Self:
        """Keep the transforms' amounts as they are, so that a later fit does not tune them."""
        for module in self.transforms.modules():
            if isinstance(module, Hyperparameter):
                module.is_frozen = True
        return self

    def viewed(self, x: Tensor) -> Tensor:
        """What the network is given, as ``(views, *x.shape)``."""
        draw = partial(self._draw, x, count())
        views = x[None]
        for transform in self.transforms:
            views = transform(views, draw)
            if views.shape[:2] != (self.views, x.shape[0]):
                raise SetupError(
                    f"{type(transform).__name__} must return (views, examples, ...), here "
                    f"({self.views}, {len(x)}, ...), and gave {tuple(views.shape)}."
                )
        return views

    def _draw(self, x: Tensor, calls: "count[int]", *shape: int) -> Tensor:
        """Each element gets one number from each of ``views`` equal strata, in its own order."""
        size = self.views, *shape
        if self.training:
            order, within = torch.rand(2, *size, device=x.device)
            strata = order.argsort(0) + within
        else:
            strata = torch.tensor(_fixed_order(size, next(calls)), device=x.device) + 0.5
        return (2 * strata / self.views - 1).to(x.dtype if x.is_floating_point() else strata.dtype)


def amounts_among(hyperparameters: Mapping[str, Hyperparameter], model: nn.Module) -> list[str]:
    """The names of those that belong to the transforms of an ``Averaged``."""
    transforms = (module.transforms for module in model.modules() if isinstance(module, Averaged))
    held = {module for each in transforms for module in each.modules()}
    return [name for name, hyperparameter in hyperparameters.items() if hyperparameter in held]


@cache
def _fixed_order(size: tuple[int, ...], seed: int) -> np.ndarray:
    """By NumPy, whose results an export takes as constants. These are ``torch.rand``'s bits."""
    bits = np.random.RandomState(seed).randint(2**32, size=size, dtype=np.uint32)
    return (bits % 2**24).argsort(0)


class Affine(nn.Module):
    """Shifts, rotates, scales and shears images, each by up to its amount in either direction.

    An amount is tuned unless it is given as a number. Beyond its edge, an image repeats its border.

    Args:
        shift_x: In pixels, along the width.
        shift_y: In pixels, along the height.
        rotation: In degrees.
        scale_x: In percent. At 50 the width is multiplied or divided by up to 1.5.
        scale_y: Likewise.
        shear: In degrees.
        others: A number for all the amounts that are not given, such as 0.
    """

    def __init__(
        self,
        *,
        shift_x: Setting | None = None,
        shift_y: Setting | None = None,
        rotation: Setting | None = None,
        scale_x: Setting | None = None,
        scale_y: Setting | None = None,
        shear: Setting | None = None,
        others: float | None = None,
    ) -> None:
        super().__init__()
        self.shift_x = _amount(shift_x, others, _SHIFT)
        self.shift_y = _amount(shift_y, others, _SHIFT)
        self.rotation = _amount(rotation, others, 15, most=180)
        self.scale_x = _amount(scale_x, others, 15, most=400)
        self.scale_y = _amount(scale_y, others, 15, most=400)
        self.shear = _amount(shear, others, 3, most=60)
        self._awaits_size = [x is None and others is None for x in (shift_y, shift_x)]
        self.register_load_state_dict_pre_hook(_keep_fixed_amounts)

    def forward(self, x: Tensor, draw: Draw) -> Tensor:
        """From ``(views or 1, examples, ..., height, width)``. A view is the same for all."""
        if x.ndim < 4 or not x.is_floating_point():
            raise SetupError(
                "`Affine` takes floating-point images, (examples, ..., height, width), and got "
                f"{x.dtype} of {tuple(x.shape[1:])}. Convert them before, and flatten after."
            )
        height, width = x.shape[-2:]
        if any(self._awaits_size) and not torch.compiler.is_exporting():
            self._start_shifts(height, width)
        draws = draw(6).to(torch.promote_types(x.dtype, torch.float32))[..., None, None]
        across, down, turn, wider, taller, slant = draws.unbind(1)
        turn = turn * current(self.rotation, draws).deg2rad()
        slant = slant * current(self.shear, draws).deg2rad()
        # Where each pixel of a view is read from, in pixels from the centre.
        rows, columns = (torch.arange(n, device=x.device) - (n - 1) / 2 for n in (height, width))
        v = rows[:, None] * (1 + current(self.scale_y, draws) / 100) ** taller
        u = columns * (1 + current(self.scale_x, draws) / 100) ** wider + slant.tan() * v
        u, v = (
            turn.cos() * u - turn.sin() * v + across * current(self.shift_x, draws),
            turn.sin() * u + turn.cos() * v + down * current(self.shift_y, draws),
        )
        grid = torch.stack([2 * u / width, 2 * v / height], -1)
        # With the examples as channels, each view's interpolation is worked out once.
        planes = x.to(grid.dtype).flatten(1, -3).expand(len(grid), -1, -1, -1)
        views = F.grid_sample(planes, grid, padding_mode="border", align_corners=False)
        return views.view(len(grid), *x.shape[1:]).to(x.dtype)

    @torch.compiler.disable
    @torch.no_grad()
    def _start_shifts(self, *sides: int) -> None:
        """A default shift starts at a 28th of the first image's side, unless one was loaded."""
        for shift, side, awaits in zip(
            (self.shift_y, self.shift_x), sides, self._awaits_size, strict=True
        ):
            if awaits and isinstance(shift, Hyperparameter) and not shift.is_frozen:
                shift.value[shift.value == _SHIFT] = max(_SHIFT, side / 28)
        self._awaits_size = []


class Intensity(nn.Module):
    """Changes the brightness and the contrast of each example, by up to these amounts.

    Args:
        brightness: What is added or taken away, in percent of the example's standard deviation.
        contrast: In percent. At 50 the distances from its mean are multiplied or divided by up
            to 1.5.
    """

    def __init__(
        self, *, brightness: Setting | None = None, contrast: Setting | None = None
    ) -> None:
        super().__init__()
        self.brightness = _amount(brightness, None, 15)
        self.contrast = _amount(contrast, None, 15, most=400)
        self.register_load_state_dict_pre_hook(_keep_fixed_amounts)

    def forward(self, x: Tensor, draw: Draw) -> Tensor:
        """From ``(views or 1, examples, ...)``."""
        if x.ndim < 3:
            raise SetupError("`Intensity` needs several numbers in each example.")
        dims = tuple(range(2, x.ndim))
        centred = x - x.mean(dims, keepdim=True)
        spread = (centred.square().mean(dims, keepdim=True) + torch.finfo(x.dtype).tiny).sqrt()
        lighter, harder = draw(2, *[1] * (x.ndim - 1)).unbind(1)
        gain = (1 + current(self.contrast, x) / 100) ** harder - 1
        return x + gain * centred + lighter * current(self.brightness, x) / 100 * spread


def _keep_fixed_amounts(transform: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """An amount that was tuned when it was saved may be a number now. That number stays."""
    for name in vars(transform):
        state.pop(f"{prefix}{name}.value", None)


def _amount(
    given: Setting | None, otherwise: float | None, start: float, most: float = torch.inf
) -> Setting:
    """The evidence has a local optimum at 0, so a tuned amount starts well above it."""
    if given is None and otherwise is None:
        return Hyperparameter(start, bounds=(start / 30, most), positive=True)
    amount = float(otherwise or 0) if given is None else given
    if not (on_cpu(amount) >= 0).all():
        raise SetupError(f"An amount is at least 0, and works in both directions. Got {amount}.")
    return amount
