"""Tuning the loss itself, through a real Trainer."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik import Hyperparameter, Term
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, SLQ, BackPACK, Chebyshev, Diagonal, Exact
from lightning_marglik.likelihoods import (
    Categorical,
    FixMatch,
    FromLoss,
    Gaussian,
    GeneralizedCrossEntropy,
)
from tests.estimators.test_gradients import focal
from tests.modules import Plain, blobs, loader, mlp, tuned

adam = partial(torch.optim.Adam, lr=0.02)


class SemiSupervised(Plain):
    def __init__(self, normalize=True):
        super().__init__(loss=Categorical(), optimizer=adam)
        self.threshold = Hyperparameter(0.7, bounds=(0.0, 1.0))
        self.temperature = Hyperparameter(1.0, bounds=(0.05, 2.0))
        self.pseudo = FixMatch(self.threshold, self.temperature, normalize=normalize)

    def marglik_step(self, batch):
        (x, y), (u, _) = batch["labeled"], batch["unlabeled"]
        return [
            Term(self(x), y, self.loss, n_data=12),
            Term(self(u + 0.3 * torch.randn_like(u)), self(u).detach(), self.pseudo, n_data=96),
        ]

    def training_step(self, batch, _):
        return sum(term.likelihood(term.output, term.target) for term in self.marglik_step(batch))


def both_loaders():
    return CombinedLoader({"labeled": loader(12, 6), "unlabeled": loader(96, 32)}, "max_size_cycle")


@pytest.mark.parametrize(
    "estimator",
    [Exact(), Diagonal(), KFAC(), BackPACK(), SLQ(probes=2), Chebyshev(probes=2, degree=20)],
    ids=lambda e: e.name,
)
@pytest.mark.parametrize(("subset", "prior"), [("all", "scalar"), ("last_layer", "fixed")])
@pytest.mark.parametrize(
    ("module", "data", "start"),
    [
        (
            lambda: Plain(loss=GeneralizedCrossEntropy(Hyperparameter(0.5, bounds=(0, 1)))),
            loader,
            {"loss.q": 0.5},
        ),
        (
            lambda: Plain(loss=FromLoss(focal, gamma=Hyperparameter(1.5))),
            loader,
            {"loss.gamma": 1.5},
        ),
        (SemiSupervised, both_loaders, {"threshold": 0.7, "temperature": 1.0}),
    ],
    ids=["generalized", "focal", "fixmatch"],
)
def test_every_loss_moves_with_every_estimator(module, data, start, subset, prior, estimator):
    options = {"subset": subset, "prior": prior, "estimator": estimator, "hyper_steps": 3}
    options |= {"apply": "all"} if "loss.q" in start else {}  # By default it awaits a close fit.
    values = tuned(module(), data(), {"max_epochs": 2}, likelihood=None, **options).hyperparameters
    assert all(0 < abs(values[name] - value) < 0.3 for name, value in start.items())


def test_the_literal_objective_masks_more_and_the_normalised_one_less():
    modules = SemiSupervised(normalize=False), SemiSupervised()
    for module in modules:
        tuned(
            module, both_loaders(), {"max_epochs": 20}, likelihood=None, burn_in=10, prior="fixed"
        )
    assert float(modules[0].threshold) > 0.95
    assert float(modules[1].threshold) < 0.7


def test_q_comes_down_from_a_start_that_is_too_high_unless_it_is_literal():
    found = []
    for normalize in (True, False):
        loss = GeneralizedCrossEntropy(Hyperparameter(0.9, bounds=(0, 1)), normalize=normalize)
        module, options = Plain(loss=loss, optimizer=adam), {"prior": "fixed"}
        tuned(module, loader(300, 100), {"max_epochs": 20}, likelihood=None, **options)
        found.append(float(loss.q))
    assert found[0] < 0.7
    assert found[1] == 1


class TwoTasks(Plain):
    def __init__(self, loss, outputs):
        super().__init__(mlp(outputs=2 * outputs), loss, adam)
        self.weights = nn.ModuleList(Hyperparameter(1.0, positive=True) for _ in range(2))

    def marglik_step(self, batch):
        tasks = zip(self(batch[0]).chunk(2, 1), batch[1:], self.weights, strict=True)
        return [Term(output, y, self.loss, weight=weight) for output, y, weight in tasks]

    def training_step(self, batch, _):
        return sum(t.weight() * self.loss(t.output, t.target) for t in self.marglik_step(batch))


def test_the_noisier_task_is_weighted_down():
    x = blobs(400).tensors[0]
    data = DataLoader(
        TensorDataset(x, x[:, 0] + 0.5 * torch.randn(400), x[:, 1] + 2 * torch.randn(400)), 100
    )
    module = TwoTasks(Gaussian(1.0), outputs=1)
    tuned(module, data, {"max_epochs": 40}, likelihood=None, burn_in=0.1)
    assert [float(w) for w in module.weights] == pytest.approx([1 / 0.5**2, 1 / 2**2], rel=0.25)


def test_a_likelihood_built_in_the_step_cannot_hide_a_hyperparameter():
    module = Plain(loss=F.cross_entropy)
    module.marglik_step = lambda batch: Term(module(batch[0]), batch[1], GeneralizedCrossEntropy())
    with pytest.raises(SetupError, match="attribute of the module"):
        tuned(module)
