"""By default training gets only the decay that it lacks, and the user can see how much."""

import copy
import logging
from datetime import timedelta
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping
from pytest import approx
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik import MarginalLikelihoodTuner
from lightning_marglik.errors import SetupError, UnreadableError
from lightning_marglik.estimators import KFAC, Exact
from lightning_marglik.likelihoods import Categorical
from lightning_marglik.tuning import policy
from tests.modules import Plain, blobs, fit, loader, mlp, sgd, tuned, tuner, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*may not affect this run")
ADAMW = partial(torch.optim.AdamW, lr=0.01)
MOMENTUM = partial(sgd, lr=0.05, momentum=0.9)


def digits(n, wrong=0.0):
    """A loader of `n` digits, and the other digits with their true labels."""
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x, labels = x.float() / 16, y[:n].clone()
    changed = labels[: round(wrong * n)]
    changed.copy_(torch.randint(10, changed.shape, generator=torch.Generator().manual_seed(0)))
    return DataLoader(TensorDataset(x[:n], labels), 50, shuffle=True), (x[n:], y[n:])


def outcome(make, data, test, *callbacks, epochs):
    torch.manual_seed(0)
    module = make()
    fit(module, *callbacks, data=data, max_epochs=epochs)
    logits = module.eval()(test[0])
    return F.cross_entropy(logits, test[1]).item(), (logits.argmax(1) != test[1]).float().mean()


def decay(callback):
    return callback.weight_decay["weight_decay"]


@pytest.mark.parametrize("options", [{}, {"apply": "all"}, {"prior_mean": "initial"}], ids=str)
@pytest.mark.parametrize("optimizer", [partial(sgd, weight_decay=0.01), sgd, ADAMW])
def test_training_is_the_users_own_until_the_first_update(optimizer, options):
    module, reference = (Plain(mlp(nn.BatchNorm1d(8)), optimizer=optimizer) for _ in range(2))
    callback = tuned(module, burn_in=2, **options)
    fit(reference)
    assert len(callback.history) == 1
    assert torch.equal(weights(module), weights(reference))


def test_it_never_adds_more_than_the_evidence_asks_for(float64):
    x = torch.randn(40, 30)
    data = DataLoader(TensorDataset(x, x @ (0.15 * torch.randn(30, 1)) + torch.randn(40, 1)), 40)
    module = Plain(nn.Linear(30, 1, bias=False), F.mse_loss, partial(sgd, lr=0.02))
    history = tuned(module, data, {"max_epochs": 300}, likelihood="gaussian").history
    shares = [
        record["weight_decay"]["weight_decay"]
        / (2 * values["noise"] ** 2 * values["prior_precision"] / 40)
        for record in history
        if (values := record["hyperparameters"])
    ]
    assert max(shares) <= 1 + 1e-9
    assert max(shares) > 0


def test_it_keeps_wrong_labels_from_being_learnt():
    def make():
        net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        return Plain(net, optimizer=partial(MOMENTUM, lr=0.2))

    data, callback = digits(300, wrong=0.4), MarginalLikelihoodTuner(likelihood="categorical")
    (nll, error), plain = (outcome(make, *data, *c, epochs=100) for c in ([callback], []))
    assert nll < 0.7 * plain[0]
    assert error < plain[1] - 0.05
    assert "weight_decay was raised from 0 to" in str(callback.report())


def test_a_slow_sigmoid_network_trains_as_without_the_tuner():
    def make():
        hidden = (layer for n in (64, 32, 32) for layer in (nn.Linear(n, 32), nn.Sigmoid()))
        return Plain(nn.Sequential(*hidden, nn.Linear(32, 10)), optimizer=partial(ADAMW, lr=5e-3))

    data, callback = digits(300), MarginalLikelihoodTuner(likelihood="categorical")
    found, plain = (outcome(make, *data, *c, epochs=60) for c in ([callback], []))
    assert found == plain
    assert plain[1] < 0.6
    assert "It needed no more decay" in str(callback.report())


