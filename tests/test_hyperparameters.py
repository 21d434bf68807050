import copy

import pytest
import torch
from torch import nn

from lightning_marglik import Hyperparameter
from lightning_marglik.errors import SetupError
from lightning_marglik.hyperparameters import declared
from lightning_marglik.likelihoods import Gaussian


def test_is_state_but_not_a_parameter():
    model = nn.Sequential(nn.Linear(1, 1), nn.Sequential(Hyperparameter([0.1, 0.2])))
    assert len(list(model.parameters())) == 2
    other = copy.deepcopy(model)
    other[1][0].value.zero_()
    other.load_state_dict(model.state_dict())
    assert other[1][0].value.tolist() == [0.1, 0.2]


@pytest.mark.parametrize(
    ("cast", "dtype"), [(torch.bfloat16, torch.float32), (torch.float64, torch.float64)]
)
def test_a_cast_never_rounds_it(cast, dtype):
    q = Hyperparameter(0.123456789).to(cast)
    assert (float(q), q().dtype) == (0.123456789, dtype)


def test_is_named_once_by_its_shortest_path():
    noise = Hyperparameter(1.0, positive=True)
    model = nn.ModuleDict({"loss": Gaussian(noise), "sigma": noise, "deep": Gaussian()})
    assert list(declared(model)) == ["sigma", "deep.noise"]


@pytest.mark.parametrize(
    ("value", "options"),
    [
        (0.0, {"positive": True}),
        (2.0, {"bounds": (0, 1)}),
        (1.0, {"bounds": (1, 1)}),
        (float("nan"), {}),
        (0.0, {"bounds": (0, 1), "positive": True}),
    ],
)
def test_refuses_an_impossible_start(value, options):
    with pytest.raises(SetupError, match="Hyperparameter"):
        Hyperparameter(value, **options)
