"""A layer gives one number however it is written, and a matrix that falls back is named."""

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from lightning_marglik import log_evidence
from lightning_marglik.curvature import Sample
from lightning_marglik.curvature.autograd.operations import OPERATIONS
from lightning_marglik.estimators import KFAC, Diagonal, Exact
from lightning_marglik.laplace import Laplace
from lightning_marglik.objective import Objective
from lightning_marglik.ranks import Ranks
from lightning_marglik.snapshots import Snapshot
from tests import dense
from tests.modules import Plain, tuned
from tests.networks import Net, bare, build

LINEAR = {
    "einsum": lambda x, w, b: torch.einsum("...i,oi->...o", x, w) + b,
    "einsum, weight first": lambda x, w, b: b + torch.einsum("oi,...i->...o", w, x),
    "matmul": lambda x, w, b: x @ w.T + b,
    "transpose": lambda x, w, b: torch.matmul(x, w.transpose(0, 1)) + b.view(1, -1),
    "from the left": lambda x, w, b: (w @ x.mT + b[:, None]).mT,
    "columns": lambda x, w, b: (w @ x[..., None])[..., 0] + b,
    "tensordot": lambda x, w, b: torch.tensordot(x, w, ([-1], [1])) + b,
}


def evidence(model, x, y, estimator, batches=None, **options):
    batches = batches or dense.in_batches(x, y, 5)
    return log_evidence(model, batches, likelihood="categorical", estimator=estimator, **options)


def spelled(function, *after):
    torch.manual_seed(1)
    layer = Net(lambda m, x: function(x, m.w, m.b), w=bare(20, 15), b=bare(20))
    pooled = Net(lambda m, x: x.reshape(len(x), -1, 20).mean(1))
    return nn.Sequential(layer, *after, nn.Tanh(), pooled, nn.Linear(20, 3))


@pytest.mark.parametrize("shape", [(12, 15), (12, 4, 15)], ids=["rows", "sequences"])
@pytest.mark.parametrize("name", LINEAR)
def test_every_spelling_of_a_linear_layer_gives_its_numbers(name, shape, float64):
    x, y = 0.3 * torch.randn(shape), torch.randint(3, (12,))
    for estimator in KFAC(), Diagonal(), Exact():
        found, expected = (evidence(spelled(f), x, y, estimator) for f in (LINEAR[name], F.linear))
        assert found.log_det == approx(expected.log_det)
        assert found.fallbacks == {}


def test_a_transposed_weight_on_batches_of_one_position_and_of_several(float64):
    layer = Net(lambda m, x: (x @ m.w).tanh().sum(1), w=bare(15, 3))
    batches = [(torch.randn(3, length, 15), torch.randint(3, (3,))) for length in (1, 4)]
    expected, _ = dense.log_det_and_effective(sum(dense.ggn(layer, *batch) for batch in batches), 1)
    assert evidence(layer, None, None, Exact(), batches).log_det == approx(expected)


def test_a_vector_of_weights_is_a_layer_with_one_output(float64):
    x, y, linear = torch.randn(12, 300), torch.randint(2, (12,)), nn.Linear(300, 1)
    weights = {"w": nn.Parameter(linear.weight[0].detach()), "b": linear.bias}
    found, expected = (
        log_evidence(model, [(x, y)], likelihood="bernoulli", estimator=KFAC()).log_det
        for model in (Net(lambda m, x: x @ m.w + m.b, **weights), linear)
    )
    assert found == approx(expected)


def test_a_stack_of_matrices_is_a_grouped_convolution(float64):
    x, y = torch.randn(12, 2, 15), torch.randint(3, (12,))
    w, head = bare(2, 10, 15), nn.Linear(20, 3)
    found, expected = (
        evidence(Net(lambda m, x, f=f: m.head(f(x, m.w).flatten(1)), w=w, head=head), x, y, KFAC())
        for f in (
            lambda x, w: torch.einsum("bgi,goi->bgo", x, w),
            lambda x, w: F.conv1d(x.reshape(-1, 30, 1), w.view(20, 15, 1), groups=2),
        )
    )
    assert found.log_det == approx(expected.log_det)
    assert found.fallbacks == expected.fallbacks == {}


