"""Tune FixMatch's threshold and temperature from a few labels and many unlabelled images.

The default trains a small CNN on 250 Fashion-MNIST labels, in a few minutes on a CPU. ``--paper``
trains WideResNet-28-2 on CIFAR for 130,000 steps, with the paper's optimizers.
"""

import argparse
import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision.transforms import v2

from examples import vision
from lightning_marglik import Hyperparameter, MarginalLikelihoodTuner, Term
from lightning_marglik.likelihoods import Categorical, FixMatch


class SemiSupervised(vision.Classifier):
    def __init__(
        self, net: nn.Module, classes: int, sizes: tuple[int, int], normalize: bool
    ) -> None:
        super().__init__(net, classes)
        self.sizes = sizes
        self.threshold = Hyperparameter(0.95, bounds=(0.0, 1.0))
        self.temperature = Hyperparameter(1.0, bounds=(0.05, 1.0))
        self.supervised = Categorical()
        self.pseudo = FixMatch(self.threshold, self.temperature, normalize=normalize)

    def marglik_step(self, batch: dict[str, Any]) -> list[Term]:
        (x, y), ((weak, strong), _) = batch["labeled"], batch["unlabeled"]
        with torch.no_grad():
            guesses = self(weak)
        return [
            Term(self(x), y, self.supervised, n_data=self.sizes[0]),
            Term(self(strong), guesses, self.pseudo, n_data=self.sizes[1]),
        ]

    def training_step(self, batch: dict[str, Any], _: int) -> Tensor:
        return sum(term.likelihood(term.output, term.target) for term in self.marglik_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=2e-3, weight_decay=5e-4)


class PaperSemiSupervised(SemiSupervised):
    def configure_optimizers(self) -> dict[str, Any]:
        groups = [
            {"params": [p for p in self.parameters() if p.ndim > 1], "weight_decay": 5e-4},
            {"params": [p for p in self.parameters() if p.ndim == 1]},
        ]
        sgd = torch.optim.SGD(groups, lr=0.03, momentum=0.9, nesterov=True)
        steps = self.trainer.max_steps
        cosine = torch.optim.lr_scheduler.LambdaLR(
            sgd, lambda t: math.cos(7 * math.pi * t / 16 / steps)
        )
        return {"optimizer": sgd, "lr_scheduler": {"scheduler": cosine, "interval": "step"}}

    def configure_hyper_optimizer(self, hyperparameters: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.Adam(hyperparameters, lr=1e-4)


@dataclass
class TwoViews:
    weak: Callable
    strong: Callable

    def __call__(self, image: Any) -> tuple[Tensor, Tensor]:
        return self.weak(image), self.strong(image)


def balanced(dataset: Dataset, labels: int, classes: int) -> Subset:
    """Equally many examples of each class."""
    targets, order = torch.as_tensor(dataset.targets), torch.randperm(len(dataset))
    by_class = [order[targets[order] == label][: labels // classes] for label in range(classes)]
    return Subset(dataset, torch.cat(by_class).tolist())


def small_cnn(classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, classes)),
    )


def main(argv: list[str] | None = None) -> MarginalLikelihoodTuner:
    parser = argparse.ArgumentParser(description=__doc__, parents=[vision.options()])
    parser.add_argument("--labels", type=int, default=250)
    args = parser.parse_args(argv)
    L.seed_everything(args.seed)
    train, test, to_input, classes = vision.load(args)
    shift = vision.flip_and_crop(32 if args.paper else 28)
    unlabeled = copy.copy(train)
    train.transform = v2.Compose([shift, to_input])
    strong = v2.Compose([shift, v2.RandAugment(2, 10), to_input, v2.RandomErasing(1.0)])
    unlabeled.transform = TwoViews(train.transform, strong)
    labeled = balanced(train, args.labels, classes)

    if args.paper:
        net, kind = vision.WideResNet(classes, slope=0.1), PaperSemiSupervised
        average = WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.999))
        callbacks = [
            average,
            vision.paper_tuner(args, every_n_steps=min(440, args.max_steps or 440)),
        ]
        length, batch_sizes = {"max_steps": 130_000}, (64, 256)
    else:
        unlabeled = Subset(unlabeled, range(min(4000, len(unlabeled))))
        net, kind = small_cnn(classes), SemiSupervised
        callbacks = [MarginalLikelihoodTuner(prior="fixed", subset=args.subset)]
        length, batch_sizes = {"max_epochs": 30}, (32, 128)

    model = kind(net, classes, (len(labeled), len(unlabeled)), not args.literal)
    sets = {"labeled": labeled, "unlabeled": unlabeled}
    loaders = {
        name: DataLoader(data, size // args.devices, True, num_workers=args.workers)
        for (name, data), size in zip(sets.items(), batch_sizes, strict=True)
    }
    trainer = vision.trainer(args, *callbacks, **length)
    trainer.fit(model, loaders)
    trainer.test(model, DataLoader(test, 500))
    print(f"threshold = {float(model.threshold):.2f}, temperature = {float(model.temperature):.2f}")
    return callbacks[-1]


if __name__ == "__main__":
    main()
