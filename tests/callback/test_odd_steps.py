"""Steps that use the rarer parts of torch and Lightning are read, and run as they do untuned."""

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn
from torch.distributions import Normal
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik import log_evidence
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, SLQ, Exact
from tests.callback.test_branches import assert_as_clean, classes, module, run
from tests.callback.test_reading import DATA, X, assert_same_history
from tests.callback.test_sizes import SEQUENCES, observations
from tests.modules import Plain, fit, loader, mlp, sgd, tuned, weights
from tests.networks import Net

WIDE = torch.tensor([1.0, 3.0, 0.5], dtype=torch.float64)


def on_a_device(m, b):
    with torch.device("cpu"):
        z = m(b.x)
        z += 1 - b.hot
        z *= 2
        return F.cross_entropy(z, b.y)


def added_by_column(m, b):
    z = torch.zeros(len(b.x), 3)
    for k in range(3):
        z[:, k] += m(b.x)[:, k]
    return F.cross_entropy(z, b.y)


def written_through_a_view(m, b):
    z = torch.zeros(len(b.x), 3)
    earlier = z[:, :]
    z[:, :1].add_(m(b.x)[:, :1])
    z[:, 1:].copy_(m(b.x)[:, 1:])
    return F.cross_entropy(earlier, b.y)


def initialising(m, b):
    nn.init.normal_(torch.empty(3), generator=torch.Generator())
    nn.init.constant_(m.other.bias, 0.0)
    return classes(m, b)


def conditional(m, b):
    z = m(b.x)
    return F.cross_entropy(torch.cond(z.sum() > -1e9, lambda z: 2 * z, torch.sin, (z,)), b.y)


def fused(m, b):
    head = m.net[2]
    return F.linear_cross_entropy(m.hidden(b), head.weight, b.y, linear_bias=head.bias)


def doubled(m, b):
    return F.cross_entropy(2 * m(b.x), b.y)


STEPS = {
    "a default device": (on_a_device, lambda m, b: F.cross_entropy(2 * (m(b.x) + 1 - b.hot), b.y)),
    "sums into columns": (added_by_column, classes),
    "writes through views": (written_through_a_view, classes),
    "nn.init": (initialising, lambda m, b: (m.other.bias.data.zero_(), classes(m, b))[1]),
    "torch.cond": (conditional, doubled),
    "linear_cross_entropy": (fused, classes),
    "float64 class weights": (
        lambda m, b: F.cross_entropy(m(b.x).double(), b.y, WIDE),
        lambda m, b: F.cross_entropy(m(b.x), b.y, WIDE.float()),
    ),
    "a float64 matrix": (
        lambda m, b: F.mse_loss(m(b.x).double() @ WIDE.diag(), b.t.double()),
        lambda m, b: F.mse_loss(m(b.x) * WIDE.float(), b.t),
    ),
    "a normal distribution": (
        lambda m, b: -Normal(m(b.x)[:, 0], m(b.x)[:, 1].exp()).log_prob(b.t[:, 0]).mean(),
        lambda m, b: F.gaussian_nll_loss(m(b.x)[:, 0], b.t[:, 0], (2 * m(b.x)[:, 1]).exp()),
    ),
}


@pytest.mark.unwrapped
@pytest.mark.parametrize("name", STEPS)
def test_it_tunes_as_its_clean_form(name):
    if name == "linear_cross_entropy" and not hasattr(F, name):
        pytest.skip("This version of torch lacks it.")
    assert_as_clean(*map(module, STEPS[name]))


def test_a_default_device_reaches_the_modules():
    def forward(m, x):
        devices.add(torch.empty(0).device.type)
        return m.net(x)

    def step(m, b):
        with torch.device("meta"):
            z = m(b.x)
        return F.cross_entropy(z, b.y)

    devices = set()
    assert len(run(module(step, forward)).history) == 3
    assert devices == {"meta"}


def test_a_condition_inside_forward():
    def forward(m, x):
        z = m.net(x)
        return torch.cond(z.sum() > -1e9, lambda z: 2 * z, torch.sin, (z,))

    assert_as_clean(module(classes, forward), module(doubled))


def test_a_module_that_compiles_itself():
    compiled = module(classes)
    compiled.compile(backend="aot_eager")
    assert_same_history(run(compiled), run(module(classes)))


