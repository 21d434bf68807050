"""Work that is skipped, against the same answer with nothing skipped."""

import pytest
import torch
from pytest import approx

from lightning_marglik import log_evidence
from lightning_marglik.estimators import Exact
from lightning_marglik.estimators.cholesky import RelativeLogDet
from lightning_marglik.likelihoods import Gaussian, Huber, Laplace, StudentT
from tests.modules import blobs, mlp


@pytest.mark.parametrize("side", [1, 4, 23])
@pytest.mark.parametrize("tracks_matrix", [False, True])
def test_the_log_determinant_and_its_slopes_are_autograds(side, tracks_matrix):
    root = torch.randn(3, side, dtype=torch.float64)
    matrix = (root.T @ root).requires_grad_(tracks_matrix)
    added = torch.rand(side, dtype=torch.float64).add(0.01).requires_grad_()
    leaves = [added, matrix][: 1 + tracks_matrix]
    found = RelativeLogDet.apply(matrix, added)
    expected = (matrix + added.diag()).logdet() - added.log().sum()
    torch.testing.assert_close(
        *([value, *torch.autograd.grad(value, leaves)] for value in (found, expected))
    )


@pytest.mark.parametrize("kind", [Gaussian, Laplace, Huber, StudentT])
def test_a_common_factor_gives_the_slopes_of_a_second_pass(kind, monkeypatch):
    x = blobs().tensors[0].double()

    def slopes():
        batches, net = [(x, x[:, :2].sin())], mlp(outputs=2).double()
        found = log_evidence(net, batches, likelihood=kind(), estimator=Exact())
        return {name: slope.item() for name, slope in found.gradient.items()}

    assert kind().common_factor(x) > 0
    quick = slopes()
    monkeypatch.setattr(kind, "common_factor", lambda *_: None)
    assert quick == approx(slopes())
