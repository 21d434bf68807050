"""The cross-validated log likelihood, against retraining and against dense Newton steps."""

import copy

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn
from torch.autograd.function import once_differentiable
from torch.distributions import Normal

from lightning_marglik import Term, compare, cross_validation, log_evidence
from lightning_marglik.errors import SetupError, TooLargeError
from lightning_marglik.estimators import KFAC, Diagonal
from lightning_marglik.likelihoods import Gaussian
from tests import dense
from tests.modules import Plain, loader, mlp, tuned
from tests.networks import Net, build


def folds(n):
    """Which examples each fold holds, under seed 0."""
    split = next(cross_validation.splits(torch.arange(n), 0))
    return [split == fold for fold in range(cross_validation.FOLDS)]


def cross_validated(model, x, y, size=16, **options):
    options = {"likelihood": "categorical", "estimator": Diagonal(), **options}
    return log_evidence(model, dense.in_batches(x, y, size), cross_validate=True, **options)


def ridge(x, y, penalty):
    return torch.linalg.solve(x.T @ x + penalty * torch.eye(x.shape[1]), x.T @ y)


def fitted_line(n, features=4):
    x = torch.randn(n, features)
    y = x[:, :2] + 0.5 * torch.randn(n, 2)
    model = nn.Linear(features, 2, bias=False)
    model.weight.data = ridge(x, y, 3.0 * 0.5**2).T
    return model, x, y, {"likelihood": Gaussian(0.5), "prior_precision": 3.0}


@pytest.mark.parametrize("n", [7, 40], ids=["fewer examples than folds", "more"])
@pytest.mark.parametrize("memory", [2**30, 12_000], ids=["folds together", "one by one"])
def test_it_equals_retraining_a_linear_regression(n, memory, float64):
    model, x, y, options = fitted_line(n)
    expected = sum(
        Normal(x[out] @ ridge(x[~out], y[~out], 3.0 * 0.5**2), 0.5).log_prob(y[out]).sum()
        for out in folds(n)
    )
    found = cross_validated(model, x, y, estimator=Diagonal(max_memory=memory), **options)
    assert found.cross_validated == approx(expected.item(), rel=1e-6)


@pytest.mark.parametrize("name", ["mlp", "batch norm", "transformer", "lstm", "routed"])
def test_it_takes_the_dense_newton_step(name, float64, monkeypatch):
    model, x, y = build(name, 30)
    output, jacobian = model.eval()(x).detach(), dense.jacobian(model, x).unflatten(0, (30, -1))
    slopes = output.softmax(1) - F.one_hot(y, 3)
    for out in folds(30):
        curvature = dense.ggn(model, x[~out], y[~out]) + 2 * torch.eye(jacobian.shape[2])
        gradient = torch.einsum("ncp,nc->p", jacobian[out], slopes[out])
        output[out] += jacobian[out] @ torch.linalg.solve(curvature, gradient)
    expected = -dense.summed_cross_entropy(output, y).item()

    assert cross_validated(model, x, y, prior_precision=2).cross_validated == approx(
        expected, rel=0.03
    )
    monkeypatch.setattr(cross_validation, "_LEAST_GAIN", 1e-14)
    assert cross_validated(model, x, y, prior_precision=2).cross_validated == approx(expected)


def test_its_error_is_the_spread_over_splits():
    model, x, y, options = fitted_line(100, features=20)
    runs = [cross_validated(model, x, y, 100, seed=seed, **options) for seed in range(40)]
    spread = torch.tensor([run.cross_validated for run in runs]).std().item()
    reported = torch.tensor([run.cross_validated_stderr for run in runs]).square().mean().sqrt()
    assert 0.6 < reported / spread < 1.5


