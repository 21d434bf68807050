"""Averaged views, their transforms, and the tuning of their amounts."""

from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik import Hyperparameter
from lightning_marglik.augmentation import Affine, Averaged, Intensity, amounts_among
from lightning_marglik.curvature import Sample
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC
from lightning_marglik.laplace import Laplace
from lightning_marglik.likelihoods import Gaussian
from lightning_marglik.objective import Objective
from lightning_marglik.priors import Prior, group_labels
from lightning_marglik.ranks import Ranks
from lightning_marglik.snapshots import Snapshot
from tests.modules import Plain, mlp, tuned, tuner
from tests.modules import fit as train


def at_the_limit(*shape):
    return torch.ones(1, *shape)


@pytest.mark.parametrize(
    ("amounts", "expected"),
    [
        ({"shift_x": 2}, (1, 0)),
        ({"shift_y": 1}, (3, -1)),
        ({"rotation": 90}, (0, -3)),
        ({"scale_x": 200}, (1, 0)),
        ({"shear": 45, "shift_y": 2}, (5, -2)),
    ],
    ids=str,
)
def test_amounts_are_in_pixels_degrees_and_percent_on_an_oblong_image(amounts, expected):
    x = torch.zeros(1, 1, 1, 9, 13)
    x[..., 4, 6 + 3] = 1
    view = Affine(**amounts, others=0)(x, at_the_limit)[0, 0, 0]
    assert view[4 + expected[1], 6 + expected[0]].item() == approx(1, abs=1e-5)


def test_intensity_is_in_percent():
    x = 3 * torch.randn(1, 2, 5, 5) + 1
    view = Intensity(brightness=20.0, contrast=50.0)(x, at_the_limit)
    (std, mean), (new_std, new_mean) = (torch.std_mean(t, (2, 3), correction=0) for t in (x, view))
    torch.testing.assert_close((new_std, new_mean), (1.5 * std, mean + 0.2 * std))


class Jitter(nn.Module):
    def __init__(self):
        super().__init__()
        self.amount = Hyperparameter(torch.full((4,), 0.3), positive=True)

    def forward(self, x, draw):
        return x + self.amount() * draw(1, 4)


@pytest.mark.parametrize("is_training", [False, True])
def test_each_stratum_gets_one_view(is_training):
    views = Averaged(mlp(), Jitter(), views=5).train(is_training).viewed(torch.zeros(1, 4))
    strata = ((views[:, 0] / 0.3 + 1) * 2.5).floor().sort(0).values
    assert strata.T.tolist() == [[0, 1, 2, 3, 4]] * 4


