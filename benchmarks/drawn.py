"""Recipes that a seed draws, so that nobody has chosen them.

Rules and constants are chosen on seeds 0 to 99. Figures are reported on seeds from 1,000.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW
from torch.utils.data import TensorDataset

from benchmarks import data, models, pretrained
from benchmarks.recipes import SUITE, Module, Recipe

CLASSES = 10
_TESTS = 2000
_IMAGES = {"mnist": (1, 14), "fashion": (1, 14), "cifar": (3, 16)}  # Channels and side.
_TABLES = {"concrete": (8, 600), "energy": (8, 450), "wine": (11, 1000), "yacht": (6, 200)}
_FEATURES = 512
_ACTIVATIONS = nn.ReLU, nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh


@dataclass(frozen=True)
class Drawn:
    """A recipe with its own weight decay.

    Attributes:
        wrong: The share of the training labels that were changed to another class at random.
            They are the first ones. The test labels are all true.
    """

    name: str
    recipe: Recipe
    decay: float
    wrong: float = 0.0

    @property
    def group(self) -> str:
        """The column that it is reported in."""
        if self.recipe.likelihood == "categorical":
            return "wrong labels" if self.wrong else "clean labels"
        return "multi-label" if self.recipe.likelihood == "bernoulli" else "regression"

    def trained(self, seed: int, train: TensorDataset, *callbacks: Any) -> Module:
        torch.manual_seed(seed)
        module, recipe = Module(self.recipe, self.decay), self.recipe
        models.fit(module, train, recipe.epochs, *callbacks, batch_size=recipe.batch_size)
        return module


def named() -> list[Drawn]:
    """The recipes that were written by hand, and four that an earlier default failed on."""
    small, relu = (1, 14, 14), nn.ReLU
    few = {name: partial(_classes, name, 150, 0.0, 1.0) for name in ("fashion", "mnist")}
    encoder = partial(_ByRows, small, CLASSES, 2, 48, 0.1, attends=True)
    deep = partial(_dense, small, CLASSES, 4, 192, relu, None, 0.1)
    normalised = partial(_convolutional, small, CLASSES, 2, 16, relu, "layer", 0.0)
    more = partial(_classes, "fashion", 600, 0.0, 1.0)
    head = partial(nn.Linear, _FEATURES, CLASSES)
    crowd = partial(by_people, "features", "human_worst", 1000)
    return [
        *(Drawn(name, recipe, recipe.decay) for name, recipe in SUITE.items()),
        Drawn(
            "constant rate, encoder",
            Recipe(few["fashion"], encoder, SGD, 0.06, 150, cosine=False),
            0.0,
        ),
        Drawn("constant rate, MLP", Recipe(few["mnist"], deep, AdamW, 1e-3, 128, 16), 0.1),
        Drawn("constant rate, GroupNorm", Recipe(more, normalised, AdamW, 3e-3, 128), 0.01),
        Drawn("CIFAR-10N, head", Recipe(crowd, head, AdamW, 1e-2, 40, cosine=True), 0.01),
    ]


def draw(seed: int, *, is_clean: bool = False) -> Drawn:
    """Data, a network, an optimizer, a schedule and some hundreds of steps."""
    stream = random.Random(f"recipe {seed}")
    pick = stream.choice
    task = pick(["images"] * 12 + ["table"] * 4 + ["features"] * 2 + ["multi-label"] * 2)
    labels, wrong, options = pick([150, 300, 600, 1200, 2400]), 0.0, {}
    if task == "table":
        source = pick(list(_TABLES))
        inputs, most = _TABLES[source]
        labels = min(labels, most)
        load = partial(data.table, source, labels)
        layout, network = _network(stream, pick(["MLP", "residual"]), (inputs,), 1)
        options = {"likelihood": "gaussian"}
    else:
        source = "features" if task == "features" else pick(list(_IMAGES))
        source = "fashion" if task == "multi-label" and source == "cifar" else source
        channels, side = _IMAGES.get(source, (0, 0))
        shape = (channels, side, side) if side else (_FEATURES,)
        kinds = (
            ["MLP", "residual", "CNN", "CNN", "GRU", "transformer"] if side else ["linear", "MLP"]
        )
        layout, network = _network(stream, pick(kinds), shape, CLASSES)
        if task == "multi-label":
            labels = min(labels, 1200)
            load = partial(_overlaid, source, labels)
            options = {"likelihood": "bernoulli"}
        else:
            wrong, rarest = pick([0.0, 0.0, 0.0, 0.1, 0.2, 0.3]), pick([1.0, 1.0, 1.0, 0.1])
            wrong = 0.0 if is_clean else wrong
            labels = min(labels, 1200) if rarest < 1 else labels
            load = partial(_classes, source, labels, wrong, rarest)
            crops = source in ("fashion", "cifar") and stream.random() < 0.25
            options = {"smoothing": pick([0.0, 0.0, 0.0, 0.1]), "crops_and_flips": crops}
            source += " imbalanced" * (rarest < 1) + " augmented" * crops
    optimizer = pick([Adam, AdamW, SGD])
    rate = pick([0.01, 0.03, 0.06] if optimizer is SGD else [1e-3, 1e-3, 3e-3])
    rate = min(rate, 0.01) if task == "table" else rate
    decay = pick([0.01, 0.01, 0.1] if optimizer is AdamW else [0.0, 1e-4, 5e-4])
    batch_size, steps = pick([16, 32, 64, 64]), pick([300, 500, 800])
    epochs = max(5, round(steps / math.ceil(labels / batch_size)))
    options |= {"cosine": stream.random() < 0.6, "is_pretrained": task == "features"}
    recipe = Recipe(load, network, optimizer, rate, epochs, batch_size, **options)
    name = f"{seed}: {source}, {labels} labels, {wrong:.0%} wrong, {layout}, {optimizer.__name__}"
    return Drawn(name, recipe, decay, wrong)


def _network(
    stream: random.Random, kind: str, shape: tuple[int, ...], outputs: int
) -> tuple[str, Callable[[], nn.Module]]:
    pick = stream.choice
    depth, width = pick([1, 2, 2, 3, 4]), pick([32, 48, 96, 192])
    activation, dropout = pick(_ACTIVATIONS), pick([0.0, 0.0, 0.1, 0.3])
    norm = pick([None, None, "batch", "layer"])
    if kind in ("GRU", "transformer"):
        depth, width = min(depth, 2), min(width, 48)
    builders: dict[str, Any] = {
        "linear": lambda: nn.Linear(*shape, outputs),
        "MLP": partial(_dense, shape, outputs, depth, width, activation, norm, dropout),
        "residual": partial(_Residual, shape, outputs, depth, min(width, 96), activation, dropout),
        "CNN": partial(
            _convolutional, shape, outputs, depth, width // 6, activation, norm, dropout
        ),
        "GRU": partial(_ByRows, shape, outputs, depth, width, dropout, attends=False),
        "transformer": partial(_ByRows, shape, outputs, depth, width, dropout, attends=True),
    }
    return kind if kind == "linear" else f"{kind} {depth}×{width}", builders[kind]


def _dense(
    shape: tuple[int, ...],
    outputs: int,
    depth: int,
    width: int,
    activation: type[nn.Module],
    norm: str | None,
    dropout: float,
) -> nn.Module:
    normalised = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}.get(norm or "", nn.Identity)
    layers: list[nn.Module] = [nn.Flatten()]
    for sides in pairwise([math.prod(shape)] + [width] * depth):
        layers += [nn.Linear(*sides), normalised(width), activation(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def _convolutional(
    shape: tuple[int, ...],
    outputs: int,
    depth: int,
    width: int,
    activation: type[nn.Module],
    norm: str | None,
    dropout: float,
) -> nn.Module:
    kinds = {"batch": nn.BatchNorm2d, "layer": partial(nn.GroupNorm, 1)}
    normalised, layers = kinds.get(norm or "", nn.Identity), []
    for index, sides in enumerate(pairwise([shape[0]] + [width] * (depth + 1))):
        layers += [nn.Conv2d(*sides, 3, 1 + (index < 2), 1), normalised(width), activation()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(dropout), nn.Linear(16 * width, outputs))


class _Residual(nn.Module):
    def __init__(
        self,
        shape: tuple[int, ...],
        outputs: int,
        depth: int,
        width: int,
        activation: type[nn.Module],
        dropout: float,
    ) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(math.prod(shape), width), nn.Linear(width, outputs)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                *(nn.LayerNorm(width), nn.Linear(width, width), activation()),
                *(nn.Dropout(dropout), nn.Linear(width, width)),
            )
            for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x.flatten(1))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class _ByRows(nn.Module):
    """Takes an image's rows as tokens, with attention or with a GRU."""

    def __init__(
        self,
        shape: tuple[int, ...],
        outputs: int,
        depth: int,
        width: int,
        dropout: float,
        attends: bool,
    ) -> None:
        super().__init__()
        channels, rows, columns = shape
        self.embed, self.head = nn.Linear(channels * columns, width), nn.Linear(width, outputs)
        self.positions = nn.Parameter(0.1 * torch.randn(rows, width))
        layer = partial(nn.TransformerEncoderLayer, width, 2, 2 * width, dropout, batch_first=True)
        self.attends = attends
        if attends:
            self.body = nn.Sequential(*(layer() for _ in range(depth)))
        else:
            self.body = nn.GRU(width, width, depth, batch_first=True, dropout=dropout * (depth > 1))

    def forward(self, x: Tensor) -> Tensor:
        states = self.body(self.embed(x.transpose(1, 2).flatten(2)) + self.positions)
        return self.head(states.mean(1) if self.attends else states[0][:, -1])


