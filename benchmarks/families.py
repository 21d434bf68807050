"""Families of networks to be ranked. Each mixes layouts, optimizers, decays and run lengths."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.utils.data import TensorDataset

from benchmarks import data, models
from benchmarks.recipes import Recipe

SIZE = 16
_TRAININGS = [(SGD, 0.05), (Adam, 2e-3), (AdamW, 3e-3)]
_NORMS = {"plain": nn.Identity, "BatchNorm": nn.BatchNorm1d, "LayerNorm": nn.LayerNorm}


class Family(NamedTuple):
    load: Callable[[int, Path], data.Split]
    networks: dict[str, Callable[[], nn.Module]]
    likelihood: str = "categorical"


class Member(NamedTuple):
    name: str
    recipe: Recipe
    decay: float
    is_tuned: bool


def members(name: str, family: Family) -> Iterator[Member]:
    """Every network and optimizer takes its turns. The decays and the lengths are drawn."""
    stream = random.Random(name)
    layouts = list(family.networks.items())
    for index in range(SIZE):
        layout, network = layouts[index % len(layouts)]
        optimizer, rate = _TRAININGS[index % len(_TRAININGS)]
        rate = rate if family.likelihood in ("categorical", "bernoulli") else min(rate, 0.01)
        epochs = stream.choice([8, 30, 60, 60, 120])
        recipe = Recipe(family.load, network, optimizer, rate, epochs, likelihood=family.likelihood)
        recipe = replace(recipe, cosine=stream.random() < 0.3 or None)
        decays = [0.01, 0.3, 3.0] if optimizer is AdamW else [1e-6, 5e-4, 5e-3, 0.05]
        is_tuned = index % 5 == 4
        decay = recipe.decay if is_tuned else stream.choice(decays)
        label = f"{index} {layout} {optimizer.__name__} {epochs} {'tuned' if is_tuned else decay}"
        yield Member(label, recipe, decay, is_tuned)


def _dense(inputs: int, outputs: int, norm: str, width: int, depth: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Flatten()]
    for fan_in in [inputs] + [width] * (depth - 1):
        layers += [nn.Linear(fan_in, width), _NORMS[norm](width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def _mlps(inputs: int, outputs: int) -> dict[str, Callable[[], nn.Module]]:
    layouts = ("plain", 16, 1), ("plain", 96, 2), ("BatchNorm", 64, 2), ("LayerNorm", 48, 3)
    return {f"{n} {d}×{w}": partial(_dense, inputs, outputs, n, w, d) for n, w, d in layouts}


def _for_images(side: int) -> dict[str, Callable[[], nn.Module]]:
    return _mlps(side * side, 10) | {
        "CNN": partial(models.cnn, side, width=8),
        "CNN with BatchNorm": partial(models.cnn, side, True, width=8),
        "dropout": lambda: models.with_dropout(models.mlp(side, width=64), 0.3),
    }


def _halved(load: Callable[[int, Path], data.Split], seed: int, data_dir: Path) -> data.Split:
    parts = (part[:4000] for part in load(seed, data_dir))
    return data.Split(*(TensorDataset(F.avg_pool2d(x, 2), y) for x, y in parts))


def _small(name: str, labels: int, wrong: float = 0.0) -> Callable[[int, Path], data.Split]:
    return partial(_halved, partial(data.images, name, labels, wrong=wrong))


FAMILIES = {
    "Fashion": Family(_small("fashion", 500), _for_images(14)),
    "digits": Family(partial(data.images, "digits", 400), _for_images(8)),
    "MNIST": Family(_small("mnist", 500), _for_images(14)),
    "Fashion, multi-label": Family(
        partial(_halved, partial(data.overlaid, "fashion", 400)), _for_images(14), "bernoulli"
    ),
    "concrete": Family(partial(data.table, "concrete", 400), _mlps(8, 1), "gaussian"),
    "wine": Family(partial(data.table, "wine", 400), _mlps(11, 1), "gaussian"),
}


def _colour_cnn(norm: Callable[[int], nn.Module]) -> nn.Module:
    first = nn.Conv2d(3, 12, 3, padding=1), norm(12), nn.GELU(), nn.MaxPool2d(2)
    second = nn.Conv2d(12, 24, 3), norm(24), nn.GELU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(24 * 9, 10))


UNSEEN = {
    "CIFAR-10": Family(
        _small("cifar", 1000),
        {
            "CNN": partial(_colour_cnn, nn.Identity),
            "CNN with BatchNorm": partial(_colour_cnn, nn.BatchNorm2d),
            "CNN with GroupNorm": partial(_colour_cnn, partial(nn.GroupNorm, 4)),
            "MLP": partial(_dense, 768, 10, "plain", 64, 1),
            "MLP with BatchNorm": partial(_dense, 768, 10, "BatchNorm", 32, 2),
        },
    ),
    "MNIST, 15% wrong": Family(
        _small("mnist", 700, 0.15),
        {
            "GRU": partial(models.Recurrent, nn.GRU, 14, 32),
            "transformer": partial(models.Transformer, 14, 7, 24, 1),
            "residual": partial(models.ResidualMLP, 14, 32),
            "MLP": partial(models.mlp, 14, width=48),
            "CNN with BatchNorm": partial(models.cnn, 14, True, width=6),
        },
    ),
    "made-up counts": Family(partial(data.counts, 300), _mlps(8, 1), "poisson"),
}
"""Written after the score was fixed, and used for no choice."""
