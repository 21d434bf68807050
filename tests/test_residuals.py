"""What is read from the residuals, against closed forms."""

from dataclasses import replace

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
from lightning_marglik.residuals import watch_residuals
from lightning_marglik.snapshots import Snapshot
from tests.networks import Net

pytestmark = pytest.mark.usefixtures("float64")


def measured(net, x, y, likelihood="categorical", batch_size=50, n_data=None, mean=None):
    objective = Objective(net, likelihood)
    ranks, names = Ranks(objective.device), list(objective.parameters)
    prior = replace(Prior.over(group_labels(names, "scalar"), objective.device), mean=mean or {})
    sample = Sample(
        [*map(Snapshot.of, zip(x.split(batch_size), y.split(batch_size), strict=True))],
        ranks,
        n_data,
    )
    with guarded(objective, names, ranks) as weights:
        return watch_residuals(Curvature(objective, weights, sample), prior, ())()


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
    assert found.pull_from_mean == approx(7 * (optimum - mean).square().sum().item())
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


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_accuracy_leaves_out_ignored_labels(likelihood):
    net, x = nn.Linear(4, 3), torch.randn(70, 4)
    if likelihood == "categorical":
        y = torch.randint(3, (70,)).masked_fill(x[:, 0] > 0.5, -100)
        right = (net(x).argmax(1) == y)[y >= 0]
    else:
        y = torch.rand(70, 3).round()
        right = (net(x) > 0) == y
    assert measured(net, x, y, likelihood).accuracy == approx(right.double().mean().item())


@pytest.mark.parametrize("fill", [-1e4, -1e9, -torch.inf])
def test_a_masked_class_is_as_no_class(fill):
    net, x, y = stack(3), torch.randn(100, 4), torch.randint(2, (100,))
    masked = Net(lambda m, x: m.net(x).masked_fill(torch.arange(3) == 2, fill), net=net)
    without = Net(lambda m, x: m.net(x)[:, :2], net=net)
    assert vars(measured(masked, x, y)) == approx(vars(measured(without, x, y)))
