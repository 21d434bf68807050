"""Time this package beside laplace-torch, curvlinops and BackPACK. Needs the ``peers`` extra.

Run it on a quiet machine. Everything uses one thread, and rivals take turns.
"""

import argparse
import copy
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import data, models, peers, runs
from benchmarks.timing import gradient_pass, measure, random_batches, timed
from examples.vision import WideResNet
from lightning_marglik import MarginalLikelihoodTuner, log_evidence
from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.curvature.products import Products
from lightning_marglik.estimators import KFAC, SLQ, Auto, Diagonal, Exact, LogDetEstimator
from lightning_marglik.laplace import Laplace
from lightning_marglik.likelihoods import GeneralizedCrossEntropy
from lightning_marglik.objective import Objective
from lightning_marglik.priors import Prior, group_labels
from lightning_marglik.ranks import Ranks
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.tuning.hyper_optimizer import HyperOptimizer

Rows = Iterator[list[str]]
Work = Callable[[], Any]
CANNOT_RUN = (NotImplementedError, ValueError, AssertionError, RuntimeError, AttributeError)
# name: (the network, an input's shape, examples, the batch size)
NETWORKS = {
    "MLP": (lambda: models.mlp(28), (1, 28, 28), 2048, 128),
    "CNN": (lambda: models.cnn(28), (1, 28, 28), 1024, 128),
    "transformer": (lambda: models.Transformer(28, 7, 32, 2), (1, 28, 28), 512, 128),
    "WideResNet": (lambda: WideResNet(10), (3, 32, 32), 32, 16),
}


def ours(net: nn.Module, batches: list, estimator: LogDetEstimator, subset: str = "all") -> float:
    return log_evidence(
        net, batches, likelihood="categorical", estimator=estimator, subset=subset
    ).log_det


def versus(label: str, own: Work, peer: Work, repeats: int) -> list[str]:
    try:
        theirs, mine = measure(peer, own, repeats=repeats)
    except CANNOT_RUN as error:
        (mine,) = measure(own, repeats=1)
        return [
            label,
            f"{mine.seconds:.3f}",
            f"cannot run ({type(error).__name__})",
            "",
            f"{mine.megabytes:.0f}",
            "",
        ]
    gap = abs(mine.result / theirs.result - 1)
    speed = f"{theirs.seconds / mine.seconds:.1f}×" if gap < 0.1 else "another quantity"
    memory = f"{mine.megabytes:.0f} / {theirs.megabytes:.0f}"
    return [label, f"{mine.seconds:.3f}", f"{theirs.seconds:.3f}", speed, memory, f"{gap:.1%}"]


def contests() -> Iterator[tuple[str, Work, Work]]:
    """Each estimate's label, our way to make it, and the peer's."""
    for name, (make, *sizes) in NETWORKS.items():
        torch.manual_seed(0)
        net, batches = make().eval(), random_batches(*sizes)
        own = partial(ours, net, batches)
        laplace, backpack = (
            partial(f, net, batches) for f in (peers.by_laplace, peers.by_backpack)
        )
        for kind in ("fisher",) if name == "WideResNet" else ("fisher", "ggn"):
            yield (
                f"{name}: K-FAC, {kind}; laplace-torch",
                partial(own, KFAC(curvature=kind)),
                partial(laplace, "all", "kron", kind == "fisher"),
            )
            yield (
                f"{name}: diagonal, {kind}; BackPACK",
                partial(own, Diagonal(curvature=kind)),
                partial(backpack, kind == "fisher"),
            )
        if name in ("MLP", "transformer"):
            last = partial(own, Exact(), "last_layer"), partial(laplace, "last_layer", "full")
            yield f"{name}: exact last layer; laplace-torch", *last
        if name in ("MLP", "CNN"):
            yield (
                f"{name}: exact last layer, 256 examples; laplace-torch",
                partial(ours, net, batches[:2], Exact(), "last_layer"),
                partial(peers.by_laplace, net, batches[:2], "last_layer", "full"),
            )


