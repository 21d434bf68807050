"""Tune ``q`` on 10,000 Fashion-MNIST labels of which some are wrong, beside fixed values."""

import argparse
from functools import partial
from typing import Any

import lightning as L
import torch
from torch import Tensor

from benchmarks import data, models, runs
from lightning_marglik import Hyperparameter, MarginalLikelihoodTuner
from lightning_marglik.likelihoods import GeneralizedCrossEntropy

EPOCHS, DECAY = 40, 1e-4
FIXED = ("q=0", "q=0.4", "q=0.7", "q=1")
# name: (where q starts, the tuner's options or None for no tuner)
METHODS: dict[str, tuple[float, dict[str, Any] | None]] = {
    **{name: (float(name[2:]), None) for name in FIXED},
    "ramp": (0.0, None),
    "literal": (0.01, {"prior": "fixed"}),
    "tuned": (0.01, {"prior": "fixed"}),
    "tuned from 0.7": (0.7, {"prior": "fixed"}),
    "with the prior": (0.01, {}),
}


class Robust(models.Classifier):
    def __init__(self, method: str) -> None:
        super().__init__(models.mlp(28), "adam", DECAY)
        self.is_ramp = method == "ramp"
        self.q = Hyperparameter(METHODS[method][0], bounds=(0.0, 1.0))
        self.loss = GeneralizedCrossEntropy(self.q, normalize=method != "literal")

    def on_train_epoch_start(self) -> None:
        if self.is_ramp:  # Blind: from 0 at the end of burn-in to 1 halfway through training.
            self.q.value.fill_(min(1, max(0, (self.current_epoch / EPOCHS - 0.1) / 0.4)))

    def training_step(self, batch: list[Tensor], _: int) -> Tensor:
        return self.loss(self(batch[0]), batch[1])


def train(method: str, noise: float, seed: int, args: argparse.Namespace) -> dict[str, float]:
    split = data.images("fashion", 10_000, seed, args.data_dir)
    torch.manual_seed(seed)
    wrong = split.train.tensors[1][: round(noise * 10_000)]
    wrong.copy_((wrong + torch.randint(1, 10, wrong.shape)) % 10)
    module, options = Robust(method), METHODS[method][1]
    callbacks: list[L.Callback] = [] if options is None else [MarginalLikelihoodTuner(**options)]
    models.fit(module, split.train, EPOCHS, *callbacks, batch_size=200)
    return models.score(module, split.test) | {"q": float(module.q)}


def cell(method: str, noise: float, args: argparse.Namespace) -> str:
    run = partial(train, method, noise, args=args)
    results = runs.for_seeds(args, ("noisy", noise, method), run)
    q = f" (q {runs.spread(results, 'q', 2)})" if METHODS[method][1] is not None else ""
    return runs.spread(results, "error", 1) + q


def main() -> None:
    options = runs.parser(__doc__)
    options.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options.add_argument("--noise", nargs="+", type=float, default=[0.0, 0.2, 0.4, 0.6])
    args = options.parse_args()
    rows = ([m, *(cell(m, noise, args) for noise in args.noise)] for m in args.methods)
    runs.print_table(["Test error %", *(f"{noise:.0%} wrong" for noise in args.noise)], rows)


if __name__ == "__main__":
    main()
