"""How often the model runs, what stays in memory meanwhile, and the quick forward derivatives."""

import weakref

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_marglik import log_evidence
from lightning_marglik.curvature import Curvature, Sample, passes
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.errors import NonFiniteError
from lightning_marglik.estimators import KFAC, SLQ, Diagonal, Exact
from lightning_marglik.estimators.factors import packed_gram, unpacked
from lightning_marglik.likelihoods import Categorical, GeneralizedCrossEntropy
from lightning_marglik.objective import Objective
from lightning_marglik.ranks import Ranks
from lightning_marglik.snapshots import Snapshot
from tests import dense
from tests.networks import NETWORKS, Net, bare, build, headed

BATCHES = 6


def runs(estimator, **options):
    """The evidence, and how many batches the first layer saw."""
    torch.manual_seed(0)
    model, x, y = build("mlp", 4 * BATCHES)
    calls = []
    model[0].register_forward_hook(lambda *_: calls.append(None))
    options = {"likelihood": "categorical", "estimator": estimator, **options}
    return log_evidence(model, dense.in_batches(x, y, 4), **options), len(calls)


@pytest.mark.parametrize("estimator", [KFAC(), Diagonal()], ids=lambda e: e.name)
def test_an_additive_estimate_runs_each_batch_once(estimator):
    weighted = Categorical(weight=[1.0, 2.0, 5.0])  # Its scale is known only after the last batch.
    assert runs(estimator, likelihood=weighted, n_data=1000)[1] == BATCHES


def test_a_last_layers_features_are_kept_while_they_fit(monkeypatch):
    options = {"subset": "3", "likelihood": GeneralizedCrossEntropy()}
    kept, calls = runs(Exact(), **options)
    assert calls == BATCHES
    monkeypatch.setattr(passes, "_FEATURE_BYTES", 400)
    some, more_calls = runs(Exact(), **options)
    assert more_calls > BATCHES
    assert some.value == approx(kept.value)
    torch.testing.assert_close(some.gradient, kept.gradient)


@pytest.mark.parametrize("estimator", [KFAC(), Diagonal(), Exact()], ids=lambda e: e.name)
def test_one_batchs_graph_is_alive_at_a_time(estimator):
    model, x, y = build("mlp", 4 * BATCHES)
    outputs, alive = [], []
    model.register_forward_pre_hook(lambda *_: alive.append(sum(o() is not None for o in outputs)))
    model.register_forward_hook(lambda _, __, output: outputs.append(weakref.ref(output)))
    log_evidence(model, dense.in_batches(x, y, 4), likelihood="categorical", estimator=estimator)
    assert len(alive) >= BATCHES
    assert max(alive) == 0


@pytest.mark.parametrize("kind", [KFAC, Diagonal])
def test_a_sample_with_no_fit_is_reported_as_such(kind):
    model, x, y = build("mlp")
    options = {"likelihood": "categorical", "estimator": kind()}
    x[-1] = torch.nan  # In a batch of a shape of its own.
    with pytest.raises(NonFiniteError, match="log likelihood"):
        log_evidence(model, dense.in_batches(x, y, 7), **options)
    with pytest.raises(NonFiniteError, match="no observation"):
        log_evidence(model, [(x[:0], y[:0])], **options)


def test_a_subclass_sees_the_curvature_at_its_own_scale(float64):
    class Damped(Diagonal):
        def log_det(self, statistics, precision):
            return super().log_det({name: d + 1 for name, d in statistics.items()}, precision)

    model, x, y = build("mlp")
    found = log_evidence(model, [(x, y)], likelihood="categorical", estimator=Damped(), n_data=90)
    assert found.log_det == approx((10 * dense.ggn(model, x, y).diag() + 1).log1p().sum().item())


def test_a_checkpointed_block_is_not_rerun_for_each_of_its_layers():
    def calls(depth):
        block, seen = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth))), []
        block.register_forward_pre_hook(lambda *_: seen.append(None))
        model = Net(lambda m, x: checkpoint(m.block, x, use_reentrant=False)[:, :3], block=block)
        log_evidence(model, [build("mlp")[1:]], likelihood="categorical", estimator=KFAC())
        return len(seen)

    assert calls(6) == calls(2)


