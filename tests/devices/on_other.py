"""Everything on the second device, beside the CPU. ``test_other.py`` runs it in its own process."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from pytest import approx
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik import Hyperparameter, Posterior, log_evidence
from lightning_marglik.estimators import (
    KFAC,
    SLQ,
    Auto,
    BackPACK,
    Chebyshev,
    Diagonal,
    Exact,
    checks,
)
from lightning_marglik.likelihoods import (
    Categorical,
    FromLoss,
    Gaussian,
    GeneralizedCrossEntropy,
    StudentT,
)
from tests import dense
from tests.callback import test_noisy_labels
from tests.callback.test_objectives import SemiSupervised, both_loaders
from tests.callback.test_reading import DATA, MULTIPLES, STEPS, Spelled, X, on_output
from tests.callback.trajectories import trajectory
from tests.devices import other
from tests.devices.other import DEVICE, STATE, trainer_options
from tests.estimators.test_gradients import focal
from tests.modules import Plain, loader, mlp, packed, sgd, tuned, weights
from tests.networks import NETWORKS, Net, build

ESTIMATORS = [
    Exact(),
    Exact(curvature="hessian"),
    Diagonal(),
    KFAC(),
    KFAC(curvature="fisher"),
    KFAC(curvature="empirical_fisher"),
    SLQ(probes=2, steps=8),
    Chebyshev(probes=2, degree=10),
    BackPACK(),
    Auto(),
]
pytestmark = [pytest.mark.filterwarnings("ignore:.*may not affect")]
BEYOND_IT = ("sparse embedding", "tied")  # It has no sparse tensors, and moving unties weights.
each_estimator = pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda e: e.name)


@pytest.fixture(params=["like CUDA", "like Apple's"])
def _of_either_kind(request):
    checks._has_factors.cache_clear()
    with other.as_on_apples_gpus() if "Apple" in request.param else warnings.catch_warnings():
        yield


def on_both(make, data=None, trainer=(), **options):
    """Tune on the CPU and on the device, require the same values, and return the device's run."""
    runs = []
    for place in {}, trainer_options():
        module = make()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "MarginalLikelihoodTuner skipped")
            runs.append(
                (
                    module,
                    tuned(module, data, {"max_epochs": 2, **dict(trainer), **place}, **options),
                )
            )
    (local, expected), (module, found) = runs
    assert len(found.history) == len(expected.history) > 0
    assert found.history[-1]["value"] == approx(expected.history[-1]["value"], rel=1e-3)
    close = partial(torch.testing.assert_close, rtol=3e-3, atol=1e-4, check_dtype=False)
    close(found.hyperparameters, expected.hyperparameters)
    close(weights(module), weights(local))
    return runs


def test_the_device_refuses_to_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=DEVICE) + torch.ones(2)


@pytest.mark.usefixtures("_of_either_kind")
@each_estimator
def test_every_estimator(estimator):
    def make():
        return Plain(loss=GeneralizedCrossEntropy(Hyperparameter(0.3, bounds=(0, 1))))

    on_both(
        make, loader(16), {"max_epochs": 1}, likelihood=None, estimator=estimator, hyper_steps=3
    )


def assert_same_evidence(model, x, y, estimator):
    estimate = partial(
        log_evidence,
        batches=dense.in_batches(x, y, 5),
        likelihood="categorical",
        estimator=estimator,
    )
    found, expected = estimate(copy.deepcopy(model).to(DEVICE)), estimate(model)
    assert found.value == approx(expected.value, rel=1e-3)
    assert found.fallbacks == expected.fallbacks


@pytest.mark.usefixtures("_of_either_kind")
@pytest.mark.parametrize("name", [name for name in NETWORKS if name not in BEYOND_IT])
@pytest.mark.parametrize(
    "estimator", [KFAC(curvature="fisher"), SLQ(probes=1, steps=3)], ids=lambda e: e.name
)
def test_every_network(name, estimator):
    assert_same_evidence(*build(name), estimator)


@pytest.mark.parametrize("name", ["lstm", "gru", "rms norm, prelu"])
def test_fused_kernels_are_taken_and_need_no_pass_for_each_example(name, monkeypatch):
    model, x, y = build(name)
    monkeypatch.delattr("lightning_marglik.curvature.Column._one_by_one")
    with other.counted() as operations:
        assert_same_evidence(model, x, y, Exact())
    assert any("_fused_" in operation for operation in operations)


