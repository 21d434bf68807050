"""A posterior is about what ``forward`` returns, and its file gives no training input away."""

import resource

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.demos import Transformer
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik import Posterior, log_evidence
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, Exact
from lightning_marglik.likelihoods import Gaussian
from tests.callback.test_branches import binary, classes, module, squared
from tests.callback.test_reading import DATA, X
from tests.callback.test_resume import FIXTURES
from tests.modules import Plain, blobs, mlp, sgd, tuned

pytestmark = [pytest.mark.filterwarnings("ignore:.*may not affect")]

FAR = 8 * X


def posterior_of(made, data=DATA, **options):
    """At the first weights, so that two forms of one function have the same posterior."""
    made.optimizer = lambda weights: sgd(weights, lr=0)
    callback = tuned(made, data, {"max_epochs": 1}, likelihood=None, prior_precision=2.0, burn_in=9)
    callback.posterior(made, data, **options).save("posterior.pt")
    return Posterior.load("posterior.pt", made, forward=options.get("forward"))


def in_eval(change):
    return lambda m, x: m.net(x) if m.training else change(m.net(x))


def interleaved(m, b):
    order = torch.arange(len(b.x)).view(2, -1).T.flatten()
    return F.cross_entropy(m(b.x[order])[order.argsort()], b.y)


@pytest.mark.parametrize(
    ("made", "step"),
    [
        (lambda: module(interleaved), classes),
        (lambda: module(classes, in_eval(lambda z: z.softmax(1))), classes),
        (lambda: module(classes, in_eval(lambda z: (z.argmax(1), z.log_softmax(1)))), classes),
        (lambda: module(binary, in_eval(torch.sigmoid)), binary),
        (
            lambda: module(lambda m, b: F.mse_loss(m.net(b.x), b.t), lambda m, x: (x, m.net(x))),
            squared,
        ),
    ],
    ids=["interleaved", "a softmax", "labels and log probabilities", "a sigmoid", "a pair"],
)
def test_it_predicts_as_its_clean_form(made, step):
    found, expected = (posterior_of(each).predict(FAR) for each in (made(), module(step)))
    for name in ("mean", "stddev") if step is squared else ["probs"]:
        torch.testing.assert_close(getattr(found, name), getattr(expected, name))


@pytest.mark.parametrize("scale", [500.0, torch.tensor([2.0, -30.0, 500.0])], ids=["one", "each"])
def test_a_regression_is_predicted_in_forwards_units(scale):
    found = posterior_of(module(squared, in_eval(lambda z: scale * z + 300))).predict(X)
    expected = posterior_of(module(squared)).predict(X)
    torch.testing.assert_close(found.mean, scale * expected.mean + 300)
    torch.testing.assert_close(found.stddev, abs(scale) * expected.stddev)


def test_distillation_predicts_at_the_networks_own_temperature():
    made = module(lambda m, b: F.cross_entropy(m(b.x) / 4, b.hot))
    is_same = posterior_of(made).predict(X).probs.isclose(made(X).softmax(1)).all(1)
    assert is_same.float().mean() > 0.95


def test_a_step_that_averages_outputs_does_not_change_their_units():
    def views(m, b):
        return F.mse_loss(m(b.x[:, None].expand(-1, 4, -1)).mean(1), b.t)

    found = posterior_of(module(views)).predict(X[:, None].expand(-1, 4, -1))
    expected = posterior_of(module(squared)).predict(X)
    torch.testing.assert_close(found.stddev[:, 0], expected.stddev)


def test_a_loss_of_some_rows_that_forward_has_mixed():
    """As a graph convolution's, of the nodes that have labels."""
    made = module(
        lambda m, b: F.cross_entropy(m(b.x)[::3], b.y[::3]), lambda m, x: m.net(x).cumsum(0)
    )
    torch.testing.assert_close(posterior_of(made).outputs(X[:9]).mean, made(X[:9]))


def test_a_module_that_keeps_activations_with_their_graph():
    made = module(classes, kept=dict)
    made.net[1].register_forward_hook(lambda _, __, h: made.kept.update(hidden=[h]))
    torch.testing.assert_close(posterior_of(made).outputs(X).mean, made(X))


