import copy
import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn
from torch.distributions import MultivariateNormal

from lightning_marglik import Term, log_evidence
from lightning_marglik.errors import NonFiniteError, SetupError
from lightning_marglik.estimators import KFAC, SLQ, Diagonal, Exact
from lightning_marglik.likelihoods import Categorical, Gaussian
from tests import dense
from tests.networks import Net, build

pytestmark = pytest.mark.usefixtures("float64")


def exact(model, x, y, **options):
    options = {"likelihood": "categorical", "estimator": Exact(), **options}
    return log_evidence(model, dense.in_batches(x, y, 4), **options)


@pytest.mark.parametrize("estimator", [Exact(), KFAC()])
@pytest.mark.parametrize(("examples", "features"), [(30, 4), (5, 12)])
@pytest.mark.parametrize(("noise", "precision"), [(0.3, 2.0), (5.0, 0.01)])
def test_bayesian_linear_regression(estimator, examples, features, noise, precision):
    x, y = torch.randn(examples, features) + 1, torch.randn(examples)
    design = F.pad(x, (0, 1), value=1)
    covariance = design @ design.T / precision + noise**2 * torch.eye(examples)
    mode = design.T @ covariance.inverse() @ y / precision
    model = nn.Linear(features, 1)
    model.load_state_dict({"weight": mode[None, :-1], "bias": mode[-1:]})

    evidence = exact(
        model, x, y, likelihood=Gaussian(noise), prior_precision=precision, estimator=estimator
    )

    closed_form = MultivariateNormal(torch.zeros(examples), covariance).log_prob(y)
    assert evidence.value == approx(closed_form.item(), rel=1e-9)


@pytest.mark.parametrize(
    ("subset", "kept"),
    [("last_layer", "head"), ("head", "head"), (["*.norm?", "token"], "norm|token")],
)
def test_a_subset_equals_freezing_the_rest(subset, kept):
    model, x, y = build("transformer")
    model.declared_last = nn.Linear(2, 2)
    frozen = copy.deepcopy(model)
    for name, parameter in frozen.named_parameters():
        parameter.requires_grad_(any(part in name for part in kept.split("|")))
    assert exact(model, x, y, subset=subset).value == approx(exact(frozen, x, y).value)


def test_unused_weights_are_in_neither_the_prior_nor_the_log_determinant():
    model, x, y = build("routed")
    expected = exact(model, x, y)
    model.unused = nn.Linear(5, 5)
    evidence = exact(model, x, y)
    assert (evidence.value, evidence.n_weights) == (expected.value, expected.n_weights)


def test_temperature_two_halves_the_data():
    model, x, y = build("mlp")
    doubled = exact(model, torch.cat([x, x]), torch.cat([y, y]), temperature=2)
    assert doubled.value == approx(exact(model, x, y).value)


@pytest.mark.parametrize("estimator", [Exact(), Diagonal(), KFAC()])
def test_terms_split_from_one_forward_pass(estimator):
    """Each term sees only some rows of every layer."""
    model, x, y = build("batch norm", 8)
    whole = exact(model, x, y, estimator=estimator)
    model.marglik_step = lambda batch: [
        Term(output, target, Categorical(), n_data=4)
        for output, target in zip(model(batch[0]).chunk(2), batch[1].chunk(2), strict=True)
    ]
    assert exact(model, x, y, estimator=estimator).value == approx(whole.value)


def test_terms_are_weighted_as_in_training():
    model, x, y = build("mlp")
    model.marglik_step = lambda batch: [
        Term(model(batch[0]), batch[1], Categorical(), n_data=9),
        Term(model(-batch[0]), batch[1], Categorical(), n_data=50, weight=0.3),
    ]
    loss = F.cross_entropy(model(x), y) + 0.3 * F.cross_entropy(model(-x), y)
    curvature = 50 / 9 * (dense.ggn(model, x, y) + 0.3 * dense.ggn(model, -x, y))
    evidence = exact(model, x, y, estimator=Diagonal())
    assert evidence.n_data == 50
    assert evidence.log_likelihood == approx(-50 * loss.item())
    assert evidence.log_det == approx(curvature.diag().log1p().sum().item())


