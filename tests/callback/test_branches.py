"""An update sees the function that training saw, less its randomness and its batch statistics."""

import random
from argparse import Namespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from timm.layers import DropPath
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import GoogLeNet

from lightning_marglik import log_evidence
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, Diagonal, Exact
from lightning_marglik.likelihoods import Gaussian
from tests.callback.test_reading import DATA, Heads, X, Y, assert_same_history
from tests.modules import Plain, mlp, tuned, weights
from tests.networks import Net

OUTSIDE = {}


def module(step, forward=None, **attributes):
    made = type("Module", (Heads,), {"forward": forward} if forward else {})(step)
    for name, value in attributes.items():
        setattr(made, name, value() if callable(value) else value)
    return made


def run(made, data=DATA, **options):
    torch.manual_seed(0)
    return tuned(made, data, **{"likelihood": None, "estimator": Exact(), "apply": "all"} | options)


def assert_as_clean(made, clean, data=DATA, **options):
    found, expected = run(made, data, **options), run(clean, data, **options)
    assert_same_history(found, expected)
    torch.testing.assert_close(weights(made), weights(clean), rtol=1e-3, atol=1e-4)
    values = [
        t.evidence(m.eval(), data, estimator=Exact(), cross_validate=False).value
        for t, m in ((found, made), (expected, clean))
    ]
    assert values[0] == approx(values[1], rel=2e-4)
    return found


def squared(m, b):
    return F.mse_loss(m(b.x), b.t)


def binary(m, b):
    return F.binary_cross_entropy_with_logits(m(b.x), b.b)


def classes(m, b):
    return F.cross_entropy(m(b.x), b.y)


def with_dropout(m, x):
    return m.net[2](F.dropout(m.net[:2](x), 0.3, m.training))


BRANCHES = {
    "unscaling": (squared, lambda m, x, z: 500 * z + 300),
    "a sigmoid": (binary, lambda m, x, z: z.sigmoid()),
    "a softmax": (classes, lambda m, x, z: z.softmax(1)),
    "an embedding": (classes, lambda m, x, z: m.net[:2](x)),
    "labels": (classes, lambda m, x, z: z.argmax(1)),
    "an error": (classes, lambda m, x, z: {}["missing"]),
}


@pytest.mark.parametrize("body", [Plain.forward, with_dropout], ids=["plain", "with dropout"])
@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_that_only_eval_mode_takes(name, body):
    step, branch = BRANCHES[name]

    def forward(m, x):
        z = body(m, x)
        return z if m.training else branch(m, x, z)

    made, clean = module(step, forward), module(step, body)
    assert_as_clean(made, clean)
    assert log_evidence(made, DATA).value == approx(log_evidence(clean, DATA).value, rel=1e-3)


class Unscale(nn.Module):
    def forward(self, z):
        return z if self.training else 500 * z + 300


@pytest.mark.parametrize("is_described", [False, True])
def test_a_layer_that_only_works_in_eval_mode(is_described):
    modules = [module(squared), module(squared)]
    modules[0].net.append(Unscale())
    for each in modules if is_described else ():
        each.marglik_step = lambda batch, each=each: (each(batch[0]), batch[2])
    assert_as_clean(*modules, likelihood="gaussian")


