"""The main job, through a real Trainer."""

import logging
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18

from lightning_marglik import Hyperparameter, MarginalLikelihoodTuner, log_evidence
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, SLQ, Chebyshev, Diagonal, Exact
from lightning_marglik.likelihoods import Categorical, Gaussian
from tests.modules import Plain, fit, loader, mlp, precision, sgd, tuned, tuner
from tests.networks import NETWORKS, Net, build


def adam(parameters):
    """Annealed over 100 epochs, so that what is left of the residuals is the noise."""
    optimizer = torch.optim.Adam(parameters, lr=0.05)
    return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)]


def regression(noise, n=600, scale=1.0, link=torch.tanh):
    x = torch.randn(n, 4)
    signal = link(x[:, :2] + x[:, 2:])[:, : len(noise)]
    return DataLoader(
        TensorDataset(x, scale * (signal + torch.tensor(noise) * torch.randn_like(signal))), 50
    )


@pytest.mark.parametrize("fixed_point", [True, False])
@pytest.mark.parametrize("start", [0.01, 100.0])
def test_reaches_the_maximum_of_the_closed_form_evidence(start, fixed_point, float64):
    x = torch.randn(40, 10)
    y = x @ (0.5 * torch.randn(10)) + 0.7 * torch.randn(40)
    logs = torch.zeros(2, requires_grad=True)
    solver = torch.optim.LBFGS([logs], max_iter=100, line_search_fn="strong_wolfe")

    def negative_evidence():
        solver.zero_grad()
        covariance = x @ x.T / logs[0].exp() + logs[1].exp() ** 2 * torch.eye(40)
        value = -torch.distributions.MultivariateNormal(torch.zeros(40), covariance).log_prob(y)
        value.backward()
        return value

    solver.step(negative_evidence)
    module = Plain(
        nn.Sequential(nn.Linear(10, 1, bias=False), nn.Flatten(0)), F.mse_loss, partial(sgd, lr=0.1)
    )
    callback = tuned(
        module,
        DataLoader(TensorDataset(x, y), 40),
        {"max_epochs": 150},
        likelihood="gaussian",
        prior_precision=start,
        apply="all",
        every_n_epochs=5,
        fixed_point=fixed_point,
    )
    found = [value.item() for value in callback.hyperparameters.values()]
    assert found == approx(logs.exp().tolist(), rel=1e-3 if fixed_point else 0.05)


@pytest.mark.parametrize(("scale", "link"), [(1.0, torch.tanh), (0.02, torch.positive)])
def test_recovers_a_known_noise(scale, link):
    """On tiny targets Adam fits only a straight line, tuned or not, so those are given one."""
    module = Plain(mlp(outputs=1), F.mse_loss, adam)
    callback = MarginalLikelihoodTuner(likelihood="gaussian")
    fit(module, callback, data=regression([0.3], scale=scale, link=link), max_epochs=100)
    assert callback.hyperparameters["noise"].item() == approx(0.3 * scale, rel=0.1)


@pytest.mark.parametrize("calls_likelihood", [True, False])
def test_recovers_a_noise_for_each_output(calls_likelihood):
    likelihood = Gaussian(Hyperparameter([1.0, 1.0], positive=True))
    module = Plain(mlp(outputs=2), likelihood if calls_likelihood else F.mse_loss, adam)
    callback = MarginalLikelihoodTuner(likelihood=likelihood)
    fit(module, callback, data=regression([0.1, 1.0]), max_epochs=100)
    assert likelihood.noise().tolist() == approx([0.1, 1.0], rel=0.1)


@pytest.mark.parametrize(
    "estimator",
    [Exact(), Diagonal(), KFAC(), SLQ(probes=4), Chebyshev(probes=4)],
    ids=lambda e: e.name,
)
@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_an_update_sees_what_log_evidence_sees(estimator, subset):
    module = Plain()
    options = {"estimator": estimator, "subset": subset, "prior_precision": 3.0}
    (record,) = tuned(module, trainer={"max_epochs": 1}, **options).history
    expected = log_evidence(module, loader(), likelihood="categorical", **options)
    assert record["log_evidence"] * 48 == approx(expected.value, abs=1e-4 + 3 * expected.stderr)
    assert record["hyperparameters"]["prior_precision"] != 3.0


@pytest.mark.parametrize("name", NETWORKS)
def test_every_network_tunes_with_the_defaults(name):
    net, x, y = build(name, 24)
    callback = MarginalLikelihoodTuner(likelihood="categorical")
    fit(Plain(net), callback, data=DataLoader(TensorDataset(x, y), 12), max_epochs=2)
    assert callback.history[-1]["n_weights"] == sum(
        p.numel() for p in net.parameters() if p.requires_grad
    )
    assert 0 < precision(callback) != 1


def test_resnet18_tunes_with_the_defaults():
    net = resnet18(num_classes=3)
    data = DataLoader(TensorDataset(torch.randn(8, 3, 32, 32), torch.arange(8) % 3), 4)
    callback = MarginalLikelihoodTuner(likelihood="categorical")
    fit(Plain(net, optimizer=partial(sgd, lr=1e-3)), callback, data=data, max_epochs=1)
    assert callback.history[-1]["n_weights"] == sum(p.numel() for p in net.parameters())
    assert 0 < precision(callback) != 1


def test_bernoulli_tunes():
    data = DataLoader(TensorDataset(torch.randn(32, 4), torch.rand(32, 3).round()), 16)
    callback = tuned(Plain(loss=F.binary_cross_entropy_with_logits), data, likelihood="bernoulli")
    assert precision(callback) > 1  # Random labels call for more decay.


