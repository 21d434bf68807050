"""Modules, optimizers and loaders that are ordinary for someone."""

from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BaseFinetuning, EarlyStopping, ModelCheckpoint, ModelPruning
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from lightning_marglik import Term
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import Auto
from lightning_marglik.likelihoods import Categorical, Gaussian
from tests.callback.test_penalty import assert_same
from tests.modules import (
    QUIET,
    Plain,
    Stream,
    blobs,
    fit,
    loader,
    module_with,
    packed,
    precision,
    sgd,
    tuned,
    tuner,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*may not affect")


@pytest.mark.parametrize("masked", [False, True])
def test_flattened_tokens_count_as_the_same_observations(masked):
    y = torch.randint(3, (12, 5)).masked_fill(torch.rand(12, 5) < 0.3, -100)
    data = DataLoader(TensorDataset(torch.randn(12, 5, 4), y), 6)

    def flat(module, batch):
        keep = batch[1] >= (0 if masked else -100)
        return module(batch[0])[keep], batch[1][keep]

    found = tuned(module_with(flat, marglik_step=flat), data)
    assert precision(found) == approx(precision(tuned(module_with(flat), data)), rel=1e-4)


@pytest.mark.parametrize("n_data", [np.int64(480), 480.0])
def test_n_data_of_any_number_type(n_data):
    assert repr(tuned(n_data=n_data).history) == repr(tuned(n_data=480).history)


def test_n_follows_a_reloaded_loader():
    class Growing(Plain):
        def train_dataloader(self):
            return loader(48 * (1 + self.current_epoch))

    callback = tuner()
    L.Trainer(callbacks=[callback], max_epochs=3, reload_dataloaders_every_n_epochs=1, **QUIET).fit(
        Growing()
    )
    assert [record["n_data"] for record in callback.history] == [48, 96, 144]


def test_max_examples_bounds_an_oversampled_epoch():
    data = loader(sampler=RandomSampler(range(48), replacement=True, num_samples=320))
    assert tuned(data=data, max_examples=64).history[0]["n_examples"] == 64


@pytest.mark.parametrize("loss", [Gaussian(0.1), partial(F.mse_loss, reduction="sum")])
def test_burn_in_feels_the_optimizers_decay_beside_any_loss(loss):
    data = DataLoader(TensorDataset(torch.randn(48, 4), torch.randn(48, 3)), 16)
    optimizer = partial(sgd, lr=1e-3, weight_decay=5.0)
    module, reference = (Plain(loss=loss, optimizer=optimizer) for _ in range(2))
    tuned(module, data, likelihood="gaussian", burn_in=99)
    fit(reference, data=data)
    assert_same(module, reference)


def test_targets_in_the_ten_thousands():
    x = torch.randn(200, 4)
    data = DataLoader(TensorDataset(x, 1e4 * (x[:, :1] + 0.3 * torch.randn(200, 1))), 100)
    callback = tuned(
        Plain(nn.Linear(4, 1), F.mse_loss), data, {"max_epochs": 20}, likelihood="gaussian"
    )
    assert callback.hyperparameters["noise"].item() == approx(3000, rel=0.1)


@pytest.mark.parametrize(
    ("shares", "is_declared"), [((1, 1), True), ((1, 0.1), False), ((0.1, 1), False)]
)
def test_every_term_is_checked_in_any_order(shares, is_declared):
    class Two(Plain):
        def training_step(self, batch, _):
            losses = (F.cross_entropy(self(x), batch[1]) for x in (batch[0], -batch[0]))
            return sum(share * loss for share, loss in zip(shares, losses, strict=True))

        def marglik_step(self, batch):
            return [Term(self(x), batch[1], Categorical()) for x in (-batch[0], batch[0])]

    if is_declared:
        assert tuned(Two()).state_dict()["run"]["loss_factor"] == 1
    else:
        with pytest.raises(SetupError, match="weights of terms"):
            tuned(Two())


def test_keywords_that_forward_does_not_name_still_reach_it():
    module = module_with(
        lambda m, b: (m(b["x"], scale=b["scale"]), b["y"]),
        lambda self, x, **more: self.net(x * more.get("scale", 1)),
    )
    data = packed(lambda x, y: {"x": x / 2, "scale": torch.full_like(x, 2), "y": y})
    assert precision(tuned(module, data)) == approx(precision(tuned()))


def test_input_dropout_passes_the_check():
    module = module_with(
        lambda m, b: (m(b[0]), b[1]), lambda m, x: m.net(F.dropout(x, 0.7, m.training))
    )
    assert tuned(module).history


def test_an_attribute_that_forward_sets_is_left_alone():
    class Carrying(Plain):
        def forward(self, x):
            self.carried = getattr(self, "carried", 0) / 2 + x.mean()
            return self.net(x + self.carried)

    module, reference = Carrying(), Carrying()
    tuned(module, prior="fixed")
    fit(reference)
    assert torch.equal(weights(module), weights(reference))


@pytest.mark.parametrize(
    "net",
    [
        lambda: nn.LazyLinear(3),
        lambda: nn.utils.weight_norm(nn.Linear(4, 3)),
    ],
    ids=["lazy", "old weight norm"],
)
def test_unusual_layers_tune_and_predict(net):
    module = Plain(net())
    if "strategy" in QUIET and isinstance(module.net, nn.LazyLinear):
        pytest.skip("DDP refuses lazy layers")
    callback = tuned(module)
    assert callback.history[-1]["n_weights"] == len(weights(module))
    assert callback.posterior(module, loader()).predict(blobs().tensors[0]).probs.shape == (48, 3)


def test_pruning():
    callback = tuner()
    fit(Plain(), callback, ModelPruning("l1_unstructured", amount=0.1))
    assert [record["n_weights"] for record in callback.history] == [67] * 3


def test_an_optimizer_that_calls_its_parents_step():
    class Wrapped(torch.optim.Adam):
        def step(self, closure=None):
            return super().step(closure)

    modules = [
        Plain(optimizer=partial(kind, weight_decay=0.1)) for kind in (torch.optim.Adam, Wrapped)
    ]
    for module in modules:
        tuned(module)
    assert_same(*modules, 0)


def test_resuming_a_fixed_prior_after_unfreezing():
    class Thaw(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[0])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[0], optimizer)

    def run(*callbacks, **options):
        module = Plain(
            optimizer=lambda ps: sgd([p for p in ps if p.requires_grad], weight_decay=0.1)
        )
        callback = tuner(prior="fixed")
        fit(module, callback, Thaw(), *callbacks, **options)
        return callback.history

    whole = run(ModelCheckpoint(".", "{epoch}", save_top_k=-1), enable_checkpointing=True)
    resumed = run(ckpt_path="epoch=1.ckpt")
    assert resumed[:2] == whole[:2]  # Lightning itself freezes the layer again on resuming.
    assert resumed[2]["hyperparameters"].items() <= whole[2]["hyperparameters"].items()


