"""Run the CUDA tests, then time WideResNet-28-2. Offline: it needs no data and no peer."""

import argparse
import sys
from functools import partial

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import models, runs
from benchmarks.timing import gradient_pass, measure, random_batches, timed
from examples.vision import WideResNet
from lightning_marglik import MarginalLikelihoodTuner, log_evidence
from lightning_marglik.estimators import KFAC, SLQ, Diagonal


def whole_runs(device: str, examples: int, epochs: int) -> None:
    """A default tuned run over a plain one, on random images."""
    data = TensorDataset(torch.randn(examples, 3, 32, 32), torch.randint(10, (examples,)))

    def run(epochs: int, *callbacks: L.Callback) -> None:
        options = {"accelerator": device, "devices": 1, "barebones": True}
        trainer = L.Trainer(max_epochs=epochs, callbacks=list(callbacks), **options)
        trainer.fit(models.Classifier(WideResNet(10)), DataLoader(data, 128, shuffle=True))

    run(1)  # Kernels are chosen before the clock runs.
    _, plain = timed(partial(run, epochs))
    _, tuned = timed(partial(run, epochs, MarginalLikelihoodTuner()))
    print(f"\n{epochs} epochs: {plain:.0f} s plain, {tuned:.0f} s tuned, {tuned / plain:.2f}×")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--device", default="cuda")
    options.add_argument("--examples", type=int, default=2048)
    options.add_argument("--run-examples", type=int, default=50_000, help="as in CIFAR-10")
    options.add_argument("--epochs", type=int, default=20)
    args = options.parse_args()
    status = pytest.main(["-q", "-m", "cuda", "tests/devices/test_cuda.py"])

    net = WideResNet(10).to(args.device)
    batches = random_batches((3, 32, 32), args.examples, min(128, args.examples), args.device)
    estimate = partial(log_evidence, net, batches, likelihood="categorical")
    estimators = KFAC(curvature="fisher"), Diagonal(curvature="fisher"), SLQ(probes=1, steps=10)
    work = {"training gradients": partial(gradient_pass, net, batches)}
    work |= {e.name: partial(estimate, estimator=e) for e in estimators}
    print(torch.cuda.get_device_name() if args.device == "cuda" else "CPU", torch.__version__)
    rows = (
        [name, f"{m.seconds:.3f}", f"{m.megabytes:.0f}"]
        for name, m in zip(work, measure(*work.values()), strict=True)
    )
    runs.print_table([f"{args.examples} examples", "Seconds", "Peak MB"], rows)
    whole_runs(args.device, args.run_examples, args.epochs)
    sys.exit(status)


if __name__ == "__main__":
    main()
