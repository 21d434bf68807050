"""The paper's two tasks on CIFAR-10, by the examples' own ``main`` at a size for a CPU."""

import argparse
import contextlib
import io
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks import runs
from examples import fixmatch, noisy_labels

TUNERS = {
    "diagonal": "--estimator diagonal",
    "diagonal, last layer": "--estimator diagonal --subset last_layer",
    "SLQ": "--estimator slq",
    "SLQ, last layer": "--estimator slq --subset last_layer",
    "the defaults": "--estimator default",
}
# name: (the example, each column's options, each baseline's, the values that are tuned)
TASKS = {
    "noisy": (
        noisy_labels.main,
        {"40% at random": "--noise 0.4", "CIFAR-10N": "--human"},
        {f"q = {q}": f"--estimator none --q {q}" for q in (0, 0.7, 1)},
        ["q"],
    ),
    "fixmatch": (
        fixmatch.main,
        {"250 labels": "--labels 250", "1,000 labels": "--labels 1000"},
        {"fixed": "--estimator none"},
        ["threshold", "temperature"],
    ),
}


def run(example: Callable, options: str, args: argparse.Namespace) -> dict[str, float]:
    data = ["--data-dir", str(args.data_dir.resolve())]
    with (
        tempfile.TemporaryDirectory() as logs,
        contextlib.chdir(logs),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        return example([*data, "--paper", "cifar10", "--small", *options.split()])


def rows(task: str, args: argparse.Namespace) -> Iterator[list[str]]:
    example, columns, baselines, tuned = TASKS[task]
    for method, options in (baselines | TUNERS).items():
        if not re.search(args.only, method):
            continue
        cells = [method]
        for column in columns.values():
            calls = [f"{column} {options} --seed {seed}" for seed in args.seeds]
            results = [
                runs.remembered(
                    args.results_dir, ["cifar", *call.split()], partial(run, example, call, args)
                )
                for call in calls
            ]
            ends = ", ".join(runs.spread(results, name, 2) for name in tuned)
            cells.append(runs.spread(results, "error", 1) + f" ({ends})" * (method in TUNERS))
        yield cells


def main() -> None:
    options = runs.parser(__doc__)
    options.add_argument("task", choices=TASKS)
    options.add_argument("--only", default="", help="a regular expression for the rows")
    args = options.parse_args()
    runs.print_table(["Test error %", *TASKS[args.task][1]], rows(args.task, args))


if __name__ == "__main__":
    main()
