"""Two ways through people's wrong labels: CIFAR-10N, on a pretrained ResNet-18's features.

One run with ``NoisyLabels``, or ``assess`` and then a run on its ``label_probabilities``. It needs
the ``cifar10.npz`` that ``vision.py`` describes, and takes two minutes on a CPU.
"""

import argparse
import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import lightning as L
import matplotlib.pyplot as plt
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from examples import vision
from examples.demo import quiet_trainer
from lightning_marglik import Assessment, MarginalLikelihoodTuner, assess
from lightning_marglik.likelihoods import NoisyLabels

NAMES = "plane", "car", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"
EPOCHS = 30


class Head(L.LightningModule):
    def __init__(self, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10))
        self.loss = loss

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        return self.loss(self(batch[0]), batch[1])

    def configure_optimizers(self) -> tuple[list, list]:
        adamw = torch.optim.AdamW(self.parameters(), lr=3e-3)
        return [adamw], [torch.optim.lr_scheduler.CosineAnnealingLR(adamw, EPOCHS)]


@torch.no_grad()
def features(images: Tensor) -> Tensor:
    backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    parts = ((x / 255 - 0.47) / 0.25 for x in images.split(100))
    return torch.cat([backbone(F.interpolate(x, 96, mode="bilinear")) for x in parts])


def draw_suspects(check: Assessment, images: Tensor) -> None:
    figure, axes = plt.subplots(2, 9, figsize=(11, 3), layout="constrained")
    for ax in axes.flat:
        ax.set_axis_off()
    for ax, row in zip(axes.flat, check.suspects, strict=False):
        given, likeliest = int(check.targets[row]), check.label_probabilities[row].argmax()
        ax.imshow(images[row].permute(1, 2, 0))
        ax.set_title(f"{NAMES[given]} → {NAMES[likeliest]}", fontsize=9)
    figure.suptitle("The likeliest suspects: given label → probable class")
    figure.savefig("suspects.png", dpi=90)


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--crowd", default="human_worst", help="which of CIFAR-10N's labels")
    parser.add_argument("--labels", type=int, default=2000)
    args = parser.parse_args(argv)
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    train = vision.images("cifar10", args.data_dir, True, args.crowd)
    test = vision.images("cifar10", args.data_dir, False)
    images, given, test_images, true = (each[: args.labels] for each in (*train, *test))
    x, test_x, errors = features(images), features(test_images), {}

    def run(name: str, loss: Callable, targets: Tensor, *tuners: L.Callback) -> Head:
        L.seed_everything(0, verbose=False)
        model, loader = Head(loss), DataLoader(TensorDataset(x, targets), 64, shuffle=True)
        quiet_trainer(EPOCHS, *tuners).fit(model, loader)
        errors[name] = (model(test_x).argmax(1) != true).float().mean().item()
        print(f"{name}: {errors[name]:.1%} test error")
        return model

    plain = run("Cross-entropy", F.cross_entropy, given)

    run("NoisyLabels", NoisyLabels(), given, tuner := MarginalLikelihoodTuner())
    print(tuner.report())

    print(check := assess(plain, DataLoader(TensorDataset(x, given), 64)))
    run("A second run on label_probabilities", F.cross_entropy, check.label_probabilities)
    draw_suspects(check, images)
    print("Saved suspects.png")
    return errors


if __name__ == "__main__":
    main()