def test_a_plateau_scheduler_finds_the_evidence_during_burn_in():
    def optimizer(parameters):
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(sgd(parameters), "max")
        return {
            "optimizer": scheduler.optimizer,
            "lr_scheduler": scheduler,
            "monitor": "marglik/log_evidence",
        }

    assert len(tuned(Plain(optimizer=optimizer), burn_in=1).history) == 2


def test_runs_that_may_get_no_update_say_so():
    with pytest.warns(UserWarning, match="may never end"):
        tuned(data=DataLoader(Stream(), 16), trainer={"max_epochs": -1, "max_steps": 3}, n_data=48)
    stop = EarlyStopping("marglik/log_evidence", patience=0, min_delta=99)
    with pytest.warns(UserWarning, match="made no update"):
        fit(Plain(), tuner(burn_in=0.5), stop, max_epochs=20)


def test_the_default_estimator_is_chosen_again_when_sequences_grow():
    class Curriculum(Plain):
        def forward(self, x):
            return self.net(x).mT

        def train_dataloader(self):
            shape = 32, (2, 50)[self.current_epoch]
            return DataLoader(TensorDataset(torch.randn(*shape, 4), torch.randint(3, shape)), 16)

    callback = tuner(estimator=Auto(), every_n_epochs=1)
    options = {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1, **QUIET}
    L.Trainer(callbacks=[callback], **options).fit(Curriculum())
    assert [record["estimator"][:4] for record in callback.history] == ["Exac", "KFAC"]
