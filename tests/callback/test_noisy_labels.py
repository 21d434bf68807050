"""NoisyLabels: the loss against torch and closed forms, and its share through a real Trainer."""

from itertools import takewhile

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from pytest import approx
from torch import nn
from torch.autograd.functional import jacobian
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from lightning_marglik import MarginalLikelihoodTuner
from lightning_marglik.errors import SetupError
from lightning_marglik.likelihoods import GeneralizedCrossEntropy, NoisyLabels
from lightning_marglik.likelihoods.noisy import ranks_within
from tests.modules import Plain, fit, weights

alone = pytest.mark.unwrapped
OPTIONS = [
    {},
    {"weight": torch.tensor([1.0, 2, 3, 4])},
    {"label_smoothing": 0.1, "ignore_index": 2},
]


def examples(n, seed=0):
    stream = torch.Generator().manual_seed(seed)
    y = torch.randint(4, (n,), generator=stream)
    return torch.randn(n, 16, generator=stream) + 4 * F.one_hot(y, 16), y


def spoilt(kind="random", n=400):
    """The first 30% of the labels are wrong."""
    x, y = examples(n)
    shift = {"clean": 0, "pairs": 1, "random": 1 + torch.arange(n) % 3}[kind]
    return DataLoader(TensorDataset(x, (y + shift * (torch.arange(n) < 0.3 * n)) % 4), 50)


def module(loss=None, *middle):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 128), *middle, nn.ReLU(), nn.Linear(128, 4))
    return Plain(net, loss or NoisyLabels(), lambda weights: torch.optim.Adam(weights, 0.003))


def error(model):
    x, y = examples(2000, seed=1)
    return (model.eval()(x).argmax(1) != y).float().mean().item()


@alone
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("shape", [(30,), (6, 5), (2, 3, 5)])
def test_it_is_cross_entropy_with_no_share_and_in_eval_mode(options, shape):
    logits, labels = torch.randn(shape[0], 4, *shape[1:]), torch.randint(4, shape)
    expected = F.cross_entropy(logits, labels, **options)
    for loss in NoisyLabels(**options), NoisyLabels(0.3, **options).eval():
        torch.testing.assert_close(loss(logits, labels), expected)


@alone
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_leaves_out_each_classes_highest_losses(options):
    logits, labels = torch.randn(40, 4), torch.arange(40) % 4
    own = F.cross_entropy(logits, labels, reduction="none")
    worst = own.view(10, 4).topk(4, 0).indices * 4 + torch.arange(4)  # 1 − 0.7^1.25 is 36%.
    each = F.cross_entropy(logits, labels, reduction="none", **options)
    expected = each.index_fill(0, worst.flatten(), 0).sum() / each.sum()
    found = NoisyLabels(0.3, **options)(logits, labels) / F.cross_entropy(logits, labels, **options)
    torch.testing.assert_close(found, expected)


@alone
def test_a_lone_example_is_ranked_among_earlier_batches():
    loss, labels = NoisyLabels(0.2), torch.zeros(100).long()
    loss(torch.stack([torch.linspace(-5, 5, 100), torch.zeros(100)], 1), labels)
    assert loss(torch.tensor([[-3.5, 0]]), labels[:1]) == 0
    assert loss(torch.tensor([[-2.1, 0]]), labels[:1]) > 2


@alone
@pytest.mark.parametrize("seed", range(5))
def test_ranks_are_those_found_by_counting(seed):
    torch.manual_seed(seed)
    groups, scores = torch.randint(6, (50,)), torch.randn(50)
    same = groups[:, None] == groups
    expected = (((scores < scores[:, None]) & same).sum(1) + 0.5) / same.sum(1)
    torch.testing.assert_close(ranks_within(groups, scores), expected)


@alone
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("share", [0.0, 0.3])
def test_the_evidence_sees_random_errors_and_their_fisher_information(share):
    def log_probs(z):
        p = z.softmax(0)
        return ((1 - share) * p + share * (1 - p) / 3).log()

    logits, labels, loss = 2 * torch.randn(4), torch.arange(4), NoisyLabels(share)
    rows = logits.expand(4, 4)
    torch.testing.assert_close(loss.log_prob(rows, labels), log_probs(logits))
    scores, root = jacobian(log_probs, logits), loss.hessian_root(rows, labels)(torch.eye(4))
    torch.testing.assert_close(root.T @ root, scores.T * log_probs(logits).exp() @ scores)


@alone
@pytest.mark.parametrize("share", [-0.1, 1.0, [0.1, 0.2]])
def test_an_impossible_share_is_refused(share):
    with pytest.raises(SetupError, match="`share` must be"):
        NoisyLabels(share)


