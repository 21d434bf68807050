"""What cannot be tuned is refused in the first step, with its own cause and way out."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn

from lightning_marglik import Hyperparameter, Posterior, log_evidence
from lightning_marglik.errors import SetupError, TooLargeError
from lightning_marglik.estimators import Exact
from tests.callback.test_reading import DATA, Spelled, on_output
from tests.modules import Plain, blobs, fit, loader, mlp, precision, sgd, tuned, tuner


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def changed_unseen(z, b):
    with torch.no_grad():
        z[:, 2] -= 3
    return F.cross_entropy(z, b.y)


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda z, b: F.mse_loss(z, z.flip(0)), "against fixed targets"),
        (lambda z, b: z.square().sum().sqrt(), r"The loss in .* not a lik.*`Likelihood`"),
        (changed_unseen, "no_grad"),
        (lambda z, b: F.nll_loss(z, b.y), r"log probabilities.*F\.cross_entropy"),
        (lambda z, b: F.cross_entropy(z.softmax(1), b.y), "applies the softmax itself"),
        (lambda z, b: F.mse_loss(z[:, :1], b.t[:, 0]), r"broadcasts.*\(16, 1\).*view_as"),
        (lambda z, b: F.cross_entropy(Reversal.apply(z), b.y), r"autograd\.Function.*`forward`"),
        (lambda z, b: F.cross_entropy(z + Reversal.apply(z), b.y), r"autograd\.Function"),
        (lambda z, b: Reversal.apply(F.cross_entropy(z, b.y)), r"autograd\.Function"),
    ],
)
def test_a_loss_is_refused_with_its_cause(loss, message):
    module = Spelled(on_output(loss))
    with pytest.raises(SetupError, match=message):
        tuned(module, DATA, likelihood=None)
    assert module.global_step == 0
    assert not any({"_call_impl", "training_step"} & set(vars(each)) for each in module.modules())


def test_a_module_that_is_called_with_other_weights():
    def step(m, b):
        tripled = {name: 3 * weight for name, weight in m.net.named_parameters()}
        return F.cross_entropy(torch.func.functional_call(m.net, tripled, b.x), b.y)

    with pytest.raises(SetupError, match=r"torch\.func"):
        tuned(Spelled(step), DATA, likelihood=None)


def test_a_softmax_after_a_direct_call_of_forward():
    module = Spelled(lambda m, b: F.cross_entropy(m.net.forward(b.x).softmax(1), b.y))
    with pytest.raises(SetupError, match="probabilities"):
        tuned(module, DATA)


def test_the_evidence_of_probabilities():
    with pytest.raises(SetupError, match="probabilities"):
        log_evidence(nn.Sequential(mlp(), nn.Softmax(1)), loader(), likelihood="categorical")


class Twice(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for _ in range(2):
            self.optimizers().zero_grad()
            self.manual_backward(F.cross_entropy(self(batch[0]), batch[1]))
        self.optimizers().step()


def test_a_loss_that_is_backpropagated_twice_counts_once():
    twice = tuned(Twice(), likelihood=None, apply="all")
    once = tuned(apply="all")
    assert precision(twice) == pytest.approx(precision(once), rel=1e-4)
    assert twice.weight_decay == pytest.approx(once.weight_decay, rel=1e-4)


def test_complex_weights():
    with pytest.raises(SetupError, match=r"net\.weight.*complex.*view_as_complex"):
        tuned(Plain(nn.Linear(4, 3, dtype=torch.cfloat)))


def test_a_hyperparameter_of_training_mode_alone():
    class Noisy(Plain):
        def forward(self, x):
            return self.net(x + self.amount() * torch.randn_like(x) if self.training else x)

    module = Noisy()
    module.amount = Hyperparameter(0.1, positive=True)
    with pytest.raises(SetupError, match=r"\['amount'\].*eval mode"):
        tuned(module, burn_in=2)
    assert module.global_step == 0


def frozen_backbone():
    net = nn.Sequential(nn.Linear(4, 2000), nn.Linear(2000, 4), nn.Linear(4, 3))
    net[:2].requires_grad_(False)
    return Plain(net)


SMALL = partial(Exact, max_memory=2**20)


def test_a_backbone_too_large_once_a_callback_unfreezes_it():
    class Thaw(BaseFinetuning):
        def freeze_before_training(self, module):
            module.optimizer = lambda ps: sgd([p for p in ps if p.requires_grad])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 2:
                self.unfreeze_and_add_param_group(module.net[:2], optimizer)

    module = frozen_backbone()
    with pytest.raises(TooLargeError, match=r"unfrozen.*subset="):
        fit(module, tuner(estimator=SMALL()), Thaw())
    assert module.global_step == 0
    fit(frozen_backbone(), callback := tuner(estimator=SMALL(), subset="net.2"), Thaw())
    assert len(callback.history) == 3


def test_a_backbone_that_is_unfrozen_unannounced_ends_no_run():
    module = frozen_backbone()
    module.on_train_epoch_start = lambda: (
        module.net.requires_grad_(True) if module.current_epoch else None
    )
    with pytest.warns(UserWarning, match="skipped the update of epoch [12]"):
        assert len(tuned(module, estimator=SMALL()).history) == 1


def test_a_truncated_posterior_and_an_empty_input(tmp_path):
    module = Plain()
    posterior = tuned(module).posterior(module, loader())
    with pytest.raises(SetupError, match="no examples"):
        posterior.predict(blobs().tensors[0][:0])
    posterior.save(path := tmp_path / "posterior.pt")
    whole = path.read_bytes()
    for length in 0, 100, len(whole) // 2, len(whole) - 10:
        path.write_bytes(whole[:length])
        with pytest.raises(SetupError, match=r"posterior\.pt is cut short"):
            Posterior.load(path, module)
