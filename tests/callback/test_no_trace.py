"""The tuner's own passes leave nothing behind in a module."""

import random
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import CatMetric, MeanMetric

from lightning_marglik import MarginalLikelihoodTuner, log_evidence
from tests.modules import Plain, fit, loader, mlp, sgd, tuner, weights
from tests.networks import NETWORKS, Net, build


@pytest.mark.parametrize("name", NETWORKS)
def test_an_idle_tuner_changes_no_bit_of_any_network(name):
    def train(*callbacks):
        torch.manual_seed(0)
        net, x, y = build(name, 24)
        fit(Plain(net), *callbacks, data=DataLoader(TensorDataset(x, y), 12, shuffle=True))
        return net.state_dict(), torch.get_rng_state()

    idle = tuner(prior="fixed")
    torch.testing.assert_close(train(idle), train(), rtol=0, atol=0)
    assert len(idle.history) == 3


@pytest.mark.parametrize("name", NETWORKS)
def test_every_weight_of_every_network_learns_under_the_defaults(name):
    def train(*callbacks):
        torch.manual_seed(0)
        net, x, _ = build(name, 96)
        first = x.reshape(96, -1)[:, 0]
        y = first % 3 if x.dtype == torch.long else (first > 0).long()
        start = {p: p.detach().clone() for p in net.parameters() if p.requires_grad}
        data = DataLoader(TensorDataset(x, y), 24)
        fit(Plain(net, optimizer=partial(sgd, lr=0.3)), *callbacks, data=data, max_epochs=8)
        assert not any(torch.equal(*pair) for pair in start.items())
        return nn.functional.cross_entropy(net.eval()(x), y).item()

    assert train(MarginalLikelihoodTuner(likelihood="categorical")) < train() + 0.1


@dataclass
class Memory:
    rows: list = field(default_factory=list)


class Counting:
    calls = 0


def appended(m, x):
    m.kept.append(x.mean())
    return sum(m.kept) / len(m.kept)


def cached(m, x):
    return m.kept.setdefault("sums", {}).setdefault(len(m.kept["sums"]), x.mean())


def counted(m, x):
    m.kept["calls"] += 1
    return m.kept["calls"] % 3


def in_place(m, x):
    m.kept[0] += 0.1
    return float(m.kept[0])


def remembered(m, x):
    m.kept.rows.append(0)
    return len(m.kept.rows) % 3


def in_an_object(m, x):
    m.kept.calls += 1
    return m.kept.calls % 3


def registered(m, x):
    m.register_buffer("late", getattr(m, "late", 0) / 2 + x.mean(), persistent=False)
    return m.late


def measured(m, x):
    m.kept(x.mean())
    return m.kept.compute().mean()


STATES = {
    "list": (list, appended),
    "deque": (lambda: deque(maxlen=5), appended),
    "nested dict": (dict, cached),
    "counter": (Counter, counted),
    "set": (set, lambda m, x: m.kept.add(len(m.kept)) or len(m.kept) % 3),
    "tensor": (lambda: torch.zeros(1), in_place),
    "array": (lambda: np.zeros(1), in_place),
    "dataclass": (Memory, remembered),
    "object": (Counting, in_an_object),
    "late buffer": (list, registered),
    "metric": (MeanMetric, measured),
    "list metric": (CatMetric, measured),
    "torch generator": (torch.Generator, lambda m, x: torch.rand((), generator=m.kept)),
    "numpy generator": (lambda: np.random.default_rng(0), lambda m, x: m.kept.random()),
    "python generator": (lambda: random.Random(0), lambda m, x: m.kept.random()),
}


@pytest.mark.parametrize("name", STATES)
def test_state_that_forward_keeps_is_left_alone(name):
    make, shift = STATES[name]
    module, reference = (
        Plain(Net(lambda m, x: m.mlp(x + shift(m, x)), mlp=mlp(), kept=make())) for _ in range(2)
    )
    kept = module.net.kept
    fit(module, tuner(prior="fixed"))
    fit(reference)
    assert torch.equal(weights(module), weights(reference))
    assert module.net.kept is kept


def test_a_module_that_is_not_registered_is_left_alone():
    net = Net(lambda m, x: m.mlp(m.kept[0](x)), mlp=mlp(), kept=[nn.BatchNorm1d(4, affine=False)])
    fit(Plain(net), tuner())
    assert net.kept[0].num_batches_tracked == 9


def test_a_hook_that_holds_a_modules_list_adds_nothing_to_it():
    module = Plain()
    module.seen = seen = []
    module.net.register_forward_hook(lambda *_: seen.append(None))
    fit(module, tuner())
    assert len(module.seen) == module.global_step


@pytest.mark.parametrize("container", [list, tuple])
def test_weights_reached_through_a_reference_count_in_the_evidence(container):
    layer = nn.Linear(4, 3)
    net = Net(lambda m, x: nn.functional.linear(x, *m.held), layer=layer)
    net.held = container(layer.parameters())
    found, expected = (log_evidence(m, loader(), likelihood="categorical") for m in (net, layer))
    assert found.value == approx(expected.value)
    assert net.held[0] is layer.weight
