"""How well each score ranks networks by their test log likelihood, on Fashion-MNIST."""

import argparse
from functools import partial
from itertools import product

import torch
from scipy.stats import spearmanr

from benchmarks import data, models, runs
from lightning_marglik import MarginalLikelihoodTuner, log_evidence
from lightning_marglik.estimators import KFAC, SLQ

LABELS, EPOCHS = 1000, 40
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
    "information": "fit − effective parameters (the default)",
    "evidence": "evidence",
    "kfac": "evidence by K-FAC",
    "bic": "BIC",
    "fit": "training log likelihood (the control)",
}


def train(
    kind: str, width: int, depth: int, decay: float | None, args: argparse.Namespace
) -> dict[str, float]:
    split = data.images("fashion", LABELS, 0, args.data_dir)
    torch.manual_seed(0)
    net = models.mlp(28, width=width, depth=depth) if kind == "mlp" else models.cnn(28, width=width)
    module, tuner = (
        models.Classifier(net, "sgd", decay or 0.0),
        MarginalLikelihoodTuner(likelihood="categorical"),
    )
    models.fit(module, split.train, EPOCHS, *([] if decay else [tuner]))
    precision = LABELS * decay if decay else tuner.hyperparameters
    batches = list(zip(*(tensor.split(250) for tensor in split.train.tensors), strict=True))
    estimate = partial(
        log_evidence, module, batches, likelihood="categorical", prior_precision=precision
    )
    evidence = estimate(estimator=SLQ(probes=2, tolerance=0.1))
    return models.score(module, split.test) | {
        "information": evidence.information,
        "evidence": evidence.value,
        "kfac": estimate(estimator=KFAC(curvature="fisher")).value,
        "bic": -evidence.bic,
        "fit": evidence.log_likelihood,
    }


def main() -> None:
    args = runs.parser(__doc__).parse_args()
    sets = [
        [
            runs.remembered(args.results_dir, ("ranking", *net), partial(train, *net, args))
            for net in nets
        ]
        for nets in (TUNED, OVERFITTING)
    ]
    rows = (
        [label, *(f"{spearmanr([r[key] for r in s], [-r['nll'] for r in s])[0]:.2f}" for s in sets)]
        for key, label in SCORES.items()
    )
    runs.print_table(
        ["Spearman correlation", "12 networks, tuned", "4 networks × 4 fixed decays"], rows
    )


if __name__ == "__main__":
    main()
