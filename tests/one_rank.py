"""DDP's wrapper around one process."""

import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry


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
