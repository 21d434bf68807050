"""Read the examples that a loader draws from, each once."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
)

from lightning_marglik.watching.size import users_sampler


def drawn_from(loader: Any) -> Tensor | None:
    """Their indices in ascending order, if it has such. A sampler of the user's is run once."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    if loader.batch_sampler is None:
        return None
    sampler = users_sampler(getattr(loader.batch_sampler, "sampler", None))
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0]
    if type(sampler) is RandomSampler:
        return torch.arange(len(sampler.data_source))
    if type(sampler) is DistributedSampler:
        return torch.arange(len(sampler.dataset))  # type: ignore[arg-type]
    is_wrapped = sampler is not getattr(loader.batch_sampler, "sampler", None)
    drawn = sampler if is_wrapped else (i for batch in loader.batch_sampler for i in batch)
    return torch.tensor(sorted({int(index) for index in drawn}), dtype=torch.long)


def over(loader: DataLoader[Any], indices: Tensor) -> DataLoader[Any]:
    """One like ``loader`` that gives those examples in turn."""
    names = "num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context"
    size = loader.batch_size or len(next(iter(loader.batch_sampler or ())))
    options = {name: getattr(loader, name) for name in names}
    return DataLoader(loader.dataset, size, sampler=indices.tolist(), **options)


def without_repeats(loader: Any) -> Any:
    """``loader``, or one that gives each example once if its sampler may draw some twice."""
    repeats = getattr(getattr(loader, "sampler", None), "replacement", False)
    indices = drawn_from(loader) if repeats else None
    return loader if indices is None else over(loader, indices)