@pytest.mark.parametrize(
    "function",
    [lambda x, w, b: x @ w.T + b[:, None], lambda x, w, b: torch.add(b, x @ w.T, alpha=2)],
    ids=["for each position", "at another scale"],
)
def test_another_offset_is_not_taken_for_a_bias(function, float64):
    x, y, model = torch.randn(12, 20, 15), torch.randint(3, (12,)), spelled(function)
    whole, *parts = (
        evidence(model, x, y, KFAC(), subset=subset).log_det for subset in ("0", "0.w", "0.b")
    )
    assert whole == approx(sum(parts))


def test_a_matrix_that_is_copied_for_each_example_falls_back_by_name():
    model = spelled(lambda x, w, b: torch.bmm(x, w.T.expand(len(x), -1, -1)) + b)
    found = evidence(model, torch.randn(12, 4, 15), torch.randint(3, (12,)), KFAC())
    assert found.fallbacks == {"0.w": "diagonal"}


def test_a_long_vector_that_keeps_only_its_diagonal_is_named():
    model = Net(lambda m, x: (x * m.w).view(len(x), 3, -1).sum(2), w=bare(300))
    found = evidence(model, torch.randn(12, 300), torch.randint(3, (12,)), KFAC())
    assert found.fallbacks == {"w": "diagonal of a vector"}


def test_matrices_without_their_factors_are_named_in_the_result_and_the_report():
    model, x, y = build("tied")
    assert evidence(model, x, y, KFAC()).fallbacks == {"embed.weight": "full block"}
    model, x, y = build("mlp")
    assert evidence(model, x, y, KFAC(max_factor=3)).fallbacks.keys() == {"0.weight", "3.weight"}
    module = Plain(nn.Sequential(weight_norm(nn.Linear(4, 80)), nn.Tanh(), nn.Linear(80, 3)))
    callback = tuned(module, estimator=KFAC())
    name = "net.0.parametrizations.weight.original1"
    assert callback.history[-1]["fallbacks"][name] == "diagonal"
    assert name in str(callback.report())


@pytest.mark.parametrize("scale", [1e2, 1e3, 1e4, 1e5])
def test_large_duplicated_features_do_not_drown_the_others_in_float32(scale):
    large = scale * torch.randn(200, 2)
    x, y = torch.cat([large, large, torch.randn(200, 4)], 1), torch.randint(3, (200,))
    model = nn.Linear(8, 3)
    model.weight.data[:, :4] /= scale
    found = evidence(model, x, y, KFAC()).log_det
    assert found == approx(evidence(model.double(), x.double(), y, KFAC()).log_det, rel=0.01)


def standardised(_, x):
    return (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()


@pytest.mark.parametrize("function", [F.linear, LINEAR["einsum"]], ids=["linear", "einsum"])
@pytest.mark.parametrize(
    ("after", "is_free"),
    [
        (nn.LayerNorm(20), True),
        (nn.RMSNorm(20), True),
        (nn.Sequential(nn.ReLU(), nn.BatchNorm1d(20)), True),
        (Net(lambda _, x: F.normalize(x, dim=-1)), True),
        (Net(standardised), True),
        (nn.Sequential(nn.GELU(), nn.RMSNorm(20)), False),
        (Net(lambda _, x: x + F.rms_norm(x, (20,))), False),
        (Net(lambda _, x: F.layer_norm(x + 1, (20,)) * x.square().mean(-1, True)), False),
        (Net(lambda _, x: x / x.square().mean(-1, True)), False),
    ],
)
def test_a_layer_is_scale_free_if_scaling_it_changes_no_output(function, after, is_free):
    model, x, y = spelled(function, after), torch.randn(12, 15), torch.randint(3, (12,))
    objective, sample = (
        Objective(model, "categorical"),
        Sample([Snapshot.of((x, y))], Ranks(x.device)),
    )
    found = Laplace(objective, "all", (), sample).scale_free_layers(sample)
    before = model(x)
    for parameter in model[0].parameters():
        parameter.data *= 3
    assert torch.allclose(model(x), before, atol=1e-3) == is_free
    assert found == [["0.w", "0.b"]] * is_free


def test_every_operation_in_the_table_is_one_of_torchs():
    assert OPERATIONS.keys() <= set(dir(torch._C._functions))
