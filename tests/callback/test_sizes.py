"""N is right, or it is asked for in a way whose answer makes it right."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import CombinedLoader
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from lightning_marglik import Term, log_evidence
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, Exact
from lightning_marglik.likelihoods import Categorical, Gaussian
from tests.callback.test_objectives import SemiSupervised
from tests.callback.test_reading import assert_same_history
from tests.modules import Plain, Stream, blobs, loader, mlp, sgd, tuned
from tests.networks import Net

STREAM = torch.Generator().manual_seed(0)
X, Y = torch.randn(44, 5, 4, generator=STREAM), torch.randint(3, (44, 5), generator=STREAM)
SEQUENCES = TensorDataset(X, Y)


def observations(callback):
    return callback.state_dict()["run"]["n_observations"]


class Streamed(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def recurrent(batch_first):
    torch.manual_seed(0)
    rnn = nn.GRU(4, 4, batch_first=batch_first)
    net = Net(lambda m, x: m.head(m.rnn(x)[0]), rnn=rnn, head=nn.Linear(4, 3))
    return Plain(net, lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten()))


def time_major(items):
    return [part.transpose(0, 1) for part in default_collate(items)]


TIME_MAJOR = {
    "a loader": lambda: DataLoader(SEQUENCES, 16, collate_fn=time_major),
    "a stream": lambda: DataLoader(Streamed(SEQUENCES), 16, collate_fn=time_major),
    "buckets": lambda: DataLoader(
        SEQUENCES, batch_sampler=torch.arange(44).split(16), collate_fn=time_major
    ),
    "ready batches": lambda: DataLoader(list(TIME_MAJOR["a loader"]()), None),
}


@pytest.mark.parametrize("name", TIME_MAJOR)
def test_time_major_batches_count_their_sequences(name):
    expected = tuned(clean := recurrent(True), DataLoader(SEQUENCES, 16), estimator=KFAC())
    if name == "a loader":
        assert_same_history(tuned(recurrent(False), TIME_MAJOR[name](), estimator=KFAC()), expected)
    else:
        with pytest.raises(SetupError, match=r"Pass `n_data=`.*first batch has 16"):
            tuned(recurrent(False), TIME_MAJOR[name]())
    found = tuned(module := recurrent(False), TIME_MAJOR[name](), n_data=44, estimator=KFAC())
    assert observations(found) == approx(44 * 5)
    assert_same_history(found, expected)
    assert found.evidence(module, TIME_MAJOR[name](), estimator=KFAC()).value == approx(
        expected.evidence(clean, DataLoader(SEQUENCES, 16), estimator=KFAC()).value, rel=1e-3
    )


@pytest.mark.parametrize("n_data", [44, 220], ids=["items", "rows"])
def test_items_that_hold_several_rows_may_be_counted_either_way(n_data):
    data = DataLoader(SEQUENCES, 16, collate_fn=lambda xs: [*map(torch.cat, zip(*xs, strict=True))])
    with pytest.raises(SetupError, match=r"16 items.* 80\. Give the number of distinct rows.* 44 "):
        tuned(Plain(), data)
    found = tuned(Plain(), data, n_data=n_data, estimator=Exact())
    clean = DataLoader(TensorDataset(X.flatten(0, 1), Y.flatten()), 80)
    expected = tuned(Plain(), clean, estimator=Exact())
    assert found.history[-1]["value"] == approx(expected.history[-1]["value"], rel=1e-4)


class Windows(Plain):
    """Its item is a series, from whose 40 windows the step takes all in a random order."""

    def __init__(self, drawn=40):
        super().__init__(mlp(outputs=2), F.mse_loss)
        self.drawn = drawn

    def pair(self, series):
        windows = series[0].unfold(0, 6, 1)[torch.randperm(40)[: self.drawn]]
        return self(windows[:, :4]), windows[:, 4:]

    def training_step(self, batch):
        return self.loss(*self.pair(batch))


SERIES = (torch.arange(45.0) / 3).sin()


def test_windows_that_the_step_draws_are_counted_as_the_refusal_advises():
    data = DataLoader([SERIES], 1)
    with pytest.raises(
        SetupError, match=r"Pass `n_data=`, the number of distinct rows.* 40 random"
    ):
        tuned(Windows(), data, likelihood=None)
    windows = SERIES.unfold(0, 6, 1)
    clean = DataLoader(TensorDataset(windows[:, :4], windows[:, 4:]), 40)
    expected = tuned(Plain(mlp(outputs=2), F.mse_loss), clean, likelihood=None)
    assert_same_history(tuned(Windows(), data, likelihood=None, n_data=40), expected)

    callback = tuned(module := Windows(drawn=8), data, likelihood=None, n_data=40)
    assert observations(callback) == approx(80)
    evidence = callback.evidence(module, data)
    assert (evidence.n_data, evidence.n_examples) == (40, 40)
    assert "each example once" in evidence.cross_validation_failure


def test_windows_that_marglik_step_draws_need_the_terms_own_size():
    def described(n_data):
        module = Windows()
        module.noise = Gaussian()
        module.marglik_step = lambda batch: Term(*module.pair(batch), module.noise, n_data)
        return tuned(module, DataLoader([SERIES], 1), likelihood=None, n_data=40)

    with pytest.raises(SetupError, match="give each Term that it returns its own `n_data=`"):
        described(None)
    assert observations(described(40)) == approx(80)


def test_two_random_views_in_one_call_are_counted_as_the_refusal_advises():
    module = Plain()
    module.training_step = lambda b: F.cross_entropy(
        module(b[0].repeat(2, 1) + 0 * torch.randn(32, 4)), b[1].repeat(2)
    )
    with pytest.raises(SetupError, match="Count the views of one example as one row"):
        tuned(module)
    assert_same_history(tuned(module, n_data=48, estimator=Exact()), tuned(estimator=Exact()))


def test_frames_that_are_flattened_and_augmented_need_no_advice():
    module = Plain()
    module.training_step = lambda b: F.cross_entropy(
        module(b[0].flatten(0, 1) + 0.1 * torch.randn(4)), b[1].flatten()
    )
    assert observations(tuned(module, DataLoader(SEQUENCES, 16))) == approx(220)


class Described(SemiSupervised):
    def marglik_step(self, batch):
        (x, y), (u, _) = batch["labeled"], batch["unlabeled"]
        labeled, weak, strong = self(torch.cat([x, u, u.sin()])).split([len(x), len(u), len(u)])
        return [Term(labeled, y, self.loss, 12), Term(strong, weak.detach(), self.pseudo, 96)]


class Read(SemiSupervised):
    def __getattribute__(self, name):
        if name == "marglik_step":
            raise AttributeError(name)
        return super().__getattribute__(name)

    def training_step(self, batch, _):
        terms = Described.marglik_step(self, batch)
        return sum(term.likelihood(term.output, term.target) for term in terms)


@pytest.mark.parametrize("n_data", [None, 12, 96])
@pytest.mark.parametrize("batch_size", [6, 24])
def test_each_term_has_the_size_of_its_own_loader(batch_size, n_data):
    data = {"labeled": loader(12, 6), "unlabeled": loader(96, batch_size)}
    options = {"likelihood": None, "estimator": Exact(), "hyper_steps": 3}
    module, clean = Read(), Described()
    for each in module, clean:  # A tape keeps its step's guesses, and `marglik_step` guesses anew.
        each.optimizer = lambda weights: sgd(weights, lr=0)
        each.net[2].weight.data *= 5
    found, expected = tuned(module, data, n_data=n_data, **options), tuned(clean, data, **options)
    assert_same_history(found, expected)
    assert found.history[-1]["n_data"] == 96
    value = expected.evidence(clean, data, estimator=Exact()).value
    for given in data, CombinedLoader(data, "max_size_cycle"):
        assert found.evidence(module, given, estimator=Exact()).value == approx(value, rel=1e-3)
        measured = log_evidence(module, given, prior_precision=found.hyperparameters)
        assert measured.value == approx(value, rel=1e-3)
        assert found.posterior(module, given).predict(blobs().tensors[0]).probs.shape == (48, 3)


def test_a_loader_that_feeds_no_term_does_not_count():
    module = Plain()
    module.training_step = lambda b: (
        F.cross_entropy(module(b[0][0]), b[0][1]) + 0 * module(b[1][0]).square().mean()
    )
    found = tuned(module, [loader(), loader(96, 32)], estimator=Exact())
    assert_same_history(found, tuned(estimator=Exact()))


def test_one_loader_of_uncertain_size_is_named():
    data = {"labeled": loader(12, 6), "unlabeled": DataLoader(Stream(), 24)}
    with pytest.raises(SetupError, match=r"`n_data=`, the number of examples of .* number 2 of 2"):
        tuned(Read(), data, {"limit_train_batches": 2}, likelihood=None)
    found = tuned(Read(), data, {"limit_train_batches": 2}, likelihood=None, n_data=48)
    assert (found.history[-1]["n_data"], observations(found)) == (48, 48)


def test_declared_terms_of_several_loaders_need_their_own_sizes():
    def described(n_data):
        module = Plain()
        module.training_step = lambda b: F.cross_entropy(module(b[0][0]), b[0][1])
        module.marglik_step = lambda b: Term(module(b[0][0]), b[0][1], Categorical(), n_data)
        return tuned(module, [loader(), loader(32)], estimator=Exact())

    with pytest.raises(SetupError, match=r"its own `n_data=`.*differ in size"):
        described(None)
    assert_same_history(described(48), tuned(estimator=Exact()))
