"""What is logged is the estimator's own value, and the rules act alike on every estimator's."""

import lightning as L
import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from lightning_marglik import log_evidence
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import SLQ, Exact
from tests.callback.test_missing_decay import MOMENTUM, digits
from tests.modules import Plain, blobs, fit, loader, mlp, precision, tuned, tuner


def wide(norm=nn.Identity):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(64, 48), norm(48), nn.ReLU(), nn.Linear(48, 10))
    return Plain(net, optimizer=MOMENTUM)


class Reference(L.Callback):
    """Listed before the tuner, it takes the log determinant that each update is about to."""

    def __init__(self, callback, data, estimator):
        self.callback, self.data, self.estimator, self.found = callback, data, estimator, []

    def on_train_epoch_end(self, trainer, module):
        options = {"estimator": self.estimator, "prior_precision": precision(self.callback)}
        batches = [self.data.dataset.tensors]
        self.found.append(
            log_evidence(module, batches, likelihood="categorical", **options).log_det
        )


def test_anchors_do_not_reach_the_log():
    callback, data = tuner(apply="all", every_n_epochs=1), loader()
    reference = Reference(callback, data, Exact())
    fit(Plain(mlp(nn.BatchNorm1d(8))), reference, callback, data=data, max_epochs=6)
    assert [record["log_det"] for record in callback.history] == approx(reference.found, rel=1e-5)


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_the_default_says_that_it_is_an_upper_estimate_and_is_within_twice_the_truth(norm):
    callback, (data, _) = tuner(every_n_epochs=1, max_examples=None), digits(400, wrong=0.1)
    reference = Reference(callback, data, SLQ(probes=8, tolerance=0.1))
    fit(wide(norm), reference, callback, data=data, max_epochs=5)
    for record, accurate in zip(callback.history, reference.found, strict=True):
        assert accurate < record["log_det"] < 2 * accurate
        assert record["is_upper_estimate"]
    assert "upper estimate" in str(callback.report())


@pytest.mark.parametrize("kind", [iter, list, lambda data: data], ids=["iter", "list", "loader"])
def test_the_evidence_of_more_data_than_was_tuned_on_is_not_scaled_down(kind):
    module = Plain()
    callback, more = tuned(module), DataLoader(blobs(320, seed=1), 32)
    options = {"likelihood": "categorical", "prior_precision": precision(callback)}
    found = callback.evidence(module, kind(more), estimator=Exact())
    assert found.value == approx(log_evidence(module, more, **options).value)


def test_repeated_draws_are_not_more_data():
    dataset = TensorDataset(*blobs().tensors)
    module, data = Plain(), DataLoader(dataset, 16, sampler=WeightedRandomSampler([1] * 48, 160))
    assert tuned(module, data).evidence(module, data, estimator=Exact()).n_data == 48


def test_more_examples_than_a_given_n_data_are_refused():
    module = Plain()
    with pytest.raises(SetupError, match="holds 320 examples"):
        tuned(module, n_data=48).evidence(module, loader(320))


def test_a_sample_of_half_the_data_is_not_passed_off_as_accurate():
    callback = tuned(wide(), digits(1000)[0], {"max_epochs": 1}, max_examples=500)
    assert callback.history[0]["is_upper_estimate"]
