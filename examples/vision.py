"""What the image examples share: options, data, the paper's network and its tuner."""

import argparse
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchmetrics import Accuracy
from torchvision import datasets
from torchvision.io import decode_jpeg
from torchvision.transforms import v2

from lightning_marglik import MarginalLikelihoodTuner
from lightning_marglik.estimators import SLQ, Diagonal

_SOURCES = {
    "fashion": datasets.FashionMNIST,
    "cifar10": datasets.CIFAR10,
    "cifar100": datasets.CIFAR100,
}


def options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--paper", choices=["cifar10", "cifar100"], help="the paper's recipe")
    parser.add_argument("--small", action="store_true", help="that recipe, at a size for a CPU")
    parser.add_argument(
        "--estimator",
        choices=["diagonal", "slq", "default", "none"],
        default="slq",
        help="for --paper: one of its tuners, the default tuner, or none",
    )
    parser.add_argument("--subset", choices=["all", "last_layer"], default="all")
    parser.add_argument("--literal", action="store_true", help="do not normalise the loss")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--max-steps", type=int, help="stop early, to try the recipe")
    parser.add_argument("--seed", type=int, default=0)
    return parser


@cache
def images(name: str, data_dir: Path, train: bool, labels: str = "label") -> tuple[Tensor, Tensor]:
    """Bytes and their labels, by torchvision's download or from ``cifar10.npz`` if there is one.

    That file holds 60,000 JPEG files end to end in ``jpeg``, their ``ends``, each ``label``, and
    CIFAR-10N's other ``labels``, such as ``human_worst``.
    """
    path = data_dir / f"{name}.npz"
    if labels == "label" and not path.exists():
        dataset = _SOURCES[name](data_dir, train=train, download=True)
        pixels = torch.as_tensor(dataset.data)
        pixels = pixels.movedim(-1, 1) if pixels.ndim == 4 else pixels[:, None]
        return pixels, torch.as_tensor(dataset.targets)
    archive, part = np.load(path), slice(50_000) if train else slice(50_000, None)
    files = torch.tensor(archive["jpeg"]).tensor_split(archive["ends"][:-1].tolist())
    return torch.stack(decode_jpeg(list(files[part]))), torch.tensor(archive[labels][part]).long()


def load(
    args: argparse.Namespace, labels: str = "label"
) -> tuple[TensorDataset, TensorDataset, v2.Transform, int]:
    """The shuffled training set, the test set, what standardises both, and the classes."""
    name = args.paper or "fashion"
    x, y = images(name, args.data_dir, True, labels)
    std, mean = torch.std_mean(x[:10_000] / 255, (0, 2, 3))
    steps = v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean.tolist(), std.tolist())
    order = torch.randperm(len(x))
    test = TensorDataset(*images(name, args.data_dir, False))
    return TensorDataset(x[order], y[order]), test, v2.Compose(steps), int(y.max()) + 1


def crop_and_flip(x: Tensor) -> Tensor:
    """Shift each image of a batch by up to an eighth of its side, and mirror half of them."""
    side, margin = x.shape[-1], x.shape[-1] // 8
    windows = F.pad(x, [margin] * 4).unfold(2, side, 1).unfold(3, side, 1)
    rows, columns = torch.randint(2 * margin + 1, (2, len(x)), device=x.device)
    crops = windows[torch.arange(len(x), device=x.device), :, rows, columns]
    return torch.where(torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5, crops.flip(-1), crops)


def loader(
    args: argparse.Namespace, data: TensorDataset, size: int, *views: Callable[[Tensor], Tensor]
) -> DataLoader:
    """Batches of each view and the labels."""
    collate = partial(_viewed, views)
    size //= args.devices
    return DataLoader(data, size, shuffle=True, num_workers=args.workers, collate_fn=collate)


def test_loader(data: TensorDataset, to_input: v2.Transform) -> DataLoader:
    return DataLoader(data, 500, collate_fn=partial(_viewed, [to_input]))


def _viewed(views: Sequence[Callable], items: list[Any]) -> list[Tensor]:
    x, y = default_collate(items)
    return [*(view(x) for view in views), y]


def paper_tuners(
    args: argparse.Namespace, model: nn.Module, shorter: float, every_n_steps: int | None = None
) -> list[MarginalLikelihoodTuner]:
    """The paper's schedule and sample size, with larger steps in a run that has fewer updates.

    SLQ picks its own steps: the paper's 8 are too few.
    """
    if args.estimator in ("default", "none"):
        return [MarginalLikelihoodTuner(subset=args.subset)] if args.estimator == "default" else []
    model.configure_hyper_optimizer = partial(torch.optim.Adam, lr=1e-4 * shorter)
    slq = SLQ(probes=1, tolerance=0.3, max_steps=32, distribution="gaussian")
    tuner = MarginalLikelihoodTuner(
        prior="fixed",
        estimator=slq if args.estimator == "slq" else Diagonal(curvature="empirical_fisher"),
        subset=args.subset,
        every_n_epochs=None if every_n_steps else 1,
        every_n_steps=every_n_steps,
        max_examples=512,
        gradient_clip_val=1.0,
    )
    return [tuner]


def fit_and_test(
    args: argparse.Namespace,
    model: L.LightningModule,
    train: Any,
    test: DataLoader,
    callbacks: list[L.Callback],
    **length: int,
) -> float:
    """The test error, in percent."""
    if args.max_steps:
        length["max_steps"] = args.max_steps
    trainer = L.Trainer(callbacks=callbacks, devices=args.devices, **length)
    trainer.fit(model, train)
    return 100 - 100 * trainer.test(model, test)[0]["test_accuracy"]


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module, classes: int) -> None:
        super().__init__()
        self.net, self.accuracy = net, Accuracy("multiclass", num_classes=classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def test_step(self, batch: list[Tensor], _: int) -> None:
        self.accuracy.update(self(batch[0]), batch[1])
        self.log("test_accuracy", self.accuracy)


def five_convolutions(classes: int = 10) -> nn.Sequential:
    """With BatchNorm and average pooling, for 32 × 32 images."""
    layers: list[nn.Module] = []
    for sides, stride in zip(pairwise([3, 16, 32, 32, 64, 64]), (2, 2, 1, 2, 1), strict=True):
        layers += [nn.Conv2d(*sides, 3, stride, 1, bias=False), nn.BatchNorm2d(sides[1]), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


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
