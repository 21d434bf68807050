"""Checkpoints: resuming from them, and loading them."""

import copy
import os
import pickle
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from pytest import approx

from lightning_marglik import Hyperparameter
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, SLQ
from lightning_marglik.likelihoods import GeneralizedCrossEntropy
from lightning_marglik.tuning.formats import FORMAT
from tests.modules import Plain, fit, loader, noisy, precision, tuned, tuner, weights, wide

FIXTURES = Path(__file__).parents[1] / "checkpoints"


class Saved(Plain):
    def __init__(self):
        loss = GeneralizedCrossEntropy(Hyperparameter(0.5, bounds=(0, 1)))
        super().__init__(loss=loss, optimizer=partial(torch.optim.AdamW, lr=0.02))

    def configure_hyper_optimizer(self, leaves):
        optimizer = torch.optim.Adam(leaves, lr=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]

    def validation_step(self, batch, _):
        self(batch[0])

    def val_dataloader(self):
        return loader()


def run(*callbacks, ckpt_path=None, max_steps=-1, **options):
    module, callback = Saved(), tuner(**{"likelihood": None, "hyper_steps": 3, **options})
    checkpointing = any(isinstance(c, ModelCheckpoint) for c in callbacks)
    fit(
        module,
        callback,
        *callbacks,
        ckpt_path=ckpt_path,
        max_epochs=5,
        max_steps=max_steps,
        enable_checkpointing=checkpointing,
    )
    return module, callback


def saver(**options):
    return ModelCheckpoint(".", "{step}", save_top_k=-1, auto_insert_metric_name=False, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"estimator": KFAC(curvature="fisher"), "max_examples": 32, "prior": "layerwise"},
        {"estimator": SLQ(probes=2), "prior_mean": "initial", "every_n_epochs": 2},
        {"fixed_point": False, "burn_in": 3},
        {"every_n_steps": 3},
    ],
    ids=["defaults", "sampled", "slq", "burn-in", "steps"],
)
def test_an_epoch_end_checkpoint_resumes_bit_for_bit(options):
    whole, original = run(saver(save_on_train_epoch_end=True), **options)
    resumed, callback = run(ckpt_path="6.ckpt", **options)
    assert callback.history == original.history
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saving", "step"),
    [
        ({"every_n_train_steps": 1}, 1),
        ({"every_n_train_steps": 1}, 5),
        ({"every_n_train_steps": 1}, 6),
        ({"every_n_train_steps": 1}, 15),
        ({"save_on_train_epoch_end": False}, 6),
        ({"save_on_train_epoch_end": False}, 15),
    ],
    ids=str,
)
def test_no_update_is_lost_or_repeated(saving, step):
    run(saver(**saving))
    _, callback = run(ckpt_path=f"{step}.ckpt")
    assert [record["epoch"] for record in callback.history] == [0, 1, 2, 3, 4]


def test_added_decay_resumes_bit_for_bit_between_updates():
    def go(*callbacks, **options):
        module, callback = Plain(wide(), optimizer=partial(torch.optim.Adam, lr=0.03)), tuner()
        fit(module, callback, *callbacks, data=noisy(), max_epochs=20, **options)
        return weights(module).tolist(), callback.history, callback.weight_decay

    whole = go(saver(save_on_train_epoch_end=True), enable_checkpointing=True)
    assert whole[2]["weight_decay"] > 0
    assert 9 not in [record["epoch"] for record in whole[1]]
    assert go(ckpt_path="30.ckpt") == whole


def test_a_longer_run_does_not_go_back_into_burn_in():
    run(saver(), burn_in=0.5)
    callback = tuner(likelihood=None, burn_in=0.5, every_n_epochs=1)
    fit(Saved(), callback, ckpt_path="15.ckpt", max_epochs=14)
    assert [record["epoch"] for record in callback.history] == list(range(2, 14))


def test_stopping_mid_epoch_and_going_on():
    run(saver(save_on_train_epoch_end=True), max_steps=7)
    _, callback = run(ckpt_path="7.ckpt")
    assert [record["epoch"] for record in callback.history] == [0, 1, 2, 3, 4]


class Kill(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 9:
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.unwrapped
def test_after_a_killed_process():
    script = "from tests.callback.test_resume import *; run(Kill(), saver(every_n_train_steps=3))"
    environment = os.environ | {"PYTHONPATH": str(FIXTURES.parents[1])}
    assert (
        subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True
        ).returncode
        == -9
    )
    _, callback = run(ckpt_path="9.ckpt")
    assert [record["epoch"] for record in callback.history] == [0, 1, 2, 3, 4]


def test_a_checkpoint_loads_without_the_callback():
    module, _ = run(saver(save_on_train_epoch_end=True), prior_mean="initial")
    assert (
        torch.load("15.ckpt", weights_only=True)["callbacks"]["MarginalLikelihoodTuner"]["format"]
        == FORMAT
    )
    loaded = Saved.load_from_checkpoint("15.ckpt")
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)
    trainer = fit(Saved(), ckpt_path="6.ckpt", max_epochs=3)
    assert trainer.optimizers[0].param_groups[0]["weight_decay"] == 0.01


