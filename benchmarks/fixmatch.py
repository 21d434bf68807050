"""Tune FixMatch's threshold and temperature, beside labels alone and fixed thresholds."""

import argparse
import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks import data, models, runs
from lightning_marglik import Hyperparameter, MarginalLikelihoodTuner, Term
from lightning_marglik.likelihoods import Categorical, FixMatch

UNLABELED, EPOCHS = 4000, 40
LABELS = {"mnist": 50, "fashion": 250}
METHODS = ("labels only", "threshold 0.95", "threshold 0.7", "threshold 0.3", "literal", "tuned")


def distort(x: Tensor, strength: float) -> Tensor:
    """A random rotation, scaling, shear and shift of each image, all in one batched operation."""
    angle, zoom, shear, *shift = strength * (2 * torch.rand(5, len(x)) - 1)
    cos, sin = (math.pi / 7 * angle).cos() * (1 + zoom / 5), (math.pi / 7 * angle).sin()
    matrix = torch.stack([cos, shear / 4 - sin, shift[0] / 5, sin, cos, shift[1] / 5], 1)
    grid = F.affine_grid(matrix.view(-1, 2, 3), list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


def strong_view(x: Tensor) -> Tensor:
    """A distortion, a change of contrast, and a square cut out."""
    contrast, *centre = torch.rand(3, len(x), 1, 1, 1)
    grid = torch.linspace(0, 1, x.shape[-1])
    hole = ((grid[:, None] - centre[0]).abs() < 0.15) & ((grid - centre[1]).abs() < 0.15)
    black = x.min()
    return black + (distort(x, 0.7) - black) * (0.5 + contrast) * ~hole


class SemiSupervised(models.Classifier):
    """Batches hold unlabelled images. Each step draws its own labelled ones."""

    def __init__(self, method: str, labeled: TensorDataset) -> None:
        net = nn.Sequential(
            *(nn.Conv2d(1, 8, 5, 2, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10)),
        )
        super().__init__(net, "adam", 5e-4)
        self.labeled, self.uses_unlabeled = labeled, method != "labels only"
        start = float(method.split()[1]) if method.startswith("threshold") else 0.95
        self.threshold = Hyperparameter(start, bounds=(0.0, 1.0))
        self.temperature = Hyperparameter(1.0, bounds=(0.05, 1.0))
        self.supervised = Categorical()
        self.pseudo = FixMatch(self.threshold, self.temperature, normalize=method != "literal")

    def marglik_step(self, batch: list[Tensor]) -> list[Term]:
        x, y = self.labeled[torch.randint(len(self.labeled), (32,))]
        terms = [Term(self(distort(x, 0.3)), y, self.supervised, n_data=len(self.labeled))]
        if self.uses_unlabeled:
            with torch.no_grad():
                weak = self(batch[0])
            terms.append(Term(self(strong_view(batch[0])), weak, self.pseudo, n_data=UNLABELED))
        return terms

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        return sum(term.likelihood(term.output, term.target) for term in self.marglik_step(batch))


def train(method: str, dataset: str, seed: int, args: argparse.Namespace) -> dict[str, float]:
    split = data.images(dataset, UNLABELED, seed, args.data_dir)
    torch.manual_seed(seed)
    x, y = split.train.tensors
    chosen = torch.cat([(y == label).nonzero()[: LABELS[dataset] // 10, 0] for label in range(10)])
    module = SemiSupervised(method, TensorDataset(x[chosen], y[chosen]))
    tuner = MarginalLikelihoodTuner(prior="fixed", subset="last_layer")
    tuners = [tuner] if method in ("literal", "tuned") else []
    models.fit(module, TensorDataset(x), EPOCHS, *tuners, batch_size=100)
    values = {"threshold": float(module.threshold), "temperature": float(module.temperature)}
    return models.score(module, split.test) | values


def cell(method: str, dataset: str, args: argparse.Namespace) -> str:
    run = partial(train, method, dataset, args=args)
    results = runs.for_seeds(args, ("fixmatch", dataset, method), run)
    ends = ", ".join(
        f"{key} {runs.spread(results, key, 2)}" for key in ("threshold", "temperature")
    )
    return runs.spread(results, "error", 1) + (f" ({ends})" if method in METHODS[-2:] else "")


def main() -> None:
    options = runs.parser(__doc__)
    options.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    args = options.parse_args()
    rows = (
        [method, *(cell(method, dataset, args) for dataset in LABELS)] for method in args.methods
    )
    runs.print_table(["Test error %", *(f"{name}, {n} labels" for name, n in LABELS.items())], rows)


if __name__ == "__main__":
    main()
