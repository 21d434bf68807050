"""The table of rules against other devices' autograd nodes, and the checks that it is right."""

import pytest
import torch
from pytest import approx
from torch import nn
from torch._subclasses import FakeTensorMode

from lightning_marglik import log_evidence
from lightning_marglik.curvature.autograd import rules
from lightning_marglik.curvature.autograd.graph import Graph
from lightning_marglik.curvature.autograd.operations import OPERATIONS, Operation, operation
from lightning_marglik.curvature.guard import guarded, without_tf32
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, SLQ, Diagonal, Exact, checks
from lightning_marglik.objective import Objective
from lightning_marglik.ranks import Ranks
from tests.networks import NETWORKS, build

CANNOT_BE_FAKED = ("routed", "gru")  # One needs values, and the other's cell has no fake kernel.


def with_rules(model, x):
    """The weights all of whose uses lead to an operation with a rule."""

    def has_rule(consumers):
        return all(
            slot in operation(node).rules
            or (operation(node).prepares and has_rule(graph.consumers[node]))
            for node, slot, _ in consumers
        )

    with guarded(
        Objective(model, None),
        names := list(dict(model.named_parameters())),
        Ranks(torch.device("cpu")),
    ) as weights:
        with torch.enable_grad():
            graph = Graph([model(x)])
        return {name for name in names if has_rule(graph.uses(weights[name]))}


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build, though no GPU")
@pytest.mark.parametrize("name", [name for name in NETWORKS if name not in CANNOT_BE_FAKED])
def test_cudas_own_nodes_have_the_rules_that_the_cpus_have(name, monkeypatch):
    model, x, _ = build(name)
    expected = with_rules(model, x)
    monkeypatch.setattr("lightning_marglik.curvature.guard.random_states", lambda _: [])
    monkeypatch.setattr("lightning_marglik.curvature.guard.set_random_states", lambda *_: None)
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = {}
        for module in model.modules():
            for key, t in [
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            ]:
                fake = torch.empty(t.shape, dtype=t.dtype, device="cuda")
                setattr(
                    module,
                    key,
                    fakes.setdefault(
                        t, nn.Parameter(fake) if isinstance(t, nn.Parameter) else fake
                    ),
                )
        assert with_rules(model, torch.empty(x.shape, dtype=x.dtype, device="cuda")) >= expected


@pytest.mark.parametrize(
    ("node", "saved"),
    [
        ("LinearBackward0", ["input"]),
        ("MiopenBatchNormBackward0", ["input", "weight", "running_mean", "training", "epsilon"]),
        ("CudnnBatchNormBackward0", ["input", "weight", "running_mean", "training", "epsilon"]),
        ("ThnnFusedLstmCellBackward0", []),
        ("ThnnFusedGruCellBackward0", []),
        ("MaxPool2DBackward0", []),
    ],
)
def test_other_back_ends_nodes_exist_and_save_what_their_rules_read(node, saved):
    assert node in OPERATIONS
    assert {f"_saved_{name}" for name in saved} <= set(dir(getattr(torch._C._functions, node)))


def guard_of(model):
    return guarded(Objective(model, None), [], Ranks(torch.device("cpu")))


def test_an_lstm_runs_without_cudnn():
    with guard_of(nn.LSTM(2, 2)):
        assert not torch.backends.cudnn.enabled
    assert torch.backends.cudnn.enabled


def test_a_kernel_with_no_deterministic_form_may_run_in_an_update(request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    with guard_of(nn.Linear(2, 2)), pytest.warns(UserWarning, match="deterministic"):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
    with pytest.raises(RuntimeError, match="deterministic"):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))


def test_the_precision_of_products_still_follows_torchs_own_switch(monkeypatch):
    torch.backends.cuda.matmul.fp32_precision = "none"  # As in a new process.
    with without_tf32():
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.fixture
def _unchecked(monkeypatch):
    monkeypatch.setattr(checks, "_RIGHT", set())
    checks._has_factors.cache_clear()
    yield
    checks._has_factors.cache_clear()


def evidence(name, estimator):
    torch.manual_seed(0)
    model, x, y = build(name)
    return log_evidence(model, [(x, y)], likelihood="categorical", estimator=estimator).value


@pytest.mark.usefixtures("_unchecked")
@pytest.mark.parametrize("estimator", [Exact(), Diagonal(), KFAC()], ids=lambda e: e.name)
def test_a_kernel_that_its_rule_misreads_is_an_error(estimator, monkeypatch):
    monkeypatch.setattr(rules, "_standardized", lambda rows, _: rows)
    model, x, y = build("layer norm")
    nn.init.zeros_(model[-1].weight)  # No gradient reaches the kernel, so this must not clear it.
    log_evidence(model, [(x, y)], likelihood="categorical", estimator=estimator)
    with pytest.raises(SetupError, match=r"NativeLayerNorm.* disagrees with autograd.*SLQ"):
        evidence("layer norm", estimator)


@pytest.mark.usefixtures("_unchecked")
def test_an_unknown_kernel_takes_a_slower_route_or_is_an_error(monkeypatch):
    estimators = Exact(), Diagonal(), SLQ(probes=2)
    expected = [evidence("conv2d", each) for each in estimators]
    monkeypatch.setitem(OPERATIONS, "ConvolutionBackward0", Operation())
    assert [evidence("conv2d", each) for each in estimators] == approx(expected, rel=1e-4)
    with pytest.raises(SetupError, match=r"Conv2d with a kernel that K-FAC cannot factor"):
        evidence("conv2d", KFAC())
