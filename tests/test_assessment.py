"""An assessment, against new data from the same source and against closed forms."""

import copy
import math

import matplotlib
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn
from torch.utils.data import (
    DataLoader,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from lightning_marglik import assess, compare, log_evidence, plotting
from lightning_marglik.assessment import table
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, Diagonal, Exact
from lightning_marglik.likelihoods import Gaussian
from tests.modules import Plain, mlp, tuned, tuner, weights
from tests.test_cross_validation import pretrained

matplotlib.use("agg")


def classes(n, wrong=0.0, seed=0, apart=3.0):
    """The first labels are the wrong ones."""
    stream = torch.Generator().manual_seed(seed)
    y = torch.arange(n) % 3
    x = torch.randn(n, 4, generator=stream) + apart * F.one_hot(y, 4)
    shift = torch.randint(1, 3, (n,), generator=stream) * (torch.arange(n) < wrong * n)
    return TensorDataset(x, (y + shift) % 3)


def fitted(data, loss=F.cross_entropy, net=None, steps=60):
    module = Plain(net, loss)
    optimizer = torch.optim.Adam(module.parameters(), 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        module.training_step(data.tensors, 0).backward()
        optimizer.step()
    return module


NOISY = classes(300, wrong=0.2)


@pytest.fixture(scope="module")
def noisy():
    module = fitted(NOISY)
    return module, assess(module, DataLoader(NOISY, 64))


def test_overfitted_classifiers_have_their_test_error_and_temperature():
    def found(seed):
        x, y = classes(5200, seed=seed, apart=2.0).tensors
        x = torch.cat([x, torch.randn(len(x), 26)], 1)
        data = TensorDataset(x[:200], y[:200])
        module = fitted(data, net=nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 3)))
        check, logits = assess(module, DataLoader(data, 50)), module(x[200:]).detach()
        error = (logits.argmax(1) != y[200:]).float().mean().item()
        losses = [F.cross_entropy(logits / t, y[200:]).item() for t in (1, check.temperature)]
        assert check.training_error == 0 < 0.1 < error
        assert losses[1] < 0.7 * losses[0]
        return (check.error - error) / check.error_stderr, -check.log_likelihood / losses[0]

    misses, ratios = torch.tensor([found(seed) for seed in range(8)]).T
    assert misses.mean().abs() < 1
    assert misses.square().mean().sqrt() < 1.5
    assert ratios.mean() == approx(1, abs=0.4)


def test_a_linear_regression_has_its_known_error():
    x = torch.randn(400, 40)
    y = x[:, :1] + 0.5 * torch.randn(400, 1)
    line = nn.Linear(40, 1, bias=False)
    line.weight.data = torch.linalg.lstsq(x, y).solution.T
    check = assess(line, [(x, y)], likelihood="gaussian")
    assert check.error == approx(0.5 * math.sqrt(1 + 40 / 359), rel=0.08)
    assert check.training_error == approx(F.mse_loss(line(x), y).sqrt().item())
    assert (check.out_of_sample - y).square().mean() > check.training_error**2
    assert (check.temperature, check.wrong_share, check.suspects) == (None, None, [])
    with pytest.raises(SetupError, match="no temperature"):
        check.calibrate(line)


def test_the_wrong_labels_are_found(noisy):
    _, check = noisy
    assert 0.1 <= check.wrong_share <= 0.2
    assert len({*check.suspects} & {*range(60)}) > 0.85 * max(60, len(check.suspects))
    credence = check.label_probabilities[torch.arange(300), NOISY.tensors[1]]
    assert credence[check.suspects].diff().min() >= 0
    assert (check.label_probabilities.argmax(1) == torch.arange(300) % 3).float().mean() > 0.95
    assert check.temperature < 0.9  # The true labels are more certain than the given ones.
    assert f"lists {len(check.suspects)} examples" in str(check)


def test_clean_labels_have_no_suspects():
    check = assess(fitted(data := classes(300)), DataLoader(data, 64))
    assert (check.wrong_share, check.suspects) == (0, [])
    assert check.label_probabilities.equal(F.one_hot(data.tensors[1]).float())


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 64, "shuffle": True, "drop_last": True},
        {"batch_size": 64, "sampler": WeightedRandomSampler(torch.arange(300.0) + 1, 900)},
        {"batch_sampler": torch.arange(300).flip(0).view(5, 60).tolist()},
    ],
    ids=["shuffled", "weighted", "a batch sampler"],
)
def test_rows_are_in_the_data_sets_order_whatever_the_sampler(noisy, options):
    module, expected = noisy
    found = assess(module, DataLoader(NOISY, **options))
    torch.testing.assert_close(found.out_of_sample, expected.out_of_sample, atol=1e-3, rtol=0)
    assert found.suspects == expected.suspects


