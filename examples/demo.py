"""Train on scikit-learn's digits with few and noisy labels, untuned and tuned."""

import logging
import warnings

import lightning as L
import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import Checkpoint
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import Accuracy, MeanMetric

from lightning_marglik import MarginalLikelihoodTuner, plotting
from lightning_marglik.estimators import SLQ

LABELS, WRONG = 600, 60


class Classifier(L.LightningModule):
    """An ordinary module: nothing in it knows of the tuner."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        self.nll, self.accuracy = MeanMetric(), Accuracy("multiclass", num_classes=10)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch: list[Tensor], _: int) -> None:
        logits, y = self(batch[0]), batch[1]
        self.nll.update(F.cross_entropy(logits, y, reduction="none"))
        self.accuracy.update(logits, y)
        self.log_dict({"nll": self.nll, "accuracy": self.accuracy})

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=5e-3)


def loaders() -> tuple[DataLoader, DataLoader]:
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels))
    x, y = (images[order].float() - 5) / 6, labels[order]
    y[:WRONG] = (y[:WRONG] + torch.randint(1, 10, (WRONG,))) % 10
    train, test = TensorDataset(x[:LABELS], y[:LABELS]), TensorDataset(x[LABELS:], y[LABELS:])
    return DataLoader(train, 100, shuffle=True), DataLoader(test, 500)


def quiet_trainer(epochs: int, *callbacks: L.Callback) -> L.Trainer:
    return L.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=any(isinstance(c, Checkpoint) for c in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def run(name: str, *callbacks: L.Callback) -> tuple[Classifier, DataLoader]:
    L.seed_everything(0, verbose=False)
    model, (train, test) = Classifier(), loaders()
    trainer = quiet_trainer(100, *callbacks)
    trainer.fit(model, train)
    (scores,) = trainer.test(model, test, verbose=False)
    print(f"{name:8} test NLL {scores['nll']:.3f}, accuracy {scores['accuracy']:.1%}")
    return model, train


def main() -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    print(f"Digits: {LABELS} labels, {WRONG} of them wrong, and no validation set.")
    run("untuned")
    tuner = MarginalLikelihoodTuner()
    model, train = run("tuned", tuner)
    print(tuner.report())

    figure, axes = plt.subplots(1, 3, figsize=(11, 3), layout="constrained")
    plotting.plot_hyperparameters(tuner.history, axes[0])
    plotting.plot_evidence(tuner.history, axes[1])
    plotting.plot_effective_parameters(
        tuner.evidence(model, train, estimator=SLQ(probes=4)), axes[2]
    )
    figure.savefig("demo.png", dpi=110)
    print("Saved demo.png")


if __name__ == "__main__":
    main()
