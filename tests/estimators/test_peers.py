"""BackPACK and curvlinops as independent oracles, and the BackPACK estimator itself."""

import pytest
import torch
from curvlinops import GGNLinearOperator, KFACLinearOperator
from pytest import approx
from torch import nn

from lightning_marglik import log_evidence
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, SLQ, BackPACK, Diagonal, Exact
from tests import dense
from tests.estimators.test_gradients import inside
from tests.modules import Plain, precision, tuned
from tests.networks import build

pytestmark = pytest.mark.usefixtures("float64")


def estimate(model, x, y, estimator):
    return log_evidence(
        model, dense.in_batches(x, y, 4), likelihood="categorical", estimator=estimator
    )


def peer_log_det(kind, model, x, y, **options):
    loss, weights = nn.CrossEntropyLoss(reduction="sum"), list(model.parameters())
    operator = kind(model.eval(), loss, weights, dense.in_batches(x, y, 4), **options)
    return dense.log_det_and_effective(operator @ torch.eye(operator.shape[0]), 1)[0]


@pytest.mark.parametrize("name", ["mlp", "conv2d", "batch norm"])
def test_ggn_equals_curvlinops(name):
    problem = build(name)
    expected, slq = peer_log_det(GGNLinearOperator, *problem), estimate(*problem, SLQ())
    assert estimate(*problem, Exact()).log_det == approx(expected)
    assert slq.log_det == approx(expected, abs=4 * slq.stderr)


@pytest.mark.parametrize("name", ["mlp", "conv2d", "linear on a sequence"])
@pytest.mark.parametrize(("ours", "theirs"), [("ggn", "type-2"), ("empirical_fisher", "empirical")])
def test_kfac_equals_curvlinops(name, ours, theirs):
    problem = build(name)
    expected = peer_log_det(
        KFACLinearOperator, *problem, fisher_type=theirs, separate_weight_and_bias=False
    )
    assert estimate(*problem, KFAC(curvature=ours)).log_det == approx(expected)


def test_backpacks_kfac_equals_curvlinops():
    problem = build("mlp")
    expected = peer_log_det(KFACLinearOperator, *problem, fisher_type="type-2")
    assert estimate(*problem, BackPACK()).log_det == approx(expected)


@pytest.mark.parametrize("name", ["mlp", "conv1d", "conv2d", "conv3d", "batch norm", "dropout"])
@pytest.mark.parametrize("curvature", ["ggn", "fisher", "empirical_fisher"])
def test_diagonal_equals_backpacks(name, curvature):
    problem = build(name)
    theirs = estimate(*problem, BackPACK(structure="diagonal", curvature=curvature))
    assert estimate(*problem, Diagonal(curvature=curvature)).value == approx(theirs.value)


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (lambda: build("batch norm"), "BatchNorm2d"),
        (lambda: build("layer norm"), "LayerNorm"),
        (lambda: build("in place"), "Net"),
        (lambda: build("tied"), "tied"),
        (lambda: inside("mlp", 9), "scale"),
    ],
)
def test_backpack_names_what_it_lacks(problem, message):
    with pytest.raises(SetupError, match=message):
        estimate(*problem(), BackPACK())


def test_backpack_drives_the_tuner_and_leaves_no_hook():
    module = Plain(nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 3)))
    assert precision(tuned(module, estimator=BackPACK())) != 1
    assert not any(m._forward_hooks or m._backward_hooks for m in module.modules())
