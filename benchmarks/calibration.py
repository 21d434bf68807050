"""The share of held-out points inside the predictive's 95% interval, on synthetic regression."""

from functools import partial

import torch

from benchmarks import runs
from examples.regression_bands import coverage, draw, fit


def run(depth: int, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    return {"coverage": 100 * coverage(fit(depth, *draw(150), epochs=1000)[0])}


def main() -> None:
    args = runs.parser(__doc__).parse_args()
    for depth in (1, 3):
        results = [
            runs.remembered(args.results_dir, ("coverage", depth, seed), partial(run, depth, seed))
            for seed in args.seeds
        ]
        print(f"Depth {depth}: {runs.spread(results, 'coverage', 1)}%")


if __name__ == "__main__":
    main()
