"""Tune the generalized cross-entropy's ``q`` on training labels of which many are wrong.

The default trains an MLP on Fashion-MNIST, in a minute or two on a CPU. ``--paper`` trains
WideResNet-28-2 on CIFAR for 200 epochs, with the paper's optimizers. With ``--small`` that is
five convolutions on 8,000 images for 25 epochs, without crops and flips.
"""

import argparse

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchvision.transforms import v2

from examples import vision
from lightning_marglik import Hyperparameter, MarginalLikelihoodTuner
from lightning_marglik.likelihoods import GeneralizedCrossEntropy


class RobustClassifier(vision.Classifier):
    def __init__(self, net: nn.Module, classes: int, q: float, normalize: bool) -> None:
        super().__init__(net, classes)
        self.q = Hyperparameter(q, bounds=(0.0, 1.0))
        self.loss = GeneralizedCrossEntropy(q=self.q, normalize=normalize)

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        return self.loss(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-3)


class PaperClassifier(RobustClassifier):
    def configure_optimizers(self) -> tuple[list, list]:
        sgd = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
        return [sgd], [torch.optim.lr_scheduler.CosineAnnealingLR(sgd, self.trainer.max_epochs)]


def corrupt(labels: Tensor, share: float, classes: int) -> None:
    """Give that share of the examples another label, chosen at random."""
    wrong = torch.randperm(len(labels))[: round(share * len(labels))]
    labels[wrong] = (labels[wrong] + torch.randint(1, classes, (len(wrong),))) % classes


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__, parents=[vision.options()])
    parser.add_argument("--noise", type=float, default=0.4, help="the share of wrong labels")
    parser.add_argument("--human", action="store_true", help="CIFAR-10N's worst labels instead")
    parser.add_argument("--q", type=float, default=0.0, help="where it starts")
    parser.add_argument("--epochs", type=int, help="in place of the recipe's own")
    args = parser.parse_args(argv)
    L.seed_everything(args.seed)
    train, test, to_input, classes = vision.load(args, "human_worst" if args.human else "label")
    corrupt(train.tensors[1], 0 if args.human else args.noise, classes)

    view = to_input
    if not args.paper:
        net = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, classes))
        train, epochs = TensorDataset(*train[:10_000]), 30
    elif args.small:
        net, train, epochs = vision.five_convolutions(classes), TensorDataset(*train[:8000]), 25
    else:
        net, epochs = vision.WideResNet(classes), 200
        view = v2.Compose([vision.crop_and_flip, to_input])
    epochs = args.epochs or epochs
    kind = PaperClassifier if args.paper else RobustClassifier
    model = kind(net, classes, args.q, not args.literal)
    tuners = [MarginalLikelihoodTuner(subset=args.subset)]
    if args.paper:
        tuners = vision.paper_tuners(args, model, shorter=200 / epochs)

    loaders = vision.loader(args, train, 128, view), vision.test_loader(test, to_input)
    error = vision.fit_and_test(args, model, *loaders, tuners, max_epochs=epochs)
    print(f"q = {float(model.q):.2f}")
    return {"error": error, "q": float(model.q)}


if __name__ == "__main__":
    main()
