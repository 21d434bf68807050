"""Batches and loaders as people make them give what a clean `(x, y)` gives, or a clear error."""

from collections import UserDict, namedtuple
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)
from transformers import BertConfig, BertForSequenceClassification

from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import Exact
from lightning_marglik.likelihoods import Categorical
from tests.modules import (
    QUIET,
    Plain,
    Stream,
    blobs,
    loader,
    mlp,
    module_with,
    packed,
    precision,
    sgd,
    tuned,
    tuner,
)

Pair = namedtuple("Pair", "x y")


def by_position(self, batch):
    return self(batch[0]), batch[1]


FORMS = {
    "extra items": (lambda x, y: (x, y, torch.arange(len(x)), ["a"] * len(x)), by_position),
    "named tuple": (Pair, by_position),
    "dict": (
        lambda x, y: {"id": y + 1, "image": x, "label": y},
        lambda m, b: (m(b["image"]), b["label"]),
    ),
    "user dict": (lambda x, y: UserDict(pixels=x, y=y), lambda m, b: (m(b["pixels"]), b["y"])),
    "whole batch": (
        lambda x, y: {"a": x, "target": y},
        lambda m, b: (m(b), b["target"]),
        lambda self, batch: self.net(batch["a"]),
    ),
    "keywords": (
        lambda x, y: {"left": x[:, :2], "right": x[:, 2:], "labels": y, "id": y},
        lambda m, b: (m(b["left"], b["right"])["logits"], b["labels"]),
        lambda self, left, right: {"logits": self.net(torch.cat([left, right], 1))},
    ),
    "two inputs": (
        lambda x, y: (x[:, :2], x[:, 2:], y),
        lambda m, b: (m(*b[:2]), b[2]),
        lambda self, left, right: self.net(torch.cat([left, right], 1)),
    ),
    "dict and target": (
        lambda x, y: ({"data": x}, y),
        lambda m, b: (m(**b[0]), b[1]),
        lambda self, **inputs: self.net(inputs["data"]),
    ),
    "one-hot": (lambda x, y: (x, F.one_hot(y, 3).float()), by_position),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_a_batch(form):
    pack, *parts = FORMS[form]
    assert precision(tuned(module_with(*parts), packed(pack))) == approx(
        precision(tuned()), rel=1e-5
    )


class NoForward(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.loss = mlp(), nn.CrossEntropyLoss()

    def training_step(self, batch, _):
        return self.loss(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return sgd(self.parameters())


def test_a_module_without_forward():
    assert precision(tuned(NoForward())) == approx(precision(tuned()))
    ambiguous = NoForward()
    ambiguous.decoder = nn.Linear(3, 3)
    with pytest.raises(SetupError, match=r"no `forward`.*marglik_step"):
        tuned(ambiguous)


@pytest.mark.parametrize(
    ("pack", "forward"),
    [
        (lambda x, y: x, Plain.forward),
        (lambda x, y: {"a": x, "b": y}, Plain.forward),
        (lambda x, y: {"x": x, "y": y, "label": y}, Plain.forward),
        (lambda x, y: (x, y, y), lambda self, x, mask=None: self.net(x)),
        (lambda x, y: (x.view(-1, 2, 2), y), Plain.forward),
        (lambda x, y: (x, y), lambda self, x: (self.net(x), x)),
    ],
)
def test_an_ambiguous_batch_points_to_marglik_step(pack, forward):
    with pytest.raises(SetupError, match="marglik_step"):
        tuned(module_with(by_position, forward), packed(pack))


def test_a_datamodule_and_its_transfer_hook():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return packed(lambda x, y: (x / 4, y))

        def on_after_batch_transfer(self, batch, _):
            return batch[0] * 4, batch[1]

    callback = tuner()
    L.Trainer(callbacks=[callback], max_epochs=3, **QUIET).fit(Plain(), datamodule=Data())
    assert precision(callback) == approx(precision(tuned()))


@pytest.mark.parametrize(
    ("data", "n_data"),
    [
        (lambda: loader(50, drop_last=True, shuffle=True), 50),
        (lambda: DataLoader(Subset(blobs(), range(20)), 8), 20),
        (lambda: loader(sampler=SubsetRandomSampler(range(20))), 20),
        (lambda: loader(sampler=[3, 4, 5, 5]), 3),
        (lambda: loader(sampler=WeightedRandomSampler([1] * 40 + [0] * 8, 100)), 40),
        (
            lambda: DataLoader(
                blobs(), batch_sampler=BatchSampler(RandomSampler(range(30)), 8, False)
            ),
            30,
        ),
    ],
)
def test_counts_the_examples_that_training_draws_from(data, n_data):
    assert tuned(data=data()).history[0]["n_data"] == n_data


@pytest.mark.parametrize(("shuffle", "n_data"), [(True, 48), (False, 32)])
def test_limit_train_batches(shuffle, n_data):
    callback = tuned(data=loader(shuffle=shuffle), trainer={"limit_train_batches": 2})
    assert callback.history[0]["n_data"] == n_data


@pytest.mark.parametrize(
    "data",
    [
        lambda: DataLoader(Stream(), 16),
        lambda: DataLoader(blobs(), batch_sampler=torch.arange(48).view(3, 16).tolist()),
        lambda: DataLoader(list(loader()), batch_size=None),
    ],
)
def test_an_uncertain_size_needs_n_data(data):
    with pytest.raises(SetupError, match="n_data="):
        tuned(data=data())
    assert precision(tuned(data=data(), n_data=48)) == approx(precision(tuned()))


def test_combined_loaders_of_different_sizes_need_n_data():
    def step(module, batch):
        return by_position(module, batch["a"])

    data = {"a": loader(), "b": loader(32)}
    with pytest.raises(SetupError, match=r"n_data=.*differ in size"):
        tuned(module_with(step, marglik_step=step), data)
    callback = tuned(module_with(step, marglik_step=step), data, n_data=48)
    assert precision(callback) == approx(precision(tuned()))


def test_a_lone_last_example_after_squeeze():
    x = blobs(33).tensors[0]
    data, found = DataLoader(TensorDataset(x, x[:, 0]), 16), []
    for reshape in (torch.squeeze, torch.flatten):
        module = Plain(mlp(outputs=1), lambda z, y: F.mse_loss(z.flatten(), y))
        module.net.register_forward_hook(lambda _, __, output, reshape=reshape: reshape(output))
        found.append(precision(tuned(module, data, likelihood="gaussian")))
    assert found[0] == approx(found[1])


class Text(L.LightningModule):
    """The usual wrapper: the model computes the loss from `labels`."""

    def __init__(self, through_forward):
        super().__init__()
        torch.manual_seed(0)
        config = BertConfig(
            vocab_size=9,
            hidden_size=4,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=4,
            max_position_embeddings=5,
            num_labels=3,
        )
        self.model, self.through_forward = BertForSequenceClassification(config), through_forward

    def forward(self, **inputs):
        return self.model(**inputs)

    def training_step(self, batch, _):
        return (self if self.through_forward else self.model)(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.parametrize("through_forward", [True, False])
def test_a_hugging_face_model(through_forward):
    ids, mask = (
        torch.randint(1, 9, (12, 5)),
        (torch.arange(5) < torch.randint(2, 6, (12, 1))).long(),
    )
    rows = [
        {"input_ids": i, "attention_mask": m, "labels": i[1] % 3}
        for i, m in zip(ids, mask, strict=True)
    ]
    run = partial(tuned, data=DataLoader(rows, 6), estimator=Exact())

    explicit = Text(through_forward)
    explicit.marglik_step = lambda b: (
        explicit.model(b["input_ids"], b["attention_mask"]).logits,
        b["labels"],
    )
    expected = precision(run(explicit))
    assert precision(run(Text(through_forward))) == approx(expected)
    with pytest.raises(SetupError, match="not that of the declared"):
        run(Text(through_forward), likelihood=Categorical(weight=[1.0, 2.0, 3.0]))