@pytest.mark.parametrize(("width", "scaling"), [(2, "curvature"), (400, "log_det")])
def test_a_sample_takes_the_closer_scaling(width, scaling):
    model, x, y = nn.Linear(width, 1), torch.randn(200, width), torch.randn(200, 1)
    options = {"likelihood": Gaussian(0.5), "prior_precision": 2.0}
    whole = exact(model, x, y, **options)
    part = exact(model, x[:40], y[:40], n_data=200, **options)
    assert (whole.scaling, part.scaling, part.n_examples) == (None, scaling, 40)
    assert part.log_det == approx(whole.log_det, rel=0.1)


@pytest.mark.parametrize("estimator", [Exact(), Diagonal(), KFAC(), SLQ(probes=2)])
@pytest.mark.parametrize("name", ["batch norm", "transformer", "lstm"])
def test_leaves_no_trace_and_works_in_inference_mode(name, estimator):
    model, x, y = build(name)
    expected = exact(model, x, y, estimator=estimator).value
    next(model.children()).eval()
    modes, weights = [m.training for m in model.modules()], list(model.parameters())
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    with torch.inference_mode():
        assert exact(model, x.clone(), y.clone(), estimator=estimator).value == expected

    assert [m.training for m in model.modules()] == modes
    assert all(a is b and a.grad is None for a, b in zip(model.parameters(), weights, strict=True))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.backends.mkldnn.enabled
    assert torch.backends.cudnn.enabled
    assert torch.backends.mha.get_fastpath_enabled()
    assert torch.backends.cuda.flash_sdp_enabled()


def test_batch_norm_without_running_statistics_mixes_examples_correctly():
    norm = nn.BatchNorm1d(4, track_running_stats=False)
    model = nn.Sequential(nn.Linear(2, 4), norm, nn.Tanh(), nn.Linear(4, 3))
    x, y = torch.randn(4, 2), torch.randint(3, (4,))
    assert exact(model, x, y).log_det == approx(
        dense.log_det_and_effective(dense.ggn(model, x, y), 1)[0]
    )


@pytest.mark.parametrize("estimator", [Diagonal(), KFAC()])
def test_a_batchs_graph_is_freed_without_the_garbage_collector(estimator):
    model, x, y = build("batch norm", 40)
    inputs, alive = [], []

    def note(_, args):
        alive.append(sum(reference() is not None for reference in inputs))
        inputs.append(weakref.ref(args[0]))

    model[-1].register_forward_pre_hook(note)
    gc.disable()
    try:
        exact(model, x, y, estimator=estimator)
    finally:
        gc.enable()
    assert max(alive) <= 1


def test_a_network_that_changes_its_input_in_place():
    model, x, y = (
        Net(lambda m, x: m.a(x.mul_(2)), a=nn.Linear(4, 3)),
        torch.randn(9, 4),
        torch.arange(9) % 3,
    )
    assert exact(model, x, y).value == approx(exact(model.a, 2 * x, y).value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"likelihood": None}, "Pass `likelihood=`"),
        ({"likelihood": "gamma"}, "must be one of"),
        ({"subset": "nothing"}, "matches none"),
        ({"prior_precision": 0.0}, "above 0"),
        ({"prior_precision": {"0": 1.0}}, "no value for the group '3'"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(SetupError, match=message):
        exact(*build("mlp"), **options)


def test_no_batches_and_nan_are_errors():
    model, x, y = build("mlp")
    with pytest.raises(SetupError, match="no batches"):
        log_evidence(model, [], likelihood="categorical")
    with pytest.raises(NonFiniteError):
        exact(model, x * torch.nan, y)


@pytest.mark.parametrize("curvature", ["ggn", "hessian"])
def test_whole_example_weights_are_repeated_examples(curvature, float64):
    model, x, y = nn.Linear(3, 4), torch.randn(8, 3), torch.randint(4, (8,))
    repeats = torch.tensor([2, 0, 1, 3, 0, 1, 1, 0])
    measure = partial(log_evidence, estimator=Exact(curvature=curvature))
    rows = x.repeat_interleave(repeats, 0), y.repeat_interleave(repeats)
    expected = measure(model, [rows], likelihood="categorical", n_data=5)
    model.marglik_step = lambda b: Term(model(b[0]), b[1], Categorical(), example_weight=b[2])
    found = measure(model, [(x, y, 7.0 * repeats)])  # Five examples have a weight.
    assert (found.value, found.log_det) == approx((expected.value, expected.log_det))