def test_a_step_that_reads_its_own_gradients():
    def by_hand(m, b):
        m.manual_backward(classes(m, b))
        m.norm = sum(weight.grad.norm() for weight in m.net.parameters())
        m.optimizers().step()
        m.optimizers().zero_grad()

    found = posterior_of(module(by_hand, automatic_optimization=False)).predict(FAR)
    torch.testing.assert_close(found.probs, posterior_of(module(classes)).predict(FAR).probs)


def two_heads(m, b):
    h = m.hidden(b)
    return F.cross_entropy(m.other(h), b.y % 2) + F.cross_entropy(m.net[2](h), b.y)


def test_an_auxiliary_head_that_is_listed_first():
    made = module(two_heads)
    torch.testing.assert_close(posterior_of(made).outputs(X).mean, made(X))


def both_heads(m, x):
    return m.other(m.net[:2](x)), m.net(x)


@pytest.mark.parametrize(
    ("made", "cause", "forward"),
    [
        (lambda: module(two_heads, both_heads), "equal losses", lambda m, x: m(x)[1]),
        (
            lambda: module(two_heads, lambda m, x: m.net[0](x)[:, :3]),
            "returns nothing that is seen to be",
            lambda m, x: m.net(x),
        ),
        (
            lambda: module(two_heads, L.LightningModule.forward),
            "does not run",
            lambda m, x: m.net(x),
        ),
        (
            lambda: module(squared, in_eval(torch.exp)),
            "returns nothing that is seen to be",
            lambda m, x: m(x).log(),
        ),
    ],
    ids=["two heads", "an embedding", "none", "another scale"],
)
def test_a_module_with_no_usable_forward_says_how_to_predict(made, cause, forward):
    with pytest.raises(SetupError, match=f"{cause}.*forward="):
        posterior_of(made())
    posterior = posterior_of(made(), forward=forward)
    torch.testing.assert_close(posterior.outputs(X).mean, mlp()(X))
    with pytest.raises(SetupError, match="with the `forward=` that it was made with"):
        Posterior.load("posterior.pt", made())


def test_a_forward_for_other_inputs_is_taken_at_its_word():
    found = posterior_of(module(squared), forward=lambda m, x: m(x["a"] - x["b"]))
    expected = posterior_of(module(squared)).predict(X)
    torch.testing.assert_close(found.predict({"a": 2 * X, "b": X}).stddev, expected.stddev)


class Translator(Plain):
    """Lightning's demo, whose outputs have a row for each token."""

    def __init__(self):
        super().__init__(Transformer(vocab_size=5, ninp=4, nhid=4, nlayers=1))

    def forward(self, source, target):
        return self.net(source, target)

    def training_step(self, batch):
        source, target = batch
        return F.nll_loss(self(source, target[:, :-1]), target[:, 1:].flatten())


@pytest.mark.parametrize("estimator", [Exact(), KFAC()], ids=lambda e: e.name)
def test_a_pair_of_sequences_is_taken_as_given_and_its_tokens_stay_flat(estimator):
    source, target = torch.randint(5, (2, 12, 3))
    data = DataLoader(TensorDataset(source, F.pad(target, (0, 1))), 6)
    posterior = posterior_of(made := Translator(), data, estimator=estimator)
    outputs, joint = (posterior.outputs((source, target), joint=x) for x in (False, True))
    torch.testing.assert_close(outputs.mean, made.eval()(source, target))
    torch.testing.assert_close(outputs.variance, joint.variance)
    assert outputs.covariance_matrix.shape == (36, 5, 5)
    assert posterior.predict((source, target)).probs.shape == (36, 5)


def test_alternating_heads_on_many_examples():
    def step(m, b):
        return F.cross_entropy(m(b.x, m.global_step % 2), b.y % 2)

    made = module(step, lambda m, x, k: (m.net[2], m.other)[k](m.net[:2](x))[:, :2])
    x, y = blobs(640).tensors
    posterior = posterior_of(made, DataLoader(TensorDataset(x, y, x[:, :3], x[:, 0]), 32))
    for head in 0, 1:
        is_same = posterior.predict((x, head)).probs.isclose(made(x, head).softmax(1))
        assert is_same.float().mean() > 0.8


