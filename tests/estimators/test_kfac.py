import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn

from lightning_marglik import log_evidence
from lightning_marglik.errors import TooLargeError
from lightning_marglik.estimators import KFAC, Diagonal, Exact
from lightning_marglik.likelihoods import Gaussian
from tests import dense
from tests.networks import Net, build

pytestmark = pytest.mark.usefixtures("float64")


def log_det(model, x, y, estimator=None, likelihood="categorical", **options):
    estimator = estimator or KFAC()
    batches = dense.in_batches(x, y, 4)
    return log_evidence(
        model, batches, likelihood=likelihood, estimator=estimator, **options
    ).log_det


def kronecker_log_det(model, layer, x, y):
    """K-FAC from its definition, for a convolution or a Linear, through hooks and Jacobians."""
    calls = []
    with layer.register_forward_hook(lambda _, args, out: calls.append((args[0].detach(), out))):
        output = model.eval()(x)
    hessian = torch.autograd.functional.hessian(
        lambda z: dense.summed_cross_entropy(z.view_as(output), y), output.detach().flatten()
    )
    groups, total = getattr(layer, "groups", 1), 0
    for group in range(groups):
        patches, deltas = [], []
        for inputs, out in calls:
            j = torch.stack(
                [torch.autograd.grad(z, out, retain_graph=True)[0] for z in output.flatten()]
            )
            if not isinstance(layer, nn.Linear):
                j = j.movedim(2, -1)
                # A convolution with one-hot kernels copies out the patches.
                one_hot = torch.eye(layer.weight[0].numel()).view(-1, *layer.weight.shape[1:])
                convolve = getattr(F, f"conv{inputs.ndim - 2}d")
                own = inputs.chunk(groups, 1)[group]
                inputs = convolve(own, one_hot, None, layer.stride, layer.padding, layer.dilation)
                inputs = inputs.movedim(1, -1)
            patches.append(inputs.flatten(0, -2))
            deltas.append(j.chunk(groups, -1)[group].flatten(1, -2))
        a, delta = torch.cat(patches), torch.cat(deltas, 1)
        a = a if layer.bias is None else F.pad(a, (0, 1), value=1)
        b = torch.einsum("kto,kl,ltp->op", delta, hessian, delta)
        total += dense.log_det_and_effective(torch.kron(a.T @ a / len(a), b.contiguous()), 1)[0]
    return total


@pytest.mark.parametrize(
    "name",
    ["mlp", "linear on a sequence", "conv1d", "conv2d", "conv3d", "grouped conv", "called twice"],
)
def test_matches_its_definition(name):
    model, x, y = build(name)
    layers = [module for module in model.modules() if hasattr(module, "weight")]
    expected = sum(kronecker_log_det(model, layer, x, y) for layer in layers)
    assert log_det(model, x, y) == approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("name", "parameter"),
    [
        ("batch norm", "1.weight"),
        ("batch norm", "1.bias"),
        ("layer norm", "1.weight"),
        ("group norm", "1.weight"),
        ("cross attention", "0.a.in_proj_weight"),
        ("transformer", "position.weight"),
        ("transformer", "token"),
        ("tied", "embed.weight"),
        ("weight norm", "0.parametrizations.weight.original1"),
        ("bare parameters", "divisor"),
    ],
)
def test_a_small_tensor_without_factors_gets_its_exact_block(name, parameter):
    model, x, y = build(name)
    model.requires_grad_(False).get_parameter(parameter).requires_grad_()
    expected = dense.log_det_and_effective(dense.ggn(model, x, y), 1)[0]
    assert log_det(model, x, y) == approx(expected, rel=1e-9)


