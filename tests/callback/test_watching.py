"""Reading the step changes nothing in it, and its side effects happen once."""

import copy

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import Accuracy

from lightning_marglik import Posterior, log_evidence
from lightning_marglik.estimators import Exact
from lightning_marglik.likelihoods import Categorical, StudentT
from tests.callback.test_reading import DATA, MULTIPLES, STEPS, Heads, Spelled, X, on_output
from tests.modules import Plain, fit, loader, mlp, precision, tuned, tuner, weights

OUTSIDE = []


class Busy(Plain):
    """It logs, keeps metrics, draws random numbers, clips its weights, and tells the world."""

    def __init__(self):
        super().__init__(mlp(nn.Dropout(0.2), nn.BatchNorm1d(8)))
        self.accuracy = Accuracy("multiclass", num_classes=3)

    def training_step(self, batch, index):
        OUTSIDE.append(torch.overrides.has_torch_function((batch[0],)))
        self.net[0].weight.data.mul_(0.99)
        logits = self(batch[0] + 0.1 * torch.randn_like(batch[0]))
        self.accuracy(logits, batch[1])
        loss = F.cross_entropy(logits, batch[1])
        self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_epoch=True)
        if self.logger:
            self.logger.log_metrics({"direct": loss.item()}, self.global_step)
        return loss


def test_the_step_runs_once_for_each_batch_and_gives_what_it_gave(tmp_path):
    results = []
    for callbacks in [], [tuner(likelihood=None, prior="fixed")]:
        OUTSIDE.clear()
        torch.manual_seed(0)
        module = Busy()
        metrics = fit(module, *callbacks, logger=CSVLogger(tmp_path)).callback_metrics
        results.append(
            (weights(module).tolist(), metrics["loss"], metrics["accuracy"], len(OUTSIDE))
        )
    assert results[0] == results[1]


def test_steps_that_no_update_uses_are_not_watched():
    OUTSIDE.clear()
    tuned(Busy(), trainer={"max_epochs": 12}, likelihood=None, burn_in=6, every_n_epochs=3)
    by_epoch = torch.tensor(OUTSIDE).view(12, 3).sum(1).tolist()
    assert by_epoch == [2, 0, 1, 0, 0, 0, 3, 0, 0, 3, 1, 0]  # Steps 0, 1, 6 and 31 are examined.


def test_the_evidence_afterwards_logs_nothing_and_moves_no_weight(tmp_path):
    module, logger, batches = Busy(), CSVLogger(tmp_path), list(loader())
    callback = tuned(module, trainer={"logger": logger}, likelihood=None)
    before = weights(module), dict(module.trainer.callback_metrics), torch.get_rng_state()
    values = [callback.evidence(module, batches, estimator=Exact()).value for _ in range(2)]
    assert values[0] == values[1]
    assert torch.equal(weights(module), before[0])
    assert module.trainer.callback_metrics == before[1]
    assert torch.equal(torch.get_rng_state(), before[2])
    assert not logger.experiment.metrics


def test_log_evidence_reads_the_step_too():
    module = Plain(loss=nn.CrossEntropyLoss(label_smoothing=0.3))
    expected = log_evidence(module, loader(), likelihood=Categorical(label_smoothing=0.3))
    assert log_evidence(module, loader()).value == approx(expected.value)


@pytest.mark.parametrize("name", ["the weight of l1_loss", "sample weights"])
def test_watching_keeps_a_loss_functions_arguments(name):
    modules = [Spelled(on_output(MULTIPLES[name][0])) for _ in range(2)]
    fit(modules[0], data=DATA)
    tuned(modules[1], DATA, likelihood=None, prior="fixed")
    assert torch.equal(*map(weights, modules))


@pytest.mark.parametrize("part", ["module", "network"])
def test_a_compiled_step(part):
    step = STEPS["standardising"][0]
    module = Spelled(step)
    if part == "network":
        module.net = torch.compile(module.net, backend="aot_eager")
    else:
        module = torch.compile(module, backend="aot_eager")
    found, expected = (tuned(m, DATA, likelihood=None, burn_in=1) for m in (module, Spelled(step)))
    assert precision(found) == approx(precision(expected), rel=1e-4)


@pytest.mark.parametrize("precision_", ["bf16-mixed", "bf16-true", "64-true"])
def test_other_precisions(precision_):
    options = {"data": DATA, "likelihood": None}
    found = tuned(Spelled(STEPS["mixup"][0]), trainer={"precision": precision_}, **options)
    assert precision(found) == approx(
        precision(tuned(Spelled(STEPS["mixup"][0]), **options)), rel=0.05
    )


