"""A network's misfit and its stand-in's, against closed forms."""

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn

from lightning_marglik.cross_validation import Origin
from lightning_marglik.cross_validation.ridge import Ridge, ridge_on
from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.likelihoods import Categorical, Likelihood, Poisson
from lightning_marglik.likelihoods.base import softmax_root
from lightning_marglik.objective import Objective
from lightning_marglik.ranks import Ranks
from lightning_marglik.residuals import watch_fit
from lightning_marglik.snapshots import Snapshot
from tests.networks import Net

pytestmark = pytest.mark.usefixtures("float64")


def opened(net, x, y, likelihood, batch_size):
    objective = Objective(net, likelihood)
    batches = [*map(Snapshot.of, zip(x.split(batch_size), y.split(batch_size), strict=True))]
    return objective, list(objective.parameters), Sample(batches, Ranks(objective.device))


def measured(net, x, y, likelihood="categorical", batch_size=50):
    objective, names, sample = opened(net, x, y, likelihood, batch_size)
    with guarded(objective, names, sample.ranks) as weights:
        return watch_fit(Curvature(objective, weights, sample))()


def left_out(net, x, y, likelihood="categorical", batch_size=50, most=512):
    objective, names, sample = opened(net, x, y, likelihood, batch_size)
    ridge = ridge_on(objective, names, Origin(), sample, most)
    return ridge and ridge.misfit(most)


def stack(depth):
    hidden = (layer for _ in range(depth - 1) for layer in (nn.Linear(4, 4, False), nn.LeakyReLU()))
    return nn.Sequential(*hidden, nn.Linear(4, 3, False))


class Own(Likelihood):
    """A classifier's likelihood as a user would write it, with only what is required."""

    def log_prob(self, output, target):
        return -F.cross_entropy(output, target, reduction="none")

    def hessian_root(self, output, target):
        return softmax_root(output.log_softmax(1), 1)


def test_the_misfit_of_labels_is_the_brier_score_over_a_constants():
    net, x, y = stack(2), torch.randn(100, 4), torch.randint(3, (100,))
    labels = F.one_hot(y).double()
    expected = (labels - net(x).softmax(1)).square().sum() / labels.var(0, correction=0).sum() / 100
    for likelihood, target in (
        (Categorical(), y),
        (Categorical(label_smoothing=0.2), y),
        (Categorical(), 0.7 * labels + 0.1),
        (Own(), y),
    ):
        assert measured(net, x, target, likelihood).misfit == approx(expected.item())
    assert left_out(net, x, y, Own()) == approx(left_out(net, x, y))


@pytest.mark.parametrize(
    "likelihood", ["gaussian", "laplace", "student_t", Poisson(log_input=False)]
)
@pytest.mark.parametrize("batch_size", [1, 300])
def test_the_misfit_of_a_regression_is_one_minus_r_squared(likelihood, batch_size):
    net, x = nn.Linear(1, 1), torch.randn(300, 1)
    net.weight.data.fill_(1)
    net.bias.data.fill_(50)
    y = 50 + x + torch.randn(300, 1)
    expected = F.mse_loss(net(x), y) / y.var(correction=0)
    assert measured(net, x, y, likelihood, batch_size).misfit == approx(expected.item())


def test_targets_that_are_all_alike_have_no_misfit_and_no_stand_in():
    problem = stack(2), torch.randn(20, 4), torch.ones(20).long()
    assert measured(*problem) is left_out(*problem) is None


@pytest.mark.parametrize("class_dim", [1, -1])
def test_one_token_of_each_example_stands_for_all_in_either_layout(class_dim):
    x = torch.randn(400, 5, 4)
    y = x[..., :3].argmax(2).masked_fill(torch.rand(400, 5) < 0.5, -100)
    layer = nn.Linear(4, 3, bias=False)
    layer.weight.data = 3 * torch.eye(3, 4)
    net = Net(lambda m, x: m.layer(x).movedim(-1, class_dim), layer=layer)
    flat = layer, x[y >= 0], y[y >= 0]
    assert measured(net, x, y).misfit == approx(measured(*flat).misfit, rel=0.2)
    assert left_out(net, x, y) == approx(left_out(*flat), rel=0.15)


def test_the_left_out_misfit_is_that_of_refitting_without_each_example():
    x = torch.randn(30, 6)
    y, kernel = x[:, :2] + torch.randn(30, 2), x @ x.T / 6
    y -= y.mean(0)

    def refitted(ridge):
        errors = []
        for rest in ~torch.eye(30, dtype=torch.bool):
            weights = torch.linalg.solve(kernel[rest][:, rest] + ridge * torch.eye(29), y[rest])
            errors.append(y[~rest] - kernel[~rest][:, rest] @ weights)
        return (torch.cat(errors).square().sum() / y.square().sum()).item()

    ridge, least = Ridge(kernel, y), min(map(refitted, torch.logspace(-3, 2, 11)))
    assert ridge.misfit(30) == approx(least)
    assert (ridge.left_out() - y).square().sum() / y.square().sum() == approx(least, rel=1e-4)


def test_the_stand_in_finds_the_noise_whatever_the_network_has_memorised():
    x = torch.randn(400, 4)
    y = x[:, :1] + torch.randn(400, 1)
    net = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1))
    assert left_out(net, x, y, "gaussian") == approx(0.5, abs=0.08)
    assert left_out(net, x, torch.randn(400, 1), "gaussian") == approx(1, abs=0.03)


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