def test_an_idle_tuner_leaves_an_embedding_with_a_largest_norm_alone():
    def make():
        torch.manual_seed(0)
        return Plain(nn.Sequential(nn.Embedding(9, 4, max_norm=1.0), mlp()))

    data = DataLoader(TensorDataset(torch.arange(48) % 9, torch.arange(48) % 3), 16)
    fit(plain := make(), data=data)
    tuned(idle := make(), data, prior="fixed").evidence(idle, data)
    assert torch.equal(weights(idle), weights(plain))


@pytest.mark.unwrapped  # DDP refuses a step that toggles.
def test_toggled_optimizers_are_left_as_they_were():
    class Toggling(Plain):
        def training_step(self, batch):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(F.cross_entropy(self(2 * batch[0]), batch[1]))
                optimizer.step()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [sgd(self.net[i].parameters()) for i in (0, 2)]

    made = Toggling()
    made.automatic_optimization = False
    with pytest.raises(SetupError, match=r"several optimizers.*`likelihood=`"):
        tuned(made, likelihood=None)
    callback, before = tuned(made), weights(made)
    x, y = loader().dataset[:]
    found = callback.evidence(made, loader()).log_likelihood
    assert found == approx(-48 * F.cross_entropy(made(2 * x), y).item(), rel=1e-5)
    assert all(weight.requires_grad for weight in made.parameters())
    assert torch.equal(weights(made), before)


def test_a_variance_below_eps_is_clamped_as_torch_does():
    def step(m, b):
        z = m(b.x)
        return F.gaussian_nll_loss(z[:, 0], b.t[:, 0], z[:, 1].exp() / 100, eps=0.1, full=True)

    made, t = module(step), DATA.dataset.tensors[2]
    expected = Normal(made(X)[:, 0], 0.1**0.5).log_prob(t[:, 0]).sum().item()
    assert log_evidence(made, DATA).log_likelihood == approx(expected, rel=1e-5)


class Unrolled(Plain):
    """A loss for each time step. It may be backpropagated in chunks of two steps."""

    def __init__(self, style):
        torch.manual_seed(0)
        super().__init__(nn.ModuleList([nn.GRUCell(4, 4), nn.Linear(4, 3)]))
        self.style, self.automatic_optimization = style, "chunks" not in style

    def training_step(self, batch):
        x, y = (part[:, :4] for part in batch)
        h, logits = torch.zeros(len(x), 4), []
        for t in range(4):
            h = self.net[0](x[:, t], h.detach() if t == 2 and "cut" in self.style else h)
            logits.append(self.net[1](h))
            if t % 2 and not self.automatic_optimization:
                self.chunk(torch.stack(logits[-2:], 2), y[:, t - 1 : t + 1], is_last=t == 3)
        if "loop" in self.style:
            return sum(F.cross_entropy(z, y[:, t]) for t, z in enumerate(logits)) / 4
        return F.cross_entropy(torch.stack(logits, 2), y) if self.automatic_optimization else None

    def chunk(self, logits, y, is_last):
        self.manual_backward(F.cross_entropy(logits, y) / (1 if "steps" in self.style else 2))
        if is_last or "steps" in self.style:
            self.optimizers().step()
            self.optimizers().zero_grad()


def test_a_loss_for_each_time_step_is_as_one_stacked_loss():
    data = DataLoader(SEQUENCES, 16)
    assert_as_clean(Unrolled("loop"), Unrolled("stacked"), data, estimator=KFAC())
    found = log_evidence(Unrolled("loop"), data, estimator=KFAC())
    assert not found.fallbacks  # Every weight has a rule, so no row takes a pass of its own.


@pytest.mark.unwrapped
def test_truncated_backpropagation_with_several_backward_passes():
    data = DataLoader(SEQUENCES, 16)
    assert_as_clean(Unrolled("cut chunks"), Unrolled("cut stacked"), data)
    stepping = run(Unrolled("cut chunks steps"), data)
    assert observations(stepping) == approx(44 * 4)
    assert stepping.state_dict()["run"]["loss_factor"] == approx(1)


@pytest.mark.parametrize("estimator", [SLQ(probes=2), Exact()], ids=lambda e: e.name)
def test_a_pinned_attention_kernel(estimator):
    def attend(kernel, m, x):
        with sdpa_kernel(kernel):
            x = m.first(x).view(-1, 1, 2, 2)
            return m.rest(F.scaled_dot_product_attention(x, x, x).flatten(1))

    def make(kernel):
        torch.manual_seed(0)
        return Plain(Net(lambda m, x: attend(kernel, m, x), first=nn.Linear(4, 4), rest=mlp()))

    kernels = SDPBackend.FLASH_ATTENTION, SDPBackend.MATH
    assert_same_history(*(tuned(make(kernel), estimator=estimator) for kernel in kernels))