def test_a_called_likelihood_has_its_start_in_the_first_step():
    x = torch.randn(48, 4)
    module, scales = Plain(loss=StudentT()), []
    module.loss.register_forward_hook(lambda loss, *_: scales.append(float(loss.scale)))
    tuned(module, DataLoader(TensorDataset(x, 1000 * x[:, :3]), 16), likelihood=None)
    assert scales[0] == approx(800, rel=0.3)


@pytest.mark.parametrize(
    ("name", "mean"),
    [
        ("cross-entropy", lambda z: z.softmax(1)),
        ("nll of a log", lambda z: z.softmax(1)),
        ("binary, of a sigmoid", torch.sigmoid),
        ("gaussian nll", lambda z: z[:, 0]),
        ("layer by layer", lambda z: z.softmax(1)),
        ("poisson", torch.exp),
    ],
)
def test_a_prediction_is_of_the_steps_likelihood(name, mean, tmp_path):
    def pair(model, x):
        return model(x)[:, 0], F.softplus(model(x)[:, 1])

    how = {"forward": pair} if name == "gaussian nll" else {}
    module = Spelled(STEPS[name][0])
    callback = tuned(module, DATA, likelihood=None)
    saved = callback.state_dict()
    saved["run"]["precision"] = {"prior_precision": 1e8}  # The weights are then certain.
    callback.load_state_dict(saved)
    callback.posterior(module, DATA, **how).save(tmp_path / "posterior.pt")
    prediction = Posterior.load(tmp_path / "posterior.pt", module, **how).predict(X[:5])
    found = getattr(prediction, "probs", None) if name != "poisson" else None
    with torch.no_grad():
        z = module(X[:5])
    torch.testing.assert_close(
        prediction.mean if found is None else found, mean(z), rtol=1e-3, atol=1e-4
    )
    if name == "gaussian nll":
        torch.testing.assert_close(prediction.variance, F.softplus(z[:, 1]), rtol=1e-3, atol=0)


def masked(m, b):
    return F.cross_entropy(m(b.x)[b.w > 1], b.y[b.w > 1])


def aside_first(m, b):
    aside = F.cross_entropy(m.other(m.hidden(b)), b.y % 2)
    return F.cross_entropy(m(b.x), b.y) + 0.1 * aside


@pytest.mark.parametrize(
    "step",
    [
        masked,
        aside_first,
        lambda m, b: F.cross_entropy(m.net[2](m.net[0](2 * b.x).tanh().view(len(b.x), -1)), b.y),
    ],
)
@pytest.mark.parametrize("rows", [5, 16, 32])
def test_a_prediction_has_a_row_of_the_main_head_for_each_input(step, rows):
    module = Heads(step)
    probs = tuned(module, DATA, likelihood=None).posterior(module, DATA).predict(X[:rows]).probs
    assert probs.shape == (rows, 3)
    assert (probs.argmax(1) == module(X[:rows]).argmax(1)).float().mean() >= 0.8


def test_a_module_that_is_copied_in_the_step_is_an_ordinary_copy():
    def step(m, b):
        teachers.append(copy.deepcopy(m.net))
        return F.cross_entropy(m(b.x), b.y) + 0 * teachers[0](b.x).sum().detach()

    teachers, module = [], Spelled(step)
    tuned(module, DATA, likelihood=None)
    assert torch.equal(teachers[0](X), mlp()(X))


def test_the_evidence_afterwards_steps_no_scheduler():
    class Manual(Plain):
        def training_step(self, batch):
            self.lr_schedulers().step()
            self.manual_backward(F.cross_entropy(self(batch[0]), batch[1]))
            self.optimizers().step()

    def optimizer(parameters):
        made = torch.optim.SGD(parameters, 0.01)
        return [made], [torch.optim.lr_scheduler.ExponentialLR(made, 0.9)]

    module = Manual(optimizer=optimizer)
    module.automatic_optimization = False
    with pytest.warns(UserWarning, match="lr_scheduler.step"):
        callback = tuned(module, likelihood=None)
    callback.evidence(module, loader(), estimator=Exact())
    assert module.lr_schedulers().last_epoch == 9


def test_a_cast_back_to_half_precision():
    def step(m, b):
        hidden = m.net[0](b.x)
        return F.cross_entropy(m.net[2](hidden.float().tanh().to(hidden.dtype)), b.y)

    found = tuned(Spelled(step), DATA, {"precision": "bf16-mixed"}, likelihood=None)
    assert precision(found) == approx(precision(tuned(Spelled(step), DATA)), rel=0.05)
