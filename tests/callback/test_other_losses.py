"""Quantiles, and losses that are no known likelihood, through a real Trainer."""

import logging
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn
from torch.distributions import NegativeBinomial, StudentT
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik import MarginalLikelihoodTuner, assess
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import Exact
from lightning_marglik.likelihoods import Quantile
from tests.callback.test_reading import DATA, Spelled, on_output
from tests.modules import Plain, blobs, fit, noisy, tuned, weights, wide

LEVELS = torch.tensor([0.1, 0.5, 0.8])


def by_maximum(z, b):
    errors = b.t[:, :1] - z
    return torch.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean()


def level_by_level(z, b):
    errors = [b.t[:, 0] - z[..., i] for i in range(3)]
    each = [torch.max((q - 1) * e, q * e) for q, e in zip(LEVELS.tolist(), errors, strict=True)]
    return torch.stack(each, 1).mean()


def by_relu(z, b):
    y = b.t[:, :1]
    return (LEVELS * (y - z).relu() + (1 - LEVELS) * (z - y).clamp(min=0)).mean()


@pytest.mark.parametrize("loss", [by_maximum, level_by_level, by_relu])
@pytest.mark.parametrize("likelihood", [None, "quantile"])
def test_each_spelling_of_the_pinball_loss_gives_the_values_of_a_declared_one(loss, likelihood):
    options = {"apply": "all", "estimator": Exact()}
    read, declared = Spelled(on_output(loss)), Spelled(on_output(by_maximum))
    declared.marglik_step = lambda batch: (declared(batch[0]), batch[2][:, 0])
    found = tuned(read, DATA, likelihood=likelihood, **options)
    expected = tuned(declared, DATA, likelihood=Quantile(LEVELS), **options)
    assert found.history[-1]["value"] == approx(expected.history[-1]["value"], rel=1e-2)
    assert found.weight_decay == approx(expected.weight_decay, rel=2e-2)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("level", [0.1, 0.5, 0.95])
def test_the_asymmetric_laplace_integrates_to_one_and_has_its_quantile_and_information(level):
    likelihood, y = Quantile(level, scale=0.3), torch.arange(-120, 120, 1e-3) + 5e-4
    output = torch.zeros_like(y, requires_grad=True)
    log_p = likelihood.log_prob(output, y)
    (scores,), mass = torch.autograd.grad(log_p.sum(), output), log_p.exp().detach() * 1e-3
    assert [mass.sum().item(), mass[y < 0].sum().item()] == approx([1, level], rel=1e-4)
    root = likelihood.hessian_root(output, y)(torch.ones_like(y))[0].item()
    assert root**2 == approx((mass @ scores.square()).item(), rel=1e-4)


def test_the_fit_is_judged_by_the_median():
    errors = Quantile(LEVELS).errors(torch.tensor([[-9.0, 1, 9]]), torch.tensor([3.0]))
    assert errors.tolist() == [[2, 2, 2]]


def test_levels_that_do_not_fit_are_refused():
    with pytest.raises(SetupError, match="above 0 and below 1"):
        Quantile([10, 90])
    with pytest.raises(SetupError, match="last dimension"):
        Quantile([0.1, 0.9])(torch.zeros(4, 2, 3), torch.zeros(4, 3))


def focal(z, y):
    each = F.cross_entropy(z, y, reduction="none")
    return ((1 - torch.exp(-each)) ** 2 * each).mean()


def dice(z, y):
    p, hot = z.softmax(1), F.one_hot(y, 3)
    return 1 - (2 * (p * hot).sum(0) / (p + hot).sum(0)).mean()


def ranking(z, y):
    return (F.softplus(z[None, :, 0] - z[:, None, 0]) * (y[:, None] > y)).mean()


OTHERS = {
    "focal": focal,
    "Dice": dice,
    "hinge": F.multi_margin_loss,
    "hinge, as a module": nn.MultiMarginLoss(p=2),
    "ranking": ranking,
    "log cosh": lambda z, y: (z - F.one_hot(y, 3)).cosh().log().mean(),
    "counts": lambda z, y: -NegativeBinomial(3.0, logits=z[:, 0]).log_prob(5.0 * y).mean(),
    "Student's t": lambda z, y: -StudentT(4.0, z[:, 0], z[:, 1].exp() + 0.1).log_prob(y).mean(),
}


def memorising(loss, epochs=60, **options):
    module = Plain(wide(), loss, partial(torch.optim.AdamW, lr=0.05))
    fit(module, tuner := MarginalLikelihoodTuner(**options), data=noisy(), max_epochs=epochs)
    return module, tuner


@pytest.mark.parametrize("name", OTHERS)
def test_any_loss_tunes_its_decay_and_the_summary_says_how(name, caplog):
    with caplog.at_level(logging.INFO):
        _, tuner = memorising(OTHERS[name])
    assert "general route" in caplog.text
    assert "skipped" not in str(tuner.report())
    assert min(record["misfit"] for record in tuner.history) < 0.9
    is_too_close = any(record["misfit"] < record["goal"] for record in tuner.history[:-1])
    assert (tuner.weight_decay["weight_decay"] > 0.01) == is_too_close


def test_a_focal_loss_on_wrong_labels_gets_better():
    plain = Plain(wide(), focal, partial(torch.optim.AdamW, lr=0.05))
    fit(plain, data=noisy(), max_epochs=60)
    x, y = blobs(3000, seed=1).tensors
    assert focal(memorising(focal)[0](x), y) < 0.75 * focal(plain(x), y)


def test_a_squared_error_in_disguise_has_the_misfit_and_the_goal_of_the_known_one():
    def records(loss):
        module = Plain(wide(), loss, partial(torch.optim.AdamW, lr=0.05))
        data = DataLoader(noisy().dataset, 48)
        return tuned(module, data, {"max_epochs": 20}, likelihood=None, burn_in=18).history[0]

    known = records(lambda z, y: F.mse_loss(z, F.one_hot(y, 3).float()))
    found = records(lambda z, y: (z * z - 2 * z * F.one_hot(y, 3)).mean())
    assert [found["misfit"], found["goal"]] == approx([known["misfit"], known["goal"]], rel=1e-2)


def test_the_decay_follows_the_losses_scale():
    def decay(factor):
        module = Plain(wide(), lambda z, y: factor * focal(z, y))
        module.optimizer = partial(torch.optim.SGD, lr=0.1 / factor)
        return tuned(module, noisy(), likelihood=None, apply="all").weight_decay["weight_decay"]

    assert decay(64) == approx(64 * decay(1), rel=1e-3)


def test_two_heads_are_both_covered_and_a_last_batch_of_one_does_no_harm():
    module = Spelled(lambda m, b: -StudentT(4.0, m(b.x), m.spread(b.x).exp()).log_prob(b.t).mean())
    module.spread = nn.Linear(4, 3)
    data = DataLoader(TensorDataset(*DATA.dataset[:33]), 16)
    tuner = tuned(module, data, likelihood=None)
    assert [record["n_weights"] for record in tuner.history] == [len(weights(module))] * 3


def test_afterwards_it_is_refused_and_the_way_out_works():
    module, tuner = memorising(focal, epochs=5)
    for call in tuner.assess, tuner.evidence, tuner.posterior, assess:
        with pytest.raises(SetupError, match="pass `likelihood=` to `assess`"):
            call(module, noisy())
    assert 0.3 < assess(module, noisy(), likelihood="categorical").error < 0.8