def test_many_batches_from_a_worker_hold_no_files_open():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    data = DataLoader(blobs(600), 1, num_workers=1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        found = log_evidence(mlp(), data, likelihood="categorical", estimator=KFAC())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    expected = log_evidence(mlp(), [data.dataset[:]], likelihood="categorical", estimator=KFAC())
    assert found.value == approx(expected.value, rel=1e-4)


@pytest.mark.parametrize("is_added", [False, True])
def test_logits_that_are_masked_with_minus_100_are_cross_validated_as_impossible(is_added):
    def score(value):
        def forward(m, x):
            is_masked = F.one_hot(x[:, :3].argmin(1), 3).bool()
            mask = torch.zeros(len(x), 3).masked_fill(is_masked, value)
            return m.net(x) + mask if is_added else m.net(x).masked_fill(is_masked, value)

        made = module(lambda m, b: F.cross_entropy(m(b.x), b.x[:, :3].argmax(1)), forward)
        return tuned(made, DATA, {"max_epochs": 20}).evidence(made, DATA).cross_validated

    assert score(-100.0) == approx(score(-torch.inf), rel=1e-3)


def gradients_of(net, x):
    rows = (torch.autograd.grad(net(row).sum(), [*net.parameters()]) for row in x)
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows]).double()


def closest(rows, gradients):
    return (F.normalize(rows.double()) @ F.normalize(gradients).T).abs().max().item()


@pytest.mark.parametrize("x", [torch.randn(30, 40), torch.eye(30, 40)], ids=["dense", "one-hot"])
def test_a_saved_posterior_holds_no_examples_own_gradient(x):
    made = Plain(nn.Linear(40, 1, bias=False), Gaussian(0.5))
    posterior = posterior_of(made, DataLoader(TensorDataset(x, torch.randn(30, 1)), 10))
    (block,) = torch.load("posterior.pt")["blocks"]
    assert closest(block["explained"], gradients_of(made, x)) < 0.9
    expected = x @ (x.T @ x / 0.25 + 2 * torch.eye(40)).inverse() @ x.T
    torch.testing.assert_close(posterior.outputs(x, joint=True).covariance_matrix, expected)


def test_the_file_says_nothing_of_the_examples_order():
    x, y = torch.randn(30, 40), torch.randn(30, 1)

    def stored(order):
        torch.manual_seed(1)
        data = DataLoader(TensorDataset(x[order], y[order]), 10)
        rows = posterior_of(Plain(nn.Linear(40, 1), Gaussian(0.5)), data).blocks[0]["explained"]
        spectrum = torch.fft.fft(rows, dim=0, norm="ortho")
        return (spectrum.real - spectrum.imag).abs()  # The mixing undone, up to signs.

    torch.testing.assert_close(
        stored(torch.arange(30)), stored(torch.randperm(30)), atol=1e-4, rtol=0
    )


def test_a_low_rank_posterior_of_format_2_predicts_as_before_and_is_saved_mixed():
    """Of ``mlp(outputs=1)`` on 12 rows under ``F.mse_loss``, saved beside its predictions."""
    path, made = FIXTURES / "posterior-2-low-rank.pt", Plain(mlp(outputs=1))
    x, mean, std = torch.load(FIXTURES / "posterior-2-low-rank-results.pt")
    Posterior.load(path, made).save("again.pt")
    for posterior in Posterior.load(path, made), Posterior.load("again.pt", made):
        found = posterior.predict(x)
        torch.testing.assert_close((found.mean, found.stddev), (mean, std))
    own = gradients_of(posterior.model, x[:1])
    before, after = (torch.load(each)["blocks"][0]["explained"] for each in (path, "again.pt"))
    assert closest(before, own) == approx(1)
    assert closest(after, own) < 0.9


def test_a_posterior_of_format_3_predicts_as_it_did():
    """Of the module in the test of units, saved beside its predictions."""
    made = module(squared, in_eval(lambda z: 500 * z + 300))
    found = Posterior.load(FIXTURES / "posterior-3.pt", made).predict(X[:5])
    expected = torch.load(FIXTURES / "posterior-3-results.pt")
    torch.testing.assert_close((found.mean, found.stddev), expected, rtol=1e-4, atol=0)
