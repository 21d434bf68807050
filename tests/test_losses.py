"""Losses that are not log probabilities as they stand."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch.distributions import Normal

from lightning_marglik import Hyperparameter, Term
from lightning_marglik.errors import SetupError
from lightning_marglik.likelihoods import (
    Bernoulli,
    Categorical,
    FixMatch,
    FromLoss,
    Gaussian,
    GeneralizedCrossEntropy,
)
from tests.estimators.test_gradients import focal


def curvature(likelihood, z, y):
    root = likelihood.hessian_root(z, y)
    columns = torch.stack([root(e.view_as(z)).flatten() for e in torch.eye(z.numel())], 1)
    return columns @ columns.T


def generalized(logits, labels, q):
    return (1 - logits.softmax(1).gather(1, labels[:, None])[:, 0] ** q) / q


@pytest.mark.parametrize("q", [0.0, 1e-12, 1e-5, 1e-2, 0.3, 1.0])
def test_generalized_loss_and_slope_in_float32(q):
    z, y = 8 * torch.randn(200, 7), torch.randint(7, (200,))
    setting = torch.tensor(q, requires_grad=True)
    loss = GeneralizedCrossEntropy(setting)(z, y)
    log_p = -F.cross_entropy(z.double(), y, reduction="none")
    if q < 1e-9:
        expected, slope = -log_p, -log_p.square() / 2
    else:
        expected = -torch.expm1(q * log_p) / q
        slope = (-log_p * (q * log_p).exp() - expected) / q
    assert loss.item() == approx(expected.mean().item(), rel=1e-5)
    assert torch.autograd.grad(loss, setting)[0].item() == approx(slope.mean().item(), rel=1e-4)


@pytest.mark.parametrize("normalize", [True, False])
def test_q_zero_is_categorical(normalize, float64):
    z, y = torch.randn(2, 4, 3), torch.tensor([[0, 1, -100], [3, 3, 2]])
    loss = GeneralizedCrossEntropy(0.0, normalize=normalize)
    torch.testing.assert_close(loss(z, y), F.cross_entropy(z, y))
    torch.testing.assert_close(loss.log_prob(z, y), Categorical().log_prob(z, y))
    torch.testing.assert_close(curvature(loss, z, y), curvature(Categorical(), z, y))


@pytest.mark.parametrize("loss", [GeneralizedCrossEntropy(0.6), FromLoss(focal, gamma=2.0)])
def test_is_a_distribution_whose_fisher_is_the_curvature(loss, float64):
    z, fisher, total = torch.randn(1, 5, requires_grad=True), 0, 0
    for label in torch.arange(5)[:, None]:
        log_p = loss.log_prob(z, label).sum()
        (score,) = torch.autograd.grad(log_p, z)
        fisher, total = fisher + log_p.exp() * score.T @ score, total + log_p.exp().item()
    assert total == approx(1)
    torch.testing.assert_close(curvature(loss, z, label), fisher)


@pytest.mark.parametrize("target", [torch.tensor([0, 2, -100, 1]), torch.eye(4)])
def test_from_loss_trains_on_the_plain_loss(target):
    z, wrapped, built_in = (
        torch.randn(4, 4),
        FromLoss(generalized, q=0.6),
        GeneralizedCrossEntropy(0.6),
    )
    torch.testing.assert_close(wrapped(z, target), built_in(z, target))
    torch.testing.assert_close(wrapped.log_prob(z, target), built_in.log_prob(z, target))


def test_from_loss_needs_one_loss_per_example():
    with pytest.raises(SetupError, match="reduction"):
        FromLoss(F.cross_entropy)(torch.randn(4, 3), torch.arange(4) % 3)


def test_fixmatch_masks_hard_in_training_and_smoothly_in_the_evidence(float64):
    strong, weak = torch.randn(50, 4), (3 * torch.randn(50, 4)).requires_grad_()
    confidence = weak.softmax(1).amax(1).detach()
    losses = F.cross_entropy(strong, (weak.detach() / 0.5).softmax(1), reduction="none")
    smooth = torch.sigmoid((confidence - 0.8) / 0.05)

    torch.testing.assert_close(
        FixMatch(0.8, 0.5)(strong, weak), (losses * (confidence >= 0.8)).mean()
    )
    assert not FixMatch()(strong, weak).requires_grad
    normalised = -(smooth * losses + (1 - smooth) * math.log(4))
    torch.testing.assert_close(FixMatch(0.8, 0.5).log_prob(strong, weak), normalised)
    literal = FixMatch(0.8, 0.5, normalize=False)
    torch.testing.assert_close(literal.log_prob(strong, weak), -smooth * losses)
    hessian = torch.autograd.functional.hessian(
        lambda z: -literal.log_prob(z.view(5, 4), weak[:5]).sum(), strong[:5].flatten()
    )
    torch.testing.assert_close(curvature(literal, strong[:5], weak[:5]), hessian)


def test_a_tuned_weight_gives_a_normalised_likelihood(float64):
    weight, z = Hyperparameter(0.4, positive=True), torch.randn(6, 3)
    labels, bits, values = torch.arange(6) % 3, torch.rand(6, 3).round(), torch.randn(6, 3)
    for likelihood, y, expected in (
        (Categorical(), labels, -F.cross_entropy(0.4 * z, labels, reduction="sum")),
        (Bernoulli(), bits, -F.binary_cross_entropy_with_logits(0.4 * z, bits, reduction="sum")),
        (Gaussian(2.0), values, Normal(z, 2 / 0.4**0.5).log_prob(values).sum()),
    ):
        assert Term(z, y, likelihood, weight=weight).log_likelihood().item() == approx(
            expected.item()
        )


def test_an_ignored_position_adds_nothing_though_its_loss_is_infinite():
    logits, target = torch.tensor([[0.0, 1.0, -math.inf]] * 2), torch.tensor([1, 255])
    loss = FromLoss(partial(F.cross_entropy, reduction="none"), ignore_index=255)
    assert loss(logits, target) == approx(F.cross_entropy(logits, target, ignore_index=255))