def test_smoothing_counts_as_regularisation():
    loss, easy = Categorical(label_smoothing=0.3), blobs()
    easy.tensors[0].add_(3 * F.one_hot(easy.tensors[1], 4))
    data, trainer = DataLoader(easy, 16), {"max_epochs": 30}
    assert decay(tuned(Plain(loss=loss, optimizer=ADAMW), data, trainer, likelihood=loss)) == 0.01


def test_nothing_is_added_to_a_network_that_has_not_begun_to_fit():
    data = DataLoader(TensorDataset(torch.randn(600, 4), (torch.rand(600) < 0.1).long()), 50)
    module, reference = Plain(), Plain()  # Both learn how rare one class is, and no more.
    callback = tuned(module, data)
    fit(reference, data=data)
    assert torch.equal(weights(module), weights(reference))
    assert "has not begun to fit" in str(callback.report())


@pytest.mark.parametrize(
    ("optimizer", "own"),
    [(sgd, 0.5), (partial(torch.optim.AdamW, lr=0.02), 5.0)],
    ids=["sgd", "adamw"],
)
def test_a_far_too_strong_decay_is_lowered(optimizer, own):
    def make():
        return Plain(nn.Linear(4, 3), optimizer=partial(optimizer, weight_decay=own))

    callback, test = tuner(), blobs(600, seed=1).tensors
    found, plain = (outcome(make, loader(), test, *c, epochs=40) for c in ([callback], []))
    assert decay(callback) < own / 2
    assert found[0] < 0.9 * plain[0]
    assert f"lowered from {own:g}" in str(callback.report())


def test_weights_that_feed_a_normalisation_keep_a_decay_that_is_lowered_elsewhere():
    class Look(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            groups = optimizer.param_groups
            seen.update({p: group["weight_decay"] for group in groups for p in group["params"]})

    seen, module = {}, Plain(mlp(nn.BatchNorm1d(8)), optimizer=partial(sgd, weight_decay=0.4))
    callback = tuner()
    fit(module, callback, Look(), data=loader(192), max_epochs=8)
    assert seen[module.net[0].weight] == 0.4
    assert max(seen[module.net[3].weight], decay(callback)) < 0.2


@pytest.mark.parametrize(
    "kind", [partial(sgd, lr=0.5), partial(ADAMW, lr=0.05)], ids=["sgd", "adamw"]
)
def test_the_decay_in_force_is_what_the_users_optimizer_would_take(kind, monkeypatch):
    x = torch.randn(48, 40)
    data = DataLoader(TensorDataset(x, (x[:, :3] + torch.randn(48, 3)).argmax(1)), 16)
    module = Plain(nn.Linear(40, 3, bias=False), optimizer=kind)
    reference, plain = copy.deepcopy(module), copy.deepcopy(module)
    monkeypatch.setattr(policy, "SETTLING", 0)
    callback = tuned(module, data, {"max_epochs": 20}, every_n_epochs=1)

    class Replay(L.Callback):
        def on_train_epoch_end(self, trainer, _):
            record = callback.history[trainer.current_epoch]
            trainer.optimizers[0].param_groups[0].update(record["weight_decay"])

    fit(reference, Replay(), data=data, max_epochs=20)
    fit(plain, data=data, max_epochs=20)
    replayed, untuned = ((weights(module) - weights(each)).norm() for each in (reference, plain))
    assert replayed < 0.02 * untuned  # SGD's gain is measured, and so is not exactly 1.


@pytest.mark.parametrize(
    "kind", [partial(MOMENTUM, lr=0.2), partial(ADAMW, lr=0.03)], ids=["sgd", "adamw"]
)
def test_the_reported_decay_repeats_the_run_under_a_cosine_schedule(kind):
    def make(**options):
        def scheduled(parameters):
            optimizer = kind(parameters, **options)
            return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)]

        net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        return Plain(net, optimizer=scheduled)

    data, callback = digits(300, wrong=0.4), MarginalLikelihoodTuner()
    found, plain = (outcome(make, *data, *c, epochs=60) for c in ([callback], []))
    again = outcome(partial(make, **callback.weight_decay), *data, epochs=60)
    assert found[0] < 0.9 * plain[0]
    assert again[0] == approx(found[0], rel=0.15)
    assert abs(again[1] - found[1]) < 0.03