def estimators(args: argparse.Namespace) -> Rows:
    return (versus(*contest, args.repeats) for contest in contests())


@contextmanager
def opened(objective: Objective, batches: list) -> Iterator[tuple[Laplace, Curvature, Prior]]:
    names, sample = (
        list(objective.parameters),
        Sample([*map(Snapshot.around, batches)], Ranks(objective.device)),
    )
    laplace = Laplace(objective, "all", names, sample)
    with laplace.open(sample, names) as curvature:
        yield laplace, curvature, Prior.over(group_labels(names, "scalar"), objective.device)


def product_contests() -> Iterator[tuple[str, Work, Work, Work]]:
    """Each network's name, our product, the peer's, and a gradient step on the same batches."""
    graded = torch.enable_grad()
    for name, (make, *sizes) in NETWORKS.items():
        net, batches = make().eval(), random_batches(*sizes)
        peer = peers.ggn_operator(net, batches)
        with opened(Objective(copy.deepcopy(net), "categorical"), batches) as (_, curvature, prior):
            root = Products(curvature, prior.precision, "ggn", 2**31)
            vector = torch.randn(curvature.n_weights)
            yield (
                name,
                partial(_product, root, vector),
                graded(partial(operator.matmul, peer, vector)),
                graded(partial(gradient_pass, net, batches)),
            )


def _product(root: Products, vector: torch.Tensor) -> torch.Tensor:
    return root.pull(root.push(vector[None]))[0]


def products(args: argparse.Namespace) -> Rows:
    for name, *work in product_contests():
        mine, theirs, step = measure(*work, repeats=args.repeats)
        gap = (mine.result - theirs.result).norm() / theirs.result.norm()
        speed = f"{theirs.seconds / mine.seconds:.1f}×"
        yield [name, f"{mine.seconds / step.seconds:.2f}", speed, f"{gap:.0e}"]


def costs(args: argparse.Namespace) -> Rows:
    objective = Objective(models.cnn(28), GeneralizedCrossEntropy())
    with opened(objective, random_batches((1, 28, 28), 2048, 128)) as (laplace, curvature, prior):
        found, seconds = timed(lambda: laplace.measure(curvature, prior, KFAC(curvature="fisher")))
        precision = prior.precision
        optimizer = HyperOptimizer(objective, precision.values, MarginalLikelihoodTuner().settings)
        state = SimpleNamespace(prior=prior, hyper_optimizer={})
        step = partial(
            optimizer.step, state, found, found.log_det, precision.per_group(found.squares)
        )
        stepping = min(timed(step)[1] for _ in range(args.repeats))
    yield [
        "30 hyper-steps, as a share of the update (CNN)",
        f"{stepping / (stepping + seconds):.1%}",
    ]

    net, batches = WideResNet(10), random_batches((3, 32, 32), 128, 64)
    update = partial(
        log_evidence, net, batches, likelihood="categorical", estimator=Auto(), n_data=50_000
    )
    mine, step = measure(update, partial(gradient_pass, net, batches), repeats=1)
    yield [
        "Peak memory of a default update over a training step's (WideResNet)",
        f"{mine.megabytes / step.megabytes:.2f}×",
    ]

    def kfac(examples: int, depth: int) -> Work:
        batches = random_batches((1, 8, 8), examples, 128)
        return partial(ours, models.mlp(8, depth=depth), batches, KFAC(curvature="fisher"))

    base, more, deeper = measure(
        kfac(2048, 2), kfac(20_480, 2), kfac(2048, 20), repeats=args.repeats
    )
    yield [
        "Ten times the examples: time, memory",
        f"{more.seconds / base.seconds:.1f}×, {more.megabytes / base.megabytes:.2f}×",
    ]
    yield ["Ten times the depth: time", f"{deeper.seconds / base.seconds:.1f}×"]


