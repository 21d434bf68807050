"""Run the CUDA tests, then time WideResNet-28-2. Offline: it needs no data and no peer."""

import argparse
import sys
from functools import partial

import pytest
import torch

from benchmarks import runs
from benchmarks.timing import gradient_pass, measure, random_batches
from examples.vision import WideResNet
from lightning_marglik import log_evidence
from lightning_marglik.estimators import KFAC, SLQ, Diagonal


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--device", default="cuda")
    options.add_argument("--examples", type=int, default=2048)
    args = options.parse_args()
    status = pytest.main(["-q", "-m", "cuda", "tests/test_cuda.py"])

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
    sys.exit(status)


if __name__ == "__main__":
    main()
