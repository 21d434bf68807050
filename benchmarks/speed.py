"""Time this package beside laplace-torch, curvlinops and BackPACK. Needs the ``peers`` extra.

Run it on a quiet machine. Everything uses one thread, and rivals take turns.
"""

import argparse
import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
from backpack import backpack, extend
from backpack.extensions import DiagGGNExact, DiagGGNMC
from curvlinops import GGNLinearOperator
from laplace import Laplace, marglik_training
from laplace.curvature import CurvlinopsGGN
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import data, models, runs
from benchmarks.timing import gradient_pass, measure, random_batches, timed
from examples.vision import WideResNet
from lightning_marglik import MarginalLikelihoodTuner, log_evidence
from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.curvature.products import Products
from lightning_marglik.estimators import KFAC, Auto, Diagonal, Exact, LogDetEstimator
from lightning_marglik.evidence import Estimate
from lightning_marglik.likelihoods import GeneralizedCrossEntropy
from lightning_marglik.objective import Objective
from lightning_marglik.priors import Prior, group_labels, parameters_of
from lightning_marglik.ranks import Ranks
from lightning_marglik.update import Updater

Rows = Iterator[list[str]]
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


def by_laplace(
    net: nn.Module, batches: list, subset: str, structure: str, sampled: bool = False
) -> float:
    class Batched(DataLoader):
        def __iter__(self) -> Iterator:
            return iter(batches)

    laplace = Laplace(
        net,
        "classification",
        subset,
        structure,
        backend=CurvlinopsGGN,
        backend_kwargs={"stochastic": sampled},
    )
    laplace.fit(Batched(range(sum(len(y) for _, y in batches))))
    return laplace.log_det_ratio.item()


def by_backpack(net: nn.Module, batches: list, sampled: bool) -> float:
    net, loss = extend(copy.deepcopy(net)), extend(nn.CrossEntropyLoss(reduction="sum"))
    extension, total = DiagGGNMC() if sampled else DiagGGNExact(), 0
    for x, y in batches:
        with backpack(extension):
            loss(net(x), y).backward()
        total += torch.cat([getattr(p, extension.savefield).flatten() for p in net.parameters()])
    return total.log1p().sum().item()


def versus(
    label: str, own: Callable[[], float], peer: Callable[[], float], repeats: int
) -> list[str]:
    try:
        theirs, mine = measure(peer, own, repeats=repeats)
    except (NotImplementedError, ValueError, AssertionError, RuntimeError, AttributeError) as error:
        (mine,) = measure(own, repeats=1)
        return [
            label,
            f"{mine.seconds:.2f}",
            f"cannot run ({type(error).__name__})",
            "",
            f"{mine.megabytes:.0f}",
            "",
        ]
    gap = abs(mine.result / theirs.result - 1)
    speed = f"{theirs.seconds / mine.seconds:.1f}×" if gap < 0.1 else "another quantity"
    memory = f"{mine.megabytes:.0f} / {theirs.megabytes:.0f}"
    return [label, f"{mine.seconds:.2f}", f"{theirs.seconds:.2f}", speed, memory, f"{gap:.1%}"]


def estimators(args: argparse.Namespace) -> Rows:
    for name, (make, *sizes) in NETWORKS.items():
        torch.manual_seed(0)
        net, batches = make().eval(), random_batches(*sizes)
        own, laplace = partial(ours, net, batches), partial(by_laplace, net, batches)
        for kind, sampled in (("fisher", True), ("ggn", False))[: 1 if name == "WideResNet" else 2]:
            kfac = partial(own, KFAC(curvature=kind)), partial(laplace, "all", "kron", sampled)
            yield versus(f"{name}: K-FAC, {kind}; laplace-torch", *kfac, args.repeats)
            diagonal = (
                partial(own, Diagonal(curvature=kind)),
                partial(by_backpack, net, batches, sampled),
            )
            yield versus(f"{name}: diagonal, {kind}; BackPACK", *diagonal, args.repeats)
        if name in ("MLP", "transformer"):
            last = partial(own, Exact(), "last_layer"), partial(laplace, "last_layer", "full")
            yield versus(f"{name}: exact last layer; laplace-torch", *last, args.repeats)


def inside(
    objective: Objective, batches: list, work: Callable[[Curvature, Prior], list[str]]
) -> list[str]:
    names, ranks = list(parameters_of(objective.model)), Ranks(objective.device)
    prior = Prior(group_labels(names, "scalar"), objective.device)
    with guarded(objective, names, ranks) as weights:
        return work(Curvature(objective, weights, Sample(batches, ranks)), prior)


