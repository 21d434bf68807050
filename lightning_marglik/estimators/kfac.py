"""Kronecker-factored blocks (Martens and Grosse, 2015; Grosse and Martens, 2016)."""

from dataclasses import dataclass, replace

from lightning_marglik.curvature import Curvature
from lightning_marglik.curvature.autograd.layers import Layer, find_layers
from lightning_marglik.curvature.autograd.views import ViewFinder
from lightning_marglik.estimators.base import LogDet, LogDetEstimator, Plan
from lightning_marglik.estimators.blocks import Blocks, RoundedError, factored_sites
from lightning_marglik.estimators.checks import require_factors, require_right_gradients
from lightning_marglik.priors import Precision


@dataclass(kw_only=True)
class KFAC(LogDetEstimator):
    """One block per layer, ``G ≈ mean(a aᵀ) ⊗ Σ δ δᵀ``, from its inputs and output gradients.

    Linear layers however they are spelled, convolutions and embeddings are factored, each with its
    bias, and each position or call counts as a row of its own. Views that are pooled count as one,
    with their mean input and their summed gradient (Immer et al., 2022). Any other tensor gets its
    exact block if it is small, and its exact diagonal if not; ``Evidence.fallbacks`` names those.
    The cost is about one training epoch over the sample for each column of the curvature, and twice
    that if rounding could move the result by 1%: the factors are then summed again in float64.

    Attributes:
        max_factor: A factor with a longer side keeps only its diagonal.

    Example:
        >>> import math, torch
        >>> from lightning_marglik import log_evidence
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> batch = torch.tensor([[3.0, 0.0], [3.0, 1.0]]), torch.zeros(2)  # I + G = [19 3; 3 2]
        >>> found = log_evidence(model, [batch], likelihood="gaussian", estimator=KFAC())
        >>> round(math.exp(found.log_det))  # exact for one linear layer with Gaussian noise
        29
    """

    max_factor: int = 5000

    errs_high = True

    def prepare(self, curvature: Curvature, growth: float = 1.0) -> Plan:
        require_factors(curvature)
        require_right_gradients(curvature)
        self.blocks(curvature)  # It refuses factors that are too large.
        return Plan(self)

    def estimate(self, curvature: Curvature, precision: Precision) -> LogDet:
        blocks = self.blocks(curvature).in_smaller_spaces(curvature)
        try:
            result = blocks.estimate(curvature, precision)
        except RoundedError:
            result = blocks.in_float64().estimate(curvature, precision)
        return replace(result, fallbacks=blocks.fallbacks())

    def blocks(self, curvature: Curvature) -> "Blocks":
        """Choose each weight's kind of block, from each rank's first batch."""
        found: dict[str, Layer | None] = {}
        find_views, has_views = ViewFinder(), False
        for batch in curvature.first_batch("ggn"):
            in_batch = find_layers(batch.sites)
            uses = {name: factored_sites(batch, name) for name in in_batch}
            has_views |= bool(find_views(batch.term.output, uses, is_first=True))
            for name in batch.sites:
                layer = in_batch.get(name)
                found[name] = layer if found.get(name, layer) == layer else None
        votes, with_views = zip(*curvature.ranks.gather((found, has_views)), strict=True)
        choices = {
            name: {vote[name] for vote in votes if name in vote} for name in curvature.weights
        }
        layers = {
            name: layer
            for name, kinds in choices.items()
            if len(kinds) == 1
            for layer in kinds
            if layer
        }
        factored = {*layers, *(layer.bias for layer in layers.values())}
        dtype = next(iter(curvature.weights.values())).dtype
        blocks = Blocks(
            curvature=self.curvature,
            layers=layers,
            others={name: w.shape for name, w in curvature.weights.items() if name not in factored},
            max_factor=self.max_factor,
            inputs_move=lambda: bool(curvature.survey().inner),
            find_views=find_views if any(with_views) else None,
            dtype=dtype,
            ranks=curvature.ranks,
        )
        size = sum(groups * side**2 for groups, side in blocks.dense_factors())
        self.require_memory(2 * size * dtype.itemsize, "a smaller `max_factor`, or `Diagonal()`")
        return blocks