def test_kept_graphs_allow_a_layer_that_changes_its_weight_in_place(float64):
    def clamped(m, x):
        with torch.no_grad():
            m.gain.clamp_(-5, 5)
        return (x[:, :3] * m.gain).sin() * m.gain

    model, (_, x, y) = Net(clamped, gain=bare(3)), build("mlp")
    found = log_evidence(model, dense.in_batches(x, y, 3), likelihood="categorical")
    assert found.log_det == approx(dense.log_det_and_effective(dense.ggn(model, x, y), 1.0)[0])


@pytest.mark.parametrize("estimator", [KFAC(), SLQ(probes=4, steps=10)], ids=lambda e: e.name)
def test_autocast_inside_forward_changes_little(estimator):
    def value(half):
        def forward(m, x):
            with torch.autocast("cpu", enabled=half):
                return m.net(x)

        options = {"likelihood": "categorical", "estimator": estimator}
        return log_evidence(Net(forward, net=net), [(x, y)], **options).log_det

    net, x, y = build("layer norm")
    assert value(True) == approx(value(False), rel=0.03)


def linearized(model, x, y, names, work):
    objective, ranks = Objective(model, "categorical"), Ranks(x.device)
    with guarded(objective, names, ranks) as weights:
        return work(
            *Curvature(objective, weights, Sample([Snapshot.of((x, y))], ranks)).batches("jacobian")
        )


def assert_push_is_the_jacobian(model, x, y, part):
    trainable = [name for name, p in model.named_parameters() if p.requires_grad]
    for name in set(trainable) - set(trainable[part]):
        model.get_parameter(name).requires_grad_(False)
    direction = [torch.randn_like(model.get_parameter(name)) for name in trainable[part]]
    expected = dense.jacobian(model, x) @ nn.utils.parameters_to_vector(direction)
    pushed = linearized(model, x, y, trainable[part], lambda batch: batch.push(direction))
    torch.testing.assert_close(pushed.flatten(), expected)


PARTS = {"all": slice(None), "first": slice(1), "odd": slice(1, None, 2), "even": slice(0, None, 2)}


@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
@pytest.mark.parametrize("name", NETWORKS)
def test_push_is_the_jacobian_whichever_weights_are_frozen(name, part, float64):
    assert_push_is_the_jacobian(*build(name), part)


@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_push_through_stacked_layers_with_quick_rules(part, float64):
    model = headed(
        nn.Conv1d(1, 2, 2),
        nn.BatchNorm1d(2, affine=False),
        nn.ConvTranspose1d(2, 4, 2, stride=2, groups=2),
        nn.BatchNorm1d(4, track_running_stats=False),
        nn.LayerNorm(6, elementwise_affine=False),
        nn.Conv1d(4, 2, 2, dilation=2, bias=False),
        nn.BatchNorm1d(2),
        nn.LayerNorm((2, 4), bias=False),
    )
    x, y = torch.randn(5, 1, 4), torch.randint(3, (5,))
    model(x)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    assert_push_is_the_jacobian(model, x, y, part)


def test_a_column_gives_the_gradient_at_a_site_that_it_did_not_keep():
    def deltas(batch):
        column = next(batch.columns())
        return [column.delta(sites[0]).flatten() for sites in batch.sites.values()]

    at_weight, at_bias = linearized(*build("mlp"), ["0.weight", "0.bias"], deltas)
    torch.testing.assert_close(at_bias, at_weight)


@pytest.mark.parametrize("side", [1, 127, 128, 129, 200, 1100])
def test_a_packed_factor_unpacks_to_the_gram_matrix(side, float64):
    rows = torch.randn(2, 5, side)
    torch.testing.assert_close(unpacked(packed_gram(rows), side), rows.mT @ rows)