def test_examples_that_are_never_drawn_have_no_row(noisy):
    check = assess(noisy[0], DataLoader(NOISY, 64, sampler=SubsetRandomSampler(range(1, 300, 2))))
    assert check.out_of_sample[:, 0].isnan().equal(torch.arange(300) % 2 == 0)
    assert len({*check.suspects} & {*range(1, 60, 2)}) > 0.75 * len(check.suspects) > 15


@pytest.mark.parametrize("has_indices", [True, False])
def test_too_many_examples_are_sampled(noisy, monkeypatch, has_indices):
    monkeypatch.setattr(table, "MOST_ROWS", 200)
    data = DataLoader(NOISY, 50)
    check = assess(noisy[0], data if has_indices else iter(data))
    assert check.n_examples == (~check.targets.isnan()).sum() == 200
    assert "only 200 examples were assessed" in str(check)


def test_ignored_labels_get_a_prediction_and_count_for_nothing(noisy):
    x, y = NOISY.tensors
    check = assess(noisy[0], [(x, y.masked_fill(torch.arange(300) < 60, -100))])
    assert check.error < 0.1
    assert check.targets.isnan().sum() == 60
    assert (check.label_probabilities.argmax(1) == torch.arange(300) % 3).float().mean() > 0.9


@pytest.mark.parametrize("shape", [(300,), (300, 1), (300, 3)])
def test_binary_labels(shape):
    x, y = NOISY.tensors
    hot = F.one_hot(y).float()
    data = TensorDataset(x, hot if shape[-1] == 3 else hot[:, 0].view(shape))
    net = mlp(outputs=math.prod(shape[1:])).extend([nn.Flatten(0)] * (len(shape) == 1))
    check = assess(fitted(data, F.binary_cross_entropy_with_logits, net), DataLoader(data, 64))
    assert check.out_of_sample.shape == (300, 3 if shape[-1] == 3 else 2)
    assert check.error == approx(0.2 * 2 / 3 + 0.02, abs=0.05)
    assert len({*check.suspects} & {*range(60)}) > 0.75 * len(check.suspects) > 15
    assert plotting.plot_suspects(check).patches[0].get_width() > 0.5
    assert len(plotting.plot_reliability(check).lines[1].get_xdata()) == 10


def test_a_masked_class_stays_impossible(noisy):
    module = Plain(noisy[0].net, lambda z, y: F.cross_entropy(F.pad(z, (0, 1), value=-math.inf), y))
    check = assess(module, DataLoader(NOISY, 64))
    assert check.out_of_sample[:, 3].max() < 1e-6
    assert check.error == approx(noisy[1].error, abs=0.03)


@pytest.mark.parametrize("loss", [F.cross_entropy, lambda z, y: F.nll_loss(z.log_softmax(1), y)])
def test_calibrating_twice_divides_the_logits_once(noisy, loss):
    module, x = Plain(copy.deepcopy(noisy[0].net), loss), NOISY.tensors[0]
    before, check = weights(module).clone(), assess(module, DataLoader(NOISY, 64))
    assert weights(module).equal(before)
    for _ in range(2):
        check.calibrate(module)
        torch.testing.assert_close(module(x), noisy[0](x) / check.temperature)
    with pytest.raises(SetupError, match="not the one assessed"):
        check.calibrate(Plain())


def test_a_temperature_cannot_be_folded_into_a_layer_before_a_tanh():
    module = fitted(NOISY, net=mlp().append(nn.Tanh()))
    with pytest.raises(SetupError, match="Divide them by the temperature"):
        assess(module, DataLoader(NOISY, 64)).calibrate(module)


def test_a_step_that_mixes_its_examples_is_refused_and_the_way_out_works(noisy):
    def mixup(batch, _):
        (x, y), share = batch, 0.5 + torch.rand(()) / 2
        hot = F.one_hot(y, 3).float()
        return F.cross_entropy(
            module(x.lerp(x.roll(1, 0), 1 - share)), hot.lerp(hot.roll(1, 0), 1 - share)
        )

    module = Plain(noisy[0].net)
    module.training_step = mixup
    with pytest.raises(SetupError, match=r"mixes or reorders.*likelihood="):
        assess(module, DataLoader(NOISY, 64))
    assert assess(module, DataLoader(NOISY, 64), likelihood="categorical").error == noisy[1].error


