"""SLQ with its defaults against Exact, on trained networks, in float32."""

import argparse
import resource
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn
from torchvision.models import resnet18

from benchmarks import data, models, runs
from lightning_marglik import Evidence, MarginalLikelihoodTuner, log_evidence
from lightning_marglik.estimators import SLQ, Exact, LogDetEstimator

LABELS, EPOCHS = 100, 60
NETWORKS = {
    "MLP": lambda: models.mlp(8, width=32),
    "CNN with BatchNorm": lambda: models.cnn(8, batch_norm=True, width=4),
    "transformer": lambda: models.Transformer(side=8, patch=4, width=16, depth=1),
}


def trained(
    network: str, args: argparse.Namespace, *tuners: MarginalLikelihoodTuner
) -> tuple[nn.Module, list]:
    split = data.images("digits", LABELS, 0, args.data_dir)
    torch.manual_seed(0)
    module = models.Classifier(NETWORKS[network](), "sgd", 1e-3)
    models.fit(module, split.train, EPOCHS, *tuners, batch_size=25)
    return module, [split.train.tensors]


def accuracy(
    network: str, precision: float, seeds: int, args: argparse.Namespace
) -> dict[str, Any]:
    options = {"likelihood": "categorical", "prior_precision": precision, "prior": "layerwise"}
    estimate = partial(log_evidence, *trained(network, args), **options)
    exact, found = (
        estimate(estimator=Exact()),
        [estimate(estimator=SLQ(), seed=s) for s in range(seeds)],
    )

    def errors(field: str) -> list[float]:
        return [abs(getattr(e, field) / getattr(exact, field) - 1) for e in found]

    def cosine(evidence: Evidence) -> float:
        ours, theirs = (torch.stack(list(e.gradient.values())) for e in (evidence, exact))
        return torch.cosine_similarity(ours, theirs, 0).item()

    return {
        "log_det": errors("log_det"),
        "effective": errors("effective_parameters"),
        "covered": sum(abs(e.log_det - exact.log_det) <= 1.96 * e.stderr for e in found),
        "cosine": min(map(cosine, found)),
        "products": sum(e.products for e in found) / seeds,
        "converged": sum(e.converged for e in found),
    }


def accuracy_rows(args: argparse.Namespace) -> Iterator[list[object]]:
    for network in NETWORKS:
        for precision in (0.01, 1.0, 100.0):
            seeds = args.probe_seeds if precision == 1 else max(1, args.probe_seeds // 10)
            name = ("slq", network, precision, seeds)
            r = runs.remembered(
                args.results_dir, name, partial(accuracy, network, precision, seeds, args)
            )
            yield [
                f"{network}, λ = {precision:g}",
                *(f"{max(r[key]):.1%}" for key in ("log_det", "effective")),
                f"{r['covered']} of {seeds}",
                f"{r['cosine']:.4f}",
                f"{r['products']:.0f}",
            ]


def tuning(network: str, prior: str, args: argparse.Namespace) -> dict[str, float]:
    def final(estimator: LogDetEstimator) -> torch.Tensor:
        tuner = MarginalLikelihoodTuner(
            likelihood="categorical", prior=prior, estimator=estimator, every_n_epochs=8
        )
        trained(network, args, tuner)
        return torch.stack(list(tuner.hyperparameters.values()))

    return {"worst": (final(SLQ()) / final(Exact()) - 1).abs().max().item()}


def memory() -> dict[str, float]:
    """Run first, because the peak is the process's."""
    torch.manual_seed(0)
    net, batch = (
        resnet18(num_classes=1000),
        (torch.randn(16, 3, 32, 32), torch.randint(1000, (16,))),
    )
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    evidence = log_evidence(
        net, [batch], likelihood="categorical", estimator=SLQ(steps=30, probes=1)
    )
    growth = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    return {
        "MB": growth / 1e6,
        "copies": growth / (4 * evidence.n_weights),
        "weights": evidence.n_weights,
    }


def main() -> None:
    options = runs.parser(__doc__)
    options.add_argument("--probe-seeds", type=int, default=100, help="at λ = 1; a tenth elsewhere")
    args = options.parse_args()
    peak = runs.remembered(args.results_dir, ("slq", "memory"), memory)
    print(
        "ResNet-18, 30 steps: {MB:.0f} MB, {copies:.1f} copies of {weights:,} weights\n".format(
            **peak
        )
    )
    header = ["Problem", "Worst `log_det` error", "Worst error in effective parameters"]
    runs.print_table(
        [*header, "Interval covers", "Worst gradient cosine", "Products"], accuracy_rows(args)
    )
    print()
    for network, prior in product(NETWORKS, ("scalar", "layerwise")):
        run = partial(tuning, network, prior, args)
        gap = runs.remembered(args.results_dir, ("slq", network, prior), run)["worst"]
        print(f"{network}, {prior}: tuned precisions are at most {gap:.1%} from Exact's")


if __name__ == "__main__":
    main()
