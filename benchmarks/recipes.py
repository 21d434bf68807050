"""Ways of training that already work, as people write them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, NAdam, Optimizer, RMSprop

from benchmarks import data, models, pretrained
from examples.vision import crop_and_flip, five_convolutions
from lightning_marglik.likelihoods import StudentT

_LOSSES = {
    "categorical": F.cross_entropy,
    "bernoulli": F.binary_cross_entropy_with_logits,
    "gaussian": F.mse_loss,
    "laplace": F.l1_loss,
    "huber": F.huber_loss,
    "poisson": F.poisson_nll_loss,
    "heteroscedastic": models.gaussian_nll,
}


@dataclass(frozen=True)
class Recipe:
    """Data, a network, and how to train it. SGD has momentum, by default with a cosine schedule."""

    load: Callable[[int, Path], data.Split]
    network: Callable[[], nn.Module]
    optimizer: type[Optimizer]
    rate: float
    epochs: int
    batch_size: int = 64
    likelihood: str = "categorical"
    cosine: bool | None = None
    smoothing: float = 0.0
    mixup: bool = False
    crops_and_flips: bool = False
    spares_vectors: bool = False  # No decay on biases and normalisation layers.
    is_pretrained: bool = False
    loss: Callable[[], Callable] | None = None  # In place of the likelihood's function.

    @property
    def decay(self) -> float:
        """The recipe's own: AdamW's default, or the customary coupled one."""
        return 0.01 if self.optimizer is AdamW else 5e-4

    @property
    def grid(self) -> list[float]:
        """The decays that a search starts with."""
        return (
            [0.01, 0.3, 1.0, 3.0, 10.0] if self.optimizer is AdamW else [0, 5e-4, 3e-3, 0.01, 0.03]
        )


class Module(L.LightningModule):
    """Trains by a recipe, and knows nothing of the tuner."""

    def __init__(self, recipe: Recipe, decay: float) -> None:
        super().__init__()
        self.recipe, self.decay, self.net = recipe, decay, recipe.network()
        options = {"label_smoothing": recipe.smoothing} if recipe.smoothing else {}
        is_called = recipe.likelihood == "student_t"
        make = StudentT if is_called else recipe.loss
        self.loss = make() if make else partial(_LOSSES[recipe.likelihood], **options)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def on_after_batch_transfer(self, batch: list[Tensor], _: int) -> list[Tensor]:
        is_augmented = self.recipe.crops_and_flips and self.trainer.training
        return [crop_and_flip(batch[0]), batch[1]] if is_augmented else batch

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        x, y = batch
        if not self.recipe.mixup:
            return self.loss(self(x), y)
        share = torch.distributions.Beta(0.4, 0.4).sample().item()
        logits = self(share * x + (1 - share) * x.flip(0))
        return share * self.loss(logits, y) + (1 - share) * self.loss(logits, y.flip(0))

    def configure_optimizers(self) -> Any:
        recipe, trained = self.recipe, [p for p in self.parameters() if p.requires_grad]
        groups: list[dict[str, Any]] = [{"params": trained}]
        if recipe.spares_vectors:
            groups = [
                {"params": [p for p in trained if p.ndim > 1]},
                {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
            ]
        options = {"momentum": 0.9} if recipe.optimizer is SGD else {}
        optimizer = recipe.optimizer(groups, lr=recipe.rate, weight_decay=self.decay, **options)
        if not (recipe.optimizer is SGD if recipe.cosine is None else recipe.cosine):
            return optimizer
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, recipe.epochs)]


def _images(name: str, labels: int, wrong: float = 0.0) -> Callable[[int, Path], data.Split]:
    return partial(data.images, name, labels, wrong=wrong)


_DIGITS, _FASHION, _CIFAR = (
    _images("digits", 1000),
    _images("fashion", 1000),
    _images("cifar", 3000),
)
_FEW_DIGITS = partial(data.unit_digits, 300)
_TEXTS = partial(data.texts, pretrained.MINILM, 300)
_MLP, _CNN = partial(models.mlp, 28), partial(models.cnn, 28)
_ADAM, _ADAMW, _SGD = (Adam, 1e-3), (AdamW, 1e-3), (SGD, 0.05)


def _dropout_cnn() -> nn.Module:
    return models.with_dropout(_CNN(), 0.3)


def table_mlp(inputs: int, outputs: int = 1) -> nn.Module:
    hidden = nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


SUITE = {
    "digits, MLP, Adam": Recipe(_DIGITS, partial(models.mlp, 8), *_ADAM, 60),
    "digits, CNN with BatchNorm, Adam": Recipe(_DIGITS, partial(models.cnn, 8, True), *_ADAM, 60),
    "digits, CNN with BatchNorm, SGD": Recipe(_DIGITS, partial(models.cnn, 8, True), *_SGD, 60),
    "digits, 3 sigmoid layers": Recipe(
        _FEW_DIGITS, partial(models.narrow, nn.Sigmoid, 3), AdamW, 3e-3, 100, 32
    ),
    "digits, 6 narrow layers": Recipe(
        _FEW_DIGITS, partial(models.narrow, nn.ReLU, 6), AdamW, 3e-3, 100, 32
    ),
    "digits, GRU": Recipe(
        _images("digits", 500), partial(models.Recurrent, nn.GRU, 8), AdamW, 3e-3, 60
    ),
    "MNIST, LSTM, RMSprop": Recipe(
        _images("mnist", 800), partial(models.Recurrent, nn.LSTM, 28, 48), RMSprop, 3e-3, 30
    ),
    "Fashion, MLP, Adam": Recipe(_FASHION, _MLP, *_ADAM, 60),
    "Fashion, MLP, SGD": Recipe(_FASHION, _MLP, *_SGD, 60),
    "Fashion, MLP with BatchNorm, Adam": Recipe(_FASHION, partial(_MLP, True), *_ADAM, 60),
    "Fashion, CNN with BatchNorm, SGD": Recipe(_FASHION, partial(_CNN, True), *_SGD, 60),
    "Fashion, MLP with dropout": Recipe(
        _FASHION, lambda: models.with_dropout(_MLP(), 0.5), *_ADAMW, 60
    ),
    "Fashion, dropout and smoothing": Recipe(_FASHION, _dropout_cnn, *_ADAMW, 40, smoothing=0.1),
    "Fashion, the same with mixup": Recipe(
        _FASHION, _dropout_cnn, *_ADAMW, 40, smoothing=0.1, mixup=True
    ),
    "Fashion, 5 epochs": Recipe(_images("fashion", 3000), _CNN, *_ADAM, 5),
    "Fashion, transformer, undecayed biases": Recipe(
        _FASHION,
        partial(models.Transformer, 28, 7, 32, 2),
        AdamW,
        3e-3,
        40,
        cosine=True,
        spares_vectors=True,
    ),
    **{
        f"Fashion, {wrong:.0%} wrong, {optimizer[0].__name__}": Recipe(
            _images("fashion", 3000, wrong), _MLP, *optimizer, 40
        )
        for wrong in (0.2, 0.6)
        for optimizer in (_ADAM, _SGD)
    },
    "Fashion, multi-label": Recipe(
        partial(data.overlaid, "fashion", 1000), _MLP, *_ADAMW, 60, likelihood="bernoulli"
    ),
    **{
        name: Recipe(
            load, partial(table_mlp, inputs), AdamW, 3e-3, 100, likelihood=loss, cosine=True
        )
        for name, load, inputs, loss in (
            ("concrete, regression", partial(data.table, "concrete", 700), 8, "gaussian"),
            ("concrete, L1", partial(data.table, "concrete", 300), 8, "laplace"),
            ("wine, Huber", partial(data.table, "wine", 300), 11, "huber"),
            (
                "concrete, 10% outliers, Student's t",
                partial(data.spoilt, "concrete", 700),
                8,
                "student_t",
            ),
            ("made-up counts, Poisson", partial(data.counts, 400), 8, "poisson"),
        )
    },
    "concrete, Gaussian NLL": Recipe(
        partial(data.table, "concrete", 700),
        partial(table_mlp, 8, 2),
        AdamW,
        3e-3,
        100,
        likelihood="heteroscedastic",
        cosine=True,
    ),
    **{
        f"{name}, raw targets{suffix}": Recipe(
            partial(data.table, name, 300, raw_targets=True),
            partial(table_mlp, inputs),
            AdamW,
            1e-2,
            100,
            likelihood=loss,
            cosine=True,
        )
        for name, inputs, suffix, loss in (
            ("wine", 11, "", "gaussian"),
            ("concrete", 8, ", L1", "laplace"),
        )
    },
    "yacht, Huber": Recipe(
        partial(data.table, "yacht", 150),
        lambda: nn.Sequential(
            nn.Linear(6, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1)
        ),
        AdamW,
        1e-2,
        80,
        32,
        likelihood="huber",
        cosine=True,
    ),
    "CIFAR-10, BatchNorm": Recipe(_CIFAR, five_convolutions, *_SGD, 20),
    "CIFAR-10, the same with crops and flips": Recipe(
        _CIFAR, five_convolutions, *_SGD, 20, crops_and_flips=True
    ),
    "Fashion, U-Net": Recipe(
        partial(data.outlines, "fashion", 200), partial(models.UNet, 11), AdamW, 1e-2, 20, 20
    ),
    "docstrings, GPT-2": Recipe(
        partial(data.next_words, 1000, 400), partial(models.GPT2, 1000), AdamW, 2e-3, 20, 20
    ),
    "ResNet-18, probe": Recipe(
        partial(pretrained.resnet_features, 500),
        partial(nn.Linear, 512, 10),
        AdamW,
        1e-2,
        50,
        is_pretrained=True,
    ),
    "ResNet-18, whole": Recipe(
        partial(pretrained.enlarged_cifar, 300),
        pretrained.resnet,
        *_ADAMW,
        8,
        50,
        is_pretrained=True,
    ),
    "MiniLM, LoRA": Recipe(
        _TEXTS, partial(pretrained.MiniLM, lora=True), AdamW, 2e-3, 8, 20, is_pretrained=True
    ),
    "MiniLM, whole": Recipe(_TEXTS, pretrained.MiniLM, AdamW, 1e-4, 8, 20, is_pretrained=True),
}

UNSEEN = {
    "MNIST, LeNet, NAdam": Recipe(_images("mnist", 500), models.lenet, NAdam, 2e-3, 30, 32),
    "MNIST, residual MLP, 10% wrong": Recipe(
        _images("mnist", 600, 0.1),
        partial(models.ResidualMLP, 28),
        AdamW,
        2e-3,
        50,
        32,
        cosine=True,
        spares_vectors=True,
    ),
    "CIFAR-10, separable convolutions": Recipe(
        _images("cifar", 2000), models.separable_cnn, AdamW, 3e-3, 20, cosine=True
    ),
    "breast cancer, binary": Recipe(
        partial(data.tumours, 150),
        lambda: nn.Sequential(nn.Linear(30, 100), nn.ELU(), nn.Linear(100, 1)),
        SGD,
        0.03,
        80,
        16,
        likelihood="bernoulli",
    ),
    "diabetes, regression": Recipe(
        partial(data.table, "diabetes", 250),
        lambda: nn.Sequential(
            nn.Linear(10, 48), nn.Mish(), nn.Linear(48, 48), nn.Mish(), nn.Linear(48, 1)
        ),
        Adam,
        2e-3,
        100,
        32,
        likelihood="gaussian",
    ),
    "energy, raw targets, SGD": Recipe(
        partial(data.table, "energy", 200, raw_targets=True),
        lambda: nn.Sequential(nn.Linear(8, 60), nn.Tanh(), nn.Linear(60, 1)),
        SGD,
        3e-3,
        80,
        32,
        likelihood="gaussian",
    ),
    "diabetes, Gaussian NLL": Recipe(
        partial(data.table, "diabetes", 200),
        lambda: nn.Sequential(nn.Linear(10, 40), nn.GELU(), nn.Linear(40, 2)),
        Adam,
        5e-3,
        80,
        40,
        likelihood="heteroscedastic",
    ),
    "energy, L1, RMSprop": Recipe(
        partial(data.table, "energy", 250),
        lambda: nn.Sequential(
            nn.Linear(8, 48), nn.ReLU(), nn.Linear(48, 24), nn.ReLU(), nn.Linear(24, 1)
        ),
        RMSprop,
        3e-3,
        60,
        25,
        likelihood="laplace",
        cosine=True,
    ),
    "digits, LayerNorm, 30% wrong": Recipe(
        _images("digits", 400, 0.3),
        lambda: nn.Sequential(
            nn.Flatten(), nn.Linear(64, 80), nn.LayerNorm(80), nn.GELU(), nn.Linear(80, 10)
        ),
        AdamW,
        3e-3,
        40,
        50,
    ),
    "digits, GroupNorm, mixup": Recipe(
        _images("digits", 300),
        lambda: nn.Sequential(
            nn.Conv2d(1, 12, 3), nn.GroupNorm(3, 12), nn.ReLU(), nn.Flatten(), nn.Linear(432, 10)
        ),
        SGD,
        0.03,
        40,
        30,
        mixup=True,
    ),
}
"""Written after the defaults were fixed, and used for no choice."""
