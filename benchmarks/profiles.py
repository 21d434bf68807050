"""Where the time goes, here and in the peers, in the work that ``benchmarks.speed`` times."""

import cProfile
import pstats
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks import data, models, runs, speed
from benchmarks.timing import timed

KERNELS = {
    "Convolutions": "convolution|conv2d",
    "Matrix products": "::(add|b)?mm",
    "Factorisations": "linalg_|cholesky",
}
PARTS = {
    "updates": ("tuner.py", "_update"),
    "of which residuals": ("residuals.py", "of_batch"),
    "factors": ("blocks.py", "statistics"),
    "their spectra": ("blocks.py", "log_det"),
    "decay in each step": ("penalty.py", "add"),
}


def milliseconds(work: speed.Work) -> list[float]:
    """In each kind of kernel, and in all else: small operations, copies and Python."""

    def in_kernels() -> list[float]:
        with torch.autograd.profiler.profile() as profile:
            work()
        events = profile.key_averages()
        return [
            sum(e.self_cpu_time_total for e in events if re.search(pattern, e.key)) / 1e3
            for pattern in KERNELS.values()
        ]

    total = 1e3 * min(timed(work)[1] for _ in range(4))
    kernels = min((in_kernels() for _ in range(3)), key=sum)
    return [*kernels, total - sum(kernels)]


def rows() -> Iterator[list[str]]:
    def row(label: str, own: speed.Work, peer: speed.Work) -> list[str]:
        pairs = zip(milliseconds(peer), milliseconds(own), strict=True)
        return [label, *(f"{mine:.0f} / {theirs:.0f}" for theirs, mine in pairs)]

    for contest in speed.contests():
        with suppress(*speed.CANNOT_RUN):
            yield row(*contest)
    for name, own, peer, _ in speed.product_contests():
        yield row(f"{name}: one product; curvlinops", own, peer)


def shares_of_a_run(net: torch.nn.Module, data_dir: Path) -> str:
    profile = cProfile.Profile()
    profile.runcall(speed.lightning, net, data.images("fashion", 1000, 0, data_dir).train, 60)
    stats = pstats.Stats(profile)
    seconds = {(Path(file).name, name): own[3] for (file, _, name), own in stats.stats.items()}
    return ", ".join(f"{part} {seconds[key] / stats.total_tt:.0%}" for part, key in PARTS.items())


def main() -> None:
    args = runs.parser(__doc__).parse_args()
    runs.quiet_single_thread()
    runs.print_table(["Milliseconds, ours / the peer's", *KERNELS, "All else"], rows())
    for make in models.mlp, models.cnn:
        print(f"A tuned {make.__name__} on 1,000 labels:", shares_of_a_run(make(28), args.data_dir))


if __name__ == "__main__":
    main()
