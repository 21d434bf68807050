"""With no arguments, each spelling of a step gives the values of its declared, clean form."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from timm.loss import LabelSmoothingCrossEntropy, SoftTargetCrossEntropy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik import Term
from lightning_marglik.estimators import Exact
from lightning_marglik.likelihoods import (
    Bernoulli,
    Categorical,
    Gaussian,
    Heteroscedastic,
    Huber,
    Laplace,
    Poisson,
    StudentT,
)
from tests.modules import Plain, blobs, fit, mlp, sgd, tuned, weights

X, Y = blobs(44).tensors  # The last batch is short.
RANDOM = torch.rand(44, 3, generator=torch.Generator().manual_seed(0))
DATA = DataLoader(TensorDataset(X, Y, X[:, :3] + RANDOM, 0.2 + 3 * RANDOM[:, 0]), 16)
BY_CLASS = torch.tensor([1.0, 3.0, 0.5])


class Batch:
    """Labels ``y``, numbers ``t``, binary labels ``b``, counts ``c`` and example weights ``w``."""

    def __init__(self, x, y, t, w):
        self.x, self.y, self.t, self.w = x, y, t, w
        self.b, self.c = (t > 1).float(), t.abs().round()
        self.hot = F.one_hot(y, 3).float()


class Spelled(Plain):
    def __init__(self, step, term=None):
        super().__init__(optimizer=partial(sgd, lr=0.02))
        self.step = step
        if term:
            self.marglik_step = lambda batch: term(self, Batch(*batch))

    def training_step(self, batch, _):
        return self.step(self, Batch(*batch))


def on_output(loss):
    return lambda m, b: loss(m(b.x), b)


def clean(likelihood, target, weight=None, output=lambda z: z):
    return likelihood, lambda m, b: Term(
        output(m(b.x)), target(b), m.declared, example_weight=weight and weight(b)
    )


def cross_entropy(**options):
    return clean(lambda: Categorical(**options), lambda b: b.y)


def mixed(b):
    return 0.7 * b.hot + 0.3 * b.hot.flip(0)


def in_place(z, b):
    loss = F.cross_entropy(z, b.y, reduction="sum")
    loss /= len(z)
    return loss


def filled(m, b):
    logits = torch.zeros(len(b.x), 3)
    for i, column in enumerate(m(b.x).T):
        logits[:, i] = column
    return F.cross_entropy(logits, b.y)


def dice(z, b):
    return 1 - 2 * (z.softmax(1) * b.hot).sum() / (z.softmax(1) + b.hot).sum()


def mean_and_log_variance(z):
    return torch.stack([z[:, 0], F.softplus(z[:, 1]).log()], -1)


each = partial(F.cross_entropy, reduction="none")
SQUARED = clean(Gaussian, lambda b: b.t)
ABSOLUTE = clean(Laplace, lambda b: b.t)
BINARY = clean(Bernoulli, lambda b: b.b)
WEIGHTED = clean(Categorical, lambda b: b.y, lambda b: b.w)
LOSSES = {
    "cross-entropy": (lambda z, b: F.cross_entropy(z, b.y), cross_entropy()),
    "a loss module": (lambda z, b: nn.CrossEntropyLoss()(z, b.y), cross_entropy()),
    "keywords": (lambda z, b: F.cross_entropy(target=b.y, input=z), cross_entropy()),
    "class weights": (
        lambda z, b: F.cross_entropy(z, b.y, BY_CLASS),
        cross_entropy(weight=BY_CLASS),
    ),
    "smoothing": (
        lambda z, b: F.cross_entropy(z, b.y, label_smoothing=0.2),
        cross_entropy(label_smoothing=0.2),
    ),
    "ignore_index": (
        lambda z, b: F.cross_entropy(z, b.y, ignore_index=1),
        cross_entropy(ignore_index=1),
    ),
    "one-hot": (lambda z, b: F.cross_entropy(z, b.hot), cross_entropy()),
    "nll": (lambda z, b: F.nll_loss(z.log_softmax(1), b.y), cross_entropy()),
    "nll of a log": (lambda z, b: F.nll_loss(z.softmax(1).log(), b.y), cross_entropy()),
    "unreduced": (lambda z, b: each(z, b.y).mean(), cross_entropy()),
    "a sum, divided in place": (in_place, cross_entropy()),
    "in a dict": (lambda z, b: {"loss": F.cross_entropy(z, b.y), "z": z}, cross_entropy()),
    "a mask": (
        lambda z, b: (each(z, b.y) * (b.y != 1)).sum() / (b.y != 1).sum(),
        cross_entropy(ignore_index=1),
    ),
    "timm's smoothing": (
        lambda z, b: LabelSmoothingCrossEntropy(0.2)(z, b.y),
        cross_entropy(label_smoothing=0.2),
    ),
    "timm's soft targets": (
        lambda z, b: SoftTargetCrossEntropy()(z, mixed(b)),
        clean(Categorical, mixed),
    ),
    "kl_div": (
        lambda z, b: F.kl_div(z.log_softmax(1), mixed(b), reduction="batchmean"),
        clean(Categorical, mixed),
    ),
    "two targets": (
        lambda z, b: 0.7 * F.cross_entropy(z, b.y) + 0.3 * F.cross_entropy(z, b.y.flip(0)),
        clean(Categorical, mixed),
    ),
    "binary": (lambda z, b: F.binary_cross_entropy_with_logits(z, b.b), BINARY),
    "binary, of a sigmoid": (lambda z, b: nn.BCELoss()(z.sigmoid(), b.b), BINARY),
    "pos_weight": (
        lambda z, b: nn.BCEWithLogitsLoss(pos_weight=BY_CLASS)(z, b.b),
        clean(lambda: Bernoulli(pos_weight=BY_CLASS), lambda b: b.b),
    ),
    "squared": (lambda z, b: F.mse_loss(z, b.t), SQUARED),
    "squared, target first": (lambda z, b: F.mse_loss(b.t, z), SQUARED),
    "squared, flattened": (lambda z, b: F.mse_loss(z.view(-1), b.t.flatten()), SQUARED),
    "squared by hand": (lambda z, b: ((b.t - z) ** 2).mean(), SQUARED),
    "absolute": (lambda z, b: F.l1_loss(z, b.t), ABSOLUTE),
    "absolute by hand": (lambda z, b: torch.abs(z - b.t).mean(), ABSOLUTE),
    "huber": (
        lambda z, b: F.huber_loss(z, b.t, delta=0.5),
        clean(lambda: Huber(delta=0.5), lambda b: b.t),
    ),
    "poisson": (lambda z, b: F.poisson_nll_loss(z, b.c), clean(Poisson, lambda b: b.c)),
    "gaussian nll": (
        lambda z, b: F.gaussian_nll_loss(z[:, 0], b.t[:, 0], F.softplus(z[:, 1])),
        clean(Heteroscedastic, lambda b: b.t[:, 0], output=mean_and_log_variance),
    ),
}
# The step's loss is a multiple of the declared one, and the multiple may vary with the batch.
MULTIPLES = {
    "a sum": (lambda z, b: F.cross_entropy(z, b.y, reduction="sum"), cross_entropy(), 44 / 3),
    "halved": (lambda z, b: F.mse_loss(z, b.t) / 2, SQUARED, 0.5),
    "smooth L1": (
        lambda z, b: F.smooth_l1_loss(z, b.t, beta=0.5),
        clean(lambda: Huber(delta=0.5), lambda b: b.t),
        2,
    ),
    "sample weights": (lambda z, b: (each(z, b.y) * b.w).mean(), WEIGHTED, 1.7),
    "sample weights, normalised": (
        lambda z, b: (b.w * each(z, b.y)).sum() / b.w.sum(),
        WEIGHTED,
        1,
    ),
    "weights of a mean over outputs": (
        lambda z, b: (F.mse_loss(z, b.t, reduction="none").mean(1) * b.w).mean(),
        clean(Gaussian, lambda b: b.t, lambda b: b.w),
        1.7,
    ),
    "the weight of binary cross-entropy": (
        lambda z, b: F.binary_cross_entropy_with_logits(z, b.b, b.w[:, None]),
        clean(Bernoulli, lambda b: b.b, lambda b: b.w),
        1.7,
    ),
    "the weight of l1_loss": (
        lambda z, b: F.l1_loss(z, b.t, weight=b.w[:, None].expand(-1, 3)),
        clean(Laplace, lambda b: b.t, lambda b: b.w),
        1,
    ),
    "plus Dice": (lambda z, b: F.cross_entropy(z, b.y) + dice(z, b), cross_entropy(), 1),
    "plus a squared error": (
        lambda z, b: F.mse_loss(z, b.t) + 3 * F.cross_entropy(z, b.y),
        cross_entropy(),
        3,
    ),
}


def standardised(x):
    return (x - X.mean(0)) / (0.3 * X.std(0))


def in_forward(prepare, likelihood=Categorical, target=lambda b: b.y):
    return likelihood, lambda m, b: Term(m(prepare(b.x)), target(b), m.declared)


def mix(x):
    return 0.7 * x + 0.3 * x.flip(0)


def mixup(m, b):
    logits = m(mix(b.x))
    return 0.7 * F.cross_entropy(logits, b.y) + 0.3 * F.cross_entropy(logits, b.y.flip(0))


STEPS = {name: (on_output(loss), form) for name, (loss, form) in LOSSES.items()} | {
    "flattening": (
        lambda m, b: F.cross_entropy(m(b.x.view(-1, 2, 2).flatten(1)), b.y),
        cross_entropy(),
    ),
    "standardising": (
        lambda m, b: F.mse_loss(m(standardised(b.x)), b.t),
        in_forward(standardised, Gaussian, lambda b: b.t),
    ),
    "mixup": (mixup, in_forward(mix, target=mixed)),
    "forward called directly": (lambda m, b: F.cross_entropy(m.forward(b.x), b.y), cross_entropy()),
    "layer by layer": (
        lambda m, b: F.cross_entropy(m.net[2](torch.tanh(m.net[0](b.x))), b.y),
        cross_entropy(),
    ),
    "weights used directly": (
        lambda m, b: F.cross_entropy(m.net[:2](b.x) @ m.net[2].weight.T + m.net[2].bias, b.y),
        cross_entropy(),
    ),
    "outputs written into a buffer": (filled, cross_entropy()),
    "an autoencoder": (
        lambda m, b: F.mse_loss(m(b.x), b.x[:, :3]),
        clean(Gaussian, lambda b: b.x[:, :3]),
    ),
}


def both(step, form, **options):
    likelihood, term = form
    read, described = Spelled(step), Spelled(step, term)
    described.declared = likelihood()
    run = partial(tuned, data=DATA, likelihood=None, estimator=Exact(), **options)
    return (read, run(read)), (described, run(described, check_loss=False))


def assert_same_history(found, expected):
    assert len(found.history) == len(expected.history) == 3
    for ours, theirs in zip(found.history, expected.history, strict=True):
        for key in "log_evidence", "log_det", "n_data":
            assert ours[key] == approx(theirs[key], rel=2e-4)
        values = (list(record["hyperparameters"].values()) for record in (ours, theirs))
        assert next(values) == approx(next(values), rel=2e-3)


@pytest.mark.parametrize("name", STEPS)
def test_a_spelling_tunes_as_its_clean_form(name):
    (read, found), (described, expected) = both(*STEPS[name], apply="all")
    assert_same_history(found, expected)
    torch.testing.assert_close(weights(read), weights(described), rtol=1e-3, atol=1e-4)
    values = [
        t.evidence(m, DATA, estimator=Exact()).value
        for m, t in ((read, found), (described, expected))
    ]
    assert values[0] == approx(values[1], rel=2e-4)


@pytest.mark.parametrize("name", MULTIPLES)
def test_a_multiple_has_the_same_evidence_and_a_decay_to_match(name):
    loss, form, factor = MULTIPLES[name]
    (read, found), (described, expected) = both(on_output(loss), form, prior="fixed")
    assert_same_history(found, expected)
    assert torch.equal(weights(read), weights(described))
    assert found.state_dict()["run"]["loss_factor"] == approx(factor, rel=0.06)


@pytest.mark.parametrize("name", ["sample weights", "weights of a mean over outputs"])
def test_declared_example_weights_pass_the_loss_check(name):
    loss, (likelihood, term), _ = MULTIPLES[name]
    module = Spelled(on_output(loss), term)
    module.declared = likelihood()
    factor = tuned(module, DATA, likelihood=None).state_dict()["run"]["loss_factor"]
    assert factor == approx(DATA.dataset.tensors[3][:16].mean().item(), rel=1e-4)


@pytest.mark.parametrize("name", ["standardising", "squared by hand"])
def test_a_named_likelihood_is_read_in_the_same_way(name):
    named, unnamed = (
        tuned(Spelled(STEPS[name][0]), DATA, likelihood=x) for x in ("gaussian", None)
    )
    assert named.history == unnamed.history


def test_a_given_likelihood_wins():
    callback = tuned(Spelled(STEPS["squared"][0]), DATA, likelihood=Gaussian(noise=0.3))
    assert list(callback.hyperparameters) == ["prior_precision"]


def test_two_heads_are_two_terms():
    def step(m, b):
        z = m(b.x)
        binary = F.binary_cross_entropy_with_logits(z[:, 2], b.b[:, 0])
        return F.cross_entropy(z[:, :2], b.y % 2) + 0.5 * binary

    def terms(m, b):
        z = m(b.x)
        return [
            Term(z[:, :2], b.y % 2, m.declared),
            Term(z[:, 2], b.b[:, 0], Bernoulli(), weight=0.5),
        ]

    (_, found), (_, expected) = both(step, (Categorical, terms))
    assert_same_history(found, expected)


def test_steps_may_differ():
    def step(m, b):
        loss = mixup(m, b) if m.global_step % 2 else F.cross_entropy(m(b.x), b.y)
        if m.global_step % 3 == 0:
            loss = loss + F.binary_cross_entropy_with_logits(m(b.x), b.b)
        return loss

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "MarginalLikelihoodTuner")
        assert len(tuned(Spelled(step), DATA, likelihood=None).history) == 3


def test_steps_with_no_readable_loss_leave_nothing_to_measure_and_end_no_run():
    def step(m, b):
        return m(b.x).norm() if m.current_epoch == 1 else F.cross_entropy(m(b.x), b.y)

    with pytest.warns(
        UserWarning, match="epoch 1.*The loss in `training_step` is not a likelihood"
    ):
        assert len(tuned(Spelled(step), DATA, likelihood=None).history) == 2


@pytest.mark.parametrize("class_dim", [1, -1])
def test_weights_for_each_position(class_dim):
    x, y = X.view(11, 4, 4), Y.view(11, 4)
    data = DataLoader(TensorDataset(x, y, RANDOM[:, 1].view(11, 4)), 4)

    def step(batch):
        z, (_, y, w) = module(batch[0]), batch
        losses = each(z.mT, y) if class_dim == 1 else each(z.view(-1, 3), y.view(-1)).view_as(y)
        return (losses * w).mean()

    module, described = Plain(mlp()), Plain(mlp())
    module.training_step = step
    described.training_step = lambda b: (each(described(b[0]).mT, b[1]) * b[2]).mean()
    described.marglik_step = lambda b: Term(
        described(b[0]), b[1], Categorical(), example_weight=b[2]
    )
    run = partial(tuned, data=data, likelihood=None, prior="fixed", estimator=Exact())
    assert_same_history(run(module), run(described))


class Heads(Spelled):
    def __init__(self, step, term=None):
        super().__init__(step, term)
        torch.manual_seed(0)
        self.other = nn.Linear(8, 2)

    def hidden(self, b):
        return self.net[:2](b.x)


def penalised_slope(m, b):
    x = b.x.clone().requires_grad_()
    z = m(x)
    (slope,) = torch.autograd.grad(z.sum(), x, create_graph=True)
    return F.cross_entropy(z, b.y) + 0.1 * slope.square().mean()


def adversarial(m, b):
    x = b.x.clone().requires_grad_()
    F.cross_entropy(m(x), b.y).backward(inputs=[x])
    return F.cross_entropy(m(b.x + 0 * x.grad), b.y)


def towards_zero(loss, m, b):
    return 1e-3 * loss(m.hidden(b), torch.zeros(len(b.x), 8))


AMONG_OTHERS = {
    "a penalty that comes first": (
        lambda m, b: towards_zero(F.l1_loss, m, b) + F.mse_loss(m(b.x), b.t),
        SQUARED,
    ),
    "a penalty of the same kind": (
        lambda m, b: F.mse_loss(m(b.x), b.t) + towards_zero(F.mse_loss, m, b),
        SQUARED,
    ),
    "a penalty beside a loss by hand": (
        lambda m, b: (m(b.x) - b.t).square().mean() + towards_zero(F.l1_loss, m, b),
        SQUARED,
    ),
    "a gradient penalty": (penalised_slope, cross_entropy()),
    "a backward pass for the inputs": (adversarial, cross_entropy()),
    "dropout as a function": (
        lambda m, b: F.cross_entropy(m.net[2](F.dropout(m.hidden(b), 0.5, m.training)), b.y),
        cross_entropy(),
    ),
    "a loop over the examples": (
        lambda m, b: (
            sum(F.cross_entropy(m(x[None]), y[None]) for x, y in zip(b.x, b.y, strict=True))
            / len(b.x)
        ),
        cross_entropy(),
    ),
    "two views": (
        lambda m, b: (F.cross_entropy(m(b.x), b.y) + F.cross_entropy(m(b.x + 0), b.y)) / 2,
        cross_entropy(),
    ),
}


@pytest.mark.parametrize("name", AMONG_OTHERS)
def test_the_datas_term_is_found_among_others(name):
    step, (likelihood, term) = AMONG_OTHERS[name]
    options = {"likelihood": None, "prior": "fixed", "estimator": Exact(), "check_loss": False}
    found = tuned(Heads(step), DATA, **options)
    described = Heads(step, term)
    described.declared = likelihood()
    assert_same_history(found, tuned(described, DATA, **options))


@pytest.mark.parametrize(
    "options", [{"likelihood": None}, {"likelihood": "gaussian", "check_loss": False}]
)
def test_an_absolute_error_on_raw_targets_does_as_well_as_with_no_tuner(options):
    x = torch.randn(1200, 4)
    y = 35 + 15 * x[:, :1].tanh() + 8 * x[:, 1:2] + 3 * torch.randn(1200, 1)
    data = DataLoader(TensorDataset(x[:200], y[:200]), 50)
    plain, module = (
        Plain(mlp(outputs=1), F.l1_loss, partial(torch.optim.AdamW, lr=0.1)) for _ in range(2)
    )
    fit(plain, data=data, max_epochs=40)
    tuned(module, data, {"max_epochs": 40}, burn_in=None, **options)
    errors = [F.mse_loss(each(x[200:]), y[200:]).sqrt() for each in (module, plain)]
    assert errors[0] < 1.02 * errors[1] < 8


@pytest.mark.parametrize("kind", [Gaussian, StudentT])
def test_a_called_likelihood_with_a_scale_is_read(kind):
    def step(m, b):
        return m.declared(m(standardised(b.x)), b.t)

    read, described = Spelled(step), Spelled(step, in_forward(standardised, kind, lambda b: b.t)[1])
    read.declared, described.declared = kind(), kind()
    assert_same_history(*(tuned(m, DATA, likelihood=None, apply="all") for m in (read, described)))
