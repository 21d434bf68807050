"""The terms follow training as its losses change, and resume with it."""

import warnings
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LearningRateFinder
from pytest import approx
from torch import nn

from lightning_marglik import Hyperparameter, log_evidence
from lightning_marglik.estimators import Exact
from lightning_marglik.likelihoods import Categorical, Gaussian, GeneralizedCrossEntropy
from tests.callback.test_branches import classes, module, squared
from tests.callback.test_reading import DATA, X, Y
from tests.callback.test_resume import saver
from tests.modules import Plain, fit, loader, precision, sgd, tuned, tuner, weights

# A loss that changes under DDP is in test_distributed.py.
pytestmark = [
    pytest.mark.filterwarnings("error:MarginalLikelihoodTuner skipped"),
]


def ramp(start):
    def step(m, b):
        rebuilt = F.mse_loss(m.other(m.hidden(b)), b.x[:, :2])
        return rebuilt + min(1.0, start + m.global_step / 4) * classes(m, b)

    return step


def normal(m, b):
    z = m(b.x)
    return F.gaussian_nll_loss(z[:, 0], b.t[:, 0], z[:, 1].exp())


def normal_by_hand(m, b):
    mean, log_variance = m(b.x)[:, :2].unbind(1)
    return (log_variance / 2 + (-log_variance).exp() * (b.t[:, 0] - mean) ** 2 / 2).mean()


def mean_alone(m, b):
    return F.mse_loss(m(b.x)[:, 0], b.t[:, 0])


def absolute(m, b):
    return F.l1_loss(m(b.x), b.t)


def phases(first, then, at=2):
    return lambda m, b: (first if m.current_epoch < at else then)(m, b)


def every_fourth(usual, other):
    return lambda m, b: (usual if m.global_step % 4 else other)(m, b)


CHANGING = {
    "a ramp from zero": ramp(0.0),
    "a burn-in for the mean": phases(mean_alone, normal_by_hand),
    "classes, then numbers": phases(classes, squared),
    "numbers, then classes": phases(absolute, classes),
    "a late change": phases(squared, absolute, at=3),
    "another on every fourth step": every_fourth(classes, squared),
    "another scale on every fourth step": every_fourth(absolute, squared),
}


def test_a_ramp_from_zero_is_as_one_from_nearly_zero():
    found, expected = (
        tuned(module(ramp(start)), DATA, {"max_epochs": 12}, likelihood=None, burn_in=1)
        for start in (0.0, 1e-3)
    )
    assert list(found.hyperparameters) == ["prior_precision"]
    assert found.history[-1]["training_accuracy"] == expected.history[-1]["training_accuracy"]
    assert precision(found) == approx(precision(expected), rel=1e-2)
    assert found.weight_decay == approx(expected.weight_decay, rel=2e-2)


@pytest.mark.parametrize("name", CHANGING)
def test_each_update_has_the_loss_of_its_own_steps(name):
    made = module(CHANGING[name])
    callback = tuned(made, DATA, {"max_epochs": 5}, likelihood=None, every_n_epochs=1)
    assert len(callback.history) == 5
    values = callback.history[-2]["hyperparameters"]
    z, t = made(X).detach(), DATA.dataset.tensors[2]
    if name == "a burn-in for the mean":
        expected = torch.distributions.Normal(z[:, 0], (z[:, 1] / 2).exp()).log_prob(t[:, 0]).sum()
    elif "noise" in values:
        expected = torch.distributions.Normal(z, values["noise"]).log_prob(t).sum()
    elif "scale" in values:  # Steps 12 to 14 are sampled, and the first is of the other loss.
        rows = slice(16 * ("fourth" in name), None)
        expected = torch.distributions.Laplace(z, values["scale"]).log_prob(t)[rows].sum()
    else:
        rows = slice(16 * ("fourth" in name), None)
        expected = -F.cross_entropy(z[rows], Y[rows], reduction="sum")
    assert callback.history[-1]["log_likelihood"] == approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"every_n_epochs": 2}], ids=str)
@pytest.mark.parametrize("name", CHANGING)
def test_a_changing_loss_resumes_bit_for_bit(name, options):
    def run(*callbacks, **more):
        made, callback = module(CHANGING[name]), tuner(likelihood=None, apply="all", **options)
        fit(made, callback, *callbacks, data=DATA, max_epochs=6, **more)
        return weights(made), callback.history

    whole = run(saver(), enable_checkpointing=True)
    for step in 6, 9, 12:
        resumed = run(ckpt_path=f"{step}.ckpt")
        assert torch.equal(resumed[0], whole[0])
        assert resumed[1] == whole[1]


def test_a_run_keeps_its_pace_when_it_is_resumed_under_other_terms():
    def run(*callbacks, **more):
        made, callback = module(phases(absolute, classes, at=4)), tuner(likelihood=None)
        made.net[0], made.net[2] = nn.Linear(4, 600), nn.Linear(600, 3)
        fit(made, callback, *callbacks, data=DATA, max_epochs=12, **more)
        return callback.history

    assert run(saver(), enable_checkpointing=True) == run(ckpt_path="18.ckpt")