def products(args: argparse.Namespace) -> Rows:
    for name, (make, *sizes) in NETWORKS.items():
        net, batches = make().eval(), random_batches(*sizes)
        yield [
            name,
            *inside(
                Objective(copy.deepcopy(net), "categorical"),
                batches,
                partial(_product, net, batches, args.repeats),
            ),
        ]


def _product(
    net: nn.Module, batches: list, repeats: int, curvature: Curvature, prior: Prior
) -> list[str]:
    root, vector = (
        Products(curvature, prior.precision, "ggn", 2**31),
        torch.randn(curvature.n_weights),
    )
    loss = nn.CrossEntropyLoss(reduction="sum")
    peer = GGNLinearOperator(net, loss, list(net.parameters()), batches, check_deterministic=False)
    graded = torch.enable_grad()
    mine, step, theirs = measure(
        lambda: root.pull(root.push(vector[None]))[0],
        graded(partial(gradient_pass, net, batches)),
        graded(lambda: peer @ vector),
        repeats=repeats,
    )
    gap = (mine.result - theirs.result).norm() / theirs.result.norm()
    return [
        f"{mine.seconds / step.seconds:.2f}",
        f"{theirs.seconds / mine.seconds:.1f}×",
        f"{gap:.0e}",
    ]


def costs(args: argparse.Namespace) -> Rows:
    objective = Objective(models.cnn(28), GeneralizedCrossEntropy())
    updater = partial(Updater, objective, fixed_point=True, steps=30, clip=None, configure=None)

    def share(curvature: Curvature, prior: Prior) -> list[str]:
        estimate, seconds = timed(lambda: Estimate(curvature, prior, KFAC(curvature="fisher")))
        update = updater(prior)
        stepping = min(timed(lambda: update(estimate))[1] for _ in range(args.repeats))
        return [
            "30 hyper-steps, as a share of the update (CNN)",
            f"{stepping / (stepping + seconds):.1%}",
        ]

    yield inside(objective, random_batches((1, 28, 28), 2048, 128), share)

    net, batches = WideResNet(10), random_batches((3, 32, 32), 64, 64)
    update = partial(
        log_evidence, net, batches, likelihood="categorical", estimator=Auto(), n_data=50_000
    )
    mine, step = measure(update, partial(gradient_pass, net, batches), repeats=1)
    yield [
        "Peak memory of a default update over a training step's (WideResNet)",
        f"{mine.megabytes / step.megabytes:.2f}×",
    ]

    def kfac(examples: int, depth: int) -> Callable[[], float]:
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


def whole_runs(args: argparse.Namespace) -> Rows:
    def lightning(make: Callable, split: data.Split, epochs: int, tune: bool) -> nn.Module:
        torch.manual_seed(0)
        module, tuner = (
            models.Classifier(make(28)),
            MarginalLikelihoodTuner(likelihood="categorical"),
        )
        models.fit(module, split.train, epochs, *([tuner] if tune else []))
        return module

    def laplace(make: Callable, train: TensorDataset, epochs: int) -> nn.Module:
        torch.manual_seed(0)
        return marglik_training(make(28), DataLoader(train, 64, shuffle=True), n_epochs=epochs)[1]

    for make, labels, epochs in (
        (models.mlp, 1000, 60),
        (models.cnn, 1000, 60),
        (models.cnn, 60_000, 3),
    ):
        split = data.images("fashion", labels, 0, args.data_dir)
        work = [partial(lightning, make, split, epochs, tune) for tune in (False, True)]
        results = [
            timed(run)
            for run in work + [partial(laplace, make, split.train, epochs)] * (labels == 1000)
        ]
        cells = [
            f"{seconds:.1f} s ({models.score(net, split.test)['nll']:.3f})"
            for net, seconds in results
        ]
        untuned, tuned, *peer = (seconds for _, seconds in results)
        rival = [cells[2], f"{peer[0] / tuned:.1f}×"] if peer else ["not run", ""]
        yield [
            f"{make.__name__.upper()}, {labels:,} labels, {epochs} epochs",
            *cells[:2],
            f"{tuned / untuned:.2f}×",
            *rival,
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
    costs: ["Cost", "Measured"],
}


def main() -> None:
    options = runs.parser(__doc__)
    options.add_argument("--repeats", type=int, default=2)
    options.add_argument("--tables", nargs="+", default=[table.__name__ for table in TABLES])
    args = options.parse_args()
    runs.quiet_single_thread()
    for table, header in TABLES.items():
        if table.__name__ in args.tables:
            runs.print_table(header, table(args))
            print()


if __name__ == "__main__":
    main()
