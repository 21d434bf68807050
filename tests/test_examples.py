"""The examples run, briefly, on generated files in the formats of the real data sets."""

import pickle
import struct
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from torchvision import datasets

from examples import (
    active_learning,
    augmentation,
    choose_model,
    compare_estimators,
    custom_losses,
    demo,
    fixmatch,
    noisy_labels,
    regression_bands,
    relevance,
    vision,
    wrong_labels,
)
from lightning_marglik import log_evidence
from tests.networks import build

matplotlib.use("agg")


def write_fashion(folder):
    raw = folder / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for part in ("train", "t10k"):
        images = np.random.default_rng(0).integers(256, size=(40, 28, 28), dtype=np.uint8)
        labels = np.arange(40, dtype=np.uint8) % 10
        (raw / f"{part}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 2051, 40, 28, 28) + images.tobytes()
        )
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 2049, 40) + labels.tobytes()
        )


def write_cifar(folder, kind, classes, monkeypatch):
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)  # The real files' sums.
    base = folder / kind.base_folder
    base.mkdir()
    (base / kind.meta["filename"]).write_bytes(
        pickle.dumps({kind.meta["key"]: list(range(classes))})
    )
    size = 10 // len(kind.train_list)
    for i, (name, _) in enumerate(kind.train_list + kind.test_list):
        images = np.random.default_rng(i).integers(256, size=(size, 3072), dtype=np.uint8)
        labels = [(i * size + j) % 10 for j in range(size)]
        (base / name).write_bytes(
            pickle.dumps({"data": images, "labels" if classes == 10 else "fine_labels": labels})
        )


@pytest.mark.parametrize(("example", "name"), [(noisy_labels, "q"), (fixmatch, "threshold")])
@pytest.mark.parametrize("recipe", ["fashion", "cifar10", "cifar100"])
def test_the_image_examples(example, name, recipe, tmp_path, monkeypatch, caplog):
    arguments = ["--data-dir", str(tmp_path), "--max-steps", "2"]
    if recipe == "fashion":
        write_fashion(tmp_path)
    elif recipe == "cifar10":
        write_cifar(tmp_path, datasets.CIFAR10, 10, monkeypatch)
        arguments += ["--paper", recipe, "--estimator", "slq", "--subset", "last_layer", "--small"]
    else:
        write_cifar(tmp_path, datasets.CIFAR100, 100, monkeypatch)
        arguments += ["--paper", recipe, "--estimator", "diagonal"]
    assert 0 <= example.main(arguments)[name] <= 1
    assert "MarginalLikelihoodTuner made" in caplog.text


def test_the_demo_shows_a_gain(capsys):
    demo.main()
    untuned, tuned = (
        float(part.split(",")[0]) for part in capsys.readouterr().out.split("NLL ")[1:]
    )
    assert tuned < untuned
    assert Path("demo.png").exists()


def test_both_ways_through_wrong_labels_beat_cross_entropy(monkeypatch):
    def images(name, folder, train, labels="label"):
        true = torch.arange(400) % 10
        is_wrong = train * (torch.arange(400) < 140)
        return true.byte().view(-1, 1, 1, 1).expand(-1, 3, 2, 2), (
            true + is_wrong * torch.randint(1, 10, (400,))
        ) % 10

    def features(x):
        return torch.randn(len(x), 512) + 4 * centres[x[:, 0, 0, 0].long()]

    centres = torch.randn(10, 512) / 12
    monkeypatch.setattr(vision, "images", images)
    monkeypatch.setattr(wrong_labels, "features", features)
    plain, *others = wrong_labels.main([]).values()
    assert max(others) < plain / 2
    assert Path("suspects.png").exists()


def test_custom_losses(capsys):
    custom_losses.main(epochs=2)
    assert {"'loss.gamma':", "'noisy':"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (choose_model.architecture, "Ranked by"),
        (lambda epochs: choose_model.study(epochs, trials=1), "Best"),
    ],
    ids=["architecture", "study"],
)
def test_choosing(run, expected, capsys, monkeypatch):
    monkeypatch.setattr(demo, "LABELS", 60)
    run(2)
    assert expected in capsys.readouterr().out


def test_regression_bands():
    regression_bands.main(epochs=3)
    assert Path("regression_bands.png").exists()


def test_active_learning():
    active_learning.main(rounds=2, epochs=2, seeds=1)
    assert Path("active_learning.png").exists()


def test_augmentation():
    augmentation.main(epochs=3, labels=20)
    assert Path("augmentation.png").exists()


def test_relevance():
    relevance.main(epochs=4)
    assert Path("relevance.png").exists()


def test_the_estimator_of_ones_own_is_the_squared_mean_gradient():
    model, x, y = build("mlp")
    gradients = torch.autograd.grad(
        torch.nn.functional.cross_entropy(model(x), y), list(model.parameters())
    )
    estimator = compare_estimators.ESTIMATORS["Eq. 8"]
    evidence = log_evidence(
        model, [(x[:4], y[:4]), (x[4:], y[4:])], likelihood="categorical", estimator=estimator
    )
    expected = sum((len(x) * g.square()).log1p().sum().item() for g in gradients)
    assert evidence.log_det == pytest.approx(expected, rel=1e-4)
