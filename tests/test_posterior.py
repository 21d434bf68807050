from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik import MarginalLikelihoodTuner, Posterior, log_evidence
from lightning_marglik.errors import SetupError, TooLargeError
from lightning_marglik.estimators import KFAC, SLQ, Diagonal, Exact
from lightning_marglik.likelihoods import Gaussian
from tests import dense
from tests.modules import QUIET, Plain, blobs, fit, loader, mlp, sgd, tuned, tuner
from tests.networks import NETWORKS, build

pytestmark = pytest.mark.filterwarnings("ignore:.*may not affect this run")


def untrained(net, x, y, loss=F.mse_loss, **options):
    """A tuner that has seen the model and changed nothing."""
    module, data = Plain(net, loss, partial(sgd, lr=0)), DataLoader(TensorDataset(x, y), 50)
    options = {"likelihood": Gaussian(0.5), "prior_precision": 2.0, "burn_in": 9, **options}
    return tuned(module, data, {"max_epochs": 1}, **options), module, data


@pytest.mark.parametrize("estimator", [None, Exact(), KFAC()])
@pytest.mark.parametrize("examples", [3, 40])
def test_a_linear_model_has_the_closed_form(estimator, examples, float64):
    x, y, new = torch.randn(examples, 4) + 1, torch.randn(examples, 1), torch.randn(300, 4)
    prior = {"prior": {"bias": "*.bias"}, "prior_precision": {"bias": 7.0, "other": 2.0}}
    callback, module, data = untrained(nn.Linear(4, 1), x, y, **prior)
    design, at = F.pad(x, (0, 1), value=1), F.pad(new, (0, 1), value=1)
    covariance = (design.T @ design / 0.25 + torch.tensor([2, 2, 2, 2, 7.0]).diag()).inverse()

    posterior = callback.posterior(module, data, estimator=estimator, calibrate=False)
    predictive, joint = posterior.predict(new), posterior.outputs(new, joint=True)

    torch.testing.assert_close(joint.covariance_matrix, at @ covariance @ at.T)
    torch.testing.assert_close(predictive.mean, module(new))
    torch.testing.assert_close(predictive.variance[:, 0], (at @ covariance @ at.T).diag() + 0.25)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("kind", [Exact, Diagonal])
def test_every_network_has_the_dense_variance(name, kind, float64):
    net, x, _ = build(name)
    callback, module, data = untrained(net, x[:6], torch.randn(6, 3))
    seen, new = dense.jacobian(net, x[:6]), dense.jacobian(net, x[6:])
    curvature = seen.T @ seen / 0.25
    curvature = curvature if kind is Exact else curvature.diag().diag()
    covariance = (curvature + 2 * torch.eye(len(curvature))).inverse()
    posterior, expected = (
        callback.posterior(module, data, estimator=kind(), calibrate=False),
        new @ covariance @ new.T,
    )
    torch.testing.assert_close(posterior.predict(x[6:]).variance.flatten(), expected.diag() + 0.25)
    torch.testing.assert_close(posterior.outputs(x[6:], joint=True).covariance_matrix, expected)


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (lambda: nn.Conv1d(2, 4, 2, groups=2), lambda: torch.randn(9, 2, 3)),
        (lambda: nn.Embedding(5, 2), lambda: torch.randint(5, (9, 3))),
        (lambda: nn.LayerNorm(3, bias=False), lambda: torch.randn(9, 3)),
    ],
)
def test_kronecker_variance_is_exact_for_one_layer(layer, x, float64):
    net, x = layer(), x()
    callback, module, data = untrained(net, x, torch.randn_like(net(x)).detach())
    posteriors = [
        callback.posterior(module, data, estimator=e, calibrate=False) for e in (KFAC(), Exact())
    ]
    torch.testing.assert_close(*(each.predict(x).variance for each in posteriors))
    for joint in False, True:
        torch.testing.assert_close(
            *(p.outputs(x, joint=joint).covariance_matrix for p in posteriors)
        )


