"""The tuner under DDP: two processes, which share each update's work. Nothing else changes."""

import tempfile

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from examples.demo import Classifier, loaders
from lightning_marglik import MarginalLikelihoodTuner


def main(epochs: int = 30) -> None:
    L.seed_everything(0)
    with tempfile.TemporaryDirectory() as folder:
        saver = ModelCheckpoint(folder)
        trainer = L.Trainer(
            accelerator="gpu" if torch.cuda.device_count() > 1 else "cpu",
            devices=2,
            strategy="ddp_spawn",
            max_epochs=epochs,
            callbacks=[MarginalLikelihoodTuner(), saver],
            logger=False,
        )
        trainer.fit(Classifier(), loaders()[0])

        # The spawned processes had their own copies of the tuner. Metrics and checkpoints return.
        print("Tuned precision:", trainer.callback_metrics["marglik/prior_precision"].item())
        tuner = MarginalLikelihoodTuner()
        tuner.load_state_dict(torch.load(saver.best_model_path)["callbacks"][tuner.state_key])
        print("Updates:", len(tuner.history))


if __name__ == "__main__":
    main()
