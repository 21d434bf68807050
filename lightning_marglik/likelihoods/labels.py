"""Targets over classes, in one form for indices and for probabilities."""

from typing import NamedTuple

import torch
from torch import Tensor


class Labels(NamedTuple):
    """The classes that each position is given, along the last dimension, and their probabilities.

    An index target lists one class, whatever the vocabulary's size, and a soft target all of them.
    An ignored position has no probability.
    """

    classes: Tensor
    shares: Tensor

    @classmethod
    def soft(cls, shares: Tensor) -> "Labels":
        """From a probability for each class."""
        return cls(torch.arange(shares.shape[-1], device=shares.device).expand_as(shares), shares)

    @property
    def total(self) -> Tensor:
        """Each position's probability."""
        return self.shares.sum(-1)

    @property
    def is_observed(self) -> Tensor:
        """Whether a position has any."""
        return self.shares.any(-1)

    def dot(self, values: Tensor) -> Tensor:
        """With one value for each class, which may be infinite where it has no probability."""
        listed = values.gather(-1, self.classes).masked_fill(self.shares == 0, 0)
        return (self.shares * listed).sum(-1)

    def times(self, weights: Tensor) -> "Labels":
        """With each class's probability multiplied by its weight."""
        listed = weights if weights.numel() == 1 else weights[self.classes]
        return Labels(self.classes, self.shares * listed)

    def smoothed(self, share: float, logits: Tensor) -> "Labels":
        """With that ``share`` of the probability spread over all the classes of ``logits``."""
        if not share:
            return self
        dense = self.added_to(torch.zeros_like(logits))
        return Labels.soft(dense.lerp(dense.mean(-1, keepdim=True), share))

    def hardened(self) -> "Labels":
        """Each position's likeliest class alone."""
        likeliest = self.classes.gather(-1, self.shares.argmax(-1, keepdim=True))
        return Labels(likeliest, self.shares.any(-1, keepdim=True).to(self.shares))

    def added_to(self, values: Tensor) -> Tensor:
        """``values``, one for each class, plus the probabilities."""
        return values.scatter_add(-1, self.classes, self.shares)
