import pytest
import torch
import torch.distributed as dist

import tests.one_rank  # noqa: F401
from tests.modules import QUIET

# torch_geometric 2.8 compiles one class as it is imported, by a function that torch has removed.
torch.jit.script = lambda definition: definition


@pytest.fixture(autouse=True)
def _seeded(tmp_path, monkeypatch):
    """Every test starts from one seed, on one thread, in an empty folder."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def pytest_generate_tests(metafunc):
    """Every test that trains through ``tests.modules`` runs a second time, under DDP's wrapper."""
    test = metafunc.definition
    trains = test.path.parent.name == "callback" or test.get_closest_marker("trains")
    if trains and not test.get_closest_marker("unwrapped"):
        metafunc.parametrize(
            "_strategy", ["auto", "ddp_one_rank"], ids=["plain", "ddp"], indirect=True
        )


@pytest.fixture(autouse=True)
def _strategy(request, monkeypatch):
    unmarked = "auto" if request.node.get_closest_marker("unwrapped") else "mark the test `trains`"
    if (strategy := getattr(request, "param", unmarked)) != "auto":
        monkeypatch.setitem(QUIET, "strategy", strategy)
        monkeypatch.setitem(QUIET, "use_distributed_sampler", False)  # It would shuffle.
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that no worker is left alone with it at the end."""
    items.sort(key=lambda item: item.path.name != "test_other.py")