class Noise(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.own = draw, np.random.default_rng(0)

    def forward(self, x):
        return x + 0.3 * self.draw(self, x) if self.training else x


class Delegating(nn.Module):
    """Its own mode decides whether its part draws."""

    class Part(nn.Module):
        def forward(self, x, is_on):
            return x + torch.randn_like(x) if is_on else x

    def __init__(self):
        super().__init__()
        self.part = self.Part()

    def forward(self, x):
        return self.part(x, self.training)


class Standardise(nn.Module):
    """BatchNorm, written by hand."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        if not self.training:
            return x - self.mean
        self.mean.data.lerp_(x.detach().mean(0), 0.1)
        return x - x.mean(0)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: DropPath(0.2),
        lambda: Noise(lambda _, x: torch.randn_like(x)),
        lambda: Noise(lambda *_: random.random()),
        lambda: Noise(lambda *_: np.random.randn()),
        lambda: Noise(lambda m, _: m.own.random()),
        Delegating,
        Standardise,
        lambda: nn.BatchNorm1d(8),
    ],
)
def test_randomness_and_batch_statistics_are_left_out_beside_a_branch(layer):
    made = Plain(nn.Sequential(mlp(layer()), Unscale()), F.mse_loss)
    data = DataLoader(TensorDataset(X, X[:, :3].sin()), 16)
    callback = run(made, data, prior="fixed", likelihood=Gaussian(0.5), prior_precision=2.0)
    expected = log_evidence(made.net[0], data, likelihood=Gaussian(0.5), prior_precision=2.0)
    assert callback.history[-1]["log_likelihood"] == approx(expected.log_likelihood, rel=1e-5)


def noisy(m, x):
    return m.net(x + 0.1 * torch.randn_like(x) if m.training else x)


def test_a_branch_in_a_forward_that_also_writes_to_a_buffer():
    def make(change):
        def forward(m, x):
            m.seen += len(x) * m.training
            return m.net(x) if m.training else change(m.net(x))

        made = module(binary, forward)
        made.register_buffer("seen", torch.zeros(()))
        return made

    assert_as_clean(make(torch.sigmoid), make(torch.clone))


@pytest.mark.parametrize(
    "change", [lambda z: 500 * z + 300, lambda z: z.clamp(-2, 2)], ids=["unscaling", "a clamp"]
)
def test_noise_and_a_branch_in_one_forward_are_refused_and_the_way_out_works(change):
    def branching(body):
        return lambda m, x: body(m, x) if m.training else change(body(m, x))

    made = module(squared, branching(noisy))
    with pytest.raises(SetupError, match="Move the random part into a module of its own"):
        run(made)
    assert made.global_step == 0
    apart = branching(lambda m, x: m.net(m.noise(x)))
    layer = lambda: Noise(lambda _, x: torch.randn_like(x) / 3)  # noqa: E731
    assert_as_clean(module(squared, apart, noise=layer), module(squared, noisy))


def test_a_network_that_checkpoints_only_in_training_is_run_without():
    def body(net, x):
        x = x.clone().requires_grad_()
        return checkpoint(net.rest, x, use_reentrant=True) if net.training else net.rest(x)

    def forward(m, x):
        return m.net(x) if m.training else m.net(x).softmax(1)

    assert_as_clean(module(classes, forward, net=lambda: Net(body, rest=mlp())), module(classes))


def test_googlenets_auxiliary_outputs():
    def step(batch):
        logits, second, first = made(batch[0])
        losses = [F.cross_entropy(z, batch[1]) for z in (first, second, logits)]
        return 0.3 * losses[0] + 0.3 * losses[1] + losses[2]

    made = Plain(GoogLeNet(3, init_weights=False), optimizer=lambda ps: torch.optim.SGD(ps, 0))
    made.training_step = step
    x, y = torch.randn(4, 3, 32, 32), torch.arange(4) % 3
    options = {"trainer": {"max_epochs": 1}, "estimator": Diagonal(), "subset": "*.fc*"}
    (record,) = run(made, DataLoader(TensorDataset(x, y), 4), **options).history
    made.eval().net.training = True
    assert record["log_likelihood"] == approx(-4 * step((x, y)).item(), rel=1e-4)


@pytest.mark.filterwarnings("ignore:.*nested tensors", "ignore:.*in eval mode")
@pytest.mark.parametrize("is_frozen", [True, False], ids=["frozen", "under no_grad"])
def test_an_encoder_whose_fast_path_zeroes_the_padding(is_frozen):
    def pooled(encoder, x):
        with torch.set_grad_enabled(is_frozen):
            return encoder(x, src_key_padding_mask=x[..., 0] == 0).mean(1)

    x = torch.randn(44, 5, 4) * (torch.arange(5) < torch.randint(1, 6, (44, 1)))[..., None]
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).eval().requires_grad_(not is_frozen)
    made = Plain(Net(lambda m, x: m.rest(pooled(m.encoder, x)), encoder=encoder, rest=mlp()))
    data, features = (DataLoader(TensorDataset(each, Y), 16) for each in (x, pooled(encoder, x)))
    found, expected = run(made, data), run(clean := Plain(), features)
    assert_same_history(found, expected)
    torch.testing.assert_close(
        found.posterior(made, data).outputs(x).variance,
        expected.posterior(clean, features).outputs(pooled(encoder, x)).variance,
        rtol=1e-3,
        atol=1e-5,
    )


@pytest.mark.parametrize("has_other", [True, False])
def test_outputs_that_are_one_tensor_without_dropout(has_other):
    def forward(m, x):
        h = m.net[:2](x)
        return (h, m.dropout(h), m.net[2](h), m.other(h))[: 3 + has_other]

    made = module(lambda m, b: F.cross_entropy(m(b.x)[2], b.y), forward, dropout=nn.Dropout)
    assert_as_clean(made, module(classes))


def test_a_write_into_the_result_of_dropout_leaves_its_input_alone():
    def step(m, b):
        h = m.net[0](b.x)
        other = m.dropout(h)
        other *= 0
        return F.cross_entropy(m.net[2](h.tanh() + other), b.y)

    assert_as_clean(module(step, dropout=nn.Dropout), module(classes))


def by_task(m, x, task):
    return m.net(x) * (1, -1)[int(task)]


def passed(m, b):
    return F.cross_entropy(m(b.x, m.global_step % 2), b.y)


def setting(write):
    def step(m, b):
        write(m, m.global_step % 2)
        return classes(m, b)

    return step


TASKS = {
    "an attribute": (lambda m, k: setattr(m.net, "task", k), lambda m: m.net.task),
    "a tensor": (lambda m, k: setattr(m, "task", torch.tensor(k)), lambda m: m.task),
    "a dict": (lambda m, k: m.options.update(task=k), lambda m: m.options["task"]),
    "arguments": (lambda m, k: setattr(m.args, "task", k), lambda m: m.args.task),
    "a module": (lambda m, k: setattr(m, "pick", m.picks[k]), lambda m: m.pick is m.picks[1]),
    "a list": (lambda m, k: m.tasks.append(k), lambda m: m.tasks[-1]),
    "a buffer": (lambda m, k: m.buffer.fill_(k), lambda m: m.buffer),
    "the Trainer's step": (lambda m, k: None, lambda m: m.global_step % 2),
}


@pytest.mark.parametrize("name", TASKS)
def test_a_task_that_the_step_sets_is_as_one_that_it_passes(name):
    write, read = TASKS[name]
    made = module(setting(write), lambda m, x: by_task(m, x, read(m)), options=dict, tasks=list)
    made.register_buffer("buffer", torch.zeros(()))
    made.args, made.picks = Namespace(), nn.ModuleList([nn.Identity(), nn.Identity()])
    assert_as_clean(made, module(passed, by_task))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_task_in_a_global_is_refused_and_both_ways_out_work(dropout):
    def make():
        def forward(m, x):
            return by_task(m, F.dropout(x, dropout, m.training), OUTSIDE["task"])

        return module(setting(lambda m, k: OUTSIDE.update(task=k)), forward)

    made = make()
    with pytest.raises(SetupError, match=r"`self` gives other outputs.*global variable"):
        run(made)
    assert made.global_step == 2
    # A batch that says its task lets `marglik_step` set it.
    described = module(lambda m, b: F.cross_entropy(*m.marglik_step(b)), make().forward.__func__)

    def marglik_step(batch):
        x, y = batch[:2] if isinstance(batch, list) else (batch.x, batch.y)
        OUTSIDE["task"] = y[0] % 2
        return described(x), y

    def clean(m, b):
        return F.cross_entropy(m(F.dropout(b.x, 0.0), b.y[0] % 2), b.y)

    described.marglik_step = marglik_step
    if not dropout:
        assert_as_clean(described, module(clean, by_task), likelihood="categorical")


def test_a_write_behind_autograds_back_is_refused_and_the_way_out_works():
    def step(is_hidden):
        def written(m, b):
            z = m(b.x)
            (z.detach().numpy() if is_hidden else z)[:, 2] -= 3
            return F.cross_entropy(z, b.y)

        return module(written)

    with pytest.raises(SetupError, match=r"`cross_entropy` gives another result.*NumPy"):
        run(step(is_hidden=True))
    shifted = module(lambda m, b: F.cross_entropy(m(b.x) - torch.tensor([0, 0, 3]), b.y))
    assert_as_clean(step(is_hidden=False), shifted)


def test_a_weight_that_is_clamped_between_two_calls():
    def step(is_between):
        def clamping(m, b):
            h = m.hidden(b) if is_between else None
            m.net[2].weight.data.clamp_(-0.1, 0.1)
            return F.cross_entropy(m.net[2](h) if is_between else m(b.x), b.y)

        return module(clamping)

    assert_as_clean(step(is_between=True), step(is_between=False))


def test_rows_that_are_left_out_after_an_augmentation_are_still_the_batchs():
    def step(outputs):
        def filtering(m, b):
            x = b.x + 0.1 * torch.randn_like(b.x)
            return F.cross_entropy(outputs(m, x, b.y > 0), b.y[b.y > 0])

        return module(filtering)

    assert_as_clean(step(lambda m, x, kept: m(x[kept])), step(lambda m, x, kept: m(x)[kept]))


def test_a_tensor_that_the_step_assigns_keeps_its_gradient():
    def assigning(m, b):
        m.context = m.other(m.hidden(b)).sum(1, keepdim=True)
        return classes(m, b)

    def clean(m, b):
        return F.cross_entropy(m(b.x) * m.other(m.hidden(b)).sum(1, keepdim=True), b.y)

    assert_as_clean(module(assigning, lambda m, x: m.net(x) * m.context), module(clean))


@pytest.mark.parametrize("style", ["in forward", "detach_"])
def test_a_hidden_state_that_is_carried_between_batches(style):
    def carrying(m, x):
        m.h = m.net[0](x).tanh() + m.h.detach()[: len(x)].mean(0) / 2
        return m.net[2](m.h)

    def passing(m, b):
        state = m.h.detach_() if style == "detach_" and m is made else m.h.detach()
        h = m.net[0](b.x).tanh() + state[: len(b.x)].mean(0) / 2
        m.h = h.clone()
        return F.cross_entropy(m.net[2](h), b.y)

    made = module(*((classes, carrying) if style == "in forward" else [passing]))
    clean = module(passing)
    made.h, clean.h = torch.zeros(16, 8), torch.zeros(16, 8)
    assert_as_clean(made, clean)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "64-true"])
@pytest.mark.parametrize(
    "body",
    [
        lambda: Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(4, 4, 2, batch_first=True, dropout=0.5)),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.3, batch_first=True),
        lambda: nn.Sequential(
            *(x for _ in range(12) for x in (nn.Linear(4, 4), nn.BatchNorm1d(3)))
        ),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    ],
    ids=["lstm", "attention", "deep", "spectral norm"],
)
def test_no_precision_or_kernel_is_taken_for_a_fault(body, precision, monkeypatch):
    if precision.startswith("bf16"):  # Few CPUs have oneDNN's LSTM in that precision.
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    made = Plain(nn.Sequential(body(), nn.Dropout(), nn.Flatten(), nn.Linear(12, 3)))
    data = DataLoader(TensorDataset(torch.randn(44, 3, 4), Y), 11)
    assert len(run(made, data, trainer={"precision": precision}, estimator=KFAC()).history) == 3
