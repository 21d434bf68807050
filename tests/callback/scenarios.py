"""Fits that run the same way in one process and in two. Run as a module, it is those two."""

import os
import sys
import time
from functools import partial
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, TensorDataset

from lightning_marglik import Hyperparameter, Term, log_evidence
from lightning_marglik.augmentation import Affine, Averaged
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, SLQ, BackPACK, Chebyshev, Diagonal, Exact
from lightning_marglik.likelihoods import Categorical, Gaussian, GeneralizedCrossEntropy
from tests.callback import test_noisy_labels
from tests.callback.trajectories import trajectory
from tests.modules import Plain, blobs, fit, loader, mlp, noisy, sgd, tuned, tuner, weights, wide

DETERMINISTIC = {"estimator": KFAC()}


class Robust(Plain):
    def __init__(self, **options):
        super().__init__(
            loss=GeneralizedCrossEntropy(Hyperparameter(0.3, bounds=(0, 1))), **options
        )

    def configure_hyper_optimizer(self, leaves):
        return torch.optim.SGD(leaves, lr=0.01)


def in_order(dataset, devices):
    """Left to itself, Lightning shuffles under DDP."""
    rank = int(os.environ.get("LOCAL_RANK", 0))
    sampler = DistributedSampler(dataset, devices, rank, shuffle=False) if devices > 1 else None
    return DataLoader(dataset, 16 // devices, sampler=sampler)


def outcome(trainer, module=Robust, n=48, epochs=3, data=None, accumulate=1, **options):
    """Every rank takes half of each batch of 16, so training itself is the same."""
    module = module()
    data = in_order(data or blobs(n), trainer["devices"])
    trainer = trainer | {"max_epochs": epochs, "accumulate_grad_batches": accumulate}
    callback = tuned(module, data, trainer, **{"likelihood": None, **options})
    last = callback.history[-1]
    return callback.hyperparameters | {
        "weights": weights(module),
        "decay": torch.tensor(list(callback.weight_decay.values())),
        "log_det": torch.tensor(last["log_det"]),
        "value": torch.tensor(last["value"]),
        "examples": torch.tensor(last["n_examples"]),
    }


def without_weights(trainer, **options):
    still = partial(Plain, loss=Categorical(), optimizer=partial(sgd, lr=0))
    return outcome(trainer, still, epochs=1, **options)


def regression(trainer):
    x = blobs().tensors[0]
    module = partial(Plain, loss=F.mse_loss)
    likelihood = Gaussian(Hyperparameter([1.0] * 3, positive=True))
    data = TensorDataset(x, x[:, :3].sin())
    return outcome(trainer, module, data=data, likelihood=likelihood, estimator=Exact())


def views_and_units(trainer):
    def module():
        averaged = Averaged(nn.Sequential(nn.Flatten(), mlp()), Affine(), views=4)
        return Plain(nn.Sequential(nn.Unflatten(1, (2, 2)), averaged).eval())

    return outcome(trainer, module, prior="unitwise", estimator=KFAC(), epochs=4)


class Masked(Plain):
    """The odd examples, which are all on the second rank, have an empty mask."""

    def marglik_step(self, batch):
        x, y, keep = batch
        return Term(self(x[keep]), y[keep], Categorical(), n_data=24)


def empty_mask(trainer):
    data = TensorDataset(*blobs().tensors, torch.arange(48) % 2 == 0)
    return outcome(trainer, Masked, data=data, estimator=Exact(), check_loss=False)


def subset_sampler(trainer):
    data = DataLoader(blobs(), 8, sampler=SubsetRandomSampler(range(3, 38)))
    callback = tuned(
        Plain(optimizer=partial(sgd, lr=0)), data, trainer | {"max_epochs": 1}, estimator=Exact()
    )
    return {key: torch.tensor(callback.history[0][key]) for key in ("n_data", "n_examples")}


def static_graph(trainer):
    strategy = DDPStrategy(static_graph=True) if trainer["devices"] > 1 else "auto"
    return outcome(trainer | {"strategy": strategy}, estimator=Exact())


def missing_decay(trainer, sharded=False):
    optimizer = partial(torch.optim.AdamW, lr=0.05)
    if sharded and trainer["devices"] > 1:
        optimizer = partial(
            ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, lr=0.05, weight_decay=0.01
        )
    module = partial(Plain, wide(), Categorical(), optimizer)
    found = outcome(trainer, module, data=noisy().dataset, epochs=24, estimator=KFAC())
    assert found["decay"] > 0.02
    return found


class AsWritten(L.LightningModule):
    """It has no `forward`, and its step standardises, and sums its loss."""

    def __init__(self, is_described=False):
        super().__init__()
        self.net = mlp()
        if is_described:
            self.marglik_step = lambda batch: Term(self.net(batch[0] / 2), batch[1], Categorical())

    def training_step(self, batch):
        loss = F.cross_entropy(self.net(batch[0] / 2), batch[1], reduction="sum")
        return self.trainer.world_size * loss

    def configure_optimizers(self):
        return sgd(self.parameters(), lr=0.01)


def as_written(trainer, is_described=False, **ddp):
    strategy = DDPStrategy(**ddp) if trainer["devices"] > 1 else "auto"
    module = partial(AsWritten, is_described)
    return outcome(trainer | {"strategy": strategy}, module, apply="all", estimator=Exact())


EQUAL = {
    "views and units": views_and_units,
    "a step that is read": as_written,
    "the same, finding unused parameters": partial(as_written, find_unused_parameters=True),
    "a step that is checked": partial(as_written, is_described=True),
    "the defaults, with AdamW": missing_decay,
    "the defaults, with ZeRO": partial(missing_decay, sharded=True),
    "exact, in weight space": partial(outcome, estimator=Exact(), prior="layerwise"),
    "exact, in example space": partial(outcome, estimator=Exact(), n=16),
    "diagonal": partial(outcome, estimator=Diagonal()),
    "kfac": partial(outcome, estimator=KFAC(), prior="layerwise"),
    "empirical fisher": partial(outcome, estimator=KFAC(curvature="empirical_fisher")),
    "last layer": partial(outcome, estimator=Exact(), subset="last_layer"),
    "accumulation": partial(outcome, estimator=KFAC(), accumulate=3),
    "slq, in weight space": partial(outcome, estimator=SLQ(probes=4)),  # The probes are the same.
    "chebyshev": partial(outcome, estimator=Chebyshev(probes=4), epochs=1),
    "hessian": partial(without_weights, estimator=Exact(curvature="hessian"), prior_precision=30.0),
    "backpack": partial(without_weights, estimator=BackPACK()),
    "odd n": partial(without_weights, estimator=Exact(), n=37),
    "odd n, ending in a lone repeat": partial(without_weights, estimator=KFAC(), n=33),
    "regression": regression,
    "static graph": static_graph,
    "empty mask": empty_mask,
    "subset sampler": subset_sampler,
}
CLOSE = {
    "slq, in example space": partial(without_weights, estimator=SLQ(), n=16),
    "sampled fisher": partial(without_weights, estimator=KFAC(curvature="fisher"), n=320),
}


class Faulty(Plain):
    """The second rank's second update goes wrong."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def marglik_step(self, batch):
        if self.global_rank == 1 and self.global_step == 6:
            return self.fault(self(batch[0])), batch[1]
        return self(batch[0]), batch[1]


class Cramped(Robust):
    """The second rank's updates have room for three examples at a time."""

    def forward(self, x):
        if self.global_rank == 1 and self.global_step and not self.training and len(x) > 3:
            raise torch.OutOfMemoryError
        return self.net(x)


class LateStarter(Plain):
    """The second rank's first step has nothing to learn from, and calls no loss."""

    def training_step(self, batch):
        output = self(batch[0])
        is_idle = self.global_rank == 1 and self.global_step == 0
        return 0 * output.sum() if is_idle else self.loss(output, batch[0][:, :3])


def fail(_):
    raise KeyError("broken")


def afterwards(trainer):
    """The evidence and predictions, and how many examples the evidence ran the model on."""
    module, examples = Plain(), []
    callback = tuned(module, loader(batch_size=8), trainer)
    module.net.register_forward_pre_hook(lambda _, args: examples.append(len(args[0])))
    rank, data = torch.distributed.get_rank(), blobs(47)

    def results(batches):
        examples.clear()
        evidence = callback.evidence(module, batches, estimator=Exact())
        passes = sum(examples)
        probs = [
            callback.posterior(module, batches, estimator=each).predict(data.tensors[0][:1]).probs
            for each in (KFAC(), Exact())
        ]
        score = callback.evidence(module, batches).cross_validated
        return [evidence.value, *torch.cat(probs).flatten().tolist(), score], passes

    found = {"all of the data": results(DataLoader(data, 8))}
    found["a shard each"] = results(DataLoader(data, 8, sampler=DistributedSampler(data)))
    found["a late shard"] = results(Late(data, 8, sampler=DistributedSampler(data)))
    if rank == 0:
        found["the first alone"] = results(DataLoader(data, 8))
    torch.distributed.barrier()
    module.net[0].weight.data *= 1 + rank
    try:
        results(DataLoader(data, 8, sampler=DistributedSampler(data)))
    except SetupError as error:
        found["shards for different models"] = str(error)
    return found | {"different models": results(DataLoader(data, 8))}


class Late(DataLoader):
    """The second rank takes long over its first reading."""

    pause = 6

    def __iter__(self):
        time.sleep(self.pause * torch.distributed.get_rank())
        self.pause = 0
        return super().__iter__()


class Changing(Plain):
    """Its second epoch has another loss, which in the third only the second rank takes at first."""

    def training_step(self, batch):
        x, y = batch
        is_other = self.current_epoch == 1 or (self.global_rank == 1 and self.global_step == 6)
        return F.l1_loss(self(x), x[:, :3]) if is_other else F.cross_entropy(self(x), y)


def wrong_labels(trainer):
    module, data = test_noisy_labels.module(), test_noisy_labels.spoilt("pairs")
    tuned(module, data, trainer | {"max_epochs": 40}, likelihood=None, burn_in=2)
    return float(module.loss.share), test_noisy_labels.error(module)


def on_two_ranks(folder):
    trainer = {"devices": 2, "strategy": "ddp"}
    results = {name: run(trainer) for name, run in (EQUAL | CLOSE).items()}
    results["trajectory"] = trajectory(trainer=trainer)
    results["afterwards"] = afterwards(trainer)
    results["no room on one rank"] = outcome(trainer, Cramped, estimator=Exact())
    late = tuned(LateStarter(loss=Gaussian()), loader(batch_size=8), trainer, likelihood=None)
    results["a late start"] = [record["hyperparameters"] for record in late.history]
    results["wrong labels"] = wrong_labels(trainer)
    half = partial(loader, batch_size=8)
    history = tuned(Changing(), half(), trainer, likelihood=None).history
    results["changing"] = [record["hyperparameters"] for record in history]
    results["shared sample"] = tuned(None, half(96), trainer, max_examples=32).history[-1][
        "n_examples"
    ]

    module, options = Plain(mlp(nn.BatchNorm1d(8))), {"estimator": Exact(), "prior_precision": 2.0}
    (record,) = tuned(module, half(), trainer | {"max_epochs": 1}, prior="fixed", **options).history
    results["batch norm"] = (
        record["value"],
        log_evidence(module, half(), likelihood="categorical", **options).value,
    )

    callback = tuned(Faulty(lambda z: z * torch.nan), half(), trainer, check_loss=False)
    results["nan on one rank"] = [record["epoch"] for record in callback.history]
    rank = torch.distributed.get_rank()
    try:
        tuned(None, half(), trainer | {"use_distributed_sampler": False})
    except SetupError as error:
        results["own shards"] = str(error)
    try:
        tuned(Faulty(fail), half(), trainer, check_loss=False)
    except (KeyError, RuntimeError) as error:
        results["error on one rank"] = error.args[0]
    torch.save(results, folder / f"{rank}.pt")
    torch.distributed.barrier()


def spawned(folder, strategy):
    module, saver = Robust(), ModelCheckpoint(folder)
    callback = tuner(likelihood=None, **DETERMINISTIC)
    fit(Robust(), callback, max_epochs=1)  # The main process's tuner holds an earlier fit's values.
    trainer = fit(
        module,
        callback,
        saver,
        data=loader(batch_size=24),  # One step an epoch, so that shuffling does not matter.
        devices=2,
        strategy=strategy,
        enable_checkpointing=True,
    )
    found = {
        "q": float(module.loss.q),
        "metrics": trainer.callback_metrics,
        "checkpoint": saver.best_model_path,
    }
    found["history"] = callback.history
    found["evidence"] = callback.evidence(module, loader(), estimator=KFAC()).value
    torch.save(found, folder / "main.pt")


if __name__ == "__main__":
    torch.set_num_threads(1)
    folder, strategy = Path(sys.argv[1]), sys.argv[2]
    on_two_ranks(folder) if strategy == "ddp" else spawned(folder, strategy)