@pytest.mark.parametrize("kernel", [torch.cudnn_batch_norm, torch.miopen_batch_norm])
@pytest.mark.parametrize("estimator", [KFAC(), SLQ(probes=1, steps=3)], ids=lambda e: e.name)
def test_the_batch_norm_of_cudnn_and_of_miopen(kernel, estimator, monkeypatch):
    def normalize(m, x):
        b = m.norm
        arguments = x, b.weight, b.bias, b.running_mean, b.running_var, False, 0.0, b.eps
        return (torch.native_batch_norm if x.is_cpu else kernel)(*arguments)[0]

    model, x, y = build("batch norm")
    model[1] = Net(normalize, norm=model[1])
    assert_same_evidence(model, x, y, estimator)


@pytest.mark.usefixtures("_of_either_kind")
@pytest.mark.parametrize(
    "name",
    [
        "smoothing",
        "binary",
        "binary, of a sigmoid",
        "squared",
        "absolute",
        "huber",
        "poisson",
        "gaussian nll",
        "mixup",
    ],
)
def test_every_loss_that_is_read_and_its_posterior(name, tmp_path):
    runs = on_both(lambda: Spelled(STEPS[name][0]), DATA, likelihood=None, hyper_steps=3)
    pair = (lambda m, x: (m(x)[:, 0], F.softplus(m(x)[:, 1]))) if name == "gaussian nll" else None
    posteriors = [callback.posterior(module, DATA, forward=pair) for module, callback in runs]
    assert next(posteriors[1].model.parameters()).device == DEVICE
    posteriors[1].save(tmp_path / "posterior.pt")
    posteriors.append(Posterior.load(tmp_path / "posterior.pt", runs[0][0], forward=pair))
    means = [getattr(p := each.predict(X[:3]), "logits", p.mean) for each in posteriors]
    torch.testing.assert_close(means[1:], [means[0]] * 2, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("name", ["sample weights", "a sum", "plus Dice"])
def test_weights_and_sums(name):
    on_both(lambda: Spelled(on_output(MULTIPLES[name][0])), DATA, likelihood=None)


NUMBERS = DataLoader(TensorDataset(X, X[:, :3] + 5), 16)


@pytest.mark.usefixtures("_of_either_kind")
@pytest.mark.parametrize(
    ("make", "data", "likelihood"),
    [
        (lambda: Plain(loss=F.mse_loss), NUMBERS, lambda: "gaussian"),
        (lambda: Plain(loss=F.mse_loss), NUMBERS, lambda: Gaussian(torch.tensor([1.0, 2, 3]))),
        (lambda: Plain(loss=StudentT()), NUMBERS, lambda: None),
        (lambda: Plain(loss=FromLoss(focal, gamma=Hyperparameter(1.5))), None, lambda: None),
        (lambda: Plain(loss=Categorical(weight=torch.tensor([1.0, 2, 3]))), None, lambda: None),
    ],
    ids=["by name", "not held", "Student's t", "focal", "class weights"],
)
def test_declared_likelihoods(make, data, likelihood):
    on_both(make, data, likelihood=likelihood(), hyper_steps=3)


def test_wrong_labels_are_found_and_left_out():
    def make():
        module = test_noisy_labels.module()
        module.optimizer = partial(sgd, lr=0.3)
        return module

    data = test_noisy_labels.spoilt("pairs")
    module, _ = on_both(make, data, {"max_epochs": 4}, likelihood=None)[1]
    assert float(module.loss.share) > 0.2


def test_fixmatch_whose_step_draws_on_the_device():
    assert tuned(SemiSupervised(), both_loaders(), trainer_options(), likelihood=None).history


def test_a_target_that_is_drawn_on_the_device_passes_the_loss_check():
    def step(batch):
        noise = torch.randn_like(batch[0])
        return module(batch[0] + noise), noise

    module = Plain(mlp(outputs=4))
    module.marglik_step = step
    module.training_step = lambda batch: F.mse_loss(*step(batch))
    assert tuned(module, trainer=trainer_options(), likelihood="gaussian").history


@pytest.mark.parametrize(
    "options",
    [
        {"prior": "layerwise"},
        {"prior": "tensorwise", "fixed_point": False},
        {"prior": {"biases": "*.bias"}, "apply": "all"},
        {"prior": "fixed"},
        {"prior": "unitwise"},
        {"prior_mean": "initial", "prior_precision": 3.0},
        {"subset": "last_layer"},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "optimizer", [partial(sgd, weight_decay=0.01), torch.optim.AdamW], ids=["SGD", "AdamW"]
)
def test_every_prior(options, optimizer):
    on_both(lambda: Plain(mlp(nn.BatchNorm1d(8)), optimizer=optimizer), **options)


def test_the_default_decides_and_resumes(tmp_path):
    options = {"norm": nn.BatchNorm1d, "every_n_epochs": 1}
    saver = ModelCheckpoint(tmp_path)
    first = {"max_epochs": 1, "enable_checkpointing": True}
    trajectory(saver, trainer=first | trainer_options(), **options)
    rest = {"max_epochs": 2, "ckpt_path": saver.best_model_path}
    found = trajectory(trainer=rest | trainer_options(), **options)
    assert found == [
        approx(row, rel=1e-6) for row in trajectory(trainer={"max_epochs": 2}, **options)
    ]


@pytest.mark.parametrize("is_described", [False, True])
def test_lengths_stay_on_the_cpu(is_described):
    class Sequences(Plain):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__(nn.ModuleList([nn.GRU(1, 3), nn.Linear(3, 3)]))
            if is_described:
                self.marglik_step = lambda batch: (self(batch[0]), batch[1])

        def transfer_batch_to_device(self, batch, device, _):
            (x, lengths), y = batch
            return (x.to(device), lengths), y.to(device)

        def forward(self, x):
            return self.net[1](self.net[0](pack_padded_sequence(*x, True, False))[1][0])

    data = packed(lambda x, y: ((x[..., None], 2 + y), y))
    runs = on_both(Sequences, data)
    values = [callback.evidence(module, data, estimator=KFAC()).value for module, callback in runs]
    assert values[0] == approx(values[1], rel=1e-3)


@pytest.mark.parametrize("estimator", [None, Exact(), KFAC(), Diagonal()], ids=str)
def test_evidence_and_posterior_run_where_training_did(estimator):
    results = []
    for module, callback in on_both(Plain):
        with other.counted() as operations:
            evidence = callback.evidence(module, loader(), estimator=estimator)
            probs = callback.posterior(module, loader(), estimator=estimator).predict(X[:3]).probs
        results.append((evidence.value, evidence.cross_validated, *probs.flatten().tolist()))
        assert probs.is_cpu
        assert weights(module).is_cpu
    assert operations["addmm"]
    assert results[0] == approx(results[1], rel=1e-3)


def test_the_device_takes_larger_chunks():
    runs = on_both(Plain)
    counts = []
    for module, callback in runs:
        posterior, calls = callback.posterior(module, loader()), []
        posterior.model.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        posterior.predict(torch.zeros(1000, 4))
        counts.append(len(calls))
    assert counts == [3 + 8, 1]  # The first three show that cutting changes nothing.


def test_the_devices_random_stream_is_left_alone():
    results = []
    for options in {"burn_in": 0}, {"burn_in": 9}:
        module = Plain(mlp(nn.Dropout()))
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tuned(
                module, trainer=trainer_options(), prior="fixed", estimator=SLQ(probes=1), **options
            )
        results.append((weights(module), STATE.stream.get_state()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("is_described", [False, True])
def test_no_copy_blocks_a_step_and_none_is_made_in_an_epoch_with_no_update(is_described):
    seen = []

    class Looking(Plain):
        def on_train_epoch_start(self):
            STATE.copies = STATE.blocking_copies = 0

        def on_train_batch_end(self, *_):
            if self.trainer.is_last_batch:
                seen.append((STATE.copies, STATE.blocking_copies))

    module = Looking()
    if is_described:
        module.marglik_step = lambda batch: (module(batch[0]), batch[1])
    tuned(module, trainer={"max_epochs": 7, **trainer_options()}, burn_in=2, every_n_epochs=2)
    # Steps 0, 1 and 6 are checked, and wait for a copy of the weights.
    assert [seen[1], *seen[3:]] == [(0, 0), (0, 0), (6, 0), (0, 0), (6, 0)]
