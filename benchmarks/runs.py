"""Run experiments one thread each, and remember them, so that a benchmark can be resumed."""

import argparse
import json
import logging
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch


def parser(description: str | None) -> argparse.ArgumentParser:
    """The options that every benchmark takes."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--data-dir", type=Path, default=Path("data"))
    options.add_argument("--results-dir", type=Path, default=Path("results"))
    options.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    return options


def quiet_single_thread() -> None:
    """Decay drives dead weights to denormal numbers, which some processors are slow on."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"lightning\.")


def remembered(
    results_dir: Path, name: Sequence[object], run: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """The result of ``run`` and its CPU seconds, read from ``results_dir`` if it ran before."""
    path = results_dir / ("_".join(map(str, name)) + ".json")
    if not path.exists():
        quiet_single_thread()
        start = time.process_time()
        result = run()
        results_dir.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({**result, "seconds": time.process_time() - start}))
    return json.loads(path.read_text())


def for_seeds(
    args: argparse.Namespace,
    name: Sequence[object],
    run: Callable[[int], dict[str, Any]],
    most: int | None = None,
) -> list[dict[str, Any]]:
    """The remembered result of ``run(seed)`` for each seed, or for the first ``most``."""
    return [remembered(args.results_dir, (*name, s), partial(run, s)) for s in args.seeds[:most]]


def spread(results: Sequence[dict[str, Any]], key: str, digits: int) -> str:
    """The mean and the standard deviation over runs."""
    values = [result[key] for result in results]
    deviation = statistics.stdev(values) if len(values) > 1 else 0
    return f"{statistics.fmean(values):.{digits}f} ± {deviation:.{digits}f}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, a row as soon as it is ready."""
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
