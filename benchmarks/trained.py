"""Trained modules that are kept on disk, for the benchmarks of what comes after training."""

import argparse
import re
import time
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader

from benchmarks import data, models, recipes, runs
from lightning_marglik import MarginalLikelihoodTuner


class Run(NamedTuple):
    module: recipes.Module
    tuner: MarginalLikelihoodTuner | None
    split: data.Split
    epoch: float  # The CPU seconds of one.

    @property
    def loader(self) -> DataLoader:
        return DataLoader(self.split.train, self.module.recipe.batch_size)


def built(recipe: recipes.Recipe, decay: float, seed: int) -> recipes.Module:
    torch.manual_seed(seed)
    return recipes.Module(recipe, decay)


def trained(
    name: str, recipe: recipes.Recipe, decay: float, is_tuned: bool, args: argparse.Namespace
) -> Run:
    """With the first seed."""
    runs.quiet_single_thread()
    seed = args.seeds[0]
    split = recipe.load(seed, args.data_dir)
    module, tuners = built(recipe, decay, seed), [MarginalLikelihoodTuner()] * is_tuned
    path = args.results_dir / (re.sub(r"\W+", "-", f"trained {name} {is_tuned} {seed}") + ".pt")
    if not path.exists():
        start = time.process_time()
        models.fit(module, split.train, recipe.epochs, *tuners, batch_size=recipe.batch_size)
        epoch = (time.process_time() - start) / recipe.epochs
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save([epoch, *(part.state_dict() for part in (module, *tuners))], path)
    epoch, *states = torch.load(path)
    for part, state in zip((module, *tuners), states, strict=True):
        part.load_state_dict(state)
    return Run(module.eval(), tuners[0] if tuners else None, split, epoch)
