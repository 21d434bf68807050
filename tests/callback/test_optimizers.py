"""Each optimizer stays what it was, and decays only what it was asked to."""

import copy
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from pytest import approx
from timm.optim import AdaBelief, Lamb, Lars, Lion, Lookahead
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik.tuning.optimizers import log_divisors
from tests.callback.test_penalty import HELD, Penalised, assert_same
from tests.modules import Plain, fit, loader, mlp, sgd, tuned, tuner, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*may not affect this run")
LONG = {"max_epochs": 15}
DECOUPLED = {
    "adamw": partial(torch.optim.AdamW, lr=0.03, weight_decay=1e-3),
    "lion": partial(Lion, lr=0.02, weight_decay=1e-3),
}
if hasattr(torch.optim, "Muon"):  # From torch 2.9.
    DECOUPLED["muon"] = partial(torch.optim.Muon, lr=0.1, weight_decay=1e-3)


def matrices():
    net = mlp()
    net[0].bias = net[2].bias = None
    return net


def most_added(callback, key="weight_decay"):
    return max((record["weight_decay"].get(key, 0) for record in callback.history), default=0)


@pytest.mark.parametrize("name", DECOUPLED)
def test_a_decoupled_decay_stays_decoupled_and_is_told_in_its_own_units(name):
    class Twin(L.Callback):
        """Takes each step with a copy of the optimizer, whose own decay is the one in force."""

        def on_after_backward(self, trainer, module):
            twin = copy.deepcopy(trainer.optimizers[0])
            (group,) = twin.param_groups
            group.update(callback.weight_decay)
            for own, original in zip(group["params"], module.parameters(), strict=True):
                own.grad = original.grad.clone()
            twin.step()
            self.expected = group["params"]

        def on_train_batch_end(self, trainer, module, *_):
            torch.testing.assert_close([*module.parameters()], self.expected, atol=1e-5, rtol=0)

    callback = tuner()
    fit(
        Plain(matrices(), optimizer=DECOUPLED[name]),
        callback,
        Twin(),
        data=loader(batch_size=4),
        **LONG,
    )
    assert most_added(callback) > 0.01


@pytest.mark.parametrize("name", DECOUPLED)
def test_a_decoupled_decay_balances_the_gradient_that_its_unit_says(name):
    weight = nn.Parameter(torch.zeros(32, 32))
    optimizer, slope = DECOUPLED[name]([weight], lr=0.01, weight_decay=1), torch.randn(32, 32) / 40
    for _ in range(500):
        weight.grad = torch.randn(32, 32) - slope
        optimizer.step()
    logs, total = log_divisors(optimizer, optimizer.param_groups[0], weight)
    balanced = slope.square().sum() / (weight * slope).sum()
    assert (logs / total).exp().item() == approx(balanced.item(), rel=0.4)


@pytest.mark.parametrize("name", ["Adam", "Adamax", "Adagrad", "RMSprop"])
def test_a_coupled_optimizers_divisor_is_its_gradient_over_its_step(name):
    weight = nn.Parameter(torch.ones(3))
    optimizer = getattr(torch.optim, name)([weight], lr=0.01)
    for _ in range(50):
        before, weight.grad = weight.detach().clone(), torch.full((3,), -7.0)
        optimizer.step()
    logs, total = log_divisors(optimizer, optimizer.param_groups[0], weight)
    assert (logs / total).exp().item() == approx(0.07 / (weight - before)[0].item(), rel=1e-3)


def test_normalised_steps_with_no_momentum_get_a_tenth_of_the_fastest_decay():
    def added(momentum):
        optimizer = partial(torch.optim.RMSprop, lr=0.02, momentum=momentum)
        return most_added(tuned(Plain(optimizer=optimizer), trainer=LONG))

    assert added(0) == approx(added(1e-9) / 10, rel=0.1)
    assert added(0) > 0


@pytest.mark.parametrize("apply", ["missing", "all"])
@pytest.mark.parametrize(
    "optimizer", [partial(Lars, lr=5, momentum=0.9), partial(Lamb, lr=0.05)], ids=["lars", "lamb"]
)
def test_a_trust_ratio_stays_on(optimizer, apply):
    """With `always_adapt` it is on whatever the decay."""
    module, reference = (
        Plain(optimizer=partial(optimizer, weight_decay=1e-3, always_adapt=always))
        for always in (False, True)
    )
    for own in (module, reference):
        callback = tuned(own, trainer=LONG, apply=apply)
    assert most_added(callback) > 2e-3
    assert_same(module, reference, 0)


