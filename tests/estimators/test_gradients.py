"""Every hyper-gradient equals a finite difference of the estimator's own evidence."""

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn

from lightning_marglik import Hyperparameter, Term, log_evidence
from lightning_marglik.estimators import KFAC, SLQ, BackPACK, Chebyshev, Diagonal, Exact
from lightning_marglik.hyperparameters import declared
from lightning_marglik.likelihoods import (
    Bernoulli,
    Categorical,
    FixMatch,
    FromLoss,
    Gaussian,
    GeneralizedCrossEntropy,
)
from lightning_marglik.priors import layer_of
from tests import dense
from tests.networks import Net, build, headed

pytestmark = pytest.mark.usefixtures("float64")


def with_loss(name, likelihood, examples, real_targets=False):
    model, x, y = build(name, examples)
    y = torch.randn(examples, 3) if real_targets else y
    return Net(lambda m, x: m.net(x), net=model, loss=likelihood), x, y


def focal(logits, labels, gamma):
    nll = F.cross_entropy(logits, labels, reduction="none")
    return (1 - torch.exp(-nll)) ** gamma * nll


def inside(name, examples):
    """Hyperparameters before and after the network's layers."""
    model, x, y = build(name, examples)
    return (
        Net(
            lambda m, x: (out := m.net(x * m.scale())).relu() - m.slope() * F.relu(-out),
            net=model,
            loss=Categorical(),
            scale=Hyperparameter(1 + torch.rand(x.shape[-1]), positive=True),
            slope=Hyperparameter(0.3, bounds=(0, 1)),
        ),
        x,
        y,
    )


def weighted_terms(examples):
    model = Net(lambda m, x: m.net(x), net=headed(nn.Linear(4, 5)))
    model.weights = nn.ModuleList(Hyperparameter(w, positive=True) for w in (0.6, 1.7, 0.8))
    model.losses = nn.ModuleList([Categorical(), Gaussian(), Bernoulli()])

    def step(batch):
        output, y = model(batch[0]), batch[1]
        targets = y, batch[0][:, :3].sin(), batch[0][:, :3] > 0
        parts = zip(targets, model.losses, model.weights, strict=True)
        return [Term(output, target, loss, weight=w) for target, loss, w in parts]

    model.marglik_step = step
    x = torch.randn(examples, 4)
    model(x)
    return model, x, torch.randint(3, (examples,))


PROBLEMS = {
    "shared noise": lambda n: with_loss(
        "mlp", Gaussian(Hyperparameter(0.4, positive=True)), n, True
    ),
    "noise per output": lambda n: with_loss(
        "conv1d", Gaussian(Hyperparameter([0.4, 1, 2], positive=True)), n, True
    ),
    "weighted terms": weighted_terms,
    "q": lambda n: with_loss("mlp", GeneralizedCrossEntropy(Hyperparameter(0.4)), n),
    "q = 0": lambda n: with_loss("mlp", GeneralizedCrossEntropy(Hyperparameter(0.0)), n),
    "literal q": lambda n: with_loss(
        "mlp", GeneralizedCrossEntropy(Hyperparameter(0.4), normalize=False), n
    ),
    "focal": lambda n: with_loss("mlp", FromLoss(focal, gamma=Hyperparameter(1.5)), n),
    "fixmatch": lambda n: with_loss(
        "mlp", FixMatch(Hyperparameter(0.6), Hyperparameter(0.7)), n, True
    ),
    **{
        f"inside, {name}": lambda n, name=name: inside(name, n)
        for name in ("mlp", "batch norm", "layer norm", "group norm", "weight norm")
    },
}


def evidence_of(model, x, y, estimator, precision, **options):
    batches = dense.in_batches(x, y, max(4, len(x) // 2))
    return log_evidence(model, batches, estimator=estimator, prior_precision=precision, **options)


def precisions(model):
    layers = dict.fromkeys(layer_of(name) for name, _ in model.named_parameters())
    return {f"prior_precision/{layer}": torch.tensor(0.5 + i) for i, layer in enumerate(layers)}


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("curvature", ["ggn", "fisher", "empirical_fisher"])
@pytest.mark.parametrize(("kind", "examples"), [(Exact, 5), (Exact, 80), (Diagonal, 9), (KFAC, 9)])
def test_gradient_is_a_finite_difference(problem, curvature, kind, examples):
    assert_finite_differences(*PROBLEMS[problem](examples), kind(curvature=curvature))


@pytest.mark.parametrize("problem", [name for name in PROBLEMS if "inside" not in name])
@pytest.mark.parametrize("structure", ["kfac", "diagonal"])
def test_backpacks_gradient_is_a_finite_difference(problem, structure):
    assert_finite_differences(*PROBLEMS[problem](9), BackPACK(structure=structure))


def assert_finite_differences(model, x, y, estimator):
    precision = precisions(model)
    values = precision | {name: h.value for name, h in declared(model).items()}
    arguments = model, x, y, estimator, precision
    gradient = evidence_of(*arguments, temperature=1.3).gradient
    assert gradient.keys() >= declared(model).keys()

    for name, slope in gradient.items():
        step = 1e-6 * torch.randn_like(slope).sign()
        values[name] += step
        above = evidence_of(*arguments, temperature=1.3).value
        values[name] -= 2 * step
        below = evidence_of(*arguments, temperature=1.3).value
        values[name] += step
        assert (slope * step).sum().item() == approx((above - below) / 2, rel=1e-5, abs=1e-12), name


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize(("kind", "examples"), [(SLQ, 5), (SLQ, 80), (Chebyshev, 5)])
def test_matrix_free_gradient_follows_the_exact_one(problem, kind, examples):
    model, x, y = PROBLEMS[problem](examples)
    precision = {name: 10 * value for name, value in precisions(model).items()}
    exact = evidence_of(model, x, y, Exact(), precision).gradient
    # With no curvature, what is left is the part that needs no estimator.
    easy = evidence_of(model, x, y, Exact(), dict.fromkeys(precision, 1e30)).gradient
    # The group norm's gradient is a small difference of large terms, and needs more probes.
    estimator = kind(probes=32 if "group" in problem else 8, tolerance=0.1)
    found = [evidence_of(model, x, y, estimator, precision, seed=s).gradient for s in range(8)]

    assert found[0].keys() == exact.keys()
    parts = [
        torch.cat([(g[n] - easy[n]).flatten() for n in declared(model)]) for g in (exact, *found)
    ]
    std, mean = torch.std_mean(torch.stack(parts[1:]), 0)
    error = std.norm() / len(found) ** 0.5
    assert (mean - parts[0]).norm() < 4 * error
    assert error < parts[0].norm() / 3
