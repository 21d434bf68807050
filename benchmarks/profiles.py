"""Where the time goes, in the work that ``benchmarks.speed`` times."""

import cProfile
import pstats
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import data, models, runs
from benchmarks.speed import NETWORKS, ours
from benchmarks.timing import random_batches
from lightning_marglik import MarginalLikelihoodTuner
from lightning_marglik.estimators import KFAC, SLQ, Diagonal, Exact

# label: (file, function). The times include callees, and no part contains another.
ESTIMATE = {
    "forward passes": ("objective.py", "terms"),
    "backward passes": ("columns.py", "__init__"),
    "finding sites": ("sites.py", "__call__"),
    "factors": ("kfac.py", "_factor"),
    "patches": ("rules.py", "_patches"),
    "per-example gradients": ("rules.py", "gradients"),
    "eigenvalues": ("kfac.py", "spectrum"),
    "Cholesky and inverse": ("weight_space.py", "log_det_and_inverse"),
    "J v": ("linearization.py", "push"),
    "Jᵀ v": ("products.py", "pull"),
}
RUN = {"SLQ calibration": ("calibrated.py", "_measure"), "K-FAC": ("kfac.py", "estimate")}


def shares(work: Callable[[], object], parts: dict[str, tuple[str, str]]) -> str:
    profile = cProfile.Profile(time.process_time)
    profile.runcall(work)
    stats, found = pstats.Stats(profile), dict.fromkeys(parts.values(), 0.0)
    for (file, _, function), (*_, cumulative, _) in stats.stats.items():
        if (Path(file).name, function) in found:
            found[Path(file).name, function] += cumulative / stats.total_tt
    ranked = sorted(parts, key=lambda label: -found[parts[label]])
    return ", ".join(
        f"{name} {found[parts[name]]:.0%}" for name in ranked if found[parts[name]] > 0.05
    )


def rows(data_dir: Path) -> Iterator[list[str]]:
    for name in ("MLP", "CNN"):
        make, *sizes = NETWORKS[name]
        estimate = partial(ours, make(), random_batches(*sizes))
        estimate(Diagonal(curvature="fisher"))
        work = [
            KFAC(curvature="fisher"),
            KFAC(),
            Diagonal(curvature="fisher"),
            Diagonal(),
            SLQ(probes=1, steps=8),
        ]
        for estimator in work:
            yield [f"{name}: {estimator.name}", shares(partial(estimate, estimator), ESTIMATE)]
    make, *sizes = NETWORKS["MLP"]
    yield [
        "MLP: exact last layer",
        shares(partial(ours, make(), random_batches(*sizes), Exact(), "last_layer"), ESTIMATE),
    ]
    train = data.images("fashion", 1000, 0, data_dir).train
    tuner = MarginalLikelihoodTuner(likelihood="categorical")
    yield [
        "CNN: a tuned run on 1,000 labels",
        shares(partial(models.fit, models.Classifier(models.cnn(28)), train, 60, tuner), RUN),
    ]


if __name__ == "__main__":
    runs.quiet_single_thread()
    runs.print_table(
        ["Work", "Shares of its time"], rows(runs.parser(__doc__).parse_args().data_dir)
    )
