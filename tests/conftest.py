import pytest
import torch
import torch.distributed as dist

import tests.one_rank  # noqa: F401
from tests.modules import QUIET

# DDP changes how a step is called, its gradients, its buffers and its checkpoints.
WRAPPED = {
    "batches",
    "loss_check",
    "no_trace",
    "noisy_labels",
    "odd_steps",
    "penalty",
    "resume",
    "settling",
    "trainers",
    "trajectories",
    "unusual_modules",
    "watching",
}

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
    """The tests of what DDP's wrapper can affect run a second time, under it."""
    test = metafunc.definition
    is_affected = test.path.parent.name == "callback" and test.path.stem[5:] in WRAPPED
    if is_affected and not test.get_closest_marker("unwrapped"):
        metafunc.parametrize(
            "_strategy", ["auto", "ddp_one_rank"], ids=["plain", "ddp"], indirect=True
        )


@pytest.fixture(autouse=True)
def _strategy(request, monkeypatch):
    if (strategy := getattr(request, "param", "auto")) != "auto":
        monkeypatch.setitem(QUIET, "strategy", strategy)
        monkeypatch.setitem(QUIET, "use_distributed_sampler", False)  # It would shuffle.
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that no worker is left alone with it at the end."""
    items.sort(key=lambda item: item.path.name != "test_other.py")
