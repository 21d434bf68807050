"""Short fits whose every update is pinned. Run as a module, it pins them anew.

Do that only for an intended change to the default, once the recipe suite has checked it.
"""

import json
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lightning_marglik import Hyperparameter
from lightning_marglik.likelihoods import GeneralizedCrossEntropy
from tests.modules import Plain, fit, sgd, tuner, weights

PINNED = Path(__file__).with_suffix(".json")
ADAMW = partial(torch.optim.AdamW, lr=0.02)
MOMENTUM = partial(sgd, momentum=0.9, weight_decay=5e-4)


def trajectory(
    *callbacks, optimizer=MOMENTUM, loss=F.cross_entropy, norm=nn.Identity, trainer=(), **options
):
    """A network too large for ``Exact``, in float64, on 256 noisy labels of 10 classes."""
    torch.manual_seed(0)
    x = torch.randn(256, 24, dtype=torch.float64)
    y = x[:, :10] + 0.5 * torch.randn(256, 10, dtype=torch.float64)
    data = TensorDataset(x, y if loss is F.mse_loss else y.argmax(1))
    net = nn.Sequential(nn.Linear(24, 48), norm(48), nn.Tanh(), nn.Linear(48, 10)).double()
    trainer = {"max_epochs": 7, "precision": "64-true", "devices": 1, **dict(trainer)}
    ranks = trainer["devices"]
    rank = torch.distributed.get_rank() if ranks > 1 else 0
    loader = DataLoader(data, 32 // ranks, sampler=DistributedSampler(data, ranks, rank, False))
    module, callback = Plain(net, loss, optimizer), tuner(**{"every_n_epochs": 1, **options})
    fit(module, callback, *callbacks, data=loader, **trainer)
    updates = [
        {name: record[name] for name in ("step", "log_det", "effective_parameters", "value")}
        | record["hyperparameters"]
        | record["weight_decay"]
        for record in callback.history
    ]
    return [*updates, {"norm": weights(module).norm().item()}]


def resumed():
    with tempfile.TemporaryDirectory() as folder:
        saver = ModelCheckpoint(folder)
        options = {"norm": nn.BatchNorm1d, "optimizer": ADAMW}
        trajectory(saver, trainer={"max_epochs": 3, "enable_checkpointing": True}, **options)
        return trajectory(trainer={"ckpt_path": saver.best_model_path}, **options)


def robust():
    loss = GeneralizedCrossEntropy(Hyperparameter(0.2, bounds=(0, 1)))
    return trajectory(loss=loss, likelihood=None, optimizer=ADAMW)


FITS = {
    "every epoch": trajectory,
    "a tenth of the data": partial(trajectory, n_data=2560),
    "batch norm": partial(trajectory, norm=nn.BatchNorm1d),
    "batch norm, whole prior": partial(trajectory, norm=nn.BatchNorm1d, apply="all"),
    "layerwise, initial mean": partial(trajectory, prior="layerwise", prior_mean="initial"),
    "regression": partial(trajectory, loss=F.mse_loss, likelihood="gaussian", optimizer=ADAMW),
    "summed loss": partial(
        trajectory,
        loss=partial(F.cross_entropy, reduction="sum"),
        optimizer=partial(sgd, lr=0.01, weight_decay=0.01),
    ),
    "robust loss": robust,
    "resumed": resumed,
    "the default schedule": partial(trajectory, every_n_epochs=None, trainer={"max_epochs": 20}),
}

if __name__ == "__main__":
    from tests.callback.test_distributed import launch

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        launch(folder, "ddp")
        found = {"two ranks": torch.load(Path(folder) / "0.pt")["trajectory"]}
    found |= {name: run() for name, run in FITS.items()}
    PINNED.write_text(json.dumps(found, indent=1) + "\n")
