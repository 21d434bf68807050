"""The generator of recipes that the benchmarks are judged on."""

import pytest
import torch

from benchmarks import drawn


def test_a_seed_always_draws_the_same_recipe():
    assert drawn.draw(11).name == "11: mnist, 150 labels, 20% wrong, residual 3×96, AdamW"
    assert drawn.draw(11, is_clean=True).name == drawn.draw(11).name.replace("20%", "0%")


@pytest.mark.parametrize(
    "kind", ["imbalanced", "augmented", "features", "GRU", "transformer", "CNN", "30% wrong", "SGD"]
)
def test_a_hundred_seeds_cover(kind):
    assert sum(kind in drawn.draw(seed).name for seed in range(100)) >= 3


def test_only_the_first_training_labels_are_wrong_and_no_test_example_is_trained_on(monkeypatch):
    indices = torch.arange(3000)
    monkeypatch.setattr(drawn, "pool", lambda *_: (indices, indices % 10))
    (x, y), (test_x, test_y) = (part.tensors for part in drawn.draw(11).recipe.load(11, None))
    assert (x % 10 != y).equal(torch.arange(150) < 30)
    assert (test_x % 10).equal(test_y)
    assert not torch.isin(x, test_x).any()
