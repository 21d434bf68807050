"""The default does little work, and more only where that is needed or asked for."""

from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
)
from lightning.pytorch.loggers import CSVLogger
from pytest import approx
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik.estimators import KFAC, SLQ, Exact, auto
from lightning_marglik.estimators.reuse import Earlier
from lightning_marglik.likelihoods import GeneralizedCrossEntropy
from lightning_marglik.watching import reservoir
from tests.modules import (
    QUIET,
    Plain,
    blobs,
    fit,
    loader,
    mlp,
    module_with,
    noisy,
    precision,
    tuned,
    tuner,
    weights,
    wide,
)

WATCHERS = (EarlyStopping, {"patience": 99}), (ModelCheckpoint, {})


@pytest.fixture
def measured(monkeypatch):
    """A list that grows with each pass of K-FAC. No problem is small enough for ``Exact``."""
    passes, estimate = [], KFAC.estimate
    monkeypatch.setattr(auto, "_EXACT_WORK", 0)
    monkeypatch.setattr(KFAC, "estimate", lambda *x: passes.append(1) or estimate(*x))
    return passes


@pytest.mark.parametrize("epochs", [8, 20, 60, 300])
def test_a_default_run_makes_few_updates_and_measures_at_fewer(epochs, measured):
    history = tuned(Plain(), loader(batch_size=48), {"max_epochs": epochs}, burn_in=None).history
    assert 2 * len(measured) <= len(history) <= 20
    assert len(measured) == sum("carried over" not in record["estimator"] for record in history)
    assert history[-1]["epoch"] == epochs - 1


@pytest.mark.parametrize(("most", "sampled"), [(2048, [512, 256, 256]), (None, [640] * 3)])
def test_a_short_run_takes_small_samples_after_the_stand_ins(most, sampled):
    history = tuned(data=loader(640, 32), max_examples=most).history
    assert [record["n_examples"] for record in history] == sampled


@pytest.mark.parametrize(
    "options",
    [
        {"estimator": KFAC()},
        {"apply": "all"},
        {"prior": "layerwise"},
        {"prior": "unitwise"},
        {"prior": "fixed"},
        {"prior_mean": "initial"},
        {"fixed_point": False},
        {"likelihood": None, "module": Plain(loss=GeneralizedCrossEntropy())},
    ],
    ids=lambda options: next(iter(options)),
)
def test_every_option_has_the_same_schedule_and_samples(options):
    def course(**options):
        run = tuned(data=loader(640, 128), trainer={"max_epochs": 12}, burn_in=None, **options)
        return [(record["step"], record["n_examples"]) for record in run.history]

    assert course(**options) == course()


@pytest.mark.parametrize("likelihood", ["gaussian", "laplace"])
def test_a_reused_estimate_ends_where_a_measured_one_does(likelihood):
    x = loader().dataset.tensors[0]
    data = DataLoader(TensorDataset(x, x[:, :1].sin() + 0.3 * (40 * x[:, 1:2]).sin()), 48)
    loss = {"gaussian": F.mse_loss, "laplace": F.l1_loss}[likelihood]

    def last(**options):
        module = Plain(mlp(outputs=1), loss, lambda weights: torch.optim.Adam(weights, 0.02))
        run = tuned(module, data, {"max_epochs": 30}, likelihood=likelihood, **options)
        return run.history[-1]

    found, expected = last(), last(estimator=Exact())
    assert (found["estimator"], expected["estimator"]) == ("Exact(ggn), carried over", "Exact(ggn)")
    assert found["effective_parameters"] == approx(expected["effective_parameters"], rel=0.15)


class Validated(Plain):
    def validation_step(self, batch, _):
        self.log("held", F.cross_entropy(self(batch[0]), batch[1]))

    def val_dataloader(self):
        return DataLoader(blobs(), 16, generator=torch.Generator())


@pytest.mark.parametrize(
    "optimizer", [partial(torch.optim.AdamW, lr=0.03), partial(torch.optim.Adafactor, lr=0.1)]
)
@pytest.mark.parametrize("monitor", ["marglik/log_evidence", "held"])
def test_watching_a_run_changes_no_bit_of_it(monitor, optimizer, measured):
    modules = [kind(wide(), optimizer=optimizer) for kind in (Plain, Validated)]
    alone = tuned(modules[0], noisy(), {"max_epochs": 12}, burn_in=None)
    watchers = [kind(monitor=monitor, **more) for kind, more in WATCHERS]
    watched, options = tuner(burn_in=None), {"enable_checkpointing": True, "logger": CSVLogger(".")}
    fit(modules[1], watched, *watchers, data=noisy(), max_epochs=12, **options)
    assert alone.weight_decay["weight_decay"] > 0.01
    assert watched.history == alone.history
    assert torch.equal(*map(weights, modules))


def test_a_monitored_evidence_is_measured_in_every_epoch(measured):
    watcher = EarlyStopping("marglik/log_evidence", mode="max", patience=99)
    fit(Plain(), tuner(), watcher, max_epochs=10)
    assert len(measured) >= 10