def predictions(args: argparse.Namespace) -> Rows:
    train, test = data.images("fashion", 1000, 0, args.data_dir)
    loader = DataLoader(train, 128)
    for make, subset in product((models.mlp, models.cnn), ("last_layer", "all")):
        module, tuner = models.Classifier(make(28)), MarginalLikelihoodTuner()
        models.fit(module, train, 5, tuner)
        x = test[: 1000 if subset == "last_layer" else 32][0]
        ours = tuner.posterior(module, loader, estimator=KFAC(), subset=subset).predict
        theirs = peers.posterior(module.net.eval(), loader, subset)
        mine, peer = measure(partial(ours, x), partial(theirs, x), repeats=args.repeats)
        label = f"{make.__name__.upper()}, {subset}, {len(x):,} inputs"
        yield [label, f"{mine.seconds:.3f}", f"{peer.seconds / mine.seconds:.1f}×"]


def lightning(
    net: nn.Module, train: TensorDataset, epochs: int, tune: bool = True, **options: Any
) -> nn.Module:
    module, tuner = models.Classifier(net), MarginalLikelihoodTuner(**options)
    models.fit(module, train, epochs, *([tuner] if tune else []))
    return module


def whole_runs(args: argparse.Namespace) -> Rows:
    def run(method: Callable, make: Callable, labels: int, epochs: int, seed: int) -> list[float]:
        split = data.images("fashion", labels, seed, args.data_dir)
        torch.manual_seed(seed)
        net, seconds = timed(partial(method, make(28), split.train, epochs))
        return [seconds, models.score(net, split.test)["nll"]]

    methods = partial(lightning, tune=False), lightning, peers.tuned_by_laplace
    for method in methods:
        run(method, models.mlp, 100, 3, 0)  # Imports and caches are paid for before the clock runs.
    tasks = (models.mlp, 1000, 60), (models.cnn, 1000, 60), (models.cnn, 60_000, 3)
    by_slq = methods[0], partial(lightning, estimator=SLQ(), subset="last_layer")
    for task, rivals in zip(
        (*tasks, tasks[1]), (methods, methods, methods[:2], by_slq), strict=True
    ):
        make, labels, epochs = task
        results = [[run(method, *task, seed) for method in rivals] for seed in args.seeds]
        means = torch.tensor(results).mean(0).tolist()
        cells = [f"{seconds:.1f} s ({nll:.3f})" for seconds, nll in means]
        untuned, tuned, *peer = (seconds for seconds, _ in means)
        yield [
            f"{make.__name__.upper()}, {labels:,} labels, {epochs} epochs"
            + ", `SLQ()` on the last layer" * (rivals is by_slq),
            *cells[:2],
            f"{tuned / untuned:.2f}×",
            *([cells[2], f"{peer[0] / tuned:.1f}×"] if peer else ["not run", ""]),
        ]


TABLES = {
    whole_runs: ["Run (test NLL)", "Untuned", "Tuned", "Cost", "`marglik_training`", "Faster by"],
    estimators: [
        "Work; peer",
        "Seconds",
        "Peer's",
        "Faster by",
        "Peak MB / peer's",
        "Gap in `log_det`",
    ],
    products: ["One GGN product", "In gradient steps", "Faster than curvlinops by", "Relative gap"],
    predictions: ["`predict` with K-FAC", "Seconds", "Faster than laplace-torch by"],
    costs: ["Cost", "Measured"],
}


def main() -> None:
    options = runs.parser(__doc__)
    options.add_argument("--repeats", type=int, default=5)
    options.add_argument("--tables", nargs="+", default=[table.__name__ for table in TABLES])
    args = options.parse_args()
    runs.quiet_single_thread()
    for table, header in TABLES.items():
        if table.__name__ in args.tables:
            runs.print_table(header, table(args))
            print()


if __name__ == "__main__":
    main()
