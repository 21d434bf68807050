"""A precision for each input: the estimators against dense answers, and whole fits."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik.curvature import Sample
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, SLQ, BackPACK, Diagonal, Exact
from lightning_marglik.laplace import Laplace
from lightning_marglik.objective import Objective
from lightning_marglik.plotting import plot_relevance
from lightning_marglik.posterior import Posterior
from lightning_marglik.posterior.covariances import covariance
from lightning_marglik.posterior.predictive import copy_of
from lightning_marglik.posterior.targets import described
from lightning_marglik.priors import Prior
from lightning_marglik.ranks import Ranks
from lightning_marglik.residuals import Fit
from lightning_marglik.saliency import measure_saliency
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.tuning import relevance
from tests import dense
from tests.modules import Plain, fit, mlp, sgd, tuned, tuner, weights
from tests.networks import build


class Problem:
    """A network with a random precision for each input of each layer."""

    def __init__(self, model, x, y, likelihood="categorical"):
        objective = Objective(model, likelihood)
        batches = [Snapshot.around(batch) for batch in dense.in_batches(x, y, 5)]
        self.sample = Sample(batches, Ranks(objective.device))
        self.laplace = Laplace(objective, "all", objective.floating, self.sample)
        self.shapes = self.laplace.input_shapes(self.sample)
        self.ratios = {name: 1 + 9 * torch.rand(each.shape) for name, each in self.shapes.items()}
        prior = Prior.over(dict.fromkeys(objective.floating, ""), objective.device)
        self.prior = prior.at(0.7, objective.floating).with_ratios(self.ratios)

    def open(self):
        return self.laplace.open(self.sample, self.laplace.subset)

    def measure(self, estimator):
        with self.open() as curvature:
            return self.laplace.measure(curvature, self.prior, estimator)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("name", "examples"), [("mlp", 4), ("conv2d", 4), ("bare parameters", 15), ("lstm", 3)]
)
@pytest.mark.parametrize(
    ("estimator", "tolerance"),
    [(Exact(), 1e-8), (Diagonal(), 1e-8), (SLQ(probes=96), 0.25)],
    ids=["Exact", "Diagonal", "SLQ"],
)
def test_each_inputs_effective_parameters(name, examples, estimator, tolerance):
    model, x, y = build(name, examples)
    problem, parameters = Problem(model, x, y), dict(model.named_parameters())
    found = problem.measure(estimator)
    ggn = dense.ggn(model, x, y)
    ggn = ggn.diag().diag() if isinstance(estimator, Diagonal) else ggn
    ratios = [problem.ratios.get(n, torch.ones(())).expand(p.shape) for n, p in parameters.items()]
    precision = 0.7 * torch.cat([each.flatten() for each in ratios])
    assert found.log_det.value == approx(dense.log_det_and_effective(ggn, precision)[0], tolerance)
    evidence = found.evidence
    assert 2 * evidence.complexity - evidence.log_det == approx(precision @ weights(model) ** 2)
    counts = torch.linalg.solve(ggn + precision.diag(), ggn).diag()
    assert problem.ratios
    for (key, weight), own in zip(
        parameters.items(), counts.split([each.numel() for each in ratios]), strict=True
    ):
        if key in problem.ratios:
            expected = own.view_as(weight).sum_to_size(problem.ratios[key].shape)
            assert (found.log_det.by_input[key] - expected).norm() <= tolerance * expected.norm()


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("layer", "shape"), [(partial(nn.Linear, 4, 2), (4,)), (partial(nn.Conv1d, 3, 2, 2), (3, 2))]
)
def test_kfac_its_posterior_and_the_saliency_are_exact_for_one_linear_layer(layer, shape):
    model, x = nn.Sequential(layer(), nn.Flatten()), torch.randn(12, *shape)
    problem = Problem(model, x, torch.randn(12, 2), "gaussian")
    kfac, exact = (problem.measure(estimator).log_det for estimator in (KFAC(), Exact()))
    torch.testing.assert_close((kfac.value, kfac.by_input), (exact.value, exact.by_input))
    frozen = copy_of(model)
    with problem.open() as curvature:
        blocks = [covariance(curvature, problem.prior.precision, e) for e in (KFAC(), Exact())]
        target = described(curvature.survey().terms[0][0])
        posteriors = [Posterior(frozen, list(curvature.weights), each, target) for each in blocks]
        saliency = measure_saliency(curvature, problem.ratios)["0.weight"].flatten()
    torch.testing.assert_close(*(each.predict(x).stddev for each in posteriors))
    weight = model[0].weight.detach()
    expected = (weight.square().sum(0) * x.square().sum(0)).reshape(len(saliency), -1).sum(1)
    assert torch.cosine_similarity(saliency, expected, 0) > 0.9


@pytest.mark.parametrize(
    ("name", "first"),
    [("mlp", ["0.weight"]), ("lstm", ["0.rnn.weight_ih_l0"]), ("bare parameters", ["matrix"])],
)
def test_the_first_layer_is_the_one_that_follows_no_other(name, first):
    shapes = Problem(*build(name)).shapes
    assert [name for name, each in shapes.items() if not each.is_hidden] == first


def with_junk(n=100):
    stream = torch.Generator().manual_seed(n)
    x = torch.randn(n, 12, generator=stream)
    y = x[:, :1].sin() + x[:, 1:2] + 0.1 * torch.randn(n, 1, generator=stream)
    return TensorDataset(x, y)


def regressor(optimizer):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 1))
    return Plain(net, F.mse_loss, optimizer)


ADAMW = partial(torch.optim.AdamW, lr=0.01)


@pytest.mark.parametrize(
    ("estimator", "optimizer"),
    [
        (Exact(), ADAMW),
        (KFAC(), partial(sgd, lr=0.03, momentum=0.9)),
        (Diagonal(), ADAMW),
        (SLQ(probes=4, steps=10), ADAMW),
    ],
    ids=["Exact", "KFAC", "Diagonal", "SLQ"],
)
def test_real_columns_come_first_and_the_junk_costs_less(estimator, optimizer):
    errors = {}
    for prior in "scalar", "inputwise":
        module = regressor(optimizer)
        options = {"prior": prior, "estimator": estimator, "likelihood": None, "every_n_epochs": 4}
        callback = tuned(module, DataLoader(with_junk(), 25), {"max_epochs": 32}, **options)
        x, y = with_junk(500).tensors
        errors[prior] = F.mse_loss(module(x), y)
    ((layer, found),) = callback.relevance().items()
    assert (layer, set(found.topk(2).indices.tolist())) == ("net.0", {0, 1})
    assert found.sum() == approx(1)
    assert errors["inputwise"] < 0.8 * errors["scalar"]


def test_dead_units_neither_lower_the_precision_nor_make_momentum_diverge():
    found = {}
    for prior in "scalar", "unitwise":
        module = regressor(partial(sgd, lr=0.01, momentum=0.9))
        module.net[0].bias.data[:8] = -100
        data = DataLoader(with_junk(), 5)
        callback = tuned(module, data, {"max_epochs": 6}, prior=prior, likelihood=None)
        found[prior] = callback.hyperparameters["prior_precision"]
    assert found["unitwise"] > found["scalar"] / 3
    assert callback.relevance()["net.2"][:8].sum() == 0
    assert weights(module).isfinite().all()


def test_a_resumed_run_goes_on_as_one_and_its_evidence_has_the_ratios(tmp_path):
    def run(epochs, *callbacks, prior="unitwise", **options):
        module, callback = regressor(ADAMW), tuner(prior=prior, likelihood=None)
        data = DataLoader(with_junk(), 25)
        fit(module, callback, *callbacks, data=data, max_epochs=epochs, **options)
        return callback, callback.evidence(module, data, estimator=Exact())

    run(6, saver := ModelCheckpoint(tmp_path), enable_checkpointing=True)
    (resumed, _), (whole, evidence) = run(8, ckpt_path=saver.best_model_path), run(8)
    torch.testing.assert_close(resumed.relevance(), whole.relevance())
    assert evidence.log_det == approx(whole.history[-1]["log_det"], rel=0.25)
    with pytest.raises(SetupError, match="is not this tuner's"):
        run(8, prior="scalar", ckpt_path=saver.best_model_path)


def test_the_penalty_in_the_loss_is_the_one_that_is_added():
    results = []
    for is_in_loss in False, True:
        module, callback = Plain(), tuner(prior="unitwise", apply="all")
        if is_in_loss:
            module.loss = lambda *pair, own=callback: F.cross_entropy(*pair) + own.penalty()
        fit(module, callback, max_epochs=5)
        results.append(weights(module))
    assert callback.state_dict()["run"]["ratios"]["net.0.weight"].max() > 1.2
    torch.testing.assert_close(*results)


def test_a_recurrent_layer_is_listed_by_its_matrices():
    net, x, _ = build("lstm", 48)
    data = DataLoader(TensorDataset(x, (x[:, 0, 0] > 0).long()), 8)
    found = tuned(
        Plain(net, optimizer=partial(ADAMW, lr=0.05)), data, {"max_epochs": 6}, prior="unitwise"
    ).relevance()
    assert [len(found[f"net.0.rnn.weight_{kind}_l0"]) for kind in ("ih", "hh")] == [2, 3]


def test_refusals():
    with pytest.raises(SetupError, match="Relevance comes from"):
        tuned().relevance()
    with pytest.raises(SetupError, match="several inputs"):
        tuned(Plain(mlp()), prior="inputwise", subset="*.bias")
    with pytest.raises(SetupError, match="cannot give each input"):
        tuned(prior="inputwise", estimator=BackPACK())


def test_features_are_judged_against_those_that_carry_the_layer():
    found = relevance.ratios_of_features(
        torch.tensor([4.0, 4, 1, 0]), torch.tensor([2, 2, 1e-4, 0])
    )
    assert found[:3].tolist() == approx([1, 1, 5000], rel=1e-3)


def test_nearly_half_of_the_units_are_spared_and_a_dead_one_never():
    found = relevance.ratios_of_units(torch.arange(21.0), torch.ones(21))
    assert ((found <= 1).sum(), found[0]) == (10, torch.inf)


@pytest.mark.parametrize(("idle_count", "expected"), [(1.0, 0), (10.0, 300)])
def test_idle_inputs_are_swept_only_if_they_take_most_of_the_parameters(idle_count, expected):
    counts = {"w": torch.tensor([5, idle_count])}
    found = relevance.sweep({"w": torch.tensor([1.0, 0])}, counts, 5 + idle_count)
    assert found["w"].tolist() == [0, expected]


def test_a_regression_and_a_wide_network_give_up_inputs_sooner():
    def haste(accuracy, weights_per_count):
        return relevance.haste_for(Fit(0.1, accuracy), weights_per_count)

    assert haste(None, None) > 1 > haste(0.9, None)
    assert haste(0.9, 5) < haste(0.9, 50) < haste(0.9, 1e4) == haste(0.9, 1e5)


def test_the_plot_names_the_most_relevant_and_sums_the_rest():
    ax = plot_relevance(torch.arange(40.0), [f"${n}" for n in range(40)])
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert (labels[0], labels[-1], ax.patches[-1].get_width()) == (r"\$39", "10 others", 45)
    with pytest.raises(SetupError, match="2 names for 3"):
        plot_relevance(torch.ones(3), "ab")
