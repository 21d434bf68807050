"""The model of wrong labels, on labels that were drawn from it."""

import pytest
import torch
from pytest import approx

from lightning_marglik.cross_validation.confusion import Confusion, confusion_in


def drawn(seed, temperature=1.0, bias=0.0):
    torch.manual_seed(seed)
    logits = 4 * torch.randn(4000, 5) + bias
    return logits, (logits / temperature).softmax(1).multinomial(1)[:, 0]


def at_random(labels, share):
    return (labels + torch.randint(1, 5, labels.shape) * (torch.rand(len(labels)) < share)) % 5


@pytest.mark.parametrize("seed", range(3))
def test_the_share_and_the_temperature_of_random_errors_are_recovered(seed):
    share, temperature = 0.1 * (seed + 1), 1.5**seed
    logits, true = drawn(seed, temperature)
    found = confusion_in(logits, at_random(true, share))
    assert found.pairs is None
    assert found.least_share <= round(4 * found.at_random, 2) == approx(share, abs=0.05)
    assert found.temperature == approx(temperature, rel=0.2)


@pytest.mark.parametrize("seed", range(5))
def test_labels_that_are_only_hard_to_predict_are_not_wrong(seed):
    logits, true = drawn(seed, 1.5**seed)
    assert confusion_in(logits, true).pattern(logits, true) == (0, {})


@pytest.mark.parametrize("seed", range(3))
def test_a_confused_pair_is_found_and_only_its_label_is_blamed(seed):
    logits, true = drawn(seed)
    labels = true.masked_fill((true == 1) & (torch.rand(4000) < 0.4), 3)
    found = confusion_in(logits, labels)
    assert found.pairs[1, 3].item() == approx(0.4, abs=0.05) == found.pairs.sum().item()
    share, pattern = found.pattern(logits, labels)
    assert found.least_share < share == approx((labels != true).float().mean().item(), abs=0.02)
    assert (share * pattern["by_class"]).tolist() == approx([0, 0, 0, 0.4 / 1.4, 0], abs=0.04)
    assert pattern["confused"][3].argmax() == 1
    assert (found.true_labels(logits, labels).argmax(1) == true)[
        labels != true
    ].float().mean() > 0.7


def test_random_errors_make_up_more_of_a_rare_label():
    logits, true = drawn(0, bias=torch.tensor([-5.0, 0, 0, 0, 0]))
    labels = at_random(true, 0.2)
    expected = [(true != labels)[labels == label].float().mean().item() for label in range(5)]
    assert expected[0] > 2 * expected[1]
    found = confusion_in(logits, labels).wrong_shares(logits, labels)
    assert found.tolist() == approx(expected, abs=0.06)


def test_bayes_rule():
    logits, labels = torch.tensor([[0.5, 0.3, 0.2]]).log(), torch.tensor([2])
    found = Confusion(1.0, at_random=0.1, classes=3).true_labels(logits, labels)
    torch.testing.assert_close(found, torch.tensor([[0.05, 0.03, 0.16]]) / 0.24)
    pairs = torch.tensor([[0, 0, 0.3], [0, 0, 0], [0.1, 0, 0]])
    found = Confusion(1.0, at_random=0.1, classes=3, pairs=pairs).true_labels(logits, labels)
    torch.testing.assert_close(found, torch.tensor([[0.2, 0.03, 0.14]]) / 0.37)