def test_groups_have_a_decay_each_and_it_survives_a_checkpoint():
    callback, trainer = tuner(prior="layerwise"), {"max_epochs": 8}
    metrics = fit(Plain(optimizer=MOMENTUM), callback, **trainer).callback_metrics
    assert list(callback.weight_decay) == ["weight_decay/net.0", "weight_decay/net.2"]
    for name, value in callback.history[-1]["weight_decay"].items():
        assert metrics[f"marglik/{name}"].item() == approx(value)
    loaded = tuner(prior="layerwise")
    loaded.load_state_dict(callback.state_dict())
    assert (loaded.weight_decay, loaded.report()) == (callback.weight_decay, callback.report())


def test_the_report_is_printed_when_the_fit_ends(caplog):
    with caplog.at_level(logging.INFO):
        callback = tuned(trainer={"max_epochs": 2})
    assert str(callback.report()) in caplog.messages
    assert "So few updates" in str(callback.report())
    assert str(tuner().report()) == "MarginalLikelihoodTuner made no update."


def test_a_run_that_early_stopping_ends_is_tuned():
    class Validated(Plain):
        def training_step(self, batch, index):
            self.log("plateau", 1.0, on_epoch=True, on_step=False)
            return super().training_step(batch, index)

    callback = MarginalLikelihoodTuner(likelihood="categorical")
    fit(Validated(), callback, EarlyStopping("plateau", patience=7), max_epochs=None)
    assert [record["epoch"] for record in callback.history] == [2, 3, 5]


def test_a_run_that_the_clock_ends_is_tuned_less_often_as_it_goes():
    class Alarm(L.Callback):
        def on_train_epoch_end(self, trainer, _):
            trainer.should_stop = trainer.current_epoch == 35

    callback = MarginalLikelihoodTuner(likelihood="categorical")
    fit(Plain(), callback, Alarm(), max_epochs=None, max_time=timedelta(hours=1))
    expected = [2, 3, 5, 8, 12, 18, 27]
    assert [record["epoch"] for record in callback.history] == expected


@pytest.mark.parametrize("error", [torch.linalg.LinAlgError, OverflowError])
def test_a_numerical_failure_skips_one_update(error):
    class Failing(Exact):
        def estimate(self, curvature, precision):
            if module.current_epoch == 1:
                raise error("ill-conditioned")
            return super().estimate(curvature, precision)

    module = Plain()
    with pytest.warns(UserWarning, match="skipped the update of epoch 1.*ill-conditioned"):
        callback = tuned(module, estimator=Failing())
    assert [record["epoch"] for record in callback.history] == [0, 2]
    assert "with a warning, and changed nothing: 1" in str(callback.report())


def test_a_vanishing_factor_fails_no_update():
    net = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 3))
    net[2].weight.data.mul_(1e-13)
    assert len(tuned(Plain(net, optimizer=partial(sgd, lr=0)), estimator=KFAC()).history) == 3


def failing(error):
    def hook(*_):
        if module.trainer.fit_loop.epoch_loop.global_step == 6 and not module.training:
            raise error("singular")

    module = Plain()
    module.net.register_forward_hook(hook)
    return module


def test_a_numerical_failure_in_forward_skips_one_update():
    with pytest.warns(UserWarning, match="skipped the update of epoch 1.*singular"):
        history = tuned(failing(torch.linalg.LinAlgError)).history
    assert [record["epoch"] for record in history] == [0, 2]


@pytest.mark.parametrize("error", [ValueError, SetupError, UnreadableError])
def test_no_other_error_is_skipped(error):
    with pytest.raises(error, match="singular"):
        tuned(failing(error))
