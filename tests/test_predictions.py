"""What a posterior gives for new inputs, and the inputs that it takes."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn
from torch.distributions import MultivariateNormal
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik import Posterior, assess
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, Diagonal, Exact
from tests.modules import Plain, blobs, loader, mlp, module_with, packed, tuned
from tests.networks import Net

X, Y = blobs(300).tensors


def posterior_of(module, data=None, estimator=None, **options):
    data = data or loader()
    callback = tuned(module, data, {"max_epochs": 1}, estimator=KFAC(), **options)
    callback.posterior(module, data, estimator=estimator).save("posterior.pt")
    return Posterior.load("posterior.pt", module)


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_it_is_the_calibrated_network_near_the_data_and_warier_far_from_it(likelihood):
    module, data, link = Plain(nn.Linear(4, 3)), loader(300), lambda z: z.softmax(1)
    if likelihood == "bernoulli":
        module.loss, link = F.binary_cross_entropy_with_logits, torch.sigmoid
        data = DataLoader(TensorDataset(X, F.one_hot(Y).float()), 16)
    posterior = posterior_of(module, data, likelihood=likelihood)
    check = assess(module, data)
    assert abs(check.temperature - 1) > 0.1
    check.calibrate(module)
    is_same = posterior.predict(X).probs.isclose(link(module(X)), atol=1e-6).float().mean()
    assert is_same == approx(0.98, abs=0.005)
    far = 30 * X[:20]
    wary, own = posterior.predict(far), link(module(far))
    assert (wary.entropy() > type(wary)(own).entropy()).all()
    assert likelihood == "bernoulli" or wary.probs.argmax(1).equal(own.argmax(1))


def test_outputs_are_a_normal_distribution_in_their_own_shape(float64):
    posterior, x = posterior_of(Plain(), DataLoader(blobs(), 16), Exact()), X[[0, 1, 0]].double()
    apart, joint = posterior.outputs(x), posterior.outputs(x, joint=True)
    assert (apart.batch_shape, joint.event_shape) == ((3,), (3, 3))
    blocks = joint.covariance_matrix.view(3, 3, 3, 3).diagonal(0, 0, 2).permute(2, 0, 1)
    torch.testing.assert_close(apart.covariance_matrix, blocks)
    torch.testing.assert_close(apart.variance, joint.variance)
    normal, value = MultivariateNormal(apart.mean, blocks), torch.randn(2, 3, 3)
    torch.testing.assert_close(apart.log_prob(value), normal.log_prob(value), rtol=1e-3, atol=0)
    assert apart.entropy().tolist() == approx(normal.entropy().tolist(), abs=1e-3)
    draws = joint.sample((20_000,))
    assert (draws[:, 0] - draws[:, 2]).std() < 0.01 * draws.std(0).mean()
    error = draws.flatten(1).T.cov() - joint.covariance_matrix
    assert error.norm() < 0.03 * joint.covariance_matrix.norm()


@pytest.mark.parametrize("estimator", [Exact(), KFAC(), Diagonal()], ids=lambda e: e.name)
@pytest.mark.parametrize("joint", [False, True])
def test_outputs_are_differentiable_in_the_inputs(estimator, joint, float64):
    layers = nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 4, 2), nn.LayerNorm(3), nn.Flatten()
    posterior = posterior_of(Plain(nn.Sequential(*layers, mlp(inputs=12))), None, estimator)

    def moments(x):
        outputs = posterior.outputs(x, joint=joint)
        return outputs.mean, outputs.covariance_matrix

    x = X[:2].double().requires_grad_()
    assert torch.autograd.gradcheck(moments, x, fast_mode=True)
    assert torch.autograd.grad(posterior.outputs(x, joint=joint).rsample().sum(), x)[0].any()
    assert not posterior.outputs(x.detach()).mean.requires_grad


@dataclass
class Graph:
    x: torch.Tensor
    edges: torch.Tensor
    y: torch.Tensor | None


def ring(x, y):
    return Graph(x, torch.stack([torch.arange(len(x)), torch.arange(len(x)).roll(1)]), y)


def on_graph(m, x, edges):
    return m.net(x + x[edges[1]])


def in_pairs(m, x):
    return m.net(x), x


STEPS = {  # The module, how a batch is packed, and the input for `predict`.
    "rows that attend": (
        lambda: Plain(Net(lambda m, x: m.rest((x @ x.T).softmax(1) @ x), rest=mlp())),
        lambda x, y: (x, y),
        X,
    ),
    "rows that look back": (
        lambda: Plain(Net(lambda m, x: m.rest(x + F.pad(x, (0, 0, 1, -1))), rest=mlp())),
        lambda x, y: (x, y),
        X,
    ),
    "a graph's parts": (
        lambda: module_with(lambda m, g: (m(g.x, g.edges), g.y), on_graph),
        ring,
        (X, ring(X, Y).edges),
    ),
    "a graph without labels": (
        lambda: module_with(lambda m, g: (m(g), g.y), lambda m, g: on_graph(m, g.x, g.edges)),
        ring,
        ring(X, None),
    ),
    "a list of tensors": (
        lambda: module_with(lambda m, b: (m(b[0]), b[1]), lambda m, xs: m.net(torch.stack(xs))),
        lambda x, y: (list(x), y),
        list(X),
    ),
    "a dict as one argument": (
        lambda: module_with(lambda m, b: (m(b[0]), b[1]), lambda m, x: m.net(x["a"] - x["b"])),
        lambda x, y: ({"a": x, "b": x.sin()}, y),
        {"a": X, "b": X.sin()},
    ),
    "a tuple output": (
        lambda: module_with(lambda m, b: (m(b[0])[0], b[1]), in_pairs),
        lambda x, y: (x, y),
        X,
    ),
    "a tuple output and marglik_step": (
        lambda: module_with(
            lambda m, b: m.marglik_step(b), in_pairs, marglik_step=lambda m, b: (m(b[0])[0], b[1])
        ),
        lambda x, y: (x, y),
        X,
    ),
    "a step that prepares its input": (
        lambda: module_with(lambda m, b: (m.net(b["image"] / 3), b["kind"])),
        lambda x, y: {"image": x, "kind": y},
        X / 3,
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_mean_is_the_output_that_the_step_scores(name, monkeypatch):
    make, pack, x = STEPS[name]
    module, scored = make(), []
    posterior = posterior_of(module, packed(pack), likelihood="categorical", n_data=48)
    with monkeypatch.context() as patch:
        patch.setattr(F, "cross_entropy", lambda output, _: scored.append(output))
        module.loss = F.cross_entropy
        module.training_step(pack(X, Y), 0)
    torch.testing.assert_close(posterior.outputs(x).mean, scored[0])


def test_a_batch_with_its_targets_is_refused():
    with pytest.raises(SetupError, match="just what `forward` takes, without the targets"):
        posterior_of(Plain()).predict((X, Y))


@pytest.mark.parametrize("estimator", [Exact(), KFAC()], ids=lambda e: e.name)
def test_a_lone_example_whose_dimension_is_squeezed_away(estimator):
    module = Plain(Net(lambda m, x: m.rest(x).squeeze(), rest=mlp()))
    posterior = posterior_of(module, None, estimator)
    alone, among = (posterior.outputs(x).covariance_matrix for x in (X[:1], X[:5]))
    torch.testing.assert_close(alone, among[:1])


def test_pieces_that_are_padded_to_different_lengths_are_not_joined():
    def trimmed(m, x):
        return m.rest(x[:, : int(x[:, :, 0].count_nonzero(1).max())]).mT

    x = torch.randn(384, 5, 4)
    x[200:, 3:] = 0
    module = Plain(Net(trimmed, rest=mlp()))
    posterior = posterior_of(
        module, DataLoader(TensorDataset(x[:32], torch.randint(3, (32, 5))), 16)
    )
    torch.testing.assert_close(posterior.outputs(x).mean, module(x))


@pytest.mark.parametrize("method", ["relative", "laplace"])
def test_masked_classes_stay_impossible_and_leave_the_gradient_finite(method):
    mask = torch.tensor([0, 0, 0, -torch.inf])
    posterior = posterior_of(Plain(Net(lambda m, x: m.rest(x) + mask, rest=mlp(outputs=4))))
    found = posterior.predict(x := (9 * X[:8]).requires_grad_(), method=method)
    assert not found.probs[:, 3].any()
    assert torch.autograd.grad(found.log_prob(Y[:8]).sum(), x)[0].isfinite().all()
