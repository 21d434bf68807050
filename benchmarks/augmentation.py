"""Learned augmentation on transformed images, beside none and beside the true one."""

import argparse
import re
import time
from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import AdamW
from torch.utils.data import TensorDataset

from benchmarks import data, models, recipes, runs
from benchmarks.weight_decay import Result, mean
from examples.vision import five_convolutions
from lightning_marglik import MarginalLikelihoodTuner
from lightning_marglik.augmentation import Affine, Averaged

SIDE, LABELS, TESTS, EPOCHS = 14, 1000, 4000, 100
# What each image is changed by, at most.
TRUTHS = {
    "plain": {},
    "rotated": {"rotation": 90.0},
    "shifted": {"shift_x": 3.0, "shift_y": 3.0},
    "scaled": {"scale_x": 100.0, "scale_y": 100.0},
}
NETWORKS = {
    "MLP": partial(models.mlp, SIDE, width=256, depth=1),
    "CNN": partial(models.cnn, SIDE, width=8),
}


def distorted(x: Tensor, truth: dict[str, float], stream: torch.Generator) -> Tensor:
    """Each image by its own amounts, with torch's own grid, and then at half its size."""
    turn, wider, taller, *shifts = 2 * torch.rand(5, len(x), generator=stream) - 1
    turn = (turn * truth.get("rotation", 0)).deg2rad()
    wider, taller = ((1 + truth.get("scale_x", 0) / 100) ** each for each in (wider, taller))
    across, down = (2 * shift * truth.get("shift_x", 0) / SIDE for shift in shifts)
    cos, sin = turn.cos(), turn.sin()
    entries = wider * cos, -taller * sin, across, wider * sin, taller * cos, down
    matrices = torch.stack(entries, 1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(x.shape), align_corners=False)
    black = x.min()
    return black + F.avg_pool2d(F.grid_sample(x - black, grid, align_corners=False), 2)


def train(task: tuple[str, str, str], method: str, seed: int, args: argparse.Namespace) -> Result:
    name, kind, network = task
    stream = torch.Generator().manual_seed(seed)
    parts = [part[:TESTS] for part in data.images(name, LABELS, seed, args.data_dir)]
    if name != "cifar":
        parts = [(distorted(x, TRUTHS[kind], stream), y) for x, y in parts]
    torch.manual_seed(seed)
    net: nn.Module = five_convolutions() if name == "cifar" else NETWORKS[network]()
    if method != "none":
        net = Averaged(net, Affine() if method == "learned" else Affine(**TRUTHS[kind], others=0))
    epochs = EPOCHS // 2 if name == "cifar" else EPOCHS
    recipe = recipes.Recipe(None, lambda: net, AdamW, 3e-3, epochs, cosine=True)
    module = recipes.Module(recipe, recipe.decay)
    tuners = [MarginalLikelihoodTuner()] if method == "learned" else []
    start = time.process_time()
    models.fit(module, TensorDataset(*parts[0]), epochs, *tuners)
    result = {"training": time.process_time() - start}
    result |= {n.split(".")[-1]: v.item() for t in tuners for n, v in t.hyperparameters.items()}
    return result | models.score(module, TensorDataset(*parts[1]))


def rows(args: argparse.Namespace) -> Iterator[list[str]]:
    for task in [*product(("mnist", "fashion"), TRUTHS, NETWORKS), ("cifar", "plain", "CNN")]:
        if not re.search(args.only, label := ", ".join(task)):
            continue
        truth = TRUTHS[task[1]]
        most = 1 if task[0] == "cifar" else None
        found = {
            method: runs.for_seeds(
                args, ("augmentation", *task, method), partial(train, task, method, args=args), most
            )
            for method in ("none", "learned", "true")[: 3 if truth else 2]
        }
        errors = {method: mean(results, "error") for method, results in found.items()}
        cells = [label, *(f"{error:.1f}" for error in errors.values())]
        if not truth:
            yield [*cells, "", "", "", ""]
            continue
        share = (errors["none"] - errors["learned"]) / (errors["none"] - errors["true"])
        amounts = ", ".join(f"{mean(found['learned'], name) / x:.0%}" for name, x in truth.items())
        cost = mean(found["learned"], "training") / mean(found["true"], "training")
        yield [*cells, f"{share:.0%}", amounts, f"{cost:.1f}×"]


def main() -> None:
    options = runs.parser(__doc__)
    options.add_argument("--only", default="", help="a regular expression for the rows")
    header = ["None", "Learned", "True", "Share of the gain", "Amount found", "Cost over true"]
    runs.print_table(["Test error %", *header], rows(options.parse_args()))


if __name__ == "__main__":
    main()
