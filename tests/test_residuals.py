"""What is read from the residuals, against closed forms, and the rules that use it."""

import math

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn

from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.likelihoods import Categorical, Gaussian
from lightning_marglik.objective import Objective
from lightning_marglik.priors import Prior, group_labels
from lightning_marglik.ranks import Ranks
from lightning_marglik.residuals import Residuals, measure_residuals
from lightning_marglik.tuning import rules

pytestmark = pytest.mark.usefixtures("float64")


def measured(net, x, y, likelihood="categorical", batch_size=50, n_data=None, mean=None):
    objective = Objective(net, likelihood)
    ranks, names = Ranks(objective.device), list(objective.parameters)
    prior = Prior(group_labels(names, "scalar"), objective.device)
    prior.mean = mean or {}
    sample = Sample(list(zip(x.split(batch_size), y.split(batch_size), strict=True)), ranks, n_data)
    with guarded(objective, names, ranks) as weights:
        return measure_residuals(Curvature(objective, weights, sample), prior)


def stack(depth):
    hidden = (layer for _ in range(depth - 1) for layer in (nn.Linear(4, 4, False), nn.LeakyReLU()))
    return nn.Sequential(*hidden, nn.Linear(4, 3, False))


@pytest.mark.parametrize("mean", [0.0, -1.0])
def test_the_pull_at_a_ridge_optimum_is_the_priors(mean):
    x = torch.randn(100, 5)
    y, net = x.sum(1, keepdim=True) + torch.randn(100, 1), nn.Linear(5, 1, bias=False)
    optimum = torch.linalg.solve(x.T @ x / 4 + 7 * torch.eye(5), x.T @ y / 4 + 7 * mean).T
    net.weight.data = optimum
    found = measured(net, x, y, Gaussian(2.0), mean={"weight": torch.full((1, 5), mean)})
    assert found.pull == approx(7 * (optimum - mean).square().sum().item())
    assert found.hardness is None


@pytest.mark.parametrize("depth", [1, 3, 6])
def test_a_homogeneous_network_pulls_by_its_depth_against_hard_labels(depth):
    net, x, y = stack(depth), torch.randn(100, 4), torch.randint(3, (100,))
    z = net(x)
    expected = 5 * depth * ((F.one_hot(y) - z.softmax(1)) * z).sum().item()
    for likelihood, target in (
        (Categorical(), y),
        (Categorical(label_smoothing=0.2), y),
        (Categorical(), 0.7 * F.one_hot(y) + 0.1),
    ):
        found = measured(net, x, target, likelihood, n_data=500)
        assert (found.pull, found.depth) == approx((expected, depth))


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_hardness_is_1_if_calibrated_and_small_if_no_label_is_close(likelihood):
    net, x = nn.Linear(3, 3, bias=False), torch.randn(5000, 3)
    net.weight.data = 2 * torch.eye(3)
    if likelihood == "categorical":
        drawn = torch.distributions.Categorical(logits=2 * x).sample()
        clear = 3.0 * F.one_hot(drawn)
    else:
        drawn = torch.bernoulli((2 * x).sigmoid())
        clear = 6 * drawn - 3
    assert measured(net, x, drawn, likelihood, 1000).hardness == approx(1, abs=0.04)
    assert measured(net, clear, drawn, likelihood, 1000).hardness < 0.01


@pytest.mark.parametrize("batch_size", [1, 300])
def test_explained_is_r_squared_for_a_regression(batch_size):
    net, x = nn.Linear(1, 1), torch.randn(300, 1)
    net.weight.data.fill_(1)
    net.bias.data.fill_(50)
    y = 50 + x + torch.randn(300, 1)
    expected = 1 - F.mse_loss(net(x), y) / y.var()
    assert measured(net, x, y, "gaussian", batch_size).explained == approx(
        expected.item(), abs=0.03
    )


def residuals(hardness=1.0, depth=3.0, explained=0.5):
    return Residuals(pull=0.0, explained=explained, hardness=hardness, depth=depth)


def test_every_rule_asks_for_more_on_harder_labels():
    cases = [residuals(hardness) for hardness in (0, 0.01, 0.5, 0.8, 1)]
    for rule, limits in (
        (rules.lean, (1, 2)),
        (rules.share_for_scale_free, (0, 1)),
        (lambda found: rules.share_to_feel(found, 1, True), (0, 1)),
    ):
        values = [rule(case) for case in cases]
        assert values == sorted(values)
        assert (values[0], values[-1]) == limits
    regression = residuals(hardness=None)
    assert rules.lean(regression) == rules.share_to_feel(regression, 1, True) == 1


def test_the_ceiling_falls_with_depth_and_is_zero_before_fitting():
    assert rules.ceiling(residuals(depth=4)) == 1 > 0.2 > rules.ceiling(residuals(depth=7)) > 0
    assert rules.ceiling(residuals(explained=0.01)) == 0


@pytest.mark.parametrize("other", [0.0, 0.3, 2.0])
def test_the_fraction_settles_at_what_other_regularisers_leave(other):
    fraction = 5.0
    for _ in range(3):
        fraction = rules.next_fraction(fraction, felt=fraction + other, share=1.0)
    assert fraction == approx(max(0, 1 - other))


def test_a_normalising_optimizers_decay_starts_slowly_and_a_classifiers_stays_slow():
    def fastest(steps, hardness):
        return rules.fastest_shrink(residuals(hardness), steps, is_deep=True)

    assert (1 - fastest(10_000, 1.0)) ** 500 == approx(1 / math.e, rel=0.01)
    assert fastest(25, 1.0) == fastest(25, None) == approx(fastest(10_000, 1.0) / 10)
    assert fastest(10_000, None) == math.inf


def test_on_easy_labels_the_pull_is_bounded_whatever_the_evidence_asks():
    pulls = [demand * rules.share_to_feel(residuals(0.01), demand, True) for demand in (1, 10, 100)]
    assert pulls == approx([0.17] * 3)
