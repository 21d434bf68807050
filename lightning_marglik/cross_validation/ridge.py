"""What a network's data allow, by the stand-in's best fit of a sample of them.

The stand-in is the network's tangent kernel at weights that have not seen the labels. Under a
squared error, its leave-one-out predictions have a closed form.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_marglik.cross_validation.confusion import confusion_in
from lightning_marglik.cross_validation.forgetting import Origin, forget
from lightning_marglik.cross_validation.kernels import Direction, gram, mixture, normalised
from lightning_marglik.curvature import Sample
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.errors import numerical_failures
from lightning_marglik.objective import Objective
from lightning_marglik.residuals import observations

_RIDGES = 10 ** torch.linspace(-3, 2, 11)  # For a kernel whose diagonal is 1 on average.
_TO_CHOOSE_BY = 512  # Examples that choose the ridge. Trying all ridges is cubic in them, and slow.
_SAME = 1e-5  # The squared distance between two examples' gradients, over their squared sizes.
_AS_LOGITS = 16  # Takes predicted one-hot labels to the middle of the range of temperatures.


@dataclass(frozen=True)
class Ridge:
    """Kernel ridge regression of one term's ``targets``, which have a row for each observation."""

    kernel: Tensor
    targets: Tensor

    def misfit(self, most: int) -> float | None:
        """The least leave-one-out misfit of any ridge on the first rows, unless they are alike."""
        misfits = self._misfits(most)
        return None if misfits is None else misfits.min().item()

    def left_out(self) -> Tensor:
        """Each row's prediction from all the others, at the best ridge."""
        if (misfits := self._misfits(_TO_CHOOSE_BY)) is None:
            return self.targets
        ridge = _RIDGES[misfits.argmin()] * torch.eye(len(self.kernel))
        inverse = (self.kernel + ridge.to(self.kernel)).inverse()
        centred = self.targets - self.targets.mean(0)
        return self.targets - inverse @ centred / inverse.diagonal()[:, None]

    def wrong_labels(self) -> dict[str, Any]:
        """Look for them among targets that are one-hot labels.

        Returns:
            Their ``share`` and ``pattern``, the left-out ``misfit``, and the ``classes`` in use.
        """
        sizes = self.kernel.diagonal() + self.kernel.diagonal()[:, None]
        is_new = ~(2 * self.kernel > (1 - _SAME) * sizes).tril(-1).any(1)
        # A sampler may repeat an example, which would then vouch for its own label.
        once = Ridge(self.kernel[is_new][:, is_new], self.targets[is_new])
        targets, predicted = once.targets.float(), once.left_out().float()
        logits, labels = _AS_LOGITS * predicted, targets.argmax(1)
        share, pattern = confusion_in(logits, labels).pattern(logits, labels)
        misfit = (targets - predicted).square().sum() / (targets - targets.mean(0)).square().sum()
        return {
            "share": share,
            "pattern": pattern,
            "misfit": misfit.item(),
            "classes": len(labels.unique()),
        }

    def _misfits(self, most: int) -> Tensor | None:
        """One eigendecomposition serves every ridge."""
        targets = self.targets[:most]
        targets = targets[:, (targets != targets[0]).any(0)]  # A vocabulary is mostly idle.
        if not targets.numel():
            return None
        targets = targets - targets.mean(0)
        values, vectors = torch.linalg.eigh(self.kernel[:most, :most])
        inverses = 1 / (values.clamp(min=0) + _RIDGES.to(values)[:, None])
        projected, diagonals = vectors.T @ targets, inverses @ vectors.square().T
        squares = [(vectors @ (x[:, None] * projected)).square().sum(1) for x in inverses]
        return (torch.stack(squares) / diagonals**2).sum(1) / targets.square().sum()


def ridge_on(
    objective: Objective,
    names: Collection[str],
    origin: Origin,
    sample: Sample,
    most: int,
    term: int = 0,
) -> Ridge | None:
    """The stand-in on the CPU, if the sample has at least two observations.

    Args:
        objective: With the model.
        names: The weights that training moves.
        origin: Where they began.
        sample: This rank's batches.
        most: Observations, over all ranks.
        term: Whose observations they are.
    """
    with guarded(objective, names, sample.ranks) as weights, numerical_failures():
        shuffled = origin.random_among(weights)
        curvature = forget(objective, weights, origin, shuffled, sample, sample.seed)
        own: list[Tensor] = []

        def directions() -> Iterator[Direction]:
            for batch in curvature.of_term(term, range(len(sample.batches))):
                places, _, targets = observations(batch.term, sample.seed)
                room = -(-most // sample.ranks.size) - sum(map(len, own))
                own.append(targets[:room].cpu())
                mixed = mixture(targets.shape[1:], targets, sample.seed).expand_as(targets)
                rows = places.reshape(len(places), -1).any(1).nonzero()[:room, 0]
                yield batch, torch.zeros_like(batch.term.output).masked_scatter(places, mixed), rows
                if len(targets) >= room:
                    return

        kernel = gram(directions(), curvature.weights, sample.ranks, sample.seed).cpu()
        parts = [part for rank in sample.ranks.gather(own) for part in rank]
    if len(kernel) < 2:
        return None
    width = max(part.shape[1] for part in parts)
    targets = torch.cat([F.pad(part, (0, width - part.shape[1])) for part in parts])
    return Ridge(normalised([kernel]), targets.to(kernel))