def test_a_large_tensor_without_factors_gets_its_exact_diagonal():
    model = nn.Sequential(nn.LayerNorm(300), nn.Linear(300, 3).requires_grad_(False))
    x, y = torch.randn(9, 300), torch.randint(3, (9,))
    expected = dense.log_det_and_effective(dense.ggn(model, x, y).diag().diag(), 1)[0]
    assert log_det(model, x, y) == approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (lambda: nn.Linear(4, 2), lambda: torch.randn(9, 4) + 1),
        (lambda: nn.Linear(4, 2), lambda: torch.randn(9, 3, 4) + 1),
        (lambda: nn.Conv2d(2, 4, 2, groups=2), lambda: torch.randn(9, 2, 3, 3)),
        (lambda: nn.ConvTranspose1d(2, 3, 2, 2, bias=False), lambda: torch.randn(9, 2, 3)),
        (lambda: nn.Embedding(5, 2), lambda: torch.randint(5, (9, 3))),
        (lambda: nn.Embedding(5, 2, padding_idx=1), lambda: torch.randint(5, (9, 3))),
    ],
)
def test_is_exact_for_one_layer_with_gaussian_noise(layer, x):
    model, x = layer(), x()
    y = torch.randn_like(model(x))
    options = {"likelihood": Gaussian(0.3)}
    if getattr(model, "bias", None) is not None:
        options |= {"prior": {"b": "bias"}, "prior_precision": {"b": 9.0, "other": 0.5}}
    assert log_det(model, x, y, **options) == approx(log_det(model, x, y, Exact(), **options))


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_recurrent_layer_equals_its_cell_unrolled(kind):
    rnn, cell = kind(2, 3, batch_first=True), getattr(nn, f"{kind.__name__}Cell")(2, 3)
    cell.load_state_dict({key[:-3]: value for key, value in rnn.state_dict().items()})

    def unrolled(m, x):
        state = None
        for step in x.unbind(1):
            state = m.cell(step, state)
        return state[0] if kind is nn.LSTM else state

    x, y = torch.randn(9, 4, 2), torch.randint(3, (9,))
    fused = Net(lambda m, x: m.rnn(x)[0][:, -1], rnn=rnn)
    assert log_det(fused, x, y) == approx(log_det(Net(unrolled, cell=cell), x, y))


def test_attention_equals_linear_layers_written_out():
    attention = nn.MultiheadAttention(4, 1, batch_first=True)
    project = nn.Linear(4, 12)
    project.weight, project.bias = attention.in_proj_weight, attention.in_proj_bias

    def by_hand(m, x):
        query, key, value = m.project(x).chunk(3, -1)
        return m.out((query @ key.mT / 2).softmax(-1) @ value).mean(1)

    x, y = torch.randn(9, 4, 4), torch.randint(4, (9,))  # As many positions as examples.
    built_in = Net(lambda m, x: m.a(x, x, x)[0].mean(1), a=attention)
    written_out = Net(by_hand, project=project, out=attention.out_proj)
    assert log_det(built_in, x, y) == approx(log_det(written_out, x, y))


def test_long_factors_keep_their_diagonal():
    model, x, y = nn.Linear(4, 2), torch.randn(9, 4), torch.randn(9, 2)
    cut = log_det(model, x, y, KFAC(max_factor=1), Gaussian(0.3))
    assert cut == approx(log_det(model, x, y, Diagonal(), Gaussian(0.3)))


@pytest.mark.parametrize("kind", [KFAC, Exact])
def test_refuses_past_its_memory(kind):
    with pytest.raises(TooLargeError, match=r"`max_memory`.*Use .*\(\)"):
        log_det(*build("mlp"), kind(max_memory=100))


@pytest.mark.parametrize("bias", [False, True])
def test_a_wide_layer_with_few_rows_has_the_same_value_from_their_gram_matrix(
    bias, float64, monkeypatch
):
    model = nn.Sequential(nn.Conv1d(400, 6, 2, groups=2, bias=bias), nn.Flatten(), nn.Linear(12, 3))
    batches = dense.in_batches(torch.randn(20, 400, 3), torch.randint(3, (20,)), 8)
    options = {"prior": "tensorwise", "likelihood": "categorical", "estimator": KFAC()}
    options["prior_precision"] = {n: 1.0 + i for i, (n, _) in enumerate(model.named_parameters())}
    sides, solve = [], torch.linalg.eigvalsh
    monkeypatch.setattr(torch.linalg, "eigvalsh", lambda x: sides.append(x.shape[-1]) or solve(x))
    few = log_evidence(model, batches, **options)
    assert max(sides) == 40
    monkeypatch.setattr("lightning_marglik.estimators.blocks._WIDE", 999)
    wide = log_evidence(model, batches, **options)
    assert (few.log_det, few.by_group) == (approx(wide.log_det), approx(wide.by_group))
