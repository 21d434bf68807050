"""The rule for the decay, the fixed points, and the gain that is measured from an optimizer."""

import random
from functools import partial
from statistics import fmean

import pytest
import torch
from pytest import approx
from timm.optim import AdaBelief, AdafactorBigVision, Lamb, Lion
from torch import nn, optim

from lightning_marglik.estimators.base import count_ratio
from lightning_marglik.tuning import dosing
from lightning_marglik.tuning.fixed_points import toward
from lightning_marglik.tuning.gauge import Decays, Gauge


def drawn_weights(seed):
    stream = random.Random(seed)
    size = partial(stream.lognormvariate, 0, 3)
    return {
        str(i): dosing.Weight(size(), size(), stream.choice([-1, 0, 1]), size(), size())
        for i in range(8)
    }


@pytest.mark.parametrize("seed", range(20))
def test_a_decay_stays_between_the_users_and_the_evidences(seed):
    weights = drawn_weights(seed)
    changes = dosing.changes(weights, random.Random(seed).random(), is_loose=seed % 2 == 0)
    for name, weight in weights.items():
        change = changes.get(name, 0)
        low, high = sorted([weight.own, weight.wanted])
        assert low - 1e-9 <= weight.own + change <= high + 1e-9
        assert change <= weight.bearable


@pytest.mark.parametrize("pace", [1.0, 0.2])
def test_the_fraction_stays_around_where_the_fit_meets_its_goal(pace):
    """Far apart, updates swing to both sides of it."""
    fractions = [0.0]
    for _ in range(60):
        fractions.append(dosing.next_fraction(fractions[-1], 0.3 + 0.2 * fractions[-1], 0.42, pace))
    assert fmean(fractions[-20:]) == approx(0.6, abs=1e-3 if pace < 1 else 0.1)


@pytest.mark.parametrize("misfit", [0.6, 1.0, 50.0])
def test_a_loose_fit_gets_nothing(misfit):
    assert dosing.next_fraction(0.0, misfit, dosing.goal(0.8), 1.0) == 0


def test_a_network_that_is_worse_than_a_constant_gets_nothing_from_a_useless_stand_in():
    assert dosing.next_fraction(0.0, 1.1, dosing.goal(1.02), 1.0) == 0


def test_the_limit_is_named():
    def limit(wanted, bearable, fraction=1.0, is_loose=False):
        return dosing.limit([dosing.Weight(1, 1, 0, wanted, bearable)], fraction, is_loose)

    assert (limit(5, 2), limit(5, 9), limit(0.5, 9, 0.3)) == ("speed", "evidence", "evidence")
    assert limit(5, 2, 0.3) == limit(5, 2, 0.0, is_loose=True) == "goal"


def test_damped_steps_settle_where_full_ones_would_swing():
    value = torch.tensor(1.0)
    for _ in range(30):
        value = toward(value, 9 / value)
    assert value.item() == approx(3)


@pytest.mark.parametrize("factor", [0.2, 5.0])
def test_the_count_under_another_precision_is_that_of_a_power_law(factor):
    spectrum = 1e4 * torch.arange(1, 100_000.0, dtype=torch.float64) ** -2
    first, second = ((spectrum / (spectrum + x)).sum().item() for x in (1, factor))
    assert count_ratio(factor, first, spectrum.log1p().sum().item()) == approx(second / first, 0.05)


OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.02),
    "momentum": partial(optim.SGD, lr=0.003, momentum=0.9),
    "nesterov": partial(optim.SGD, lr=0.003, momentum=0.9, nesterov=True),
    "adam": optim.Adam,
    "radam": optim.RAdam,
    "a large eps": partial(optim.Adam, lr=0.02, eps=1.0),
    "rmsprop with momentum": partial(optim.RMSprop, lr=2e-4, momentum=0.9),
    "adabelief": AdaBelief,
    "adafactor": partial(AdafactorBigVision, lr=1e-3),
    "lion": partial(Lion, lr=3e-4),
    "lamb": partial(Lamb, lr=1e-3, weight_decay=0, max_grad_norm=None),
    "a tall matrix under muon": partial(optim.Muon, lr=5e-3, weight_decay=0),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_shrink_of_the_gain_times_a_penalty_holds_the_weights_as_that_penalty_would(name):
    """On a noisy quadratic, a penalty as strong as the curvature halves the optimum."""
    optimum = torch.randn(64, 16) / 10
    weight, gauge, shrink, total = nn.Parameter(optimum / 2), Gauge(), 0.0, 0
    optimizer = OPTIMIZERS[name]([weight])
    rate = optimizer.defaults["lr"]
    for step in range(1, 1001):
        weight.grad = (weight - optimum).detach() + torch.randn(64, 16) / 3
        gauge.begin({"w": weight})
        gauge.note({"w": weight}, rate, None)
        weight.data.mul_(1 - rate * shrink)
        optimizer.step()
        total += weight.detach() * (step > 600) / 400
        if step % 100 == 0:
            shrink = gauge.gain({"w": weight}, Decays(0, 0, {"w": shrink}, {}))
            gauge.restart()
    assert ((total * optimum).sum() / optimum.square().sum()).item() == approx(0.5, abs=0.1)


def test_the_gain_of_sgd_is_exact_beside_its_own_decay_and_a_gradient_scale():
    weight, gauge = nn.Parameter(torch.randn(3, 1)), Gauge()
    optimizer = optim.SGD([weight], lr=0.01, weight_decay=0.5)
    for _ in range(10):
        gradient = torch.randn(3, 1)
        weight.grad = 256 * gradient
        gauge.begin({"w": weight})
        gauge.note({"w": weight}, 0.01, torch.tensor(256.0))
        weight.grad = gradient
        optimizer.step()
    assert gauge.gain({"w": weight}, Decays(0.5, 0, {}, {})) == approx(1, rel=0.05)
