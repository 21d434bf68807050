"""Batches and loaders as people make them give what a clean `(x, y)` gives, or a clear error."""

import threading
from collections import UserDict, namedtuple
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader as GraphLoader
from torch_geometric.nn import global_mean_pool
from transformers import BertConfig, BertForSequenceClassification, GPT2Config, GPT2LMHeadModel

from lightning_marglik import log_evidence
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


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    y: torch.Tensor

    def to(self, device):  # Lightning cannot move it otherwise.
        return Frozen(self.x.to(device), self.y.to(device))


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
    module, clean = module_with(*parts), Plain()
    assert precision(tuned(module, packed(pack))) == approx(precision(tuned(clean)), rel=1e-5)
    measure = partial(log_evidence, likelihood="categorical")
    assert measure(module, packed(pack)).value == approx(measure(clean, loader()).value, rel=1e-5)


class Holder:
    """A user's own class, which also holds something that cannot be copied."""

    def __init__(self, x, y):
        self.x, self.y, self.lock = x, y, threading.Lock()


def spoiling(self, batch):
    """A `forward` that changes its batch, by rebinding and in place."""
    x = batch.x.clone()
    batch.x.zero_()
    if hasattr(batch, "__dict__"):
        vars(batch)["x"] = None
    return self.net(x)


@pytest.mark.parametrize("is_described", [False, True])
@pytest.mark.parametrize(
    "container", [Frozen, Holder, Pair, lambda x, y: SimpleNamespace(x=x, y=y)]
)
def test_a_container_is_kept_intact_and_unshared(container, is_described):
    def step(module, batch):
        return module(batch), batch.y

    module = module_with(step, spoiling, **({"marglik_step": step} if is_described else {}))
    callback = tuned(module, packed(container))
    assert precision(callback) == approx(precision(reference := tuned(clean := Plain())), rel=1e-5)
    found = callback.evidence(module, packed(container), estimator=Exact()).value
    assert found == approx(reference.evidence(clean, loader(), estimator=Exact()).value, rel=1e-5)


@pytest.mark.parametrize("is_described", [False, True])
def test_graphs_whose_forward_rebinds_their_features(is_described):
    def forward(self, data):
        data.x = self.net[0](data.x)
        return self.net[1:](global_mean_pool(data.x, data.batch))

    def step(module, data):
        return module(data), data.y

    graphs = [Data(x=x.expand(1 + i % 3, -1), y=y) for i, (x, y) in enumerate(blobs())]
    module = module_with(step, forward, **({"marglik_step": step} if is_described else {}))
    found = tuned(module, GraphLoader(graphs, 16), estimator=Exact())
    assert precision(found) == approx(precision(tuned(estimator=Exact())), rel=1e-4)


@pytest.mark.parametrize("is_described", [False, True])
def test_sequences_packed_by_the_loader_equal_a_ragged_list(is_described):
    def run(collate, prepare):
        def step(module, batch):
            return module(batch[0]), batch[1]

        def forward(self, x):
            return self.net[1](self.net[0](prepare(x))[1][0])

        module = module_with(step, forward, **({"marglik_step": step} if is_described else {}))
        torch.manual_seed(0)
        module.net = nn.ModuleList([nn.GRU(1, 4), nn.Linear(4, 3)])
        ragged = packed(lambda x, y: (collate([v[: 2 + i % 3, None] for i, v in enumerate(x)]), y))
        return precision(tuned(module, ragged))

    pack = partial(pack_sequence, enforce_sorted=False)
    assert run(pack, lambda x: x) == approx(run(list, pack), rel=1e-5)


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
    assert precision(tuned(ambiguous)) == approx(precision(tuned()))
    with pytest.raises(SetupError, match=r"no `forward`.*marglik_step"):
        log_evidence(ambiguous, loader(), likelihood="categorical")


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
def test_an_ambiguous_batch_points_to_marglik_step_where_the_step_is_not_read(pack, forward):
    with pytest.raises(SetupError, match="marglik_step"):
        log_evidence(module_with(by_position, forward), packed(pack), likelihood="categorical")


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


class LanguageModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        config = GPT2Config(vocab_size=7, n_positions=6, n_embd=4, n_layer=1, n_head=2)
        self.model = GPT2LMHeadModel(config)

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def test_a_causal_language_model():
    ids = torch.randint(7, (8, 6))
    rows = [{"input_ids": i, "labels": i.masked_fill(torch.rand(6) < 0.2, -100)} for i in ids]
    run = partial(tuned, data=DataLoader(rows, 4), estimator=Exact())
    module, explicit = LanguageModel(), LanguageModel()
    explicit.marglik_step = lambda b: (
        explicit.model(b["input_ids"]).logits[:, :-1],
        b["labels"][:, 1:],
    )
    torch.manual_seed(1)
    expected = run(explicit)
    torch.manual_seed(1)
    found = run(module, likelihood=None)
    assert precision(found) == approx(precision(expected), rel=1e-4)
    prediction = found.posterior(module, DataLoader(rows, 4)).predict({"input_ids": ids[:3]})
    assert prediction.probs.shape == (3, 6, 7)
