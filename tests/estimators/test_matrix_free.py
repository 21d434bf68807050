"""The quadrature, the noise and the cost of SLQ and Chebyshev, on spectra that we choose."""

import pytest
import torch
from pytest import approx
from torch import nn
from torch.autograd.function import once_differentiable

from lightning_marglik import log_evidence
from lightning_marglik.errors import SetupError, TooLargeError
from lightning_marglik.estimators import SLQ, Chebyshev, Exact
from lightning_marglik.estimators.lanczos import Krylov
from lightning_marglik.likelihoods import Gaussian
from tests import dense
from tests.modules import Plain, precision, tuned
from tests.networks import Net, build

SPECTRA = {
    "zero": torch.zeros(60),
    "rank one": torch.eye(60)[0] * 50,
    "identity": torch.ones(60),
    "repeated": torch.tensor([0.0, 3.0, 200.0]).repeat(20),
    "badly scaled": torch.logspace(-8, 7, 60),
    "tiny": torch.logspace(-8, -3, 60),
}


def with_spectrum(values, estimator, space="weights", seed=0):
    """A linear model whose curvature has these eigenvalues."""
    generator = torch.Generator().manual_seed(1)
    left, right = (torch.linalg.qr(torch.randn(n, 60, generator=generator))[0] for n in (80, 60))
    x = left * values.sqrt() @ right.T
    x = x if space == "weights" else x.T
    model = nn.Linear(x.shape[1], 1, bias=False)
    batches = [(x, torch.zeros(len(x)))]
    return log_evidence(model, batches, likelihood=Gaussian(1.0), estimator=estimator, seed=seed)


@pytest.mark.parametrize("space", ["weights", "examples"])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (kind, name)
        for kind in (SLQ, Chebyshev)
        for name in SPECTRA
        if (kind, name) != (Chebyshev, "badly scaled")
    ],
)
def test_awkward_spectra_in_float32(kind, name, space):
    values = SPECTRA[name]
    evidence = with_spectrum(values, kind(tolerance=0.07), space)
    assert evidence.log_det == approx(values.log1p().sum().item(), abs=4 * evidence.stderr + 1e-4)
    assert evidence.effective_parameters == approx(
        (values / (1 + values)).sum().item(), rel=0.2, abs=1e-6
    )
    assert evidence.converged


@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("probes", [1, 5])
def test_gauss_and_radau_bracket_the_value_and_meet(name, probes, float64):
    values, block = SPECTRA[name].double(), torch.randn(probes, 60)
    truth = block.square() @ values.log1p()
    krylov = Krylov(lambda vectors: vectors * values, block)
    while not krylov.is_exhausted and krylov.steps < 70:
        krylov.step()
        gauss = krylov.gauss()
        upper, lower = (w.square().T @ x.log1p() for x, _, w in (gauss, krylov.radau(*gauss[:2])))
        slack = 1e-5 * (1 + truth)
        assert (lower <= truth + slack).all()
        assert (truth <= upper + slack).all()
    assert krylov.is_exhausted
    assert upper.tolist() == approx(truth.tolist(), abs=1e-5)


@pytest.mark.parametrize("distribution", ["rademacher", "gaussian"])
def test_the_interval_covers_the_truth(distribution):
    values, estimator = torch.logspace(-2, 2, 60), SLQ(tolerance=0.05, distribution=distribution)
    runs = [with_spectrum(values, estimator, seed=seed) for seed in range(100)]
    errors = torch.tensor([(run.log_det - values.log1p().sum()) / run.stderr for run in runs])
    assert (errors.abs() < 1.96).sum() >= 90
    assert errors.std() > 0.6  # Nor is it needlessly wide.


@pytest.mark.parametrize("estimator", [SLQ(steps=2, probes=3), Chebyshev(degree=2, probes=3)])
def test_too_few_steps_say_so(estimator):
    evidence = with_spectrum(torch.logspace(-2, 5, 60), estimator)
    assert not evidence.converged
    assert evidence.products == 6 + 16 * isinstance(estimator, Chebyshev)


def test_rebuilding_the_graphs_gives_the_same(float64):
    model, x, y = build("transformer")
    options = {"likelihood": "categorical", "batches": dense.in_batches(x, y, 4)}
    kept, rebuilt = (
        log_evidence(model, estimator=SLQ(steps=5, probes=2, max_memory=memory), **options)
        for memory in (2**30, 10_000)
    )
    assert kept.value == approx(rebuilt.value)
    with pytest.raises(TooLargeError, match="KFAC"):
        log_evidence(model, estimator=SLQ(max_memory=100), **options)


def test_dead_units_leave_the_gradient_right(float64):
    model = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))
    nn.init.constant_(model[0].bias, -50)
    options = {"likelihood": "categorical", "prior": "layerwise", "batches": [build("mlp")[1:]]}
    slq, exact = (log_evidence(model, estimator=e, **options) for e in (SLQ(), Exact()))
    assert slq.by_group == approx(exact.by_group, rel=0.05, abs=1e-9)


def test_an_incomplete_second_derivative_is_refused():
    class Once(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        @once_differentiable
        def backward(ctx, slope):
            return 2 * slope

    model = Net(lambda m, x: m.b(Once.apply(m.a(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 3))
    with pytest.raises(SetupError, match=r"second derivative.*KFAC"):
        log_evidence(model, [build("mlp")[1:]], likelihood="categorical", estimator=SLQ())


@pytest.mark.parametrize("kind", [SLQ, Chebyshev])
def test_tuning_ends_near_exact(kind):
    runs = [
        tuned(Plain(), trainer={"max_epochs": 6}, estimator=e)
        for e in (kind(probes=8, tolerance=0.05), Exact())
    ]
    assert precision(runs[0]) == approx(precision(runs[1]), rel=0.2)


def test_the_hessian_reports_negative_eigenvalues(float64):
    model, x, y = build("mlp")
    names, weights = zip(*model.named_parameters(), strict=True)

    def loss(flat):
        parts = flat.split([w.numel() for w in weights])
        values = {n: part.view_as(w) for n, part, w in zip(names, parts, weights, strict=True)}
        return dense.summed_cross_entropy(torch.func.functional_call(model, values, x), y)

    values = torch.linalg.eigvalsh(
        torch.autograd.functional.hessian(loss, nn.utils.parameters_to_vector(weights))
    )
    for prior in (0.1, 100.0):
        evidence = log_evidence(
            model,
            dense.in_batches(x, y, 4),
            likelihood="categorical",
            prior_precision=prior,
            estimator=Exact(curvature="hessian"),
        )
        assert evidence.negative_eigenvalues == (values < -1e-10).sum() > 0
        assert evidence.log_det == approx((1 + values / prior).abs().log().sum().item())
        assert evidence.converged == (prior == 100)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("examples", [3, 30], ids=["in example space", "in weight space"])
def test_a_last_layers_products_from_its_features_are_autograds(
    bias, examples, float64, monkeypatch
):
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3, bias))
    batches = dense.in_batches(torch.randn(examples, 4), torch.randint(3, (examples,)), 7)
    options = {
        "likelihood": "categorical",
        "subset": "last_layer",
        "estimator": SLQ(probes=2, steps=3),
    }
    with monkeypatch.context() as patch:
        patch.delattr("lightning_marglik.curvature.Root.push")
        quick = log_evidence(model, batches, **options)
    monkeypatch.setattr("lightning_marglik.curvature.products._MOST_OUTPUTS", 0)
    slow = log_evidence(model, batches, **options)
    assert (quick.log_det, quick.by_group) == (approx(slow.log_det), approx(slow.by_group))
