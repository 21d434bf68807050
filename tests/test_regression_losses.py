"""The likelihoods with heavy tails, and counts, against quadrature and torch's distributions."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import distributions, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik import Hyperparameter, Posterior, log_evidence
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, SLQ, Chebyshev, Diagonal, Exact
from lightning_marglik.likelihoods import (
    Categorical,
    Heteroscedastic,
    Huber,
    Laplace,
    Poisson,
    StudentT,
)
from tests.modules import Plain, loader, mlp, sgd, tuned

ESTIMATORS = [Exact(), KFAC(), Diagonal(), SLQ(), Chebyshev(probes=40)]
GRID = torch.linspace(-400, 400, 800_001, dtype=torch.float64)
# name: (the likelihood, every target that matters, the width of each)
CASES = {
    "laplace": (Laplace(0.7), GRID + 5e-4, 1e-3),
    "huber": (Huber(0.7, delta=0.5), GRID, 1e-3),
    "huber, nearly laplace": (Huber(0.5, delta=0.05), GRID, 1e-3),
    "student": (StudentT(0.7, 3.0), GRID, 1e-3),
    "poisson": (Poisson(), torch.arange(60.0).double(), 1),
    "poisson rate": (Poisson(log_input=False), torch.arange(60.0).double(), 1),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_normalised_and_its_curvature_is_its_fisher_information(case):
    likelihood, y, width = CASES[case]
    z = torch.full_like(y, 2.0).requires_grad_()
    log_p = likelihood.log_prob(z, y)
    (score,) = torch.autograd.grad(log_p.sum(), z)
    p = log_p.detach().exp() * width
    assert p.sum().item() == approx(1, rel=1e-5)
    root = likelihood.hessian_root(z[:1], y[:1])(torch.ones(1))
    assert root.item() ** 2 == approx((p @ score.square()).item(), rel=1e-3)
    assert (p @ likelihood.errors(z, y).detach()).item() == approx(0, abs=1e-3)
    if isinstance(likelihood, Huber):
        variance = likelihood.variance(torch.tensor(likelihood.scale)).item()
        assert variance == approx((p @ (y - 2).square()).item(), rel=1e-4)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda e: e.name)
@pytest.mark.parametrize("kind", [Laplace, Huber, StudentT])
def test_the_gradient_in_the_scale_is_the_finite_difference(kind, estimator, float64):
    model, batches = mlp(outputs=2), [(torch.randn(20, 4), torch.randn(20, 2))]
    reference = estimator if estimator.errs_high else Exact()

    def evidence(scale, estimator):
        likelihood = kind(Hyperparameter(scale, positive=True))
        return log_evidence(model, batches, likelihood=likelihood, estimator=estimator)

    above, below = (evidence(0.4 + step, reference).value for step in (1e-6, -1e-6))
    found = evidence(0.4, estimator).gradient["scale"].item()
    assert found == approx((above - below) / 2e-6, rel=1e-5 if estimator is reference else 0.02)


def test_heteroscedastic_is_a_normal_and_its_curvature_is_its_fisher_information():
    likelihood, z = Heteroscedastic(), torch.tensor([2.0, -0.6]).double().repeat(len(GRID), 1)
    log_p = likelihood.log_prob(z.requires_grad_(), GRID)
    torch.testing.assert_close(log_p, distributions.Normal(2, z[0, 1].exp().sqrt()).log_prob(GRID))
    (scores,) = torch.autograd.grad(log_p.sum(), z)
    root = likelihood.hessian_root(z[:2], GRID[:2])(torch.eye(2).double())
    fisher = scores.T @ (scores * log_p.exp()[:, None] * 1e-3)
    torch.testing.assert_close(root.T @ root, fisher, rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(likelihood.errors(z, GRID), torch.stack([GRID - 2, 0 * GRID], 1))


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda e: e.name)
def test_a_predicted_noise_is_recovered_with_every_estimator(estimator):
    estimator = Chebyshev(probes=2) if isinstance(estimator, Chebyshev) else estimator
    x = torch.randn(1000, 4)
    data = DataLoader(TensorDataset(x, x[:, 0] + (x[:, 1] / 2).exp() * torch.randn(1000)), 250)

    def loss(z, y):
        return F.gaussian_nll_loss(z[:, 0], y, z[:, 1].exp())

    module = Plain(nn.Linear(4, 2), loss, partial(torch.optim.Adam, lr=0.05))
    options = {"likelihood": "heteroscedastic", "estimator": estimator, "every_n_epochs": 5}
    callback = tuned(module, data, {"max_epochs": 20}, **options)
    assert callback.history[-1]["effective_parameters"] == approx(10, rel=0.1)
    found = callback.posterior(module, data).predict(torch.tensor([[1.0, -1, 0, 0], [1, 1, 0, 0]]))
    assert found.mean.tolist() == approx([1, 1], abs=0.15)
    assert found.stddev.tolist() == approx([0.61, 1.65], rel=0.15)


@pytest.mark.parametrize(("mean", "std"), [(1000, 1), (2, 1), (0, 1e3), (3e5, 1e5), (0, 1e-4)])
def test_raw_targets_tune_as_standardised_ones(mean, std):
    x = torch.randn(60, 40)
    y = x @ torch.randn(40, 1) / 9 + 0.7 * torch.randn(60, 1)

    def run(mean, std):
        module = Plain(nn.Linear(40, 1), F.mse_loss, partial(sgd, lr=0.05))
        nn.init.zeros_(module.net.weight)
        nn.init.constant_(module.net.bias, mean)
        data = DataLoader(TensorDataset(x, y * std + mean), 20)
        callback = tuned(module, data, {"max_epochs": 40}, likelihood=None)
        return callback.hyperparameters["noise"].item() / std, callback.weight_decay["weight_decay"]

    assert run(mean, std) == approx(run(0, 1), rel=0.15)


def fitted(y_of, loss, likelihood, units=1):
    x = torch.randn(1000, 4)
    data = DataLoader(TensorDataset(x, y_of(x[:, 0] / 2)[:, None]), 500)
    module = Plain(nn.Linear(4, 1), loss, partial(torch.optim.Adam, lr=0.05 * units))
    for parameter in module.parameters():
        parameter.data *= units
    callback = tuned(module, data, {"max_epochs": 40}, likelihood=likelihood)
    return callback, module, data


@pytest.mark.parametrize("units", [0.01, 1, 100])
def test_l1_recovers_its_scale_in_any_units_and_its_intervals_cover(units):
    def draw(mean):
        return units * distributions.Laplace(mean, 0.3).sample()

    callback, module, data = fitted(draw, F.l1_loss, "laplace", units)
    assert callback.hyperparameters["scale"].item() == approx(0.3 * units, rel=0.15)
    callback.posterior(module, data).save("posterior.pt")
    x = torch.randn(2000, 4)
    quantiles = Posterior.load("posterior.pt", module).predict(x).cdf(draw(x[:, :1] / 2))
    assert ((quantiles - 0.5).abs() < 0.45).float().mean().item() == approx(0.9, abs=0.04)


def test_student_t_recovers_its_scale_and_degrees_of_freedom():
    loss = StudentT()
    callback, module, data = fitted(
        lambda z: distributions.StudentT(2, z, 0.2).sample(), loss, None
    )
    assert (float(loss.scale), float(loss.df)) == approx((0.2, 2), rel=0.2)
    assert module.net.weight[0].tolist() == approx([0.5, 0, 0, 0], abs=0.05)
    found = callback.posterior(module, data).predict(torch.zeros(1, 4))
    assert (found.scale.item(), found.df.item()) == approx(
        (float(loss.scale), float(loss.df)), rel=0.01
    )


def test_counts_are_predicted_with_their_rate_and_more_than_its_spread_far_from_the_data():
    callback, module, data = fitted(lambda z: torch.poisson(z.exp()), F.poisson_nll_loss, "poisson")
    x = torch.tensor([[2.0, 0, 0, 0], [2.0, 15, 0, 0]])
    found = callback.posterior(module, data).predict(x)
    assert found.mean[0].item() == approx(torch.e, rel=0.15)
    near, far = (found.variance / found.mean).flatten().tolist()
    assert 1 < near < 1.05 < far


@pytest.mark.parametrize(
    ("loss", "likelihood"),
    [
        (nn.MSELoss(), "gaussian"),
        (nn.L1Loss(reduction="sum"), "laplace"),
        (nn.HuberLoss(), "huber"),
        (nn.SmoothL1Loss(beta=0.2), Huber(delta=0.2)),
        (nn.PoissonNLLLoss(), "poisson"),
        (nn.BCEWithLogitsLoss(), "bernoulli"),
        (
            nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), label_smoothing=0.1),
            Categorical(weight=[1.0, 2, 3], label_smoothing=0.1),
        ),
    ],
    ids=lambda x: type(x).__name__,
)
def test_a_torch_loss_names_its_likelihood(loss, likelihood):
    x, y = loader().dataset.tensors
    y = y if isinstance(loss, nn.CrossEntropyLoss) else F.one_hot(y).float()
    found, expected = (
        tuned(
            Plain(loss=loss, optimizer=partial(sgd, lr=0.01)),
            DataLoader(TensorDataset(x, y), 16),
            likelihood=given,
        ).history
        for given in (loss, likelihood)
    )
    assert found == expected
    assert len(found) == 3


def test_a_loss_with_no_likelihood_or_other_settings_is_refused():
    with pytest.raises(SetupError, match="KLDivLoss"):
        tuned(likelihood=nn.KLDivLoss())
    with pytest.raises(SetupError, match="not that of the declared likelihood, Huber"):
        fitted(lambda z: z + torch.randn_like(z), nn.HuberLoss(delta=0.1), Huber())
