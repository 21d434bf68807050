"""Divide a data set among the processes of a distributed run, if all have made the same call."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.distributed_c10d import _get_default_store
from torch.utils.data import DistributedSampler

from lightning_marglik.curvature import Sample
from lightning_marglik.ranks import Ranks
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.spool import Spool
from lightning_marglik.watching.reservoir import Draw, without_padding

_PATIENCE = timedelta(seconds=5)


def shared(own: Sample, model: nn.Module, loader: Any, request: str) -> Sample:
    """This rank's part of the work. Ranks whose models, data or requests differ work alone."""
    ranks = _those_present(own.ranks.device)
    if ranks.size == 1:
        return own
    is_shard = isinstance(getattr(loader, "sampler", None), DistributedSampler)
    data = [] if is_shard else [_mark(*batch.tree.tensors) for batch in own.batches]
    if is_shard:
        kept = (without_padding(b, Draw(0, i, loader)) for i, b in enumerate(own.batches))
        batches: Sequence[Snapshot] = Spool(batch for batch in kept if batch.real != 0)
    else:
        batches = own.batches[ranks.index :: ranks.size]
    mark = request, own.n_data, _mark(*model.parameters()), data, bool(batches)
    is_same = all(other == mark for other in ranks.gather(mark))
    return replace(own, batches=batches, ranks=ranks) if is_same and batches else own


def _mark(*tensors: torch.Tensor) -> str:
    return str([tensor.sum().item() for tensor in tensors])


def _those_present(device: torch.device) -> Ranks:
    """All ranks if each comes within a few seconds, and otherwise this one alone.

    A collective would hang if some stayed away. So they meet in the process group's store, where
    the first verdict that is written holds for everyone.
    """
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return Ranks(device)
    if device.type == "cpu" and dist.get_backend() == "nccl":  # Which sums only on GPUs.
        return Ranks(device)
    store = dist.PrefixStore("lightning_marglik", _get_default_store())
    verdict = b"alone"
    with suppress(dist.DistError):  # The first rank hosts the store, and may have ended.
        number = store.compare_set("meeting", "", "0").decode()
        is_last = store.add(f"{number}/present", 1) == dist.get_world_size()
        if not is_last:
            with suppress(dist.DistStoreError):
                store.wait([f"{number}/verdict"], _PATIENCE)
        verdict = store.compare_set(f"{number}/verdict", "", "together" if is_last else "alone")
        store.compare_set("meeting", number, str(int(number) + 1))
    if verdict == b"alone":
        return Ranks(device)
    return Ranks(device, dist.get_rank(), dist.get_world_size())
