"""The same work in laplace-torch, BackPACK and curvlinops. Needs the ``peers`` extra."""

import copy
from collections.abc import Callable, Iterator

import torch
from backpack import backpack, extend
from backpack.extensions import DiagGGNExact, DiagGGNMC
from curvlinops import GGNLinearOperator
from laplace import Laplace, marglik_training
from laplace.curvature import CurvlinopsGGN
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


def by_laplace(
    net: nn.Module, batches: list, subset: str, structure: str, sampled: bool = False
) -> float:
    class Batched(DataLoader):
        def __iter__(self) -> Iterator:
            return iter(batches)

    laplace = Laplace(
        net,
        "classification",
        subset,
        structure,
        backend=CurvlinopsGGN,
        backend_kwargs={"stochastic": sampled},
    )
    laplace.fit(Batched(range(sum(len(y) for _, y in batches))))
    return laplace.log_det_ratio.item()


def posterior(net: nn.Module, loader: DataLoader, subset: str) -> Callable[[Tensor], Tensor]:
    """From inputs to class probabilities, with K-FAC."""
    laplace = Laplace(net, "classification", subset)
    laplace.fit(loader)
    return laplace


def by_backpack(net: nn.Module, batches: list, sampled: bool) -> float:
    net, loss = extend(copy.deepcopy(net)), extend(nn.CrossEntropyLoss(reduction="sum"))
    extension, total = DiagGGNMC() if sampled else DiagGGNExact(), 0
    for x, y in batches:
        with backpack(extension):
            loss(net(x), y).backward()
        total += torch.cat([getattr(p, extension.savefield).flatten() for p in net.parameters()])
    return total.log1p().sum().item()


def ggn_operator(net: nn.Module, batches: list) -> GGNLinearOperator:
    loss = nn.CrossEntropyLoss(reduction="sum")
    return GGNLinearOperator(net, loss, list(net.parameters()), batches, check_deterministic=False)


def tuned_by_laplace(net: nn.Module, train: TensorDataset, epochs: int) -> nn.Module:
    """Its defaults: Adam at 0.001, and in the end the weights of the best evidence."""
    return marglik_training(net, DataLoader(train, 64, shuffle=True), n_epochs=epochs)[1]
