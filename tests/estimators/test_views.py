"""K-FAC where a network's outputs or features are pooled over views."""

from functools import partial

import pytest
import torch
from pytest import approx
from torch import nn

from lightning_marglik import log_evidence
from lightning_marglik.augmentation import Affine, Averaged
from lightning_marglik.curvature.autograd.sites import SiteFinder
from lightning_marglik.curvature.autograd.views import ViewFinder
from lightning_marglik.estimators import KFAC, Exact
from tests import dense
from tests.networks import Net, bare, build

pytestmark = pytest.mark.usefixtures("float64")


def in_front(m, x, views):
    return m.net(x.expand(views, *x.shape).flatten(0, 1)).unflatten(0, (views, -1))


def behind(m, x, views):
    return m.net(x.repeat_interleave(views, 0)).unflatten(0, (-1, views))


POOLINGS = {
    "in front": lambda m, x, v: in_front(m, x, v).mean(0),
    "behind": lambda m, x, v: behind(m, x, v).sum(-2) / v,
    "log mean exp": lambda m, x, v: behind(m, x, v).logsumexp(1),
    "of probabilities": lambda m, x, v: behind(m, x, v).softmax(-1).mean(1).log(),
    "stacked": lambda m, x, v: torch.stack([m.net(x) for _ in range(v)]).mean(0),
    "summed": lambda m, x, v: sum(m.net(x) for _ in range(v)) / v,
}


def log_det(model, x, y):
    batches = dense.in_batches(x, y, 4)
    return log_evidence(model, batches, likelihood="categorical", estimator=KFAC()).log_det


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize(
    "name", ["mlp", "linear on a sequence", "batch norm", "gru", "cross attention", "in place"]
)
def test_identical_views_change_nothing(name, pooling):
    net, x, y = build(name)
    pooled = Net(partial(POOLINGS[pooling], v=3), net=net)
    assert log_det(pooled, x, y) == approx(log_det(net, x, y), rel=1e-6)


def test_nor_where_features_are_pooled_or_some_views_are_padding():
    net, x, y = build("mlp")

    def padded(m, x):
        kept = torch.arange(4) <= (x[:, :1] > 0) + 1
        views = torch.where(kept[..., None], x[:, None], 0.0)
        return m.net[2:]((m.net[:2](views) * kept[..., None]).sum(1) / kept.sum(1, keepdim=True))

    assert log_det(Net(padded, net=net), x, y) == approx(log_det(net, x, y), rel=1e-6)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.a(x[:, 0]) - m.a(x[:, 1]),
        lambda m, x: m.a(m.a(x[:, 0])) + m.a(x[:, 1]).sin() * m.a(x[:, 2])[:, :1].flip(1).sum(),
        lambda m, x: (m.mix @ m.a(x)).tanh().mean(1),
        lambda m, x: m.a(x).flatten(1),
    ],
    ids=["a difference", "mixed examples", "mixed tokens", "no pooling"],
)
def test_other_rows_are_no_views(forward):
    net = Net(forward, a=nn.Linear(3, 3), mix=bare(4, 4))
    output = net(torch.randn(5, 4, 3))
    sites = SiteFinder()(output, {"a": net.a.weight})["a"]
    assert not (sites and ViewFinder()(output, {"a": sites}))


@pytest.mark.parametrize("pool", [torch.mean, torch.amax])
def test_the_points_of_a_set_keep_their_rows(pool):
    net = Net(lambda m, x: m.b(pool(m.a(x).relu(), 1)), a=nn.Linear(3, 8), b=nn.Linear(8, 3))
    x = 3 * torch.randn(32, 16, 3)
    batches = [(x - x.mean(1, keepdim=True), torch.arange(32) % 3)]
    kfac, exact = (
        log_evidence(net, batches, likelihood="categorical", estimator=e, subset="a.weight")
        for e in (KFAC(), Exact())
    )
    assert kfac.log_det > 0.7 * exact.log_det


def test_a_convolution_that_is_shared_across_sizes():
    def forward(m, x):
        views = x, nn.functional.adaptive_avg_pool2d(x, 8)
        return sum(m.b(m.a(view).tanh().mean((2, 3))) for view in views)

    net = Net(forward, a=nn.Conv2d(2, 3, 3, 2, 1), b=nn.Linear(3, 3))
    batches = [(torch.randn(6, 2, n, n), torch.arange(6) % 3) for n in (8, 7, 10)]
    kfac, exact = (
        log_evidence(net, batches, likelihood="categorical", estimator=e) for e in (KFAC(), Exact())
    )
    assert kfac.log_det == approx(exact.log_det, rel=0.3)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_convolutional", [False, True])
def test_the_gradient_in_the_amounts_points_as_the_exact_one_does(is_convolutional, seed):
    torch.manual_seed(seed)
    first = (
        nn.Conv2d(1, 3, 3) if is_convolutional else nn.Sequential(nn.Flatten(), nn.Linear(36, 48))
    )
    net = Averaged(nn.Sequential(first, nn.Tanh(), nn.Flatten(), nn.Linear(48, 3)), Affine())
    x = nn.functional.avg_pool2d(3 * torch.randn(40, 1, 8, 8), 3, 1)
    estimate = partial(log_evidence, net, [(x, torch.arange(40) % 3)], likelihood="categorical")
    # Per relative change, so that no unit outweighs the others. The fit's part is the same in both.
    amounts = {name: h.value for name, h in net.named_modules() if hasattr(h, "value")}
    kfac, exact, fit = (
        torch.stack([found.gradient[name] * value for name, value in amounts.items()])
        for found in (
            estimate(estimator=KFAC()),
            estimate(estimator=Exact()),
            estimate(estimator=Exact(), prior_precision=1e12),
        )
    )
    assert torch.cosine_similarity(kfac, exact, 0) > 0.9
    assert torch.cosine_similarity(kfac - fit, exact - fit, 0) > 0.9


def test_that_gradient_is_the_slope_of_its_own_estimate():
    net = Averaged(
        nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(18, 3)), Affine(), views=3
    )
    batches = dense.in_batches(torch.randn(9, 1, 5, 5), torch.arange(9) % 3, 4)
    estimate = partial(log_evidence, net, batches, likelihood="categorical", estimator=KFAC())
    here = estimate()
    net.transforms[0].rotation.value += 1e-6
    slope = (estimate().value - here.value) / 1e-6
    assert here.gradient["transforms.0.rotation"].item() == approx(slope, rel=1e-3)