def _classes(
    source: str, labels: int, wrong: float, rarest: float, seed: int, data_dir: Path
) -> data.Split:
    """The classes' shares fall evenly, on a log scale, to ``rarest`` times the largest's."""
    stream = torch.Generator().manual_seed(seed)
    x, y = pool(source, data_dir)
    odds = rarest ** (y / (CLASSES - 1))
    kept = (torch.rand(len(y), generator=stream) < odds).nonzero()[:, 0]
    order = kept[torch.randperm(len(kept), generator=stream)]
    train, test = order[:labels], order[labels:][:_TESTS]
    given = y[train].clone()
    changed = given[: round(wrong * labels)]
    changed.add_(torch.randint(1, CLASSES, changed.shape, generator=stream)).remainder_(CLASSES)
    return data.Split(TensorDataset(x[train], given), TensorDataset(x[test], y[test]))


def by_people(source: str, crowd: str, labels: int, seed: int, data_dir: Path) -> data.Split:
    """CIFAR-10 with one of CIFAR-10N's sets of training labels, and true test labels."""
    x, y = pool(source, data_dir)
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
    train, test = order[:labels], order[labels:][:_TESTS]
    given = crowd_labels(crowd, data_dir)[train]
    return data.Split(TensorDataset(x[train], given), TensorDataset(x[test], y[test]))


