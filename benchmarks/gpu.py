"""Time each estimator on WideResNet-28-2, and then a whole tuned run on CIFAR-10."""

import argparse
from functools import partial

import lightning as L
import torch
from torch.optim import SGD
from torch.utils.data import DataLoader

from benchmarks import data, models, recipes, runs
from benchmarks.timing import gradient_pass, measure, random_batches, timed
from examples.vision import WideResNet
from lightning_marglik import MarginalLikelihoodTuner, log_evidence
from lightning_marglik.estimators import KFAC, SLQ, Diagonal


def estimates(args: argparse.Namespace) -> None:
    net = WideResNet(10).to(args.device)
    batches = random_batches((3, 32, 32), args.examples, min(128, args.examples), args.device)
    estimate = partial(log_evidence, net, batches, likelihood="categorical")
    estimators = KFAC(curvature="fisher"), Diagonal(curvature="fisher"), SLQ(probes=1, steps=10)
    work = {"training gradients": partial(gradient_pass, net, batches)}
    work |= {e.name: partial(estimate, estimator=e) for e in estimators}
    rows = (
        [name, f"{m.seconds:.3f}", f"{m.megabytes:.0f}"]
        for name, m in zip(work, measure(*work.values(), repeats=2), strict=True)
    )
    runs.print_table([f"{args.examples} examples", "Seconds", "Peak MB"], rows)


def whole_runs(args: argparse.Namespace) -> None:
    """SGD with a cosine schedule, crops and flips, as it is and with the default tuner."""
    load = partial(data.images, "cifar", args.labels)
    network = partial(WideResNet, 10)
    recipe = recipes.Recipe(load, network, SGD, 0.1, args.epochs, 128, crops_and_flips=True)
    train, test = load(0, args.data_dir)

    def run(*callbacks: L.Callback, **length: int) -> list[str]:
        torch.manual_seed(0)
        module = recipes.Module(recipe, recipe.decay)
        options = {"accelerator": args.device, "devices": 1, "barebones": True}
        trainer = L.Trainer(callbacks=list(callbacks), **options, **length)
        _, seconds = timed(partial(trainer.fit, module, DataLoader(train, 128, shuffle=True)))
        on_device = torch.utils.data.TensorDataset(*(x.to(args.device) for x in test.tensors))
        score = models.score(module.to(args.device), on_device)
        return [f"{seconds:.1f}", f"{score['nll']:.3f}", f"{score['error']:.1f}"]

    run(max_steps=20)  # Kernels are loaded before the clock runs.
    rows = (
        [name, *run(*callbacks, max_epochs=args.epochs)]
        for name, callbacks in {"plain": [], "tuned": [MarginalLikelihoodTuner()]}.items()
    )
    runs.print_table([f"{args.epochs} epochs", "Seconds", "Test NLL", "Error, %"], rows)


def main() -> None:
    options = runs.parser(__doc__)
    options.add_argument("--device", default="cuda")
    options.add_argument("--examples", type=int, default=2048, help="for one estimate")
    options.add_argument("--labels", type=int, default=50_000)
    options.add_argument("--epochs", type=int, default=20)
    args = options.parse_args()
    print(torch.cuda.get_device_name() if args.device == "cuda" else "CPU", torch.__version__)
    estimates(args)
    whole_runs(args)


if __name__ == "__main__":
    main()
