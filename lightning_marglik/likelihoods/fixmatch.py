"""FixMatch's loss on unlabelled examples (Sohn et al., 2020)."""

import math

import torch.nn.functional as F
from torch import Tensor

from lightning_marglik.errors import SetupError
from lightning_marglik.hyperparameters import Setting, current, on_cpu
from lightning_marglik.likelihoods.base import Likelihood, LinearMap, at_least_float32, softmax_root

_MASK_WIDTH = 0.05
_COLDEST = 1e-3


class FixMatch(Likelihood):
    """Cross-entropy of the strong view's logits against the weak view's confident predictions.

    Call it as ``loss(strong_logits, weak_logits)``, with the classes in dimension 1. Training
    masks hard. The evidence needs a gradient, so it takes the smooth mask
    ``w = sigmoid((confidence - threshold) / 0.05)``, and the log likelihood
    ``-(w × cross-entropy + (1 - w) × log classes)``: a masked example costs a uniform guess.

    Args:
        threshold: The confidence, before sharpening, from which a prediction is used.
        temperature: Divides the weak logits. Tuned, it falls to its floor, which gives hard labels.
        normalize: ``False`` makes masking free, which drives the threshold to 1.

    Example:
        >>> import torch
        >>> weak = torch.tensor([[9.0, 0.0], [0.1, 0.0]])
        >>> FixMatch(threshold=0.95)(torch.zeros(2, 2), weak)
        tensor(0.3466)
    """

    def __init__(
        self, threshold: Setting = 0.95, temperature: Setting = 1.0, *, normalize: bool = True
    ) -> None:
        super().__init__()
        if not (
            ((on_cpu(threshold) - 0.5).abs() <= 0.5).all() and (on_cpu(temperature) >= 0).all()
        ):
            raise SetupError(
                "`threshold` must be from 0 to 1 and `temperature` at least 0, "
                f"got {threshold} and {temperature}."
            )
        self.threshold = threshold
        self.temperature = temperature
        self.normalize = normalize

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        output = at_least_float32(output)
        target = at_least_float32(target).detach()
        return ((self._margin(target) >= 0) * self._cross_entropy(output, target)).mean()

    def log_prob(self, output: Tensor, target: Tensor) -> Tensor:
        target = at_least_float32(target).detach()
        mask = self._margin(target).sigmoid()
        masked_cost = math.log(output.shape[1]) if self.normalize else 0.0
        return -(mask * self._cross_entropy(output, target) + (1 - mask) * masked_cost)

    def hessian_root(self, output: Tensor, target: Tensor) -> LinearMap:
        root_mask = (F.logsigmoid(self._margin(at_least_float32(target).detach())) / 2).exp()
        return softmax_root(output.log_softmax(1).movedim(1, -1), 1, root_mask[..., None])

    def _margin(self, weak: Tensor) -> Tensor:
        return (weak.softmax(1).amax(1) - current(self.threshold, weak)) / _MASK_WIDTH

    def _cross_entropy(self, strong: Tensor, weak: Tensor) -> Tensor:
        if strong.shape != weak.shape:
            raise SetupError(
                "FixMatch takes the strong view's logits and the weak view's, of one shape; "
                f"got {tuple(strong.shape)} and {tuple(weak.shape)}."
            )
        labels = (weak / current(self.temperature, weak).clamp(min=_COLDEST)).softmax(1)
        return -(labels * strong.log_softmax(1)).sum(1)
