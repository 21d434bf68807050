"""The cross-validated log likelihood, against new data and against dense kernels."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn
from torch.autograd.function import once_differentiable
from torch.distributions import Normal

from lightning_marglik import Term, compare, log_evidence
from lightning_marglik.cross_validation import forgetting, kernels, refit
from lightning_marglik.cross_validation.forgetting import Origin, forget
from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.devices import normal_like
from lightning_marglik.errors import SetupError, TooLargeError
from lightning_marglik.estimators import KFAC, Diagonal
from lightning_marglik.likelihoods import Gaussian, Poisson
from lightning_marglik.objective import Objective
from lightning_marglik.priors import looks_trained
from lightning_marglik.ranks import Ranks
from lightning_marglik.snapshots import Snapshot
from tests import dense
from tests.modules import Plain, loader, mlp, tuned, weights
from tests.networks import Net, build


def cross_validated(model, x, y, size=16, **options):
    options = {"likelihood": "categorical", "estimator": Diagonal(), **options}
    return log_evidence(model, dense.in_batches(x, y, size), cross_validate=True, **options)


def fitted_line(n, features=4):
    x = torch.randn(n, features)
    y = x[:, :2] + 0.5 * torch.randn(n, 2)
    model = nn.Linear(features, 2, bias=False)
    model.weight.data = torch.linalg.solve(x.T @ x + 0.75 * torch.eye(features), x.T @ y).T
    return model, x, y, {"likelihood": Gaussian(0.5), "prior_precision": 3.0}


@pytest.mark.parametrize("rows", [4096, 0], ids=["by a matrix", "by products"])
def test_a_linear_regression_has_its_expected_gap(rows, monkeypatch):
    """New data fit worse than the training data by a nat for each weight, or a little more."""
    monkeypatch.setattr(refit, "MOST_ROWS", rows)
    problems = [fitted_line(400, features=20) for _ in range(3 if rows else 12)]
    found = [cross_validated(*problem, 400, **options) for *problem, options in problems]
    gaps = torch.tensor([each.log_likelihood - each.cross_validated for each in found])
    assert gaps.mean() == approx(40, rel=0.25)


@pytest.mark.parametrize("name", ["mlp", "batch norm", "transformer", "lstm", "routed"])
def test_the_kernel_is_the_dense_one(name, float64):
    model, x, y = build(name, 30)
    mixture = normal_like((3,), x.double(), seed=5)
    jacobian = dense.jacobian(model.eval(), x)
    rows = (mixture - mixture.mean()) @ jacobian.unflatten(0, (30, 3))
    rows, slopes = rows - rows.mean(0), torch.randn(2, 90)
    matrix = rows @ rows.T / rows.square().sum(1).mean() + kernels._INTERCEPT
    objective = Objective(model, "categorical")
    sample = Sample([*map(Snapshot.around, dense.in_batches(x, y, 8))], Ranks(objective.device))
    with guarded(objective, objective.floating, sample.ranks) as own:
        curvature = Curvature(objective, own, sample)
        normalised = kernels.normalised([kernels.table_gram(curvature, 5)])
        found = kernels.by_matrix(normalised), kernels.by_products(curvature, 0)
        torch.testing.assert_close(found[0](slopes), (matrix @ slopes.view(2, 30, 3)).flatten(1))
        torch.testing.assert_close(found[1](slopes), slopes @ jacobian @ jacobian.T)


def test_its_error_is_the_spread_over_seeds():
    model, x, y, options = fitted_line(100, features=20)
    runs = [cross_validated(model, x, y, 100, seed=9 * seed, **options) for seed in range(20)]
    spread = torch.tensor([run.cross_validated for run in runs]).std().item()
    reported = torch.tensor([run.cross_validated_stderr for run in runs]).square().mean().sqrt()
    assert 0.6 < reported / spread < 1.6


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_it_follows_new_data_along_a_run_that_never_converges(norm):
    x = torch.randn(2150, 10)
    y = (2 * x[:, :3] + torch.randn(2150, 3)).argmax(1)
    model = nn.Sequential(nn.Linear(10, 100), norm(100), nn.ReLU(), nn.Linear(100, 3))
    optimizer, evidences, losses = torch.optim.Adam(model.parameters(), 0.01), {}, {}
    for step in range(1, 301):
        optimizer.zero_grad()
        F.cross_entropy(model.train()(x[:150]), y[:150]).backward()
        optimizer.step()
        if step in (2, 15, 300):
            before = weights(model), copy.deepcopy([*model.buffers()])
            evidences[step] = cross_validated(model, x[:150], y[:150], 150, prior_precision=1e-3)
            torch.testing.assert_close((weights(model), [*model.buffers()]), before, rtol=0, atol=0)
            losses[step] = F.cross_entropy(model.eval()(x[150:]), y[150:]).item()
    assert compare(evidences).names == sorted(losses, key=losses.get)
    assert {k: -e.cross_validated / 150 for k, e in evidences.items()} == approx(losses, rel=0.35)


def test_the_tuner_cross_validates_unless_it_is_told_not_to():
    module = Plain()
    callback = tuned(module)
    default = callback.evidence(module, loader())
    other = callback.evidence(module, loader(), estimator=KFAC(), subset="last_layer")
    quick = callback.evidence(module, loader(), cross_validate=False)
    assert quick.cross_validated is None
    assert other.cross_validated == approx(default.cross_validated)
    assert default.cross_validated < default.log_likelihood
    assert not [key for key in callback.history[-1] if "cross" in key]

    ranking = compare({"a": default})
    assert ranking.scores["a"] == (default.cross_validated, default.cross_validated_stderr)
    assert f"{default.cross_validated:.1f} ±" in str(ranking)
    assert compare({"default": default, "quick": quick}).by is None
    with pytest.raises(SetupError, match=r"\['quick'\] with `cross_validate=True`"):
        compare({"default": default, "quick": quick}, by="cross_validation")


def pretrained():
    net = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3))
    net[1].weight.data = torch.randn(64, 8) @ torch.randn(8, 64) / 30
    return Plain(net)


def test_a_pretrained_network_gets_no_order_without_its_start(monkeypatch):
    monkeypatch.setattr("lightning_marglik.tuning.start._MOST_INITIAL", 1000)
    module = pretrained()
    start = copy.deepcopy(module)
    callback = tuned(module, estimator=KFAC())
    unknown = callback.evidence(module, loader())
    ranking = compare({"b": replace(unknown, log_likelihood=-1e3), "a": unknown})
    assert (ranking.by, ranking.ranks) == (None, {"b": 1, "a": 1})
    assert "No order" in str(ranking)
    with pytest.raises(SetupError, match="Pass `initial=`"):
        _ = ranking.names
    assert compare(ranking.evidences, by="information").names == ["a", "b"]
    given = [callback.evidence(module, loader(), initial=x) for x in (start, start.state_dict())]
    assert given[0].cross_validated == given[1].cross_validated < unknown.log_likelihood
    with pytest.raises(SetupError, match="lacks"):
        callback.evidence(module, loader(), initial=start.net)
    remembering = tuned(start, estimator=KFAC(), prior_mean="initial")
    assert remembering.evidence(start, loader()).cross_validated


def test_without_a_tuner_only_a_large_network_is_suspected(monkeypatch):
    assert log_evidence(pretrained(), loader()).cross_validated
    monkeypatch.setattr(forgetting, "_MAY_BE_PRETRAINED", 1000)
    assert "pretrained" in log_evidence(pretrained(), loader()).cross_validation_failure


@pytest.mark.parametrize("shape", [(1, 9), (3, 2), (16, 1, 3, 3), (10, 700), (900, 20), (300, 300)])
def test_no_usual_initialisation_looks_trained(shape):
    fills = nn.init.kaiming_normal_, nn.init.uniform_, nn.init.orthogonal_, nn.init.zeros_
    assert not any(looks_trained(fill(torch.empty(shape))) for fill in fills for _ in range(20))


class Repeated(nn.Module):
    """Each example is a run of equal tokens, so a fold that splits one leaks its label."""

    def __init__(self, flatten):
        super().__init__()
        self.net, self.flatten = mlp(), flatten

    def marglik_step(self, batch):
        output, target = (
            self.net(batch[0])[:, None].expand(-1, 8, -1),
            batch[1][:, None].expand(-1, 8),
        )
        return (output.flatten(0, 1), target.flatten()) if self.flatten else (output, target)


def test_flattened_tokens_stay_with_their_example(float64):
    _, x, y = build("mlp", 6)
    whole, flat = (cross_validated(Repeated(flatten), x, y, 1) for flatten in (False, True))
    assert flat.cross_validated == approx(whole.cross_validated)
    assert flat.cross_validated_stderr == approx(whole.cross_validated_stderr)
    with pytest.raises(SetupError, match="smaller batches"):
        cross_validated(Repeated(True), x, y, 3)


def test_a_term_that_the_weights_do_not_move_counts_with_its_fit(float64):
    line, x, y, options = fitted_line(40)
    both = Net(None, line=line)
    both.marglik_step = lambda b: [Term(o, b[1], Gaussian(0.5)) for o in (line(b[0]), 0 * b[1])]
    one, two = (cross_validated(model, x, y, **options) for model in (line, both))
    assert two.cross_validated == approx(
        one.cross_validated + Normal(0, 0.5).log_prob(y).sum().item()
    )


def test_a_sample_is_refused():
    with pytest.raises(SetupError, match="needs all 100 examples"):
        cross_validated(*build("mlp"), n_data=100)


def test_past_the_memory_limit_it_is_refused():
    with pytest.raises(TooLargeError, match="cross_validate=False"):
        cross_validated(*build("mlp"), estimator=Diagonal(max_memory=100))


def test_only_outputs_with_positions_need_a_second_derivative():
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(once_differentiable(lambda ctx, slope: 2 * slope))

    model = Repeated(flatten=False)
    model.net = Net(lambda m, x: m.rest(Once.apply(m.a(x))), a=nn.Linear(4, 4), rest=mlp())
    assert log_evidence(model.net, loader(), likelihood="categorical").cross_validated
    failure = log_evidence(model, loader(), likelihood="categorical").cross_validation_failure
    assert "second derivative" in failure


def test_the_value_of_a_mask_does_not_matter():
    _, x, y = build("mlp", 60)

    def score(value):
        model = Net(
            lambda m, x: m.rest(x).masked_fill((x > 0.5) & (torch.arange(4) == 3), value),
            rest=mlp(outputs=4),
        )
        model.rest[2].weight.data *= 0
        model.rest[2].weight.data += torch.linalg.lstsq(
            model.rest[:2](x).detach(), 4 * F.one_hot(y, 4).float()
        ).solution.T
        return cross_validated(model, x, y)

    found = [score(value) for value in (-1e4, -1e9, -torch.inf)]
    assert [each.cross_validated for each in found] == approx([found[0].cross_validated] * 3)
    assert found[0].cross_validated + 3 * found[0].cross_validated_stderr < found[0].log_likelihood


def test_a_frozen_backbone_is_left_as_it_is(float64):
    line, x, y, options = fitted_line(60)
    backbone = nn.Sequential(nn.BatchNorm1d(4, eps=1e-12, affine=False))
    whole, head = (cross_validated(m, x, y, 3, **options) for m in (backbone.append(line), line))
    assert whole.cross_validated == approx(head.cross_validated, rel=1e-4)


def test_a_rate_stays_positive():
    x = torch.randn(80, 4)
    model = nn.Sequential(nn.Linear(4, 1), nn.Softplus())
    model[0].weight.data.fill_(2)
    found = cross_validated(
        model, x, torch.poisson(model(x).detach()), likelihood=Poisson(log_input=False)
    )
    assert found.log_likelihood - 30 < found.cross_validated < found.log_likelihood


def test_logits_with_a_large_mean_are_refitted():
    x, model = torch.randn(90, 4).abs(), nn.Linear(4, 3, bias=False)
    model.weight.data = 200 * torch.eye(3, 4) * torch.tensor([[1.0], [0.5], [0.3]])
    found = cross_validated(model, x, model(x).argmax(1))
    assert found.cross_validated < found.log_likelihood - 1
    assert found.cross_validated_stderr < 30


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_a_pretrained_network_is_linearised_in_its_last_matrix_alone(is_pretrained):
    net = nn.Sequential(nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 3))
    if is_pretrained:
        net[0].weight.data = torch.randn(40, 4) @ torch.randn(4, 40)
    objective = Objective(net, "categorical")
    batch = Snapshot.around((torch.randn(8, 40), torch.arange(8) % 3))
    sample, origin = Sample([batch], Ranks(objective.device)), Origin(net.state_dict())
    with guarded(objective, objective.floating, sample.ranks) as weights:
        found = forget(objective, weights, origin, [], sample, 0).weights
    assert list(found) == (["2.weight"] if is_pretrained else objective.floating)