def crowd_labels(crowd: str, data_dir: Path) -> Tensor:
    """One of the sets in ``cifar10.npz``, for CIFAR-10's training images in their order."""
    return torch.tensor(np.load(data_dir / "cifar10.npz")[crowd]).long()


def _overlaid(source: str, labels: int, seed: int, data_dir: Path) -> data.Split:
    """Two images laid over each other, with a label for each class that is present."""

    def pairs(part: TensorDataset) -> TensorDataset:
        x, y = (each[: len(part) // 2 * 2].unflatten(0, (-1, 2)) for each in part.tensors)
        return TensorDataset(x.amax(1), F.one_hot(y, CLASSES).amax(1).float())

    return data.Split(*map(pairs, _classes(source, 2 * labels, 0.0, 1.0, seed, data_dir)))


@cache
def pool(source: str, data_dir: Path) -> tuple[Tensor, Tensor]:
    """Standardised images at half their size, or ResNet-18's features of CIFAR-10's first ones.

    They are kept in ``data_dir``, since decoding them takes longer than a run.
    """
    path = data_dir / f"drawn-{source}.pt"
    if not path.exists():
        x, y = data.pool("cifar" if source == "features" else source, data_dir)
        x, y = x[: 6000 if source == "features" else 20_000].float(), y[:20_000]
        x = (x - x.mean()) / x.std()
        if source == "features":
            x = pretrained.features(F.interpolate(x, 64, mode="bilinear"))
        torch.save((x if source == "features" else F.avg_pool2d(x, 2), y[: len(x)].clone()), path)
    return torch.load(path)