def test_last_layer_is_a_linear_model_on_the_features(float64):
    net, x, y = mlp(), torch.randn(20, 4), torch.randn(20, 3)
    callback, module, data = untrained(net, x, y)
    features = net[:-1](x).detach()
    on_features, head, feature_data = untrained(net[-1], features, y)
    torch.testing.assert_close(
        callback.posterior(module, data, subset="last_layer", calibrate=False).predict(x).variance,
        on_features.posterior(head, feature_data, calibrate=False).predict(features).variance,
    )


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_the_laplace_integral_is_that_of_sampling_the_weights(likelihood, float64):
    (x, y), net = blobs().tensors, nn.Linear(4, 3)
    x, loss, nll = x.double(), F.cross_entropy, dense.summed_cross_entropy
    if likelihood == "bernoulli":
        y, loss = F.one_hot(y).double(), F.binary_cross_entropy_with_logits
        nll = partial(loss, reduction="sum")
    net.weight.data = 2 * torch.eye(3, 4)
    callback, module, data = untrained(net, x, y, loss, likelihood=likelihood)
    new = 2 * torch.randn(8, 4)
    root = torch.linalg.cholesky((dense.ggn(net, x, y, nll) + 2 * torch.eye(15)).inverse())
    logits = net(new) + (torch.randn(20_000, 15) @ (dense.jacobian(net, new) @ root).T).view(
        -1, 8, 3
    )
    link = torch.sigmoid if likelihood == "bernoulli" else partial(torch.softmax, dim=-1)

    probabilities = (
        callback.posterior(module, data).predict(new, method="laplace", samples=9000).probs
    )

    error = (probabilities - link(logits).mean(0)).abs().mean()
    assert error < (link(net(new)) - link(logits).mean(0)).abs().mean() / 10


@pytest.mark.parametrize("estimator", [Exact(), KFAC(), Diagonal()], ids=lambda e: e.name)
def test_is_saved_whole_and_outlives_the_model(estimator):
    module, x = Plain(), torch.randn(5, 4)
    posterior = tuned(module).posterior(module, loader(), estimator=estimator)
    expected = posterior.predict(x).probs
    fit(module)
    posterior.save("posterior.pt")
    assert torch.equal(Posterior.load("posterior.pt", Plain()).predict(x).probs, expected)
    assert torch.equal(posterior.predict(x).probs, expected)


def test_works_inside_test_and_predict():
    callback = tuner()

    class Predicting(Plain):
        def predict_step(self, batch, _):
            evidence = callback.evidence(self, loader())
            return evidence.value, callback.posterior(self, loader()).predict(batch[0]).probs

    module = Predicting()
    fit(module, callback)
    (inside,) = L.Trainer(**QUIET).predict(module, loader(8))
    torch.testing.assert_close(inside, module.predict_step(blobs(8).tensors, 0))


def test_evidence_is_at_the_tuned_values_also_from_a_saved_state():
    x = blobs().tensors[0]
    module, data = Plain(loss=F.mse_loss), DataLoader(TensorDataset(x, x[:, :3].sin()), 16)
    callback = tuned(module, data, likelihood="gaussian", prior="layerwise")
    values = callback.hyperparameters
    expected = log_evidence(
        module, data, likelihood=Gaussian(values["noise"]), prior_precision=values
    )
    rebuilt = MarginalLikelihoodTuner(likelihood="gaussian")
    rebuilt.load_state_dict(callback.state_dict())
    for own in (callback, rebuilt):
        assert own.evidence(module, data).value == approx(expected.value)


def test_evidence_applies_the_transfer_hooks():
    class Hooked(Plain):
        def on_after_batch_transfer(self, batch, _):
            return 3 * batch[0], batch[1]

    module, (x, y) = Hooked(), blobs().tensors
    callback = tuned(module)
    assert callback.evidence(module, loader()).value == approx(
        callback.evidence(Plain(module.net), [(3 * x, y)]).value
    )


def test_what_cannot_be_done_is_named():
    module = Plain()
    with pytest.raises(SetupError, match="not been fitted"):
        tuner().evidence(module, loader())
    callback = tuned(module)
    with pytest.raises(SetupError, match="no covariance"):
        callback.posterior(module, loader(), estimator=SLQ())
    with pytest.raises(SetupError, match="relative"):
        callback.posterior(module, loader()).predict(torch.ones(1, 4), method="probit")
    with pytest.raises(TooLargeError, match="fewer examples"):
        callback.posterior(module, loader()).outputs(torch.ones(9000, 4), joint=True)
    with pytest.raises(SetupError, match="not the model"):
        callback.evidence(mlp(), loader())