def test_an_unknown_optimizer_keeps_its_decay_and_gets_a_penalty_beside_it():
    module = Plain(optimizer=partial(torch.optim.Adafactor, lr=0.01, weight_decay=0.01))
    callback = tuned(module, loader(batch_size=4), {"max_epochs": 25})
    assert {record["weight_decay"]["weight_decay"] for record in callback.history} == {0.01}
    assert most_added(callback, "weight_decay/penalty") > 0.01


def test_an_unknown_optimizer_gets_no_faster_a_decay_than_adam():
    found, adam = (
        tuned(Plain(optimizer=partial(kind, lr=0.03)), trainer=LONG)
        for kind in (AdaBelief, torch.optim.Adam)
    )
    assert 0 < most_added(found, "weight_decay/penalty") < 2 * most_added(adam)


@pytest.mark.parametrize("options", [{}, HELD, HELD | {"subset": "last_layer"}], ids=str)
def test_lookahead_is_as_the_optimizer_that_it_wraps(options):
    inner = partial(sgd, lr=0.5, weight_decay=0.01)
    module = Plain(optimizer=lambda parameters: Lookahead(inner(parameters), alpha=1.0))
    reference = Plain(optimizer=inner)
    found, expected = (tuned(own, trainer=LONG, **options) for own in (module, reference))
    assert found.weight_decay == approx(expected.weight_decay, rel=1e-3)
    assert max(most_added(found), found.weight_decay["weight_decay"]) > 0.02
    assert_same(module, reference)


@pytest.fixture
def process_group():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def zero(**options):
    return partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.SGD, lr=0.1, **options)


def test_zero_with_a_subset(process_group):
    module = Plain(optimizer=zero(weight_decay=0.1))
    reference = Plain(optimizer=partial(sgd, weight_decay=0.1))
    for own in (module, reference):
        tuned(own, subset="last_layer", **HELD)
    assert_same(module, reference)


def test_zero_fused_under_a_gradient_scaler(process_group):
    module, reference = Plain(optimizer=zero(fused=True)), Penalised()
    for own, callbacks in ((module, [tuner(**HELD)]), (reference, [])):
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        fit(own, *callbacks, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    assert_same(module, reference, 1e-3)


def embedded(optimizer, sparse=False):
    """A table of 40 rows. The data hold the first 20, under labels that are partly wrong."""
    table = nn.Embedding(40, 4, sparse=sparse)
    tokens = torch.randint(20, (96,))
    labels = torch.where(torch.rand(96) < 0.3, torch.randint(3, (96,)), tokens % 3)
    module = Plain(nn.Sequential(table, nn.Linear(4, 3)), optimizer=optimizer)
    return module, DataLoader(TensorDataset(tokens, labels), 32), table.weight.detach().clone()


@pytest.mark.parametrize("apply", ["missing", "all"])
def test_a_group_with_zero_decay_beside_decayed_ones_gets_none(apply):
    def optimizer(parameters):
        table, *rest = parameters
        return sgd(
            [{"params": [table], "weight_decay": 0}, {"params": rest}], lr=1, weight_decay=1e-4
        )

    class Look(L.Callback):
        def on_after_backward(self, trainer, module):
            self.expected = module.net[0].weight - module.net[0].weight.grad

        def on_train_batch_end(self, trainer, module, *_):
            assert torch.equal(module.net[0].weight, self.expected)

    module, data, _ = embedded(optimizer)
    callback = tuner(apply=apply)
    fit(module, callback, Look(), data=data, **LONG)
    assert most_added(callback) > 1e-3
    assert "No decay reached net.0.weight" in str(callback.report())


@pytest.mark.parametrize(
    ("optimizer", "sparse"),
    [
        (partial(torch.optim.AdamW, lr=0.1, weight_decay=0), False),
        (partial(torch.optim.Adam, lr=0.01), False),
        (partial(sgd, lr=1), False),
        (partial(sgd, lr=1), True),
    ],
    ids=["adamw", "adam", "sgd", "sparse sgd"],
)
def test_rows_that_the_data_never_reach_are_left_as_they_were(optimizer, sparse):
    module, data, start = embedded(optimizer, sparse)
    assert most_added(tuned(module, data, {"max_epochs": 80})) > 1e-3
    assert torch.equal(module.net[0].weight[20:], start[20:])


def test_sparse_adam_takes_the_missing_decay():
    results = []
    for kind, sparse in ((torch.optim.SparseAdam, True), (torch.optim.Adam, False)):
        table = nn.Embedding.from_pretrained(torch.zeros(6, 3), freeze=False, sparse=sparse)
        tokens = torch.arange(48) % 6
        data = DataLoader(TensorDataset(tokens, (tokens + (torch.arange(48) < 12)) % 3), 48)
        module = Plain(table, optimizer=lambda ps, kind=kind: kind(list(ps), lr=0.3))
        tuned(module, data, LONG)
        results.append(weights(module))
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)