@pytest.mark.parametrize("kind", ["random", "pairs"])
def test_the_share_is_found_early_and_the_wrong_labels_are_not_learnt(kind):
    plain, model, tuner = module(F.cross_entropy), module(), MarginalLikelihoodTuner()
    fit(plain, data=spoilt(kind), max_epochs=50)
    trainer = fit(model, tuner, data=spoilt(kind), max_epochs=50)
    assert tuner.history[3]["epoch"] < 10
    assert tuner.history[3]["hyperparameters"]["loss.share"] == float(model.loss.share)
    assert trainer.callback_metrics["marglik/loss.share"] == approx(0.3, abs=0.05)
    assert error(model) < error(plain) / 2
    assert ("confused" in str(tuner.report())) == (kind == "pairs")
    assert "depended" not in str(tuner.report())
    check = tuner.assess(model, spoilt(kind))
    assert check.error == approx(0.31, abs=0.05)
    assert len({*check.suspects} & {*range(120)}) > max(0.7 * 120, 0.85 * len(check.suspects))


@alone
def test_a_network_that_is_too_slow_to_memorise_keeps_all_its_labels():
    model, tuner = module(), MarginalLikelihoodTuner()
    model.optimizer = lambda weights: torch.optim.Adam(weights, 1e-4)
    fit(model, tuner, data=spoilt(), max_epochs=10)
    assert float(model.loss.share) == 0
    assert "% of the labels look wrong. The network never began" in str(tuner.report())


@alone
def test_a_sampler_that_repeats_examples_does_not_hide_their_errors():
    sampler = WeightedRandomSampler(torch.ones(400), 800)
    data = DataLoader(spoilt().dataset, 50, sampler=sampler)
    fit(model := module(), MarginalLikelihoodTuner(), data=data, max_epochs=6)
    assert float(model.loss.share) == approx(0.3, abs=0.06)


@alone
@pytest.mark.parametrize(("prior", "rate"), [("fixed", 2e-4), ("scalar", 0.01)])
def test_q_waits_until_the_network_has_begun_to_fit_or_fits_too_closely(prior, rate):
    model, tuner = module(GeneralizedCrossEntropy()), MarginalLikelihoodTuner(prior=prior)
    model.optimizer = lambda weights: torch.optim.Adam(weights, rate)
    fit(model, tuner, data=spoilt(), max_epochs=20)
    early = takewhile(lambda record: record["misfit"] > record.get("goal", 0.97), tuner.history)
    assert {x["hyperparameters"]["loss.q"] for x in early} == {0.01} != {float(model.loss.q)}


def test_clean_labels_train_as_under_cross_entropy():
    models, tuners = (module(F.cross_entropy), module()), []
    for model in models:
        tuners.append(MarginalLikelihoodTuner(prior="fixed"))
        fit(model, tuners[-1], data=spoilt("clean"), max_epochs=5)
    assert float(models[1].loss.share) == 0
    assert "no clear sign of wrong labels" in str(tuners[1].report())
    torch.testing.assert_close(*map(weights, models), atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", OPTIONS[1:], ids=str)
def test_options_dropout_and_augmentation_leave_the_share_alone(options):
    model = module(NoisyLabels(**options), nn.BatchNorm1d(128), nn.Dropout(0.2))
    model.on_after_batch_transfer = lambda xy, _: (xy[0] + 0.3 * torch.randn_like(xy[0]), xy[1])
    fit(model, MarginalLikelihoodTuner(), data=spoilt(), max_epochs=12)
    assert float(model.loss.share) == approx(0.3, abs=0.08)


@pytest.mark.parametrize("epoch", [0, 2, 8])
def test_a_resumed_run_ends_on_the_same_weights(epoch, tmp_path):
    whole, resumed = module(), module()
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    options = {"data": spoilt("pairs"), "max_epochs": 12}
    fit(whole, MarginalLikelihoodTuner(), saver, enable_checkpointing=True, **options)
    fit(resumed, MarginalLikelihoodTuner(), ckpt_path=tmp_path / f"epoch={epoch}.ckpt", **options)
    assert float(resumed.loss.share) > 0.2
    assert weights(resumed).equal(weights(whole))


def test_a_fixed_share_trains_the_same_with_an_idle_tuner():
    models = module(NoisyLabels(0.3)), module(NoisyLabels(0.3))
    fit(models[0], data=spoilt(), max_epochs=6)
    fit(models[1], MarginalLikelihoodTuner(prior="fixed"), data=spoilt(), max_epochs=6)
    assert weights(models[0]).equal(weights(models[1]))


@alone
@pytest.mark.parametrize("how", ["marglik_step", "averaging", "bf16"])
def test_it_works_beside(how):
    model, callbacks = module(), [WeightAveraging()] * (how == "averaging")
    if how == "marglik_step":
        model.marglik_step = lambda batch: (model(batch[0]), batch[1])
    options = {"precision": "bf16-mixed"} if how == "bf16" else {}
    fit(model, MarginalLikelihoodTuner(), *callbacks, data=spoilt(), max_epochs=16, **options)
    assert float(model.loss.share) == approx(0.3, abs=0.05)
    assert error(model) < 0.07


@alone
def test_one_that_the_step_does_not_call_is_refused():
    with pytest.raises(SetupError, match="only if `training_step` calls it"):
        fit(
            module(F.cross_entropy),
            MarginalLikelihoodTuner(likelihood=NoisyLabels()),
            data=spoilt(),
        )
