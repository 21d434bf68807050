"""CUDA against the CPU, and what can be checked of the CUDA path without one."""

import copy
from functools import partial

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_marglik import log_evidence
from lightning_marglik.augmentation import Affine, Averaged, Intensity
from lightning_marglik.curvature.guard import without_tf32
from lightning_marglik.estimators import KFAC, SLQ, Chebyshev, Diagonal, Exact
from lightning_marglik.likelihoods import GeneralizedCrossEntropy
from tests import dense
from tests.modules import Plain, loader, mlp, packed, sgd, tuned
from tests.networks import NETWORKS, build


def on_cuda(test):
    skip = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
    return pytest.mark.cuda(skip(test))


@on_cuda
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize(
    "estimator",
    [
        Exact(),
        Diagonal(),
        KFAC(),
        SLQ(),
        Chebyshev(),
    ],
    ids=lambda e: e.name,
)
def test_the_evidence_equals_the_cpus(name, estimator):
    model, x, y = build(name)
    estimate = partial(
        log_evidence,
        batches=dense.in_batches(x, y, 4),
        likelihood="categorical",
        estimator=estimator,
    )
    found, expected = estimate(copy.deepcopy(model).cuda()), estimate(model)
    noise = 3 * (found.stderr + expected.stderr)  # Each device draws its own probes.
    assert found.value == approx(expected.value, rel=1e-3, abs=noise)
    assert found.fallbacks == expected.fallbacks


@on_cuda
@pytest.mark.parametrize("name", ["batch norm", "transformer"])
def test_cross_validation_equals_the_cpus(name):
    model, x, y = build(name, 30)
    options = {"likelihood": "categorical", "estimator": Diagonal(), "cross_validate": True}
    on_gpu, on_cpu = (
        log_evidence(own, dense.in_batches(x, y, 8), **options).cross_validated
        for own in (copy.deepcopy(model).cuda(), model)
    )
    assert on_gpu == approx(on_cpu, rel=0.2)  # And its own folds.


@on_cuda
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("fused", [False, True])
def test_tuning_and_prediction_equal_the_cpus(precision, fused):
    results = []
    for trainer in ({}, {"accelerator": "gpu", "devices": 1, "precision": precision}):
        module = Plain(loss=GeneralizedCrossEntropy(), optimizer=partial(sgd, fused=fused))
        callback = tuned(module, trainer=trainer, likelihood=None)
        posterior = callback.posterior(module, loader())
        results.append([callback.hyperparameters, posterior.predict(torch.ones(2, 4)).probs.cpu()])
    torch.testing.assert_close(*results, rtol=0.1, atol=0.01)


@on_cuda
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_views_and_a_precision_for_each_unit_equal_the_cpus(precision):
    results = []
    for trainer in ({}, {"accelerator": "gpu", "devices": 1, "precision": precision}):
        net = nn.Sequential(nn.Flatten(), mlp())
        module = Plain(Averaged(net, Affine(), Intensity()).eval())
        data = packed(lambda x, y: (x.view(-1, 2, 2), y))
        callback = tuned(module, data, trainer, prior="unitwise", estimator=KFAC())
        results.append([callback.history[0]["log_det"], callback.relevance()])
    torch.testing.assert_close(*results, rtol=0.1, atol=0.01)


def test_tf32_is_off_inside_and_back_afterwards():
    torch.set_float32_matmul_precision("high")
    try:
        with without_tf32():
            assert torch.backends.cuda.matmul.fp32_precision == "ieee"
            assert not (torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32)
            with torch.backends.cudnn.flags(enabled=False):  # As some models do in `forward`.
                pass
            assert not torch.backends.cudnn.allow_tf32
        assert torch.get_float32_matmul_precision() == "high"
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_tf32_that_was_set_in_the_newer_way():
    matmul = torch.backends.cuda.matmul
    matmul.fp32_precision = "tf32"
    try:
        with without_tf32():
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


class HostReads(TorchDispatchMode):
    """Counts the operations that would make a GPU wait."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += operation.__name__.split(".")[0] in (
            "_local_scalar_dense",
            "nonzero",
            "equal",
        )
        return operation(*args, **(kwargs or {}))


def reads(estimator, depth, batches):
    net = mlp(*(layer for _ in range(depth) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8))))
    with HostReads() as mode:
        log_evidence(net, loader(8 * batches, 8), likelihood="categorical", estimator=estimator)
    return mode.count


@pytest.mark.parametrize("estimator", [KFAC(), Diagonal()], ids=lambda e: e.name)
def test_a_batch_takes_no_host_read_for_each_layer(estimator):
    """Only the first batch of a shape does, to measure which rows are whose."""
    reads(estimator, 1, 1)  # The rules are checked once in a process.
    shallow, deep = (reads(estimator, depth, 6) - reads(estimator, depth, 2) for depth in (1, 8))
    assert shallow == deep


def test_a_product_takes_no_host_read():
    def for_ten_more_products(batches):
        few, many = (reads(Chebyshev(degree=degree, probes=1), 2, batches) for degree in (5, 15))
        return many - few

    assert for_ten_more_products(2) == for_ten_more_products(20) == 0
