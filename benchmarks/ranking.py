"""How well each score ranks networks by their test log likelihood."""

import argparse
from functools import partial
from itertools import product

import torch
from scipy.stats import spearmanr

from benchmarks import data, models, runs
from lightning_marglik import MarginalLikelihoodTuner, log_evidence
from lightning_marglik.estimators import KFAC, SLQ

EPOCHS = 40
# (data, labels, seed)
TASKS = [("fashion", 1000, 0), ("fashion", 2000, 0), ("mnist", 1000, 0)]
UNSEEN = [("fashion", 500, 1), ("mnist", 2000, 1), ("digits", 500, 1)]
TUNED = [
    *(("mlp", width, depth, None) for width, depth in product((4, 8, 32, 128), (1, 3))),
    *(("cnn", width, 3, None) for width in (1, 2, 4, 8)),
]
OVERFITTING = [
    (*network, decay)
    for network in (("mlp", 8, 1), ("mlp", 128, 1), ("mlp", 128, 3), ("cnn", 8, 3))
    for decay in (1e-4, 1e-3, 1e-2, 1e-1)
]
SCORES = {
    "cross_validated": "cross-validated fit (the default)",
    "information": "fit − effective parameters",
    "evidence": "evidence",
    "kfac": "evidence by K-FAC",
    "bic": "BIC",
    "fit": "training log likelihood (the control)",
}


def train(task: tuple, network: tuple, args: argparse.Namespace) -> dict[str, float]:
    (_, labels, seed), (kind, width, depth, decay) = task, network
    split = data.images(*task, args.data_dir)
    side = split.train[0][0].shape[-1]
    torch.manual_seed(seed)
    net = models.cnn(side, width=width) if kind == "cnn" else models.mlp(side, False, width, depth)
    module = models.Classifier(net, "sgd", decay or 0.0)
    tuner = MarginalLikelihoodTuner()
    models.fit(module, split.train, EPOCHS, *([] if decay else [tuner]))
    precision = labels * decay if decay else tuner.hyperparameters
    batches = list(zip(*(tensor.split(250) for tensor in split.train.tensors), strict=True))
    estimate = partial(
        log_evidence, module, batches, likelihood="categorical", prior_precision=precision
    )
    evidence = estimate(estimator=SLQ(probes=2, tolerance=0.1), cross_validate=True)
    return models.score(module, split.test) | {
        "cross_validated": evidence.cross_validated,
        "information": evidence.information,
        "evidence": evidence.value,
        "kfac": estimate(estimator=KFAC(curvature="fisher")).value,
        "bic": -evidence.bic,
        "fit": evidence.log_likelihood,
    }


def correlations(task: tuple, networks: list[tuple], args: argparse.Namespace) -> dict[str, float]:
    results = [
        runs.remembered(args.results_dir, ("ranking", *task, *net), partial(train, task, net, args))
        for net in networks
    ]
    truth = [-result["nll"] for result in results]
    return {key: spearmanr([result[key] for result in results], truth)[0] for key in SCORES}


def main() -> None:
    options = runs.parser(__doc__)
    options.add_argument("--unseen", action="store_true", help="tasks that chose no default")
    args = options.parse_args()
    tasks = UNSEEN if args.unseen else TASKS
    pairs = [[correlations(task, nets, args) for nets in (TUNED, OVERFITTING)] for task in tasks]
    rows = (
        [label, *(f"{tuned[key]:.2f} / {overfit[key]:.2f}" for tuned, overfit in pairs)]
        for key, label in SCORES.items()
    )
    runs.print_table(["Score", *(f"{name} {labels}" for name, labels, _ in tasks)], rows)


if __name__ == "__main__":
    main()
