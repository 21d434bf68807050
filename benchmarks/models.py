"""The networks and the ordinary training recipe that the benchmarks share."""

from itertools import pairwise
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


def mlp(side: int, batch_norm: bool = False, width: int = 128, depth: int = 2) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Flatten()]
    for fan_in, fan_out in pairwise([side * side] + [width] * depth):
        norm = [nn.BatchNorm1d(fan_out)] if batch_norm else []
        layers += [nn.Linear(fan_in, fan_out), *norm, nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def cnn(side: int, batch_norm: bool = False, width: int = 16) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise([1, width, 2 * width, 2 * width]):
        stride = 2 if side > 8 or fan_in > 1 else 1
        side = -(-side // stride)
        norm = [nn.BatchNorm2d(fan_out)] if batch_norm else []
        layers += [nn.Conv2d(fan_in, fan_out, 3, stride, padding=1), *norm, nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2 * width * side * side, 10))


def narrow(activation: type[nn.Module], depth: int) -> nn.Sequential:
    """Hidden layers of 32 units, for 8 × 8 digits."""
    sides = pairwise([64] + [32] * depth)
    layers = [layer for pair in sides for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(32, 10))


def with_dropout(net: nn.Sequential, rate: float) -> nn.Sequential:
    """Dropout before every linear layer that follows a hidden one."""
    layers = list(net[:2])
    for layer in net[2:]:
        layers += [nn.Dropout(rate), layer] if isinstance(layer, nn.Linear) else [layer]
    return nn.Sequential(*layers)


def lenet() -> nn.Sequential:
    """LeNet-5's layout, with tanh and average pooling."""
    first = nn.Conv2d(1, 6, 5), nn.Tanh(), nn.AvgPool2d(2)
    second = nn.Conv2d(6, 16, 5), nn.Tanh(), nn.AvgPool2d(2)
    dense = nn.Linear(256, 120), nn.Tanh(), nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, 10)
    return nn.Sequential(*first, *second, nn.Flatten(), *dense)


def separable_cnn() -> nn.Sequential:
    """Depthwise and pointwise convolutions with GroupNorm, for CIFAR-10."""
    layers: list[nn.Module] = [nn.Conv2d(3, 24, 4, 4), nn.SiLU()]
    for fan_in, fan_out in pairwise([24, 48, 96]):
        depthwise = nn.Conv2d(fan_in, fan_in, 3, 2, 1, groups=fan_in)
        layers += [depthwise, nn.Conv2d(fan_in, fan_out, 1), nn.GroupNorm(4, fan_out), nn.SiLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(384, 10))


class ResidualMLP(nn.Module):
    """Three pre-norm blocks with GELU."""

    def __init__(self, side: int, width: int = 64) -> None:
        super().__init__()
        self.embed = nn.Linear(side * side, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)
            )
            for _ in range(3)
        )
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x.flatten(1))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class Recurrent(nn.Module):
    """Reads an image row by row."""

    def __init__(self, kind: type[nn.RNNBase], side: int, width: int = 64) -> None:
        super().__init__()
        self.rnn, self.head = kind(side, width, batch_first=True), nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.rnn(x[:, 0])[0][:, -1])


class Transformer(nn.Module):
    """A vision transformer with learned positions."""

    def __init__(self, side: int, patch: int, width: int, depth: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(1, width, patch, patch)
        self.positions = nn.Parameter(0.1 * torch.randn((side // patch) ** 2, width))
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        layers = (nn.TransformerEncoderLayer(width, 2, 2 * width, **options) for _ in range(depth))
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(self.embed(x).flatten(2).mT + self.positions).mean(1))


class GPT2(nn.Module):
    """Hugging Face's, untrained and with two narrow layers. The words are along dimension 1."""

    def __init__(self, vocabulary: int) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        sizes = {"n_positions": 16, "n_embd": 64, "n_layer": 2, "n_head": 2}
        ends = {"bos_token_id": 0, "eos_token_id": 0}
        self.model = GPT2LMHeadModel(GPT2Config(vocab_size=vocabulary, **sizes, **ends))

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids, use_cache=False).logits.mT


class UNet(nn.Module):
    """Two levels, with BatchNorm and transposed convolutions."""

    def __init__(self, classes: int, width: int = 8) -> None:
        super().__init__()

        def block(*sides: int) -> nn.Module:
            return nn.Sequential(nn.Conv2d(*sides, 3, 1, 1), nn.BatchNorm2d(sides[1]), nn.ReLU())

        widths = width, 2 * width, 4 * width
        self.down = nn.ModuleList(block(*sides) for sides in pairwise([1, *widths]))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[1::-1])
        self.merge = nn.ModuleList(block(2 * w, w) for w in widths[1::-1])
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


class Classifier(L.LightningModule):
    """Adam at a constant rate, or SGD with momentum and a cosine schedule."""

    def __init__(self, net: nn.Module, optimizer: str = "adam", weight_decay: float = 0.0) -> None:
        super().__init__()
        self.net, self.optimizer_name, self.weight_decay = net, optimizer, weight_decay

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        x, y = batch
        return F.cross_entropy(self(x), y)

    def configure_optimizers(self) -> Any:
        if self.optimizer_name == "adam":
            return torch.optim.Adam(self.parameters(), 1e-3, weight_decay=self.weight_decay)
        sgd = torch.optim.SGD(self.parameters(), 0.05, momentum=0.9, weight_decay=self.weight_decay)
        return [sgd], [torch.optim.lr_scheduler.CosineAnnealingLR(sgd, self.trainer.max_epochs)]


class Regressor(Classifier):
    """Adam with a cosine schedule, on the squared error."""

    RATE = 3e-2

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        return F.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        adam = torch.optim.Adam(self.parameters(), self.RATE)
        return [adam], [torch.optim.lr_scheduler.CosineAnnealingLR(adam, self.trainer.max_epochs)]


def gaussian_nll(output: Tensor, y: Tensor) -> Tensor:
    """For a network with two outputs: the mean, and what gives the variance."""
    return F.gaussian_nll_loss(output[:, :1], y, F.softplus(output[:, 1:]) + 1e-6)


def fit(
    module: L.LightningModule,
    data: TensorDataset | list[tuple[Tensor, Tensor]],
    epochs: int,
    *callbacks: L.Callback,
    batch_size: int | None = 64,
) -> None:
    trainer = L.Trainer(
        max_epochs=epochs,
        callbacks=list(callbacks),
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, DataLoader(data, batch_size, shuffle=True))


@torch.no_grad()
def outputs(module: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([module.eval()(chunk) for chunk in x.split(500)])


def score(module: nn.Module, data: TensorDataset) -> dict[str, float]:
    """Test NLL, and error in percent."""
    x, y = data.tensors
    logits = outputs(module, x)
    error = 100 * (logits.argmax(1) != y).float().mean()
    return {"nll": F.cross_entropy(logits, y).item(), "error": error.item()}
