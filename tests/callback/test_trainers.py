"""The tuner beside everything else that a Trainer can do."""

import gc
import sys
from functools import partial

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import (
    EarlyStopping,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik import MarginalLikelihoodTuner
from lightning_marglik.errors import SetupError, TooLargeError
from lightning_marglik.estimators import KFAC, SLQ, Exact
from lightning_marglik.watching.reservoir import Reservoir
from tests.callback.test_resume import Saved
from tests.modules import (
    QUIET,
    Plain,
    blobs,
    fit,
    loader,
    mlp,
    precision,
    sgd,
    tuned,
    tuner,
    weights,
)


@pytest.mark.parametrize("mode", ["bf16-mixed", "16-mixed", "bf16-true", "64-true"])
@pytest.mark.parametrize("estimator", [KFAC(), SLQ(probes=4)], ids=lambda e: e.name)
def test_precisions(mode, estimator):
    options = {"precision": mode}
    if mode == "16-mixed":  # By name, Lightning would switch to bf16 on a CPU.
        options = {
            "plugins": [MixedPrecision(mode, "cpu", torch.amp.GradScaler("cpu", init_scale=256))]
        }
    found, expected = (
        tuned(Saved(), trainer=trainer, likelihood=None, estimator=estimator)
        for trainer in (options, {})
    )
    torch.testing.assert_close(found.hyperparameters, expected.hyperparameters, rtol=0.03, atol=0)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("estimator", [KFAC(), SLQ(probes=4)], ids=lambda e: e.name)
def test_compiled(whole, estimator):
    module = Plain()
    if whole:
        module = torch.compile(module, backend="aot_eager")
    else:
        module.net = torch.compile(module.net, backend="aot_eager")
    found, expected = (tuned(m, estimator=estimator, prior="layerwise") for m in (module, Plain()))
    torch.testing.assert_close(found.hyperparameters, expected.hyperparameters, rtol=1e-4, atol=0)


def test_layers_frozen_and_unfrozen_mid_run():
    class Thawing(Plain):
        def on_train_epoch_start(self):
            self.net[0].requires_grad_(self.current_epoch in (1, 2))
            self.first = self.net[0].weight.detach().clone()

        def on_train_epoch_end(self):
            assert torch.equal(self.first, self.net[0].weight) != self.net[0].weight.requires_grad

    history = tuned(Thawing(), trainer={"max_epochs": 4}, prior="layerwise").history
    assert [record["n_weights"] for record in history] == [27, 67, 67, 27]
    assert [len(record["hyperparameters"]) for record in history] == [1, 2, 2, 1]


@pytest.mark.parametrize(
    "averaging",
    [
        lambda: WeightAveraging(avg_fn=get_ema_avg_fn(0.9)),
        lambda: StochasticWeightAveraging(0.01, 2),
    ],
    ids=["ema", "swa"],
)
@pytest.mark.parametrize("order", [1, -1])
def test_weight_averaging_leaves_the_values_alone(averaging, order):
    module, callback, saver = (
        Saved(),
        tuner(likelihood=None),
        ModelCheckpoint(".", save_on_train_epoch_end=True),
    )
    module.net = mlp(nn.BatchNorm1d(8))
    fit(module, *[callback, averaging()][::order], saver, max_epochs=4, enable_checkpointing=True)
    assert [record["epoch"] for record in callback.history] == [0, 1, 2, 3]
    tuned_q = callback.history[-1]["hyperparameters"]["loss.q"]
    assert float(module.loss.q) == tuned_q
    saved = torch.load(saver.best_model_path, weights_only=False)  # An older SWALR saves a method.
    assert saved["callbacks"][callback.state_key]["hyperparameters"]["loss.q"] == tuned_q
    assert saved["state_dict"]["loss.q.value"] == tuned_q


def test_a_fraction_of_max_steps():
    history = tuned(trainer={"max_epochs": -1, "max_steps": 14}, burn_in=0.5).history
    assert [record["step"] for record in history] == [9, 12, 14]


def test_a_fraction_of_endless_training_says_what_it_needs():
    with pytest.raises(SetupError, match=r"max_steps.*whole epochs"):
        tuned(trainer={"max_epochs": -1}, burn_in=0.1)


def test_one_long_epoch():
    options = {"data": loader(320), "trainer": {"max_epochs": 1}, "burn_in": 0.3}
    with pytest.warns(UserWarning, match="every_n_steps"):
        tuned(**options)
    history = tuned(**options, every_n_steps=5, max_examples=64).history
    assert [(record["step"], record["n_examples"]) for record in history] == [
        (10, 64),
        (15, 64),
        (20, 64),
    ]


@pytest.mark.parametrize("options", [{"burn_in": 3}, {"every_n_steps": 10}])
def test_a_run_with_no_update_says_so_at_the_start(options):
    with pytest.warns(UserWarning, match=f"may not affect this run.*{next(iter(options))}"):
        assert not tuned(**options).history


def test_fast_dev_run():
    (record,) = tuned(
        data=loader(shuffle=True), trainer={"fast_dev_run": True}, burn_in=0.1
    ).history
    assert (record["n_examples"], record["n_data"]) == (16, 48)


def test_lr_find_leaves_no_trace():
    module, callback = Plain(), tuner()
    module.lr = 0.1
    trainer = L.Trainer(callbacks=[callback], max_epochs=3, **QUIET)
    Tuner(trainer).lr_find(module, loader(), num_training=20, update_attr=False)
    trainer.fit(module, loader())
    assert callback.history == tuned().history


@pytest.mark.parametrize(
    "validation", [{}, {"val_check_interval": 2}, {"limit_val_batches": 0}], ids=str
)
def test_monitoring_the_evidence_through_burn_in(validation):
    monitor = {"monitor": "marglik/log_evidence", "mode": "max"}
    callback, saver = tuner(likelihood=None, burn_in=3), ModelCheckpoint(".", **monitor)
    options = {"max_epochs": 7, "enable_checkpointing": True, **validation}
    module, unmonitored = Saved(), Saved()
    trainer = fit(module, callback, saver, EarlyStopping(**monitor, patience=3), **options)
    fit(unmonitored, tuner(likelihood=None, burn_in=3), **options)
    assert trainer.current_epoch == 7
    assert saver.best_model_score > callback.history[0]["log_evidence"]
    assert torch.equal(weights(module), weights(unmonitored))


class FromCommandLine(Plain):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return loader()


def test_lightning_cli_yaml(tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_text(
        """
trainer:
  max_epochs: 3
  callbacks:
    - class_path: lightning_marglik.MarginalLikelihoodTuner
      init_args:
        likelihood: categorical
        prior: {head: [net.2]}
        burn_in: 1
        max_examples: null
        estimator:
          class_path: lightning_marglik.estimators.KFAC
          init_args: {curvature: empirical_fisher}
"""
    )
    monkeypatch.setattr(sys, "argv", ["main.py", "fit", "--config", "run.yaml"])
    (callback,) = LightningCLI(
        FromCommandLine, trainer_defaults=QUIET, save_config_callback=None
    ).trainer.callbacks
    expected = tuned(
        prior={"head": "net.2"}, burn_in=1, estimator=KFAC(curvature="empirical_fisher")
    )
    assert callback.history == expected.history


@pytest.mark.unwrapped
def test_the_pytorch_lightning_namespace():
    class Old(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch, _):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return sgd(self.parameters())

    callback = tuner()
    pl.Trainer(callbacks=[callback], max_epochs=3, **QUIET).fit(Old(), loader())
    assert callback.history == tuned().history


def test_a_nan_keeps_the_last_good_values_and_training_goes_on():
    class Spoilt(Saved):
        def marglik_step(self, batch):
            return self(batch[0]) * (torch.nan if self.global_step == 6 else 1), batch[1]

        def on_train_epoch_end(self):
            state = self.trainer.callbacks[0].state_dict()
            states.append(repr((state["run"], float(self.loss.q))))

    states = []
    with pytest.warns(UserWarning, match="skipped the update of epoch 1"):
        callback = tuned(Spoilt(), likelihood=None)
    assert states[0] == states[1] != states[2]
    assert [record["epoch"] for record in callback.history] == [0, 2]


def test_a_nan_batch_that_training_skips():
    class Skipping(Plain):
        def training_step(self, batch, index):
            return None if batch[0].isnan().any() else super().training_step(batch, index)

    x, y = blobs().tensors
    x[0] = torch.nan
    module, described = Skipping(), Skipping()
    callback = tuned(module, DataLoader(TensorDataset(x, y), 16))
    assert [record["n_examples"] for record in callback.history] == [32] * 3
    described.marglik_step = lambda batch: (described(batch[0]), batch[1])
    with pytest.warns(UserWarning, match="not finite"):
        tuned(described, DataLoader(TensorDataset(x, y), 16))
    assert weights(module).isfinite().all()
    assert 0 < precision(callback) < torch.inf


def test_an_estimator_that_is_too_large_refuses_before_the_first_step():
    module = Plain(nn.Sequential(nn.Linear(4, 9000), nn.Linear(9000, 3)))
    with pytest.raises(TooLargeError, match="KFAC"):
        tuned(module, loader(20_000), estimator=Exact(), max_examples=None)
    assert module.global_step == 0


@pytest.mark.parametrize("estimator", [KFAC(), SLQ(probes=1, steps=2)], ids=lambda e: e.name)
def test_memory_is_flat_over_200_updates_and_no_hook_stays(estimator):
    class Count(L.Callback):
        def on_train_epoch_end(self, trainer, _):
            if trainer.current_epoch in (10, 199):
                gc.collect()
                counts.append(
                    sum(type(o) in (torch.Tensor, nn.Parameter) for o in gc.get_objects())
                )

    counts, module = [], Saved()
    callback = tuner(likelihood=None, estimator=estimator, hyper_steps=1, every_n_epochs=1)
    trainer = fit(module, callback, Count(), data=loader(16), max_epochs=200, limit_val_batches=0)
    assert len(callback.history) == 200
    assert counts[1] <= counts[0]
    assert not any(m._forward_hooks for m in module.modules())
    assert not trainer.optimizers[0]._optimizer_step_pre_hooks


@pytest.mark.parametrize(("outputs", "likelihood"), [(3000, "categorical"), (20_000, "gaussian")])
def test_many_outputs_never_make_a_matrix_of_outputs_by_weights(outputs, likelihood):
    x = torch.randn(16, 4)
    y, loss = (
        (torch.arange(16), F.cross_entropy)
        if outputs == 3000
        else (torch.randn(16, outputs), F.mse_loss)
    )
    module = Plain(mlp(outputs=outputs), loss, partial(sgd, lr=1e-3))
    with torch.profiler.profile(profile_memory=True) as profile:
        fit(
            module,
            MarginalLikelihoodTuner(likelihood=likelihood),
            data=DataLoader(TensorDataset(x, y), 8),
            max_epochs=2,
        )
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert largest < 4 * outputs * len(weights(module)) / 4


def test_an_epoch_that_the_module_ends_early_still_fills_its_sample():
    module = Plain()
    module.on_train_batch_start = lambda _, index: -1 if index == 10 else None
    callback = tuned(module, loader(2000, 4), max_examples=32)
    assert [record["n_examples"] for record in callback.history] == [32] * 3


def test_a_long_run_tapes_few_steps_that_it_drops(monkeypatch):
    kept, keep = [], Reservoir.keep
    monkeypatch.setattr(Reservoir, "keep", lambda *a: (kept.append(1), keep(*a)))
    callback = tuned(Plain(), loader(240, 4), {"max_epochs": 30}, max_examples=16)
    assert {record["n_examples"] for record in callback.history} == {16}
    assert len(kept) < 11 * len(callback.history)  # A plain reservoir would take 15 for each.
