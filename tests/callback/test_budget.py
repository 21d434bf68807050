"""The default does little work, and more only where that is needed or asked for."""

from itertools import pairwise

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
)
from pytest import approx
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik.estimators import KFAC, SLQ, auto
from lightning_marglik.estimators.blocks import Blocks
from lightning_marglik.estimators.occasional import Carried
from lightning_marglik.tuning import rules
from lightning_marglik.watching import reservoir
from tests.callback.test_missing_decay import MOMENTUM, digits
from tests.modules import (
    QUIET,
    Plain,
    fit,
    loader,
    mlp,
    module_with,
    precision,
    tuned,
    tuner,
    weights,
)


@pytest.fixture
def measured(monkeypatch):
    """A list that grows with each pass of K-FAC. No problem is small enough for ``Exact``."""
    passes, estimate = [], KFAC.estimate
    monkeypatch.setattr(auto, "_EXACT_WORK", 0)
    monkeypatch.setattr(KFAC, "estimate", lambda *x: passes.append(1) or estimate(*x))
    return passes


@pytest.mark.parametrize(("epochs", "updates", "passes"), [(8, 3, 1), (20, 6, 2), (60, 8, 2)])
def test_a_default_run_makes_few_updates_and_measures_at_fewer(epochs, updates, passes, measured):
    data = loader(batch_size=48)
    history = tuned(Plain(), data, {"max_epochs": epochs}, burn_in=None).history
    assert (len(history), len(measured)) == (updates, passes)
    assert all(record["is_upper_estimate"] and not record["products"] for record in history)


@pytest.mark.parametrize(("most", "sampled", "in_kfac"), [(2048, 256, 2), (None, 640, 20)])
def test_a_short_run_takes_a_small_sample_and_no_update_at_its_end(
    most, sampled, in_kfac, measured, monkeypatch
):
    batches, statistics = [], Blocks.statistics
    monkeypatch.setattr(Blocks, "statistics", lambda *x: batches.append(1) or statistics(*x))
    history = tuned(data=loader(640, 32), max_examples=most).history
    assert [(each["epoch"], each["n_examples"]) for each in history] == [(0, sampled), (1, sampled)]
    assert len(batches) == in_kfac


def test_a_prior_mean_keeps_close_updates(measured):
    found = tuned(Plain(), loader(batch_size=48), {"max_epochs": 8}, prior_mean="initial").history
    assert len(found) == 8 > 2 * len(measured)


@pytest.mark.parametrize("likelihood", ["gaussian", "laplace"])
def test_exact_now_and_then_ends_where_exact_does(likelihood, monkeypatch):
    monkeypatch.setattr(auto, "_SLIGHT_WORK", 0)
    x = loader().dataset.tensors[0]
    data = DataLoader(TensorDataset(x, x[:, :1].sin() + 0.3 * (40 * x[:, 1:2]).sin()), 48)
    loss = {"gaussian": F.mse_loss, "laplace": F.l1_loss}[likelihood]

    def last(**options):
        module = Plain(mlp(outputs=1), loss, lambda weights: torch.optim.Adam(weights, 0.02))
        run = tuned(module, data, {"max_epochs": 30}, likelihood=likelihood, **options)
        return run.history[-1]

    found, expected = last(), last(every_n_epochs=2)
    assert (found["estimator"], expected["estimator"]) == ("Exact(ggn) now and then", "Exact(ggn)")
    assert found["effective_parameters"] == approx(expected["effective_parameters"], rel=0.15)


def test_a_monitored_evidence_is_measured_and_calibrated(measured):
    callback = tuner()
    fit(Plain(), callback, EarlyStopping("marglik/log_evidence", mode="max", patience=9))
    assert len(measured) >= len(callback.history) == 3
    assert not callback.history[-1]["is_upper_estimate"]


@pytest.mark.unwrapped
def test_wrong_labels_get_close_updates(measured, monkeypatch):
    monkeypatch.setattr(rules, "_SHRINK_STEPS", 0)
    found = []
    for wrong in 0, 0.6:
        module = Plain(mlp(inputs=64, outputs=10), optimizer=MOMENTUM)
        found.append(tuned(module, digits(300, wrong)[0], {"max_epochs": 15}, burn_in=3).history)
    gaps = [{b["epoch"] - a["epoch"] for a, b in pairwise(history)} for history in found]
    assert [min(each) for each in gaps] == [3, 1]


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
    found = Carried(1, 4, 1, [1.0], value, [count], {}).at(torch.tensor([9.0]))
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


def test_a_chosen_estimator_is_spaced_out_if_only_the_decay_is_tuned():
    def updates(**options):
        return len(tuned(trainer={"max_epochs": 30}, estimator=KFAC(), **options).history)

    assert (updates(), updates(apply="all"), updates(every_n_epochs=1)) == (15, 30, 30)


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
    assert {record["n_examples"] for record in found} == {256}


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
    assert callback.history[-1]["epoch"] > trainer.current_epoch - 4 > 6


def test_a_short_regression_ends_with_the_noise_of_its_last_weights(measured):
    x = loader(512).dataset.tensors[0]
    y = x[:, :1].tanh()
    module = Plain(mlp(outputs=1), F.mse_loss)
    run = tuned(module, DataLoader(TensorDataset(x, y), 32), {"max_epochs": 8}, likelihood=None)
    assert [record["epoch"] for record in run.history] == [0, 3, 6, 7]
    assert run.hyperparameters["noise"] == approx(F.mse_loss(module(x), y).item() ** 0.5, rel=0.3)