def test_eval_mode_is_repeatable_for_any_batch_and_draws_nothing():
    net = Averaged(nn.Sequential(nn.Flatten(), nn.Linear(75, 2)), Affine(), Intensity())
    x = torch.randn(6, 3, 5, 5)
    assert not torch.equal(net(x), net(x))
    state = torch.get_rng_state()
    torch.testing.assert_close(net.eval()(x)[4:], net(x[4:]))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Averaged(mlp()), "a transform"),
        (lambda: Averaged(mlp(), Affine())(torch.ones(2, 4)), "takes floating-point images"),
        (lambda: Averaged(mlp(), Affine())(torch.ones(2, 4, 4).byte()), "uint8"),
        (lambda: Averaged(mlp(), nn.Bilinear(1, 1, 1), views=1), "at least 2 views"),
        (lambda: Affine(rotation=-1.0), "at least 0"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(SetupError, match=message):
        make()


def test_default_shifts_start_by_the_images_size_and_loaded_ones_stay():
    net, again = (Averaged(nn.Identity(), Affine(shift_y=2.0)) for _ in range(2))
    net(torch.zeros(1, 7, 84))
    again.load_state_dict(net.state_dict())
    again(torch.zeros(1, 7, 280))
    assert (again.transforms[0].shift_x().item(), again.transforms[0].shift_y) == (3, 2)


def test_an_amount_that_only_shrinks_the_outputs_gets_no_slope(float64):
    class Fade(Phase):
        def forward(self, x, draw):
            return x * (1 - self.radians() * draw(1, 1).abs())

    objective = Objective(Averaged(nn.Linear(4, 3, bias=False), Fade()), "categorical")
    x, y = torch.randn(30, 4), torch.randint(3, (30,))
    sample, found = Sample([Snapshot.around((x - x.mean(0), y))], Ranks(x.device)), []
    (name,) = amounts_among(objective.hyperparameters, objective.model)
    laplace = Laplace(objective, "all", objective.floating, sample)
    prior = Prior.over(group_labels(objective.floating, "scalar"), x.device)
    for amounts in (), [name]:
        with laplace.open(replace(sample, amounts=amounts), objective.floating) as curvature:
            found.append(laplace.measure(curvature, prior, KFAC()).evidence)
    assert found[0].value == approx(found[1].value)
    assert found[1].gradient[name].abs().sum() < 1e-9 * found[0].gradient[name].abs().sum()


def turned_bars(n=192):
    """One bar or two, at any angle."""
    y = torch.arange(n) % 2
    angle, places = torch.rand(n, 1, 1) * torch.pi, torch.arange(7.0) - 3
    across = angle.cos() * places + angle.sin() * places[:, None]
    x = (-((across.abs() - 1.5 * y[:, None, None]) ** 2)).exp()
    return DataLoader(TensorDataset(x + 0.5 * torch.randn_like(x), y), 48)


def averaged_mlp(**amounts):
    return Plain(Averaged(nn.Sequential(nn.Flatten(), mlp(inputs=49)), Affine(**amounts), views=6))


def test_a_rotation_is_found_and_the_posterior_uses_it():
    module, data = averaged_mlp(), turned_bars()
    callback = tuned(module, data, {"max_epochs": 14}, estimator=KFAC(), likelihood=None)
    assert callback.hyperparameters["net.transforms.0.rotation"] > 45
    x = data.dataset.tensors[0][:20]
    posterior = callback.posterior(module, data)
    assert torch.equal(posterior.predict(x).probs, posterior.predict(x).probs)
    assert torch.equal(posterior.predict(x).probs.argmax(1), module.eval()(x).argmax(1))
    torch.testing.assert_close(posterior.model.eval()(x), module(x))


class Phase(nn.Module):
    def __init__(self):
        super().__init__()
        self.radians = Hyperparameter(0.3, bounds=(0.01, torch.pi), positive=True)

    def forward(self, x, draw):
        turned = torch.view_as_complex(x) * (1j * self.radians() * draw(1)).exp()
        return torch.view_as_real(turned)


def test_a_transform_of_ones_own_grows_only_where_the_labels_allow():
    x, found = torch.randn(192, 2), []
    for y in x.norm(dim=1) > 1.2, (x[:, 0] * x[:, 1] > 0):
        module = Plain(
            Averaged(mlp(inputs=2), Phase()), optimizer=partial(torch.optim.Adam, lr=0.05)
        )
        callback = tuned(module, DataLoader(TensorDataset(x, y.long()), 48), {"max_epochs": 12})
        found.append(callback.hyperparameters["net.transforms.0.radians"])
    assert found[0] > 1 > found[1]


def test_an_update_runs_each_batch_twice_whatever_its_hyper_steps():
    def note(calls, net, *_):
        if not net.training:
            next(calls)

    def forward_passes(epochs):
        module, calls = averaged_mlp(), count()
        module.net.register_forward_hook(partial(note, calls))
        tuned(module, turned_bars(), {"max_epochs": epochs}, estimator=KFAC(), hyper_steps=50)
        return next(calls)

    assert forward_passes(3) - forward_passes(2) == 2 * 4


def test_a_resumed_run_takes_the_same_strides(tmp_path):
    def run(epochs, *callbacks, **options):
        module, callback = Plain(Averaged(mlp(), Jitter())), tuner()
        module.on_train_epoch_start = module.net.eval  # Its random views would differ.
        train(module, callback, *callbacks, max_epochs=epochs, **options)
        return callback.hyperparameters

    run(3, saver := ModelCheckpoint(tmp_path), enable_checkpointing=True)
    torch.testing.assert_close(run(5, ckpt_path=saver.best_model_path), run(5))


def test_a_noise_that_the_network_uses_too_is_stepped_on_the_whole_sample():
    x = torch.randn(96, 4)
    data, found = DataLoader(TensorDataset(x, x[:, :3] + 0.5 * torch.randn(96, 3)), 8), []
    for is_inside in False, True:
        module = Plain(loss=Gaussian())
        if is_inside:
            module.forward = lambda x, m=module: m.net(x) + 0 * m.loss.noise()
        callback = tuned(module, data, {"max_epochs": 12}, likelihood=None, every_n_epochs=1)
        found.append(callback.hyperparameters["loss.noise"].item())
    assert found[1] == approx(found[0], rel=0.1)


def test_the_mean_is_of_the_logits():
    net = Averaged(mlp(), Jitter(), views=3).eval()
    x = torch.randn(2, 4)
    expected = torch.stack([net.net(view) for view in net.viewed(x)]).mean(0)
    assert F.mse_loss(net(x), expected) < 1e-12
