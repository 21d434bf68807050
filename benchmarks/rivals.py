"""What people do without this package: hold out a fifth, or retrain on five folds."""

import math
from functools import partial
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import TensorDataset

from benchmarks import drawn, models, recipes

TEMPERATURES = (2 ** torch.linspace(-4, 4, 161)).tolist()
_OVER_LABELS = {"categorical": F.cross_entropy, "bernoulli": F.binary_cross_entropy_with_logits}


class _BestEpoch(L.Callback):
    """Keeps the weights with the least loss on held-out data."""

    def __init__(self, held: TensorDataset) -> None:
        self.held, self.least, self.weights = held, math.inf, {}

    def on_train_epoch_end(self, trainer: L.Trainer, module: Any) -> None:
        x, y = self.held.tensors
        if (found := loss(module.recipe, models.outputs(module, x), y)) < self.least:
            self.least, self.weights = found, {n: w.clone() for n, w in module.state_dict().items()}
        module.train()


def loss(recipe: recipes.Recipe, outputs: Tensor, y: Tensor, temperature: float = 1.0) -> float:
    return _OVER_LABELS.get(recipe.likelihood, F.mse_loss)(outputs / temperature, y).item()


def folds(data: TensorDataset, seed: int) -> list[tuple[TensorDataset, Tensor]]:
    """Five times, four fifths of the data and a mask of the rest."""
    fold = torch.randperm(len(data), generator=torch.Generator().manual_seed(seed)) % 5
    return [(TensorDataset(*data[fold != k]), fold == k) for k in range(5)]


def held_out(
    case: drawn.Drawn, seed: int, data: TensorDataset
) -> tuple[recipes.Module, tuple[Tensor, Tensor], float]:
    """A run on 80% at its best epoch, its outputs and targets on the rest, and a temperature."""
    rest, is_held = folds(data, seed)[0]
    x, y = data[is_held]
    module = case.trained(seed, rest, best := _BestEpoch(TensorDataset(x, y)))
    module.load_state_dict(best.weights)
    held = models.outputs(module, x), y
    choices = TEMPERATURES if case.recipe.likelihood in _OVER_LABELS else [1.0]
    return module, held, min(choices, key=partial(loss, case.recipe, *held))


def out_of_fold(case: drawn.Drawn, seed: int, data: TensorDataset) -> Tensor:
    """Each example's class probabilities, from the one of five runs that left it out."""
    x, parts = data.tensors[0], folds(data, seed)
    found = [models.outputs(case.trained(seed, rest), x[held]).softmax(1) for rest, held in parts]
    return torch.cat(found)[torch.cat([held.nonzero()[:, 0] for _, held in parts]).argsort()]
