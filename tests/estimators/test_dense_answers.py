"""Every estimator, on every kind of layer, against dense float64 answers."""

import pytest
import torch
from pytest import approx

from lightning_marglik import log_evidence
from lightning_marglik.estimators import KFAC, SLQ, Chebyshev, Diagonal, Exact
from lightning_marglik.priors import layer_of
from tests import dense
from tests.networks import NETWORKS, build

pytestmark = pytest.mark.usefixtures("float64")
every_network = pytest.mark.parametrize("name", NETWORKS)
CURVATURES = {"ggn": dense.ggn, "empirical_fisher": dense.empirical_fisher}


def estimate(model, x, y, estimator, size=4, **options):
    options = {"likelihood": "categorical", "prior_precision": 0.7, **options}
    return log_evidence(model, dense.in_batches(x, y, size), estimator=estimator, **options)


@every_network
@pytest.mark.parametrize("curvature", CURVATURES)
@pytest.mark.parametrize("examples", [5, 90], ids=["few examples", "many examples"])
def test_exact(name, curvature, examples):
    model, x, y = build(name, examples)
    log_det, effective = dense.log_det_and_effective(CURVATURES[curvature](model, x, y), 0.7)
    fit = -dense.summed_cross_entropy(model(x), y).item()

    evidence = estimate(model, x, y, Exact(curvature=curvature), size=4 if examples == 5 else 40)

    assert evidence.log_det == approx(log_det, rel=1e-9)
    assert evidence.effective_parameters == approx(effective, rel=1e-9)
    assert evidence.value == approx(fit - 0.35 * dense.squared_norm(model) - log_det / 2, rel=1e-9)
    assert evidence.stderr == 0


@every_network
@pytest.mark.parametrize("curvature", CURVATURES)
def test_diagonal(name, curvature):
    model, x, y = build(name)
    diagonal = CURVATURES[curvature](model, x, y).diag().diag()
    evidence = estimate(model, x, y, Diagonal(curvature=curvature))
    expected = dense.log_det_and_effective(diagonal, 0.7)
    assert (evidence.log_det, evidence.effective_parameters) == approx(expected, rel=1e-9)


@every_network
@pytest.mark.parametrize(("kind", "examples"), [(SLQ, 5), (SLQ, 90), (Chebyshev, 5)])
def test_matrix_free(name, kind, examples):
    model, x, y = build(name, examples)
    log_det, effective = dense.log_det_and_effective(dense.ggn(model, x, y), 5.0)
    evidence = estimate(model, x, y, kind(tolerance=0.07), size=90, prior_precision=5.0)
    assert evidence.converged
    assert evidence.log_det == approx(log_det, abs=4 * evidence.stderr)
    assert evidence.effective_parameters == approx(effective, rel=0.25)


@every_network
@pytest.mark.parametrize("kind", [Exact, Diagonal, KFAC])
@pytest.mark.parametrize("curvature", ["ggn", "fisher"])
def test_batch_size_does_not_matter(name, kind, curvature):
    model, x, y = build(name)
    if (name, kind) == ("routed", KFAC):
        x[:2, 0] = torch.tensor([1, -1])  # The first batch must show both experts.
    whole, *others = (estimate(model, x, y, kind(curvature=curvature), size) for size in (9, 4, 2))
    for other in others:
        assert other.value == approx(whole.value, rel=1e-9)
        assert other.effective_parameters == approx(whole.effective_parameters, rel=1e-9)


@pytest.mark.parametrize("name", ["mlp", "batch norm", "transformer", "lstm"])
@pytest.mark.parametrize("examples", [5, 90])
def test_effective_parameters_by_layer(name, examples):
    model, x, y = build(name, examples)
    layers = [layer_of(key) for key, p in model.named_parameters() for _ in range(p.numel())]
    precision = {layer: 0.5 + i for i, layer in enumerate(dict.fromkeys(layers))}
    diagonal = torch.tensor([precision[layer] for layer in layers])
    shares = 1 - diagonal * (dense.ggn(model, x, y) + diagonal.diag()).inverse().diag()

    evidence = estimate(model, x, y, Exact(), 40, prior_precision=precision)

    for layer in precision:
        expected = shares[[own == layer for own in layers]].sum().item()
        assert evidence.by_group[f"prior_precision/{layer}"] == approx(expected, abs=1e-9)


@pytest.mark.parametrize("bias", [True, False])
def test_exact_on_one_linear_layer(bias):
    model, x, y = torch.nn.Linear(4, 3, bias=bias), torch.randn(30, 4), torch.randint(3, (30,))
    expected = dense.log_det_and_effective(dense.ggn(model, x, y), [1.0] * 12 + [5.0] * 3 * bias)
    precision = {"weight": 1.0, "bias": 5.0}
    evidence = estimate(model, x, y, Exact(), prior_precision=precision)
    assert (evidence.log_det, evidence.effective_parameters) == approx(expected, rel=1e-9)


@pytest.mark.parametrize("kind", [Exact, Diagonal, KFAC])
def test_sampled_fisher_is_the_ggn_on_average(kind):
    model, x, y = build("mlp", 4000)
    sampled, exact = (estimate(model, x, y, kind(curvature=c), 4000) for c in ("fisher", "ggn"))
    assert sampled.log_det != exact.log_det
    assert sampled.log_det == approx(exact.log_det, rel=0.01)


@every_network
def test_diagonal_evidence_is_a_lower_bound(name):
    model, x, y = build(name)
    for precision in (0.01, 1, 100):
        low, exact = (
            estimate(model, x, y, e, prior_precision=precision) for e in (Diagonal(), Exact())
        )
        assert low.value <= exact.value
