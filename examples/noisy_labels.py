"""Tune the generalized cross-entropy's ``q`` on training labels of which many are wrong.

The default trains an MLP on Fashion-MNIST, in a minute or two on a CPU. ``--paper`` trains
WideResNet-28-2 on CIFAR for 200 epochs, with the paper's optimizers.
"""

import argparse

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision.transforms import v2

from examples import vision
from lightning_marglik import Hyperparameter, MarginalLikelihoodTuner
from lightning_marglik.likelihoods import GeneralizedCrossEntropy


class RobustClassifier(vision.Classifier):
    def __init__(self, net: nn.Module, classes: int, normalize: bool = True) -> None:
        super().__init__(net, classes)
        self.q = Hyperparameter(0.0, bounds=(0.0, 1.0))
        self.loss = GeneralizedCrossEntropy(q=self.q, normalize=normalize)

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        return self.loss(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-3)


class PaperClassifier(RobustClassifier):
    def configure_optimizers(self) -> tuple[list, list]:
        sgd = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
        return [sgd], [torch.optim.lr_scheduler.CosineAnnealingLR(sgd, self.trainer.max_epochs)]

    def configure_hyper_optimizer(self, hyperparameters: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.Adam(hyperparameters, lr=1e-4)


def corrupt(dataset: Dataset, share: float, classes: int) -> None:
    """Give that share of the examples another label, chosen at random."""
    labels = torch.as_tensor(dataset.targets).clone()
    wrong = torch.randperm(len(labels))[: round(share * len(labels))]
    labels[wrong] = (labels[wrong] + torch.randint(1, classes, (len(wrong),))) % classes
    dataset.targets = labels.tolist()


def main(argv: list[str] | None = None) -> MarginalLikelihoodTuner:
    parser = argparse.ArgumentParser(description=__doc__, parents=[vision.options()])
    parser.add_argument("--noise", type=float, default=0.4, help="the share of wrong labels")
    args = parser.parse_args(argv)
    L.seed_everything(args.seed)
    train, test, to_input, classes = vision.load(args)
    corrupt(train, args.noise, classes)

    if args.paper:
        train.transform = v2.Compose([vision.flip_and_crop(32), to_input])
        model = PaperClassifier(vision.WideResNet(classes), classes, not args.literal)
        tuner, epochs = vision.paper_tuner(args), 200
    else:
        train = Subset(train, range(min(10_000, len(train))))
        net = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, classes))
        model = RobustClassifier(net, classes, not args.literal)
        tuner, epochs = MarginalLikelihoodTuner(subset=args.subset), 30

    trainer = vision.trainer(args, tuner, max_epochs=epochs)
    trainer.fit(model, DataLoader(train, 128 // args.devices, True, num_workers=args.workers))
    trainer.test(model, DataLoader(test, 500))
    print(f"q = {float(model.q):.2f}")
    return tuner


if __name__ == "__main__":
    main()
