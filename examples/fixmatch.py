"""Tune FixMatch's threshold and temperature from a few labels and many unlabelled images.

The default trains a small CNN on 250 Fashion-MNIST labels, in a few minutes on a CPU. ``--paper``
trains WideResNet-28-2 on CIFAR for 130,000 steps, with the paper's optimizers. With ``--small``
that is five convolutions for 800 steps, on batches of half the size.
"""

import argparse
import math
from functools import partial
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn
from torch.utils.data import TensorDataset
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
        (x, y), (weak, strong, _) = batch["labeled"], batch["unlabeled"]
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


def balanced(data: TensorDataset, labels: int, classes: int) -> TensorDataset:
    """Equally many examples of each class."""
    of_class = [(data.tensors[1] == label).nonzero()[:, 0] for label in range(classes)]
    return TensorDataset(*data[torch.cat([places[: labels // classes] for places in of_class])])


def strong_view(distort: v2.Transform, together: int, x: Tensor) -> Tensor:
    """Distort a batch. Groups of ``together`` images share one draw, which spares a CPU."""
    return torch.cat([distort(part) for part in vision.crop_and_flip(x).split(together)])


def small_cnn(classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, classes)),
    )


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__, parents=[vision.options()])
    parser.add_argument("--labels", type=int, default=250)
    args = parser.parse_args(argv)
    L.seed_everything(args.seed)
    unlabeled, test, to_input, classes = vision.load(args)
    labeled = balanced(unlabeled, args.labels, classes)
    weak = v2.Compose([vision.crop_and_flip, to_input])
    distort = v2.Compose([v2.RandAugment(2, 10), to_input, v2.RandomErasing(1.0)])
    strong = partial(strong_view, distort, 1 if args.paper and not args.small else 16)

    if not args.paper:
        net, unlabeled = small_cnn(classes), TensorDataset(*unlabeled[:4000])
        steps, batch_size = 960, 32
    elif args.small:
        net, unlabeled = vision.five_convolutions(classes), TensorDataset(*unlabeled[:5120])
        steps, batch_size = 800, 32
    else:
        net, steps, batch_size = vision.WideResNet(classes, slope=0.1), 130_000, 64
    kind = PaperSemiSupervised if args.paper else SemiSupervised
    model = kind(net, classes, (len(labeled), len(unlabeled)), not args.literal)
    callbacks: list[L.Callback] = [MarginalLikelihoodTuner(prior="fixed", subset=args.subset)]
    if args.paper:
        every = min(80 if args.small else 440, args.max_steps or steps)
        average = torch.optim.swa_utils.get_ema_avg_fn(0.98 if args.small else 0.999)
        tuners = vision.paper_tuners(args, model, 130_000 / 440 * every / steps, every)
        callbacks = [WeightAveraging(avg_fn=average), *tuners]

    loaders = {
        "labeled": vision.loader(args, labeled, batch_size, weak),
        "unlabeled": vision.loader(args, unlabeled, 4 * batch_size, weak, strong),
    }
    test_loader = vision.test_loader(test, to_input)
    error = vision.fit_and_test(args, model, loaders, test_loader, callbacks, max_steps=steps)
    values = {"threshold": float(model.threshold), "temperature": float(model.temperature)}
    print(", ".join(f"{name} = {value:.2f}" for name, value in values.items()))
    return {"error": error, **values}


if __name__ == "__main__":
    main()
