"""The whole prior reaches training once, however the optimizer is driven."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik.errors import SetupError
from lightning_marglik.likelihoods import Gaussian
from tests.modules import Plain, fit, loader, mlp, precision, sgd, tuned, tuner, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*may not affect this run")
HELD = {"prior_precision": 12.0, "burn_in": 99}  # With N = 48, a decay of 0.25.


class Penalised(Plain):
    """The reference: the penalty written into the loss by hand."""

    def __init__(self, *args, decay=0.25, mean=0, **kwargs):
        super().__init__(*args, **kwargs)
        self.decay, self.mean = decay, mean

    def training_step(self, batch, index):
        flat = torch.cat([p.flatten() for p in self.parameters()])
        return (
            super().training_step(batch, index) + self.decay / 2 * (flat - self.mean).square().sum()
        )


def assert_same(module, reference, tolerance=1e-5):
    torch.testing.assert_close(weights(module), weights(reference), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate_grad_batches": 3}, {"gradient_clip_val": 0.1}, {"precision": "64-true"}],
    ids=str,
)
@pytest.mark.parametrize(
    "optimizer",
    [sgd, partial(torch.optim.AdamW, lr=0.01), partial(torch.optim.Adam, lr=0.01, fused=True)],
    ids=["sgd", "adamw", "fused adam"],
)
def test_equals_a_penalty_in_the_loss(optimizer, options):
    module = Plain(optimizer=partial(optimizer, weight_decay=0.3))
    reference = Penalised(optimizer=partial(optimizer, weight_decay=0.0))
    trainer = fit(module, tuner(**HELD), **options)
    fit(reference, **options)
    assert_same(module, reference)
    assert trainer.optimizers[0].param_groups[0]["weight_decay"] == 0.3


@pytest.mark.parametrize("fused", [False, True])
def test_under_a_gradient_scaler(fused, monkeypatch):
    monkeypatch.delattr(torch.amp.GradScaler, "get_scale")  # On a GPU it would wait for the device.
    module, reference = (kind(optimizer=partial(sgd, fused=fused)) for kind in (Plain, Penalised))
    for own, callbacks in ((module, [tuner(**HELD)]), (reference, [])):
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        fit(own, *callbacks, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    assert_same(module, reference, 1e-3)


def test_the_decay_follows_each_update():
    module, reference = Plain(), Penalised(decay=0)
    callback = tuned(module, apply="all")
    for record in callback.history:
        fit(reference, max_epochs=1)
        reference.decay = record["hyperparameters"]["prior_precision"] / 48
    assert_same(module, reference)


def test_starts_from_the_optimizers_coupled_decay():
    module, reference = (Plain(optimizer=partial(sgd, weight_decay=0.25)) for _ in range(2))
    callback = tuned(module, burn_in=99)
    fit(reference)
    assert precision(callback) == approx(12)
    assert_same(module, reference)
    assert precision(tuned(Plain(optimizer=torch.optim.AdamW), burn_in=99)) == 1


def test_shrinks_toward_the_initial_weights():
    module, reference = Plain(), Penalised(mean=weights(Plain()))
    tuned(module, prior_mean="initial", **HELD)
    fit(reference)
    assert_same(module, reference)


def test_a_higher_temperature_is_more_decay():
    module, reference = Plain(), Penalised(decay=0.5)
    tuned(module, temperature=2, **HELD)
    fit(reference)
    assert_same(module, reference)


@pytest.mark.parametrize(
    ("calls_likelihood", "decay"), [(False, 0.25 * 2 * 0.5**2 / 3), (True, 0.25 / 3)]
)
def test_beside_a_regression_loss(calls_likelihood, decay):
    likelihood = Gaussian(0.5)
    loss = likelihood if calls_likelihood else F.mse_loss
    data = DataLoader(TensorDataset(torch.randn(48, 4), torch.randn(48, 3)), 16)
    module, reference = Plain(loss=loss), Penalised(loss=loss, decay=decay)
    tuned(module, data, likelihood=likelihood, **HELD)
    fit(reference, data=data)
    assert_same(module, reference)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam])
def test_weights_outside_the_subset_keep_their_own_decay(kind):
    class HeadPenalised(Plain):
        def training_step(self, batch, index):
            return (
                super().training_step(batch, index)
                + sum(p.square().sum() for p in self.net[2].parameters()) / 8
            )

        def configure_optimizers(self):
            groups = [
                {"params": self.net[i].parameters(), "weight_decay": d}
                for i, d in ((0, 0.3), (2, 0))
            ]
            return kind(groups, lr=0.01)

    module, reference = Plain(optimizer=partial(kind, lr=0.01, weight_decay=0.3)), HeadPenalised()
    trainer = fit(module, tuner(subset="last_layer", **HELD))
    fit(reference)
    assert_same(module, reference)
    assert [len(group["params"]) for group in trainer.optimizers[0].param_groups] == [4]


@pytest.mark.parametrize("backpropagated", [True, False])
def test_penalty_counts_once_whether_it_is_trained_on_or_only_logged(backpropagated):
    callback = tuner(**HELD)

    class Own(Plain):
        def training_step(self, batch, index):
            loss, penalty = super().training_step(batch, index), callback.penalty()
            assert penalty.item() == approx(weights(self).square().sum().item() / 8)
            return loss + penalty if backpropagated else loss

    module, reference = Own(), Penalised()
    fit(module, callback)
    fit(reference)
    assert_same(module, reference)


class Manual(Plain):
    """One optimizer for each layer, and accumulation by hand."""

    def __init__(self, raw=False, extra=lambda: 0):
        super().__init__()
        self.automatic_optimization, self.raw, self.extra = False, raw, extra

    def training_step(self, batch, index):
        self.manual_backward((super().training_step(batch, index) + self.extra()) / 3)
        if index == 2:
            for optimizer in self.optimizers(use_pl_optimizer=not self.raw):
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [sgd(self.net[i].parameters(), weight_decay=0.1) for i in (0, 2)]


def test_manual_optimization_with_several_optimizers():
    module, reference = Manual(), Penalised()
    fit(module, tuner(**HELD))
    fit(reference, accumulate_grad_batches=3)
    assert_same(module, reference)


def test_raw_optimizers_need_the_penalty_in_the_loss():
    with pytest.raises(SetupError, match=r"tuner\.penalty"):
        fit(Manual(raw=True), tuner(**HELD))
    callback = tuner(**HELD)
    module, reference = Manual(raw=True, extra=callback.penalty), Penalised()
    fit(module, callback)
    fit(reference, accumulate_grad_batches=3)
    assert_same(module, reference)


def test_a_line_search_needs_the_penalty_in_the_loss():
    with pytest.raises(SetupError, match=r"tuner\.penalty"):
        tuned(Plain(optimizer=partial(torch.optim.LBFGS, line_search_fn="strong_wolfe")))


def test_sparse_gradients_get_the_whole_prior():
    data = DataLoader(TensorDataset(torch.arange(48) % 5, torch.arange(48) % 3), 16)
    table = torch.randn(9, 3)
    module = Plain(nn.Embedding.from_pretrained(table.clone(), freeze=False, sparse=True))
    reference = Penalised(nn.Embedding.from_pretrained(table.clone(), freeze=False))
    tuned(module, data, **HELD)
    fit(reference, data=data)
    assert_same(module, reference)


@pytest.mark.parametrize("optimizer", [partial(sgd, weight_decay=0.25), sgd, torch.optim.AdamW])
def test_a_fixed_prior_changes_no_bit_of_training(optimizer):
    results = []
    for callbacks in ([], [tuner(prior="fixed")]):
        torch.manual_seed(3)
        module = Plain(
            mlp(nn.BatchNorm1d(8), nn.Dropout(), nn.Dropout().eval()), optimizer=optimizer
        )
        fit(module, *callbacks, data=loader(shuffle=True))
        modes = [m.training for m in module.modules()]
        results.append(
            [
                module.state_dict(),
                torch.get_rng_state(),
                modes,
                [p.grad for p in module.parameters()],
            ]
        )
    torch.testing.assert_close(*results, rtol=0, atol=0)

    values = [record["hyperparameters"]["prior_precision"] for record in callbacks[0].history]
    if getattr(optimizer, "keywords", None):
        assert values == approx([12] * 3)
    else:
        assert len(set(values)) == 3  # Fitted for the evidence's own use.
