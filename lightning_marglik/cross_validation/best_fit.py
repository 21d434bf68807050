"""How well a network's data can be predicted, by the stand-in's best fit of them.

The stand-in is the network's tangent kernel at weights that have not seen the labels. Under a
squared error, one eigendecomposition gives its leave-one-out errors for every ridge.
"""

from collections.abc import Collection, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_marglik.cross_validation.forgetting import Origin, forget
from lightning_marglik.cross_validation.kernels import Direction, gram, mixture, normalised
from lightning_marglik.curvature import Sample
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.errors import numerical_failures
from lightning_marglik.objective import Objective
from lightning_marglik.residuals import observations

_RIDGES = 10 ** torch.linspace(-3, 2, 11)  # For a kernel whose diagonal is 1 on average.


def best_fit(
    objective: Objective, names: Collection[str], origin: Origin, sample: Sample, most: int
) -> float | None:
    """The stand-in's left-out misfit on ``most`` of the leading term's observations, if any.

    Args:
        objective: With the model.
        names: The weights that training moves.
        origin: Where they began.
        sample: This rank's batches.
        most: Over all ranks.
    """
    with guarded(objective, names, sample.ranks) as weights, numerical_failures():
        shuffled = origin.random_among(weights)
        curvature = forget(objective, weights, origin, shuffled, sample, sample.seed)
        own: list[Tensor] = []

        def directions() -> Iterator[Direction]:
            for batch in curvature.of_term(0, range(len(sample.batches))):
                places, _, targets = observations(batch.term, sample.seed)
                room = -(-most // sample.ranks.size) - sum(map(len, own))
                own.append(targets[:room].cpu())
                mixed = mixture(targets.shape[1:], targets, sample.seed).expand_as(targets)
                rows = places.reshape(len(places), -1).any(1).nonzero()[:room, 0]
                yield batch, torch.zeros_like(batch.term.output).masked_scatter(places, mixed), rows
                if len(targets) >= room:
                    return

        kernel = gram(directions(), curvature.weights, sample.ranks, sample.seed)
        parts = [part for rank in sample.ranks.gather(own) for part in rank]
        if len(kernel) < 2:
            return None
        width = max(part.shape[1] for part in parts)
        targets = torch.cat([F.pad(part, (0, width - part.shape[1])) for part in parts])
        return sample.ranks.agree(ridge_misfit(normalised([kernel]).cpu(), targets))


def ridge_misfit(kernel: Tensor, targets: Tensor) -> float | None:
    """Kernel ridge regression's leave-one-out misfit, at the ridge that makes it least."""
    targets = targets[:, (targets != targets[0]).any(0)].to(kernel)  # A vocabulary is mostly idle.
    if not targets.numel():
        return None
    targets = targets - targets.mean(0)
    values, vectors = torch.linalg.eigh(kernel)
    inverses = 1 / (values.clamp(min=0) + _RIDGES.to(values)[:, None])
    projected, diagonals = vectors.T @ targets, inverses @ vectors.square().T
    squares = torch.stack([(vectors @ (x[:, None] * projected)).square().sum(1) for x in inverses])
    return ((squares / diagonals**2).sum(1).min() / targets.square().sum()).item()