def assert_holds(state, saved):
    """Another torch may add keys of its own to an optimizer's state."""
    if isinstance(saved, dict | list):
        assert len(state) >= len(saved)
        for key in saved if isinstance(saved, dict) else range(len(saved)):
            if not str(key).startswith("_"):  # A scheduler's private flags come and go too.
                assert_holds(state[key], saved[key])
    else:
        assert torch.equal(state, saved) if isinstance(saved, torch.Tensor) else state == saved


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_every_released_format_opens_whole(version):
    """Each fixture is `6.ckpt` of `run(saver(save_on_train_epoch_end=True), **options)`."""
    path, options = (
        FIXTURES / f"format-{version}.ckpt",
        {"prior": "layerwise", "prior_mean": "initial"},
    )
    saved = torch.load(path, weights_only=True)["callbacks"]["MarginalLikelihoodTuner"]

    if version == 2:  # These steered rules that are gone. The decay that they gave is compared.
        saved["run"] |= {"decay": {"is_whole": False}, "calibration": {}}
        del saved["schedule"]["is_urgent"]

    class Compare(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if trainer.global_step == 6:
                assert_holds(trainer.callbacks[0].state_dict(), saved | {"format": FORMAT})

    _, callback = run(Compare(), ckpt_path=path, **options)
    assert [record["epoch"] for record in callback.history] == [0, 1, 2, 3, 4]


def test_a_run_of_format_2_keeps_its_added_decay_until_the_next_update():
    checkpoint = torch.load(FIXTURES / "format-2.ckpt")
    checkpoint["callbacks"]["MarginalLikelihoodTuner"]["weight_decay"]["weight_decay/net.0"] = 0.7
    torch.save(checkpoint, "raised.ckpt")

    class Look(L.Callback):
        def on_after_backward(self, trainer, module):
            self.before = module.net[0].weight.detach().clone()

        def on_before_optimizer_step(self, trainer, module, _):
            mean = trainer.callbacks[0].state_dict()["run"]["mean"]["net.0.weight"]
            seen.append((module.net[0].weight.detach() - mean).norm() / (self.before - mean).norm())

    seen = []
    run(Look(), ckpt_path="raised.ckpt", prior="layerwise", prior_mean="initial")
    assert seen[:3] == approx([1 - 0.02 * 0.69] * 3, rel=1e-4)


def test_a_run_of_format_1_keeps_its_whole_prior_until_the_next_update():
    path, options = FIXTURES / "format-1.ckpt", {"prior": "layerwise", "prior_mean": "initial"}
    saved = torch.load(path)["callbacks"]["MarginalLikelihoodTuner"]
    loaded = tuner()
    loaded.load_state_dict(saved)
    assert loaded.report().updates == 2

    class Look(L.Callback):
        def on_before_optimizer_step(self, trainer, *_):
            seen.append(trainer.callbacks[0].weight_decay["weight_decay/net.0/penalty"])
            trainer.should_stop = True

    seen = []
    run(Look(), ckpt_path=path, **options)
    assert seen[0] == approx(saved["hyperparameters"]["prior_precision/net.0"].item() / 48)


@pytest.mark.parametrize(("options", "step"), [({"every_n_steps": 10}, 19), ({}, 23)], ids=str)
def test_an_update_does_not_rest_on_the_one_batch_since_resuming(options, step):
    def go(*callbacks, **more):
        callback, data = tuner(**options), loader(192)
        fit(Plain(), callback, *callbacks, data=data, max_epochs=4, **more)
        return callback

    whole = go(saver(every_n_train_steps=1), enable_checkpointing=True)
    resumed = go(ckpt_path=f"{step}.ckpt")
    assert len(resumed.history) == len(whole.history)
    assert min(record["n_examples"] for record in resumed.history) >= 160
    assert precision(resumed) == approx(precision(whole), rel=0.1)


def test_a_newer_format_and_another_prior_are_refused():
    with pytest.raises(SetupError, match="Upgrade"):
        tuner().load_state_dict({"format": FORMAT + 1})
    run(saver())
    with pytest.raises(SetupError, match="same `prior`"):
        run(ckpt_path="6.ckpt", prior="layerwise")


def test_a_tuner_can_join_a_run_that_had_none():
    fit(Saved(), saver(save_on_train_epoch_end=True), enable_checkpointing=True)
    _, callback = run(ckpt_path="6.ckpt")
    assert [record["epoch"] for record in callback.history] == [2, 3, 4]


def test_a_reused_tuner_starts_afresh():
    callback = tuned()
    first, module, reference = copy.deepcopy(callback.history), Plain(), Plain()
    fit(module, pickle.loads(pickle.dumps(callback)))
    fit(reference, callback)
    assert callback.history == first
    assert torch.equal(weights(module), weights(reference))


def test_a_second_fit_of_one_trainer_goes_on():
    module, callback = Plain(), tuner()
    trainer = fit(module, callback, max_epochs=2)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(module, loader())
    assert callback.history == tuned().history


def test_a_mid_epoch_resume_trains_between_its_updates():
    run(saver(every_n_train_steps=1))
    _, callback = run(ckpt_path="5.ckpt")
    assert [record["step"] for record in callback.history] == [3, 8, 9, 12, 15]
    assert {record["n_examples"] for record in callback.history} == {48}


def test_a_checkpoint_callback_that_edits_its_checkpoints_still_saves_each_update():
    class Stamping(ModelCheckpoint):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            checkpoint["stamp"] = 1

    run(Stamping(".", "{step}", save_top_k=-1, every_n_train_steps=8), every_n_steps=4)
    _, callback = run(ckpt_path="step=8.ckpt", every_n_steps=4)
    assert [record["step"] for record in callback.history] == [4, 8, 12]
