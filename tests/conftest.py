import pytest
import torch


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


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that no worker is left alone with it at the end."""
    items.sort(key=lambda item: item.path.name != "test_other.py")