@pytest.mark.parametrize(
    ("prior", "groups"),
    [
        ("layerwise", ["net.0", "net.2"]),
        ("tensorwise", ["net.0.weight", "net.0.bias", "net.2.weight", "net.2.bias"]),
        ({"biases": "*.bias", "head": ["net.2"]}, ["other", "biases", "head"]),
    ],
)
def test_groups(prior, groups):
    values = tuned(prior=prior).hyperparameters
    assert list(values) == [f"prior_precision/{group}" for group in groups]
    assert len({value.item() for value in values.values()}) == len(groups)


def test_logs_history_and_progress_bar(tmp_path):
    callback, bar = tuner(burn_in=2, every_n_epochs=2), TQDMProgressBar()
    logger = CSVLogger(tmp_path, version=0)
    trainer = fit(Plain(), callback, bar, max_epochs=7, logger=logger, enable_progress_bar=True)

    assert [record["epoch"] for record in callback.history] == [2, 4, 6]
    last = callback.history[-1]
    assert {name: value.item() for name, value in trainer.callback_metrics.items()} == approx(
        {
            "marglik/log_evidence": last["value"] / 48,
            "marglik/effective_parameters": last["effective_parameters"],
            "marglik/prior_precision": precision(callback),
            "marglik/weight_decay": callback.weight_decay["weight_decay"],
        }
    )
    assert "marglik/log_evidence" in bar.get_metrics(trainer, trainer.lightning_module)
    assert len((tmp_path / "lightning_logs/version_0/metrics.csv").read_text().splitlines()) == 4


def test_the_summary_is_a_few_lines_that_count_the_weights(caplog):
    module = Plain(
        mlp(nn.LayerNorm(8), nn.Linear(8, 8).requires_grad_(False)), optimizer=torch.optim.AdamW
    )
    module.spare = nn.Linear(1, 1, bias=False)
    with caplog.at_level(logging.INFO):
        tuned(module, estimator=KFAC())
    (summary,) = [message for message in caplog.messages if "tunes" in message]
    for part in ("tunes the weight decay", "N = 48", "83 of 156 weights", "KFAC(ggn)"):
        assert part in summary
    assert len(summary.splitlines()) == 4
    assert "net." not in summary


def test_max_examples_samples_whole_batches():
    record = tuned(data=loader(96), max_examples=40).history[-1]
    assert (record["n_examples"], record["n_data"]) == (32, 96)


class Scaled(Plain):
    """Has hyperparameters inside the network."""

    def __init__(self, configure=None):
        scale, slope = Hyperparameter([1.0] * 4, positive=True), Hyperparameter(0.0, bounds=(0, 1))
        net = Net(
            lambda m, x: m.mlp(x * m.scale()) * (1 + m.slope()), mlp=mlp(), scale=scale, slope=slope
        )
        super().__init__(net, Categorical())
        if configure:
            self.configure_hyper_optimizer = configure


def test_declared_hyperparameters_move_by_the_users_optimizer_and_scheduler():
    made = []

    def configure(leaves):
        assert [leaf.tolist() for leaf in leaves] == [[0.0] * 4, 0.0]
        made.append(torch.optim.SGD(leaves, lr=0.5))
        return made[0], torch.optim.lr_scheduler.ExponentialLR(made[0], 0.5)

    module = Scaled(configure)
    callback = tuned(
        module, likelihood=None, hyper_steps=1, estimator=Exact(), trainer={"max_epochs": 1}
    )

    at_start = Scaled()
    at_start.net.mlp.load_state_dict(module.net.mlp.state_dict())
    gradient = log_evidence(at_start, loader(), estimator=Exact()).gradient
    assert module.net.scale.value.log().tolist() == approx(
        (0.5 * gradient["net.scale"] / 48).tolist(), rel=1e-4
    )
    assert float(module.net.slope) == approx(
        max(0, 0.5 * gradient["net.slope"].item() / 48), rel=1e-4
    )
    assert torch.equal(callback.hyperparameters["net.scale"], module.net.scale.value)
    assert made[0].param_groups[0]["lr"] == 0.25


def test_clipping_bounds_a_hyper_step():
    module = Scaled(lambda leaves: torch.optim.SGD(leaves, lr=1.0))
    tuned(module, hyper_steps=1, gradient_clip_val=1e-4, trainer={"max_epochs": 1})
    assert 0 < module.net.scale.value.log().norm() <= 1e-4


def test_one_update_moves_a_value_a_bounded_way():
    module = Scaled(lambda leaves: torch.optim.SGD(leaves, lr=1e9))
    callback = tuned(module, prior_precision=1e-6, trainer={"max_epochs": 1})
    assert module.net.scale.value.log10().abs().max() <= 1 + 1e-9
    assert 0 <= float(module.net.slope) <= 0.25
    assert precision(callback) == approx(1e-5)


def test_a_hyperparameter_without_a_gradient_is_named():
    module = Plain()
    module.forgotten = Hyperparameter(0.5)
    with pytest.raises(SetupError, match=r"does not depend on .*forgotten"):
        tuned(module)


@pytest.mark.parametrize(
    "options",
    [
        {"likelihood": "softmax"},
        {"prior": "per-layer"},
        {"prior_mean": "zeros"},
        {"prior_precision": -1.0},
        {"estimator": KFAC},
        {"burn_in": 5.0},
        {"every_n_epochs": 0},
        {"every_n_epochs": 1, "every_n_steps": 1},
        {"temperature": 0.0},
    ],
)
def test_bad_arguments_fail_at_once(options):
    with pytest.raises(SetupError, match=next(iter(options))):
        tuner(**options)
