"""A tuned model leaves this package: by export, with frozen amounts, or into a fixed transform."""

import subprocess
import sys

import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik.augmentation import Affine, Averaged, Intensity
from tests.modules import Plain, mlp, tuned

X = torch.randn(48, 1, 5, 5, generator=torch.Generator().manual_seed(0))
DATA = DataLoader(TensorDataset(X, (X[:, 0, 2, 2] > 0).long()), 16)
ANY_BATCH = ({0: torch.export.Dim("batch")},)


def averaged(**amounts):
    return Averaged(nn.Sequential(nn.Flatten(), mlp(inputs=25)), Affine(**amounts), Intensity())


@pytest.fixture(scope="module")
def learnt():
    tuned(Plain(net := averaged()), DATA, {"max_epochs": 6})
    assert float(net.transforms[0].rotation) != 15
    return net.eval()


@pytest.fixture
def loaded(learnt):
    """It has not been called yet."""
    (net := averaged()).load_state_dict(learnt.state_dict())
    return net.eval()


def test_an_export_takes_any_batch_and_runs_without_this_package(learnt, loaded):
    torch.export.save(torch.export.export(loaded, (X[:3],), dynamic_shapes=ANY_BATCH), "net.pt2")
    torch.save(X, "x.pt")
    program = """import sys, torch
net, x = torch.export.load("net.pt2").module(), torch.load("x.pt")
torch.save([net(x[:1]), net(x)], "y.pt")
assert "lightning_marglik" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True)
    torch.testing.assert_close(torch.load("y.pt"), [learnt(X[:1]), learnt(X)])
    torch.testing.assert_close(loaded(X), learnt(X))


def test_onnx_gives_the_same_outputs_for_any_batch(learnt, loaded):
    torch.onnx.export(loaded, (X[:3],), "net.onnx", input_names=["x"], dynamic_shapes=ANY_BATCH)
    (found,) = ReferenceEvaluator("net.onnx").run(None, {"x": X[:5].numpy()})
    torch.testing.assert_close(torch.tensor(found), learnt(X[:5]), atol=1e-4, rtol=0)


def test_frozen_amounts_are_saved_and_a_later_fit_leaves_them_alone(learnt, loaded):
    tuner = tuned(Plain(loaded.freeze().train()), DATA)
    assert list(tuner.hyperparameters) == ["prior_precision"]
    torch.testing.assert_close(loaded.transforms.state_dict(), learnt.transforms.state_dict())


def test_tuned_weights_load_into_a_transform_with_fixed_amounts(learnt):
    amounts = {name: float(x) for name, x in learnt.transforms[0].named_children()}
    (fixed := averaged(**amounts)).load_state_dict(learnt.state_dict())
    torch.testing.assert_close(fixed.eval()(X), learnt(X))
