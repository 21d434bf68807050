import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn

from lightning_marglik import log_evidence
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, Diagonal, Exact
from lightning_marglik.likelihoods import Bernoulli, Categorical, Gaussian

pytestmark = pytest.mark.usefixtures("float64")
WEIGHT = [0.5, 2.0, 1.0]


def labels(*shape):
    y = torch.randint(3, shape)
    y.view(-1)[1] = -100
    return y


def weighted_smooth(z, y):
    return F.cross_entropy(z, y, torch.tensor(WEIGHT), label_smoothing=0.2)


# name: (the likelihood, the output's shape, a target, torch's own mean loss)
CASES = {
    "indices": (Categorical(), (5, 3), lambda: labels(5), F.cross_entropy),
    "soft": (Categorical(), (5, 3), lambda: torch.randn(5, 3).softmax(1), F.cross_entropy),
    "weighted, smoothed": (
        Categorical(weight=WEIGHT, label_smoothing=0.2),
        (5, 3),
        lambda: labels(5),
        weighted_smooth,
    ),
    "own ignore_index": (
        Categorical(ignore_index=0),
        (5, 3),
        lambda: torch.arange(5) % 3,
        lambda z, y: F.cross_entropy(z, y, ignore_index=0),
    ),
    "pixels": (Categorical(), (2, 3, 2, 4), lambda: labels(2, 2, 4), F.cross_entropy),
    "tokens": (
        Categorical(),
        (2, 4, 3),
        lambda: labels(2, 4),
        lambda z, y: F.cross_entropy(z.mT, y),
    ),
    "soft tokens": (
        Categorical(),
        (2, 4, 3),
        lambda: torch.randn(2, 4, 3).softmax(2),
        lambda z, y: F.cross_entropy(z.mT, y.mT),
    ),
    "binary": (
        Bernoulli(pos_weight=WEIGHT),
        (5, 3),
        lambda: torch.rand(5, 3).round(),
        lambda z, y: F.binary_cross_entropy_with_logits(z, y, pos_weight=torch.tensor(WEIGHT)),
    ),
    "normal": (
        Gaussian(WEIGHT),
        (5, 3),
        lambda: torch.randn(5, 3),
        lambda z, y: -torch.distributions.Normal(z, torch.tensor(WEIGHT)).log_prob(y).mean(),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_loss_and_curvature_are_torchs(case):
    likelihood, shape, target, reference = CASES[case]
    z, y = torch.randn(shape), target()
    assert likelihood(z, y).item() == approx(reference(z, y).item())

    root = likelihood.hessian_root(z, y)
    columns = torch.stack([root(e.view(shape)).flatten() for e in torch.eye(z.numel())], 1)
    hessian = torch.autograd.functional.hessian(lambda v: reference(v.view(shape), y), z.flatten())
    torch.testing.assert_close(columns @ columns.T / likelihood.mass(z, y), hessian)


def value(model, x, y, likelihood="categorical", estimator=None):
    return log_evidence(
        model, [(x, y)], likelihood=likelihood, estimator=estimator or Exact()
    ).value


@pytest.mark.parametrize("likelihood", [Categorical(), Categorical(weight=WEIGHT)])
def test_every_way_to_write_a_label_agrees(likelihood):
    model, x, y = nn.Linear(4, 3), torch.randn(6, 4), torch.arange(6) % 3
    for other in (F.one_hot(y), F.one_hot(y).double(), y[:, None], y.int(), y.double(), y.byte()):
        assert value(model, x, other, likelihood) == approx(value(model, x, y, likelihood))


def test_only_the_ratios_of_class_weights_matter():
    model, x, y = nn.Linear(4, 3), torch.randn(6, 4), torch.arange(6) % 3
    assert value(model, x, y, Categorical(weight=[7.0] * 3)) == approx(value(model, x, y))


@pytest.mark.parametrize("estimator", [Exact(), Diagonal(), KFAC()])
def test_padding_changes_nothing(estimator):
    model = nn.Sequential(nn.Embedding(7, 4), nn.Tanh(), nn.Linear(4, 3))
    x, y = torch.randint(7, (5, 4)), torch.randint(3, (5, 4))
    padded = F.pad(x, (0, 2, 0, 1)), F.pad(y, (0, 2, 0, 1), value=-100)
    assert value(model, *padded, estimator=estimator) == approx(
        value(model, x, y, estimator=estimator)
    )


@pytest.mark.parametrize("name", ["gaussian", "bernoulli"])
def test_a_column_and_a_vector_never_broadcast(name):
    column = nn.Linear(4, 1)
    x, y = torch.randn(6, 4), torch.rand(6).round()
    models = column, nn.Sequential(column, nn.Flatten(0))
    values = [value(model, x, target, name) for model in models for target in (y, y[:, None])]
    assert values == approx([values[0]] * 4)


def test_masked_classes_are_finite():
    z = torch.tensor([[0.0, -torch.inf, 1.0]])
    y = torch.tensor([2])
    assert Categorical()(z, y).item() == approx(F.cross_entropy(z, y).item())
    assert Categorical().hessian_root(z, y)(torch.ones(1, 3)).isfinite().all()


def test_as_many_positions_as_classes_needs_a_hint():
    z, y = torch.randn(2, 3, 3), torch.randint(3, (2, 3))
    with pytest.raises(SetupError, match="class_dim"):
        Categorical()(z, y)
    expected = approx(F.cross_entropy(z.mT, y).item())
    assert Categorical(class_dim=-1)(z, y).item() == expected
    seen_others = Categorical()
    seen_others(z[:, :2], y[:, :2])
    assert seen_others(z, y).item() == expected


@pytest.mark.parametrize(
    ("likelihood", "shape", "target", "message"),
    [
        (Categorical(), (4, 1), torch.zeros(4), "bernoulli"),
        (Categorical(), (4, 3), torch.tensor([1, 2, 3, 1]), "indices below 3"),
        (Categorical(), (4, 3), torch.full((4,), 0.5), "indices below 3"),
        (Bernoulli(), (4, 2), torch.zeros(4), "do not match"),
        (Gaussian([1.0] * 4), (4, 1), torch.zeros(4), "one per output"),
    ],
)
def test_targets_that_do_not_fit_are_named(likelihood, shape, target, message):
    with pytest.raises(SetupError, match=message):
        likelihood(torch.zeros(shape), target)
