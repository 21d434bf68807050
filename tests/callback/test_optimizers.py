"""Each optimizer stays what it was, and decays only what it was asked to."""

import copy
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from pytest import approx
from timm.optim import AdamWLegacy, Lamb, Lars, Lion, Lookahead
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik.tuning import policy
from tests.callback.test_penalty import HELD, Penalised, assert_same
from tests.modules import Plain, fit, noisy, sgd, tuned, tuner, weights, wide

pytestmark = pytest.mark.filterwarnings("ignore:.*may not affect this run")
LONG = {"max_epochs": 15}
DECOUPLED = {
    "adamw": partial(torch.optim.AdamW, lr=0.03, weight_decay=1e-3),
    "lion": partial(Lion, lr=0.02, weight_decay=1e-3),
    "muon": partial(torch.optim.Muon, lr=0.1, weight_decay=1e-3),
}


def memorising(optimizer, **options):
    """A module that gets added decay, and its tuner."""
    module = Plain(wide(bias=False), optimizer=optimizer)
    return module, tuned(module, noisy(), LONG, **options)


def most_added(callback, key="weight_decay"):
    return max((record["weight_decay"].get(key, 0) for record in callback.history), default=0)


@pytest.mark.parametrize("name", DECOUPLED)
def test_a_decoupled_decay_stays_decoupled_and_is_told_in_its_own_units(name, monkeypatch):
    monkeypatch.setattr(policy, "SETTLING", 0)

    class Twin(L.Callback):
        """Takes each step with a copy of the optimizer, whose own decay is the one in force."""

        def on_after_backward(self, trainer, module):
            twin = copy.deepcopy(trainer.optimizers[0])
            for group, original in zip(twin.param_groups, module.parameters(), strict=True):
                key = f"weight_decay/{'net.0' if original is module.net[0].weight else 'net.2'}"
                if callback.history:
                    group["weight_decay"] = callback.history[-1]["weight_decay"][key]
                group["params"][0].grad = original.grad.clone()
            twin.step()
            self.expected = [group["params"][0] for group in twin.param_groups]

        def on_train_batch_end(self, trainer, module, *_):
            torch.testing.assert_close([*module.parameters()], self.expected, atol=1e-5, rtol=0)

    def optimizer(parameters):
        return DECOUPLED[name]([{"params": [weight]} for weight in parameters])

    callback = tuner(prior="layerwise")
    fit(Plain(wide(bias=False), optimizer=optimizer), callback, Twin(), data=noisy(48, 4), **LONG)
    assert most_added(callback, "weight_decay/net.0") > 0.01


@pytest.mark.parametrize("apply", ["missing", "all"])
@pytest.mark.parametrize(
    "optimizer", [partial(Lars, lr=10, momentum=0.9), partial(Lamb, lr=0.05)], ids=["lars", "lamb"]
)
def test_a_trust_ratio_stays_on(optimizer, apply):
    """With `always_adapt` it is on whatever the decay."""
    (module, callback), (reference, _) = (
        memorising(partial(optimizer, weight_decay=1e-3, always_adapt=always), apply=apply)
        for always in (False, True)
    )
    assert {record["weight_decay"]["weight_decay"] for record in callback.history} != {1e-3}
    assert_same(module, reference, 0)


def test_an_unknown_optimizer_gets_the_decay_that_adamw_does():
    found, expected = (
        memorising(partial(kind, lr=0.03, weight_decay=0.0))[1].weight_decay
        for kind in (AdamWLegacy, torch.optim.AdamW)
    )
    assert found == approx(expected, rel=1e-3)
    assert found["weight_decay"] > 0.01


@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_what_a_step_sets_on_its_optimizer_stays_set(subset):
    class Growing(Plain):
        def training_step(self, batch, index):
            if self.global_step == 4:
                (optimizer,) = self.trainer.optimizers
                optimizer.add_param_group({"params": [extra]})
                optimizer.param_groups[0]["weight_decay"] = 0.03
            return super().training_step(batch, index)

    extra, module = nn.Parameter(torch.ones(1)), Growing(optimizer=partial(sgd, weight_decay=0.1))
    groups = fit(module, tuner(subset=subset, **HELD)).optimizers[0].param_groups
    assert [(len(group["params"]), group["weight_decay"]) for group in groups] == [
        (4, 0.03),
        (1, 0.1),
    ]


def test_the_prior_is_not_scaled_once_a_manual_step_has_unscaled_its_gradients():
    class Unscaling(Plain):
        def __init__(self):
            super().__init__(optimizer=partial(sgd, fused=True))
            self.automatic_optimization = False

        def training_step(self, batch, index):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, index))
            self.trainer.precision_plugin.scaler.unscale_(optimizer.optimizer)
            optimizer.step()

    module, reference = Unscaling(), Penalised()
    for own, callbacks in ((module, [tuner(**HELD)]), (reference, [])):
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        fit(own, *callbacks, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    assert_same(module, reference, 1e-3)


@pytest.mark.parametrize("options", [{}, HELD, HELD | {"subset": "last_layer"}], ids=str)
def test_lookahead_is_as_the_optimizer_that_it_wraps(options):
    inner = partial(sgd, lr=0.5, weight_decay=0.01)
    module, found = memorising(lambda weights: Lookahead(inner(weights), alpha=1.0), **options)
    reference, expected = memorising(inner, **options)
    assert found.weight_decay == approx(expected.weight_decay, rel=1e-3)
    assert max(most_added(found), found.weight_decay["weight_decay"]) > 0.01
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
    """A table of 40 rows. The data hold the first 20, under random labels."""
    table = nn.Embedding(40, 4, sparse=sparse)
    tokens = torch.randint(20, (24,))
    labels = torch.randint(3, (24,))
    module = Plain(nn.Sequential(table, nn.Linear(4, 3)), optimizer=optimizer)
    return module, DataLoader(TensorDataset(tokens, labels), 8), table.weight.detach().clone()


@pytest.mark.parametrize("apply", ["missing", "all"])
def test_a_group_with_zero_decay_beside_decayed_ones_gets_none(apply, monkeypatch):
    monkeypatch.setattr(policy, "SETTLING", 0)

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


def test_a_sparse_table_keeps_the_rows_that_the_data_never_reach():
    module, data, start = embedded(partial(sgd, lr=1), sparse=True)
    assert most_added(tuned(module, data, {"max_epochs": 30})) > 1e-3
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
