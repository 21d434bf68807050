"""Every test here that trains through ``tests.modules`` runs a second time, under DDP's wrapper."""

import pytest
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry

from tests.modules import QUIET


class OneRank(DDPStrategy):
    """One process, in a group that needs no network."""

    def __init__(self):
        super().__init__(find_unused_parameters=True, cluster_environment=LightningEnvironment())

    def _configure_launcher(self):
        pass

    def setup_distributed(self):
        self.set_world_ranks()
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


StrategyRegistry.register("ddp_one_rank", OneRank, override=True)


def pytest_generate_tests(metafunc):
    if not metafunc.definition.get_closest_marker("unwrapped"):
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