def test_it_sees_through_a_network_that_memorised_noise():
    x, y = torch.randn(60, 4), torch.randint(3, (60,))
    memoriser = nn.Sequential(nn.Linear(4, 100), nn.ReLU(), nn.Linear(100, 3))
    humble = copy.deepcopy(memoriser)
    evidences = {}
    for name, model, precision in (("memoriser", memoriser, 0.01), ("humble", humble, 30.0)):
        optimizer = torch.optim.Adam(model.parameters(), 0.03, weight_decay=precision / 60)
        for _ in range(300):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        evidences[name] = cross_validated(model, x, y, 60, prior_precision=precision)
    assert evidences["memoriser"].log_likelihood > evidences["humble"].log_likelihood
    assert compare(evidences).names == ["humble", "memoriser"]


@pytest.mark.trains
def test_the_tuner_cross_validates_unless_it_is_given_an_estimator():
    module = Plain()
    callback = tuned(module)
    default, quick = (callback.evidence(module, loader(), estimator=e) for e in (None, KFAC()))
    asked = callback.evidence(module, loader(), estimator=KFAC(), cross_validate=True)
    assert quick.cross_validated is None
    assert asked.cross_validated == approx(default.cross_validated)
    assert default.cross_validated < default.log_likelihood
    assert "cross_validated" not in callback.history[-1]

    ranking = compare({"a": default})
    assert ranking.scores["a"] == (default.cross_validated, default.cross_validated_stderr)
    assert f"{default.cross_validated:.1f} ±" in str(ranking)
    assert compare({"asked": asked, "quick": quick}).by == "information"
    with pytest.raises(SetupError, match=r"\['quick'\] with `cross_validate=True`"):
        compare({"asked": asked, "quick": quick}, by="cross_validation")


class Repeated(nn.Module):
    """Each example is a run of equal tokens, so a fold that splits one leaks its label."""

    def __init__(self, flatten):
        super().__init__()
        self.net, self.flatten = mlp(), flatten

    def marglik_step(self, batch):
        output, target = (
            self.net(batch[0])[:, None].expand(-1, 8, -1),
            batch[1][:, None].expand(-1, 8),
        )
        return (output.flatten(0, 1), target.flatten()) if self.flatten else (output, target)


def test_flattened_tokens_stay_with_their_example(float64):
    _, x, y = build("mlp", 20)
    whole, flat = (cross_validated(Repeated(flatten), x, y, 1) for flatten in (False, True))
    assert flat.cross_validated == approx(whole.cross_validated)
    assert flat.cross_validated_stderr == approx(whole.cross_validated_stderr)
    with pytest.raises(SetupError, match="smaller batches"):
        cross_validated(Repeated(True), x, y, 10)


def test_a_term_that_the_weights_do_not_move_counts_with_its_fit(float64):
    line, x, y, options = fitted_line(40)
    both = Net(None, line=line)
    both.marglik_step = lambda b: [Term(o, b[1], Gaussian(0.5)) for o in (line(b[0]), 0 * b[1])]
    one, two = (cross_validated(model, x, y, **options) for model in (line, both))
    assert two.cross_validated == approx(
        one.cross_validated + Normal(0, 0.5).log_prob(y).sum().item()
    )


def test_a_sample_is_refused():
    with pytest.raises(SetupError, match="needs all 100 examples"):
        cross_validated(*build("mlp"), n_data=100)


def test_past_the_memory_limit_it_is_refused():
    with pytest.raises(TooLargeError, match="cross_validate=False"):
        cross_validated(*build("mlp"), estimator=Diagonal(max_memory=100))


@pytest.mark.trains
def test_without_a_second_derivative_it_is_left_out_or_refused():
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(once_differentiable(lambda ctx, slope: 2 * slope))

    module = Plain(Net(lambda m, x: m.rest(Once.apply(m.a(x))), a=nn.Linear(4, 4), rest=mlp()))
    callback = tuned(module)
    assert callback.evidence(module, loader()).cross_validated is None
    with pytest.raises(SetupError, match="second derivative"):
        callback.evidence(module, loader(), cross_validate=True)
