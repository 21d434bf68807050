"""The tuner under DDP: two processes, which share each update's work. Nothing else changes."""

import lightning as L
import torch

from examples.demo import Classifier, loaders
from lightning_marglik import MarginalLikelihoodTuner


def main(epochs: int = 30) -> None:
    L.seed_everything(0)
    tuner = MarginalLikelihoodTuner()
    trainer = L.Trainer(
        accelerator="gpu" if torch.cuda.device_count() > 1 else "cpu",
        devices=2,
        strategy="ddp_spawn",
        max_epochs=epochs,
        callbacks=[tuner],
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Classifier(), loaders()[0])
    print("Tuned precision:", tuner.hyperparameters["prior_precision"].item())
    print("Updates:", len(tuner.history))


if __name__ == "__main__":
    main()