def test_the_evidence_afterwards_is_of_the_last_loss_also_from_a_checkpoint():
    made = module(phases(mean_alone, normal_by_hand))
    callback, loaded = tuned(made, DATA, likelihood=None), tuner(likelihood=None)
    loaded.load_state_dict(callback.state_dict())
    fresh, clean = module(made.step), module(normal)
    for each in fresh, clean:
        each.load_state_dict(made.state_dict())
    expected = log_evidence(clean, DATA, prior_precision=precision(callback), estimator=Exact())
    for own, each in (callback, made), (loaded, fresh):
        assert own.evidence(each, DATA, estimator=Exact()).value == approx(expected.value, rel=1e-4)


def test_a_loss_that_is_taken_on_some_steps_counts_for_those():
    def step(m, b):
        aside = F.cross_entropy(m.other(m.hidden(b)), b.y % 2)
        return classes(m, b) + (aside if m.global_step % 3 == 0 else 0)

    made = module(step)
    record = tuned(made, DATA, likelihood=None).history[-1]
    aside = F.cross_entropy(made.other(made.net[:2](X[:16])), Y[:16] % 2)
    expected = -44 * (F.cross_entropy(made(X), Y) + aside / 3)
    assert record["log_likelihood"] == approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("kind", [Gaussian, GeneralizedCrossEntropy])
@pytest.mark.parametrize("epochs", [(0, 2), (1, 3)], ids=["from the start", "later"])
def test_a_hyperparameter_stays_while_its_term_is_absent(kind, epochs):
    def step(m, b):
        if m.current_epoch not in epochs:
            return classes(m, b)
        target = b.t[:, :2] if kind is Gaussian else b.y % 2
        return classes(m, b) + m.aside(m.other(m.hidden(b)), target)

    made = module(step, aside=lambda: kind(Hyperparameter(0.5, bounds=(0.01, 9), positive=True)))
    made.optimizer = lambda weights: torch.optim.SGD(weights, 0.5)  # A loss waits for some fit.
    history = tuned(made, DATA, {"max_epochs": 4}, likelihood=None, apply="all").history
    values = [[*record["hyperparameters"].values()][-1] for record in history]
    assert [values[i] != values[i - 1] for i in (1, 2, 3)] == [i in epochs for i in (1, 2, 3)]


def test_the_report_names_a_hyperparameter_that_no_loss_used():
    made = module(classes, aside=lambda: GeneralizedCrossEntropy(Hyperparameter(0.5)))
    assert "No sampled loss depended on aside.q" in str(tuned(made, DATA, likelihood=None).report())


@pytest.mark.parametrize(
    "options", [{}, {"prior": "layerwise", "prior_mean": "initial"}, {"prior": "unitwise"}], ids=str
)
@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
def test_a_head_that_is_replaced_in_the_middle_of_a_run(hook, options):
    def replace(trainer, made):
        if trainer.current_epoch == 1:
            made.net[2] = nn.Sequential(nn.Linear(8, 5), nn.Linear(5, 4))
            trainer.optimizers[0].add_param_group({"params": made.net[2].parameters()})

    made, callback = Plain(), tuner(every_n_epochs=1, estimator=Exact(), **options)
    fit(made, L.pytorch.callbacks.LambdaCallback(**{hook: replace}), callback, max_epochs=4)
    assert [record["epoch"] for record in callback.history] == [0, 1, 2, 3]
    assert [callback.history[i]["n_weights"] for i in (0, -1)] == [67, len(weights(made))]
    expected = -F.cross_entropy(made(loader().dataset[:][0]), loader().dataset[:][1]) * 48
    assert callback.history[-1]["log_likelihood"] == approx(expected.item(), rel=1e-4)


def test_a_learning_rate_that_is_found_in_the_middle_of_a_run():
    class Finder(LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, made):
            if trainer.current_epoch == 2 and not self.optimal_lr:
                self.lr_find(trainer, made)

    made = Plain()
    made.lr, made.optimizer = 0.1, partial(sgd, weight_decay=1e-3)
    callback = tuner(apply="all", every_n_epochs=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fit(made, callback, Finder(num_training_steps=12, update_attr=False), max_epochs=8)
    epochs = [record["epoch"] for record in callback.history]
    assert epochs[:2] == [0, 1]
    assert epochs[-1] == 7
    assert len(set(epochs)) == len(epochs)


def test_the_users_likelihood_is_left_as_it_was():
    def step(m, b):
        z, y = m(b.x.view(-1, 2, 4)).mT, b.y.view(-1, 2)
        return m.declared(z, y) + m.declared(-z, y.flip(0))

    made = module(step, declared=partial(Categorical, class_dim=1))
    record = tuned(made, DATA, likelihood=None).history[-1]
    assert made.declared.class_dim == 1
    flipped = torch.cat([y.view(-1, 2).flip(0).flatten() for y in Y.split(16)])
    fits = F.cross_entropy(made(X), Y) + F.cross_entropy(-made(X), flipped)
    assert record["log_likelihood"] == approx(-44 * fits.item(), rel=1e-4)