@pytest.mark.parametrize(
    ("loss", "targets", "cause"),
    [
        (lambda z, y: F.cross_entropy(z.mT, y), torch.ones(8, 5).long(), "one vector"),
        (lambda z, y: F.poisson_nll_loss(z.mean(1), y), torch.ones(8, 3), "Poisson"),
    ],
)
def test_other_outputs_are_refused_at_the_first_batch(loss, targets, cause):
    batches = iter([(torch.randn(8, 5, 4), targets)] * 3)
    with pytest.raises(SetupError, match=cause):
        assess(Plain(loss=loss), batches)
    assert len([*batches]) == 2


@pytest.mark.parametrize("only_in_training", [True, False])
def test_random_augmentation_is_a_caution(noisy, only_in_training):
    def augment(batch, _):
        is_on = not only_in_training or module.trainer.training
        return batch[0] + is_on * torch.randn_like(batch[0]), batch[1]

    module = Plain(noisy[0].net)
    module.on_after_batch_transfer = augment
    assert ("augments" in str(assess(module, DataLoader(NOISY, 64)))) != only_in_training


def test_a_pretrained_network_needs_no_initial_after_a_tuned_fit_or_from_its_checkpoint():
    module = pretrained()
    module.net[1].requires_grad_(False)
    module.net[3].weight.data.zero_()  # As an adapter's second matrix.
    initial, data = copy.deepcopy(module), DataLoader(NOISY, 100)
    (loaded := tuner()).load_state_dict(tuned(module, data).state_dict())
    found, expected = loaded.assess(module, data), assess(module, data, initial=initial)
    torch.testing.assert_close(found.out_of_sample, expected.out_of_sample, atol=1e-3, rtol=0)
    values = [loaded.evidence(module, data, initial=x).cross_validated for x in (None, initial)]
    assert values[0] == values[1]
    assert "tuner.assess" in str(loaded.report())
    assert "learns no features" not in str(found)
    assert "learns no features" in str(assess(whole := pretrained(), data, initial=whole))


@pytest.mark.parametrize("estimator", [Exact(), KFAC()], ids=lambda e: e.name)
def test_a_wide_regressions_intervals_cover_what_they_claim_and_widen_far_away(estimator):
    x = torch.randn(2100, 6)
    y = x[:, :1].sin() + 0.3 * torch.randn(2100, 1)
    net = nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    module = Plain(net, F.mse_loss, lambda weights: torch.optim.Adam(weights, 0.01))
    data = DataLoader(TensorDataset(x[:100], y[:100]), 50)
    held = {"likelihood": Gaussian(0.3), "prior_precision": 0.3, "burn_in": 99}
    with pytest.warns(UserWarning, match="may not affect"):
        callback = tuned(module, data, {"max_epochs": 40}, **held)
    wide, found = (
        callback.posterior(module, data, estimator=estimator, calibrate=x) for x in (False, True)
    )
    predicted = found.predict(x[100:])
    assert ((predicted.cdf(y[100:]) - 0.5).abs() < 0.45).float().mean() == approx(0.9, abs=0.06)
    assert wide.predict(x[100:]).stddev.mean() > 2 * predicted.stddev.mean()
    assert found.predict(10 * x[:50]).stddev.mean() > 4 * predicted.stddev.mean()


def test_compare_ranks_assessments(noisy):
    data = DataLoader(NOISY, 64)
    ranking = compare({"untrained": assess(Plain(), data), "trained": noisy[1]})
    assert ranking.ranks == {"trained": 1, "untrained": 2}
    assert f"{noisy[1].error:.1%}" in str(ranking)
    with pytest.raises(SetupError, match="not both kinds"):
        compare({"one": noisy[1], "other": log_evidence(noisy[0], data, estimator=Diagonal())})


@pytest.mark.parametrize("measure", [assess, log_evidence])
def test_compare_refuses_targets_that_are_scaled_differently(measure):
    x = torch.randn(60, 4)
    results = {
        str(scale): measure(Plain(loss=lambda z, y, s=scale: F.mse_loss(z, y / s)), [(x, x[:, :3])])
        for scale in (1, 10)
    }
    with pytest.raises(SetupError, match="scaled differently"):
        compare(results)


def test_a_weighted_sampler_gives_the_cross_validated_score_of_a_plain_loader(noisy):
    samplers = None, WeightedRandomSampler(torch.ones(300), 300)
    values = [
        log_evidence(noisy[0], DataLoader(NOISY, 100, sampler=x)).cross_validated for x in samplers
    ]
    assert values[0] == values[1]


def test_the_pictures_show_the_assessment(noisy):
    check = noisy[1]
    row = check.suspects[0]
    first = plotting.plot_suspects(check).get_yticklabels()[0].get_text()
    assert first == f"{row}: {NOISY.tensors[1][row]} → {row % 3}"
    confidence, accuracy = plotting.plot_reliability(check).lines[1].get_data()
    assert sum(confidence) / 10 == approx(sum(accuracy) / 10, abs=0.05)
