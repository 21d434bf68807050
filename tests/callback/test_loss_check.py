"""A loss that is declared, and not read, is checked against the one that training takes."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik.errors import SetupError
from lightning_marglik.likelihoods import GeneralizedCrossEntropy
from tests.modules import Plain, blobs, mlp, module_with, precision, sgd, tuned


def described(module):
    module.marglik_step = lambda batch: (module(batch[0]), batch[1])
    return module


@pytest.mark.parametrize("prepare", [described, lambda module: module], ids=["described", "read"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_summed_loss_gets_a_prior_to_match(accumulate, prepare):
    summed = Plain(
        loss=partial(F.cross_entropy, reduction="sum"), optimizer=partial(sgd, lr=0.1 / 16)
    )
    trainer = {"accumulate_grad_batches": accumulate, "max_epochs": 6}
    found, expected = (
        tuned(module, trainer=trainer, prior_precision=5.0) for module in (prepare(summed), Plain())
    )
    assert precision(found) == approx(precision(expected), rel=1e-4)


@pytest.mark.parametrize(
    "module",
    [
        lambda: Plain(loss=F.multi_margin_loss),
        lambda: Plain(loss=partial(F.cross_entropy, label_smoothing=0.05)),
        lambda: Plain(loss=partial(F.cross_entropy, weight=torch.tensor([1.0, 2.0, 1.0]))),
        lambda: Plain(loss=GeneralizedCrossEntropy(0.7).forward),
        lambda: Plain(loss=F.nll_loss),
        lambda: Plain(
            loss=lambda z, y: 0.7 * F.cross_entropy(z, y) + 0.3 * F.cross_entropy(z, y.flip(0))
        ),
        lambda: module_with(lambda m, batch: (m.net(batch[0]) / 2, batch[1])),
    ],
    ids=[
        "hinge",
        "smoothing",
        "weights",
        "robust",
        "nll on logits",
        "mixup",
        "scaled",
    ],
)
def test_another_loss_is_refused(module):
    with pytest.raises(SetupError, match=r"Categorical.*marglik_step"):
        tuned(described(module()))
    assert tuned(described(module()), check_loss=False).history


@pytest.mark.parametrize("loss", [F.multi_margin_loss, F.nll_loss])
def test_a_step_that_cannot_be_read_is_checked_against_a_named_likelihood(loss):
    with pytest.raises(SetupError, match="not that of the declared"):
        tuned(Plain(loss=loss))


def unfamiliar(logits, y):
    return (logits.logsumexp(1) - logits[range(len(y)), y]).mean()


def test_a_step_that_cannot_be_read_is_tuned_if_its_likelihood_is_named():
    assert precision(tuned(Plain(loss=unfamiliar))) == approx(precision(tuned()), rel=1e-4)


@pytest.mark.parametrize(
    ("likelihood", "loss"), [("gaussian", F.l1_loss), ("bernoulli", F.binary_cross_entropy)]
)
def test_other_likelihoods_are_checked_too(likelihood, loss):
    x = blobs().tensors[0]
    data = DataLoader(TensorDataset(x, (x[:, :3] > 0).float()), 16)
    with pytest.raises(SetupError, match=likelihood.title()):
        tuned(
            described(Plain(nn.Sequential(mlp(), nn.Sigmoid()), loss)), data, likelihood=likelihood
        )


def test_a_difference_that_a_uniform_prediction_hides_is_found_later():
    module = Plain(
        loss=partial(F.cross_entropy, label_smoothing=0.1), optimizer=partial(sgd, lr=0.02)
    )
    for parameter in module.net[-1].parameters():
        nn.init.zeros_(parameter)
    with pytest.raises(SetupError, match="label smoothing"):
        tuned(described(module), trainer={"max_epochs": 30})


@pytest.mark.parametrize("scale", [1 / 255, torch.tensor([0.1, 0.1, 0.1, 2.0])])
def test_inputs_rescaled_in_a_step_that_cannot_be_read_are_refused(scale):
    module = Plain()
    module.training_step = lambda batch: unfamiliar(module(batch[0] * scale), batch[1])
    with pytest.raises(SetupError, match=r"changes the inputs.*marglik_step"):
        tuned(module)


class Auxiliary(Plain):
    def training_step(self, batch, index):
        bypass = self.net[0](batch[0]).square().mean() + self.net[2].weight.abs().sum()
        return super().training_step(batch, index) + 0.1 * bypass


@pytest.mark.parametrize(
    "module",
    [
        Auxiliary,
        lambda: Plain(nn.Sequential(mlp(nn.Dropout(), nn.BatchNorm1d(8)), nn.Dropout())),
        lambda: module_with(
            lambda m, batch: (m(batch[0] + 0.1 * torch.randn_like(batch[0])), batch[1])
        ),
        lambda: module_with(lambda m, batch: (m.forward(batch[0]), batch[1])),
    ],
    ids=["extra terms", "dropout", "augmentation", "forward called directly"],
)
def test_a_matching_loss_passes_with_no_factor(module):
    for each in module(), described(module()):
        assert tuned(each).state_dict()["run"]["loss_factor"] == 1


def test_log_probabilities_are_logits():
    module = Plain(nn.Sequential(mlp(), nn.LogSoftmax(1)), F.nll_loss)
    assert precision(tuned(module)) == approx(precision(tuned()), rel=1e-4)
