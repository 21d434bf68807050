"""Ordinary LightningModules and Trainers for the tests."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from lightning_marglik import MarginalLikelihoodTuner

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def blobs(n=48, seed=0):
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(n) % 3
    return TensorDataset(torch.randn(n, 4, generator=generator) + 1.5 * F.one_hot(y, 4), y)


def loader(n=48, batch_size=16, **options):
    return DataLoader(blobs(n), batch_size, **options)


def mlp(*middle, inputs=4, outputs=3):
    """The same weights at every call, and no use of the global random state."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return nn.Sequential(nn.Linear(inputs, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


def noisy(n=48, batch_size=16):
    """Blobs with a third of the labels wrong, which `wide` soon memorises."""
    x, y = blobs(n).tensors
    return DataLoader(TensorDataset(x, (y + (torch.arange(n) < n // 3)) % 3), batch_size)


def wide(bias=True):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return nn.Sequential(nn.Linear(4, 64, bias), nn.ReLU(), nn.Linear(64, 3, bias))


def sgd(parameters, **options):
    return torch.optim.SGD(parameters, **{"lr": 0.1, **options})


class Plain(L.LightningModule):
    """A module that knows nothing of the tuner."""

    def __init__(self, net=None, loss=F.cross_entropy, optimizer=sgd):
        super().__init__()
        self.net, self.loss, self.optimizer = mlp() if net is None else net, loss, optimizer

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, _):
        return self.loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


def packed(pack):
    return loader(collate_fn=lambda items: pack(*default_collate(items)))


def module_with(step, forward=Plain.forward, **more):
    def training_step(self, batch, _):
        return F.cross_entropy(*step(self, batch))

    return type("Module", (Plain,), {"training_step": training_step, "forward": forward, **more})()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(blobs())


def tuner(**options):
    return MarginalLikelihoodTuner(**{"likelihood": "categorical", "burn_in": 0, **options})


def fit(module, *callbacks, data=None, ckpt_path=None, **options):
    trainer = L.Trainer(callbacks=list(callbacks), **{**QUIET, "max_epochs": 3, **options})
    trainer.fit(module, loader() if data is None else data, ckpt_path=ckpt_path)
    return trainer


def tuned(module=None, data=None, trainer=None, **options):
    """Fit with a new tuner, and return it."""
    callback = tuner(**options)
    fit(Plain() if module is None else module, callback, data=data, **(trainer or {}))
    return callback


def weights(module):
    return torch.cat([p.detach().flatten() for p in module.parameters()])


def precision(callback):
    return callback.hyperparameters["prior_precision"].item()