def test_the_schedule_has_no_jump_at_lightnings_default_length():
    class Stop(L.Callback):
        def on_train_epoch_end(self, trainer, _):
            trainer.should_stop = trainer.current_epoch == 13

    found = [tuner(burn_in=None), tuner(burn_in=None)]
    for callback, epochs in zip(found, (999, 1000), strict=True):
        fit(Plain(), callback, Stop(), max_epochs=epochs)
    assert found[0].history == found[1].history != []


def test_a_resumed_run_carries_the_same_estimate(measured, tmp_path):
    def run(*callbacks, **options):
        module, callback = Plain(), tuner()
        fit(module, callback, *callbacks, max_epochs=14, **options)
        return weights(module).tolist(), precision(callback)

    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    assert run(saver, enable_checkpointing=True) == run(ckpt_path=tmp_path / "epoch=4.ckpt")


def test_a_carried_estimate_follows_a_power_law():
    spectrum = 1e4 * torch.arange(1, 100_000.0, dtype=torch.float64) ** -2

    def at(precision):
        return (spectrum / precision).log1p().sum().item(), (
            spectrum / (spectrum + precision)
        ).sum().item()

    value, count = at(1)
    found = Earlier(1, [1.0], value, [count], {}, None).at(torch.tensor([9.0]))
    assert (found.value, found.count) == approx(at(9), rel=0.05)


def test_probes_are_rougher_in_an_update_unless_a_tolerance_is_given():
    default, given = (
        tuned(trainer={"max_epochs": 1}, estimator=SLQ(tolerance=x)).history[0]
        for x in (None, 0.012)
    )
    assert default["stderr"] > 2 * given["stderr"]


def test_a_loader_that_comes_back_with_larger_batches_keeps_to_max_examples():
    module, callback = Plain(), tuner(max_examples=64)
    module.train_dataloader = lambda: loader(320, 8 if module.current_epoch == 0 else 32)
    L.Trainer(callbacks=[callback], max_epochs=2, reload_dataloaders_every_n_epochs=1, **QUIET).fit(
        module
    )
    assert [record["n_examples"] for record in callback.history] == [64, 64]


def test_large_examples_make_a_smaller_sample(monkeypatch):
    monkeypatch.setattr(reservoir, "_BYTES_EACH", 6)  # An example has 24.
    assert tuned(data=loader(320), max_examples=256).history[-1]["n_examples"] == 64


def test_a_weight_that_the_measured_batches_do_not_use_counts_for_nothing(measured):
    def forward(self, x):
        return self.extra(self.net(x)) if x[0, 0] == first else self.net(x)

    data = loader(256, 32)
    first = data.dataset[32][0][0]
    module = module_with(lambda self, batch: (self(batch[0]), batch[1]), forward)
    module.extra = torch.nn.Linear(3, 3)
    history = tuned(module, data).history
    assert history[0]["n_weights"] == len(weights(module))
    assert history[0]["effective_parameters"] > 0


@pytest.mark.parametrize("seed", range(3))
def test_an_update_never_rests_on_an_epochs_short_remainder(seed, measured):
    found = tuned(data=loader(514, 256), trainer={"max_epochs": 12}, seed=seed).history
    assert {record["n_examples"] for record in found} == {512, 256}


def test_a_resumed_run_keeps_its_sample_size_though_labels_are_missing(measured, tmp_path):
    data = loader(1024, 32)

    def run(*callbacks, **options):
        module, callback = Plain(), tuner()
        module.on_train_epoch_start = lambda: hide(4 * module.current_epoch)
        fit(module, callback, *callbacks, data=data, max_epochs=6, **options)
        return weights(module).tolist(), [record["n_examples"] for record in callback.history]

    def hide(count):
        data.dataset.tensors[1][:32] = (torch.arange(32) % 3).index_fill(
            0, torch.arange(count), -100
        )

    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    assert run(saver, enable_checkpointing=True) == run(ckpt_path=tmp_path / "epoch=2.ckpt")


def test_updates_go_on_when_a_run_outlasts_its_expected_length(measured):
    callback = tuner()
    slower = GradientAccumulationScheduler({0: 1, 2: 3})
    trainer = fit(Plain(), callback, slower, max_epochs=-1, max_steps=18)
    assert callback.history[-1]["epoch"] >= trainer.current_epoch * 2 / 3 - 1 > 6


def test_a_short_regression_ends_with_the_noise_of_its_last_weights(measured):
    x = loader(512).dataset.tensors[0]
    y = x[:, :1].tanh()
    module = Plain(mlp(outputs=1), F.mse_loss)
    run = tuned(module, DataLoader(TensorDataset(x, y), 32), {"max_epochs": 8}, likelihood=None)
    assert [record["epoch"] for record in run.history][-1] == 7
    assert run.hyperparameters["noise"] == approx(F.mse_loss(module(x), y).item() ** 0.5, rel=0.3)
