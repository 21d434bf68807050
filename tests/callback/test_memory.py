"""Running out of memory is never taken for something else."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn

from lightning_marglik import log_evidence
from lightning_marglik.errors import OutOfRoomError, TooLargeError
from lightning_marglik.estimators import SLQ, Auto, Exact
from tests.modules import Plain, loader, mlp, precision, sgd, tuned

ERRORS = [
    partial(torch.OutOfMemoryError, "CUDA out of memory."),
    partial(RuntimeError, "MPS backend out of memory"),
    partial(RuntimeError, "DefaultCPUAllocator: can't allocate memory"),
]


def tight(most, error=ERRORS[0], after=0, is_described=False, reduction="mean"):
    """Training always fits. The tuner's graph through the first layer holds ``most`` examples."""
    loss = partial(F.cross_entropy, reduction=reduction)
    module = Plain(loss=loss, optimizer=partial(sgd, lr=0.02))

    def limit(layer, args):
        has_graph = not layer.training and layer.weight.requires_grad and torch.is_grad_enabled()
        if has_graph and len(args[0]) > most and (not after or module.global_step >= after):
            raise error()

    module.net[0].register_forward_pre_hook(limit)
    if is_described:
        module.marglik_step = lambda batch: (module(batch[0]), batch[1])
    return module


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("after", [0, 4], ids=["from the start", "later"])
@pytest.mark.parametrize("style", [{}, {"reduction": "sum"}, {"is_described": True}], ids=str)
def test_smaller_pieces_give_the_same_values(error, after, style):
    run = partial(tuned, data=loader(), estimator=Exact(), apply="all")
    found, expected = run(tight(5, error, after, **style)), run(tight(99, **style))
    assert len(found.history) == 3
    assert precision(found) == approx(precision(expected), rel=1e-4)
    assert found.weight_decay == approx(expected.weight_decay, rel=1e-4)


def test_an_update_that_never_fits_is_skipped():
    with pytest.warns(UserWarning, match=r"epoch [12].*out of memory, even.*max_examples"):
        assert len(tuned(tight(0, after=4)).history) == 1


def test_a_first_step_that_never_fits_is_refused():
    with pytest.raises(TooLargeError, match="out of memory"):
        tuned(tight(0))


def test_terms_whose_weights_could_change_are_not_cut():
    def step(batch):
        z, y = module(batch[0]), batch[1]
        return F.cross_entropy(z, y) + F.cross_entropy(z[:, :2], y % 2, reduction="sum") / len(y)

    module = tight(5, after=4)
    module.training_step = step
    with pytest.warns(UserWarning, match="weighed otherwise"):
        assert len(tuned(module).history) == 1


def test_no_room_for_the_stand_in_weights(monkeypatch):
    def fail(_):
        raise ERRORS[0]()

    module = Plain()
    module.on_train_epoch_end = lambda: monkeypatch.setattr(
        "lightning_marglik.curvature.guard.detached_wide", fail
    )
    with pytest.warns(UserWarning, match="out of memory"):
        assert len(tuned(module).history) == 1


def test_a_step_that_cannot_be_cut_is_skipped():
    module = tight(5, after=4)
    module.training_step = lambda batch: F.cross_entropy(module(batch[0]).view(16, 3), batch[1])
    with pytest.warns(UserWarning, match="out of memory, and pieces of a batch failed"):
        assert len(tuned(module).history) == 1


class Greedy(torch.autograd.Function):
    """The identity. Its second derivative is ``Greedy`` too, and that runs out of memory."""

    @staticmethod
    def forward(ctx, x, is_second):
        ctx.is_second = is_second
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if ctx.is_second:
            raise ERRORS[0]()
        return Greedy.apply(gradient, True), None


@pytest.mark.parametrize("estimator", [SLQ(), Auto(precise=True)], ids=lambda e: e.name)
def test_it_is_not_the_lack_of_a_second_derivative(estimator):
    model = nn.Sequential(mlp(outputs=40))
    model.register_forward_hook(lambda _, __, output: Greedy.apply(output, False))
    with pytest.raises(OutOfRoomError, match="out of memory"):
        log_evidence(model, loader(), likelihood="categorical", estimator=estimator)


def test_it_is_not_a_batch_that_was_misread():
    with pytest.raises(OutOfRoomError):
        log_evidence(tight(0, ERRORS[1]), loader(), likelihood="categorical")
