"""A run that had added decay ends on the mean of its last weights."""

from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from tests.modules import Plain, fit, noisy, tuner, weights, wide

ADAM = partial(torch.optim.Adam, lr=0.03)


class Steps(L.Callback):
    """Listed before the tuner, it keeps what each step has left."""

    def __init__(self):
        self.states = []

    def on_train_batch_end(self, trainer, module, *_):
        self.states.append({name: x.clone() for name, x in module.state_dict().items()})


def normalised():
    first, *rest = wide()
    return Plain(nn.Sequential(first, nn.BatchNorm1d(64), *rest), optimizer=ADAM)


@pytest.mark.parametrize(
    "length", [{"max_epochs": 21}, {"max_epochs": -1, "max_steps": 62}], ids=str
)
def test_the_weights_and_the_statistics_are_the_mean_of_the_last_steps(length):
    module, steps, callback = normalised(), Steps(), tuner()
    fit(module, steps, callback, data=noisy(), **length)
    last = steps.states[int(0.85 * len(steps.states)) :]
    for name, found in module.state_dict().items():
        if found.is_floating_point():
            torch.testing.assert_close(found, torch.stack([each[name] for each in last]).mean(0))
    assert "the mean of its last steps" in str(callback.report())


@pytest.mark.parametrize("options", [{"apply": "all"}, {"prior": "fixed"}], ids=str)
def test_no_other_run_is_averaged(options):
    module, steps, callback = normalised(), Steps(), tuner(**options)
    fit(module, steps, callback, data=noisy(), max_epochs=21)
    torch.testing.assert_close(module.state_dict(), steps.states[-1], rtol=0, atol=0)
    assert "the mean of its last steps" not in str(callback.report())


def test_a_run_resumes_among_its_last_steps_and_its_last_checkpoint_has_the_mean():
    whole, resumed = normalised(), normalised()
    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    fit(whole, tuner(), saver, data=noisy(), max_epochs=21, enable_checkpointing=True)
    fit(resumed, tuner(), data=noisy(), max_epochs=21, ckpt_path="epoch=18.ckpt")
    assert torch.equal(weights(whole), weights(resumed))
    torch.testing.assert_close(torch.load("epoch=20.ckpt")["state_dict"], whole.state_dict())
