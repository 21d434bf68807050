"""Choose without a validation set: an architecture, and the trials of an Optuna study."""

import argparse

import lightning as L
import optuna
from torch import nn

from examples import demo
from lightning_marglik import Evidence, MarginalLikelihoodTuner, compare, plotting
from lightning_marglik.estimators import SLQ


def mlp(width: int, depth: int) -> nn.Module:
    layers = [nn.Linear(64, width), nn.ReLU()]
    for _ in range(depth - 1):
        layers += [nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def cnn() -> nn.Module:
    convolution = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3), nn.ReLU()
    return nn.Sequential(*convolution, nn.Flatten(), nn.Linear(8 * 6 * 6, 10))


def train(net: nn.Module, epochs: int) -> Evidence:
    L.seed_everything(0, verbose=False)
    model, loader = demo.Classifier(), demo.loaders()[0]
    model.net, tuner = net, MarginalLikelihoodTuner()
    demo.quiet_trainer(epochs, tuner).fit(model, loader)
    return tuner.evidence(model, loader, estimator=SLQ(tolerance=0.1), cross_validate=True)


def architecture(epochs: int) -> None:
    nets = {f"MLP {depth} × {width}": mlp(width, depth) for width in (4, 64) for depth in (1, 3)}
    ranking = compare({name: train(net, epochs) for name, net in (nets | {"CNN": cnn()}).items()})
    print(ranking)
    plotting.plot_comparison(ranking).figure.savefig("comparison.png")


def study(epochs: int, trials: int = 6) -> None:
    def objective(trial: optuna.Trial) -> float:
        net = mlp(trial.suggest_int("width", 4, 128, log=True), trial.suggest_int("depth", 1, 3))
        return train(net, epochs).cross_validated

    search = optuna.create_study(direction="maximize")
    search.optimize(objective, n_trials=trials)
    print("Best:", search.best_params)


if __name__ == "__main__":
    choices = {"architecture": architecture, "study": study}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=choices)
    choices[parser.parse_args().what](60)
