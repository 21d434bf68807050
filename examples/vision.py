"""What the two image examples share: options, data, the paper's network and its tuner."""

import argparse
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Accuracy
from torchvision import datasets
from torchvision.transforms import v2

from lightning_marglik import MarginalLikelihoodTuner
from lightning_marglik.estimators import SLQ, Diagonal


def options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--paper", choices=["cifar10", "cifar100"], help="the paper's recipe")
    parser.add_argument(
        "--estimator", choices=["diagonal", "slq"], default="slq", help="for --paper"
    )
    parser.add_argument("--subset", choices=["all", "last_layer"], default="all")
    parser.add_argument("--literal", action="store_true", help="do not normalise the loss")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--max-steps", type=int, help="stop early, to try the recipe")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def load(args: argparse.Namespace) -> tuple[Any, Any, v2.Transform, int]:
    """The training and test sets, the transform that standardises both, and the classes."""
    kind = {None: datasets.FashionMNIST, "cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100}
    train, test = (kind[args.paper](args.data_dir, part, download=True) for part in (True, False))
    images = torch.as_tensor(train.data)
    std, mean = torch.std_mean(images.reshape(images.shape[:3].numel(), -1) / 255, 0)
    to_input = v2.Compose(
        [
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(mean.tolist(), std.tolist()),
        ]
    )
    train.transform = test.transform = to_input
    return train, test, to_input, len(train.classes)


def flip_and_crop(side: int) -> v2.Transform:
    return v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(side, padding=side // 8)])


def paper_tuner(
    args: argparse.Namespace, every_n_steps: int | None = None
) -> MarginalLikelihoodTuner:
    """The paper's schedule and sample size. SLQ picks its own steps: the paper's 8 are too few."""
    slq = SLQ(probes=1, tolerance=0.3, max_steps=32, distribution="gaussian")
    return MarginalLikelihoodTuner(
        prior="fixed",
        estimator=slq if args.estimator == "slq" else Diagonal(curvature="empirical_fisher"),
        subset=args.subset,
        every_n_steps=every_n_steps,
        max_examples=512,
        gradient_clip_val=1.0,
    )


def trainer(args: argparse.Namespace, *callbacks: L.Callback, **length: int) -> L.Trainer:
    if args.max_steps:
        length["max_steps"] = args.max_steps
    return L.Trainer(callbacks=list(callbacks), devices=args.devices, **length)


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module, classes: int) -> None:
        super().__init__()
        self.net, self.accuracy = net, Accuracy("multiclass", num_classes=classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def test_step(self, batch: list[Tensor], _: int) -> None:
        self.accuracy.update(self(batch[0]), batch[1])
        self.log("test_accuracy", self.accuracy)


class WideResNet(nn.Sequential):
    """WideResNet-28-2 (Zagoruyko and Komodakis, 2016), for 32 × 32 images."""

    def __init__(self, classes: int, slope: float = 0.0) -> None:
        blocks, width = [], 16
        for stage, wider in enumerate((32, 64, 128)):
            for index in range(4):
                blocks.append(_Block(width, wider, 2 if stage and not index else 1, slope))
                width = wider
        super().__init__(
            nn.Conv2d(3, 16, 3, padding=1, bias=False),
            *blocks,
            nn.BatchNorm2d(width),
            nn.LeakyReLU(slope),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(width, classes),
        )


class _Block(nn.Module):
    def __init__(self, before: int, after: int, stride: int, slope: float) -> None:
        super().__init__()
        self.slope, self.norm1, self.norm2 = slope, nn.BatchNorm2d(before), nn.BatchNorm2d(after)
        self.conv1 = nn.Conv2d(before, after, 3, stride, padding=1, bias=False)
        self.conv2 = nn.Conv2d(after, after, 3, padding=1, bias=False)
        self.skip = nn.Conv2d(before, after, 1, stride, bias=False) if before != after else None

    def forward(self, x: Tensor) -> Tensor:
        active = F.leaky_relu(self.norm1(x), self.slope)
        change = self.conv2(F.leaky_relu(self.norm2(self.conv1(active)), self.slope))
        return change + (x if self.skip is None else self.skip(active))
