"""The network and its likelihood, linearised on one batch."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from lightning_marglik.curvature.autograd.second_pass import quick_tangents
from lightning_marglik.curvature.autograd.sites import Site, SiteFinder
from lightning_marglik.curvature.columns import Column, Visitors
from lightning_marglik.devices import normal_like
from lightning_marglik.errors import SetupError, blamed
from lightning_marglik.hyperparameters import current
from lightning_marglik.likelihoods.base import LinearMap
from lightning_marglik.term import Term

PER_OUTPUT = ("ggn", "jacobian")
"""The kinds of ``M`` with a row for each output. The second is ``J`` itself, with ``R = I``."""


class Root:
    """One term's share of the curvature on one batch, ``Mᵀ M``, through its root ``M = Rᵀ J``.

    ``M`` has ``width`` rows for each example: one per output for the GGN, and a single one for
    the sampled and the empirical Fisher. If it is made and used with gradients enabled, its
    results can be differentiated in the hyperparameters.

    Attributes:
        weights: The tensors that ``J`` differentiates in, by name.
        shape: ``(examples, width)``.
        root: ``R``, from that shape to the output's.
    """

    def __init__(
        self,
        term: Term,
        scale: float,
        weights: Mapping[str, Tensor],
        kind: str,
        signs: Tensor | None,
    ) -> None:
        self.term = term
        self.scale = scale
        self.weights = weights
        self.shape = (len(term.output), term.output[0].numel() if kind in PER_OUTPUT else 1)
        self.root = output_root(term, scale, kind, signs)
        self._recorded_pull: tuple[Tensor, Sequence[Tensor]] | None = None

    def directions(self) -> Iterator[Tensor]:
        """The columns of ``R``, one for every example at a time, in the shape of the output."""
        for index in range(self.shape[1]):
            coefficients = self.term.output.new_zeros(self.shape)
            coefficients[:, index] = 1
            yield self.root(coefficients)

    def pull(self, coefficients: Tensor) -> Sequence[Tensor]:
        """``Mᵀ`` times a tensor of this ``shape``, as one tensor per weight."""
        gradients = torch.autograd.grad(
            self.term.output,
            list(self.weights.values()),
            self.root(coefficients),
            retain_graph=True,
            create_graph=torch.is_grad_enabled(),
            materialize_grads=True,
        )
        return [gradient.to_dense() for gradient in gradients]

    def push(self, direction: Sequence[Tensor]) -> Tensor:
        """``M`` times one tensor per weight. Never differentiable."""
        self._recorded_pull = self._recorded_pull or self._record_pull()
        coefficients, pulled = self._recorded_pull
        used = [i for i, gradient in enumerate(pulled) if gradient.requires_grad]
        return torch.autograd.grad(
            [pulled[i] for i in used],
            coefficients,
            [direction[i] for i in used],
            retain_graph=True,
            materialize_grads=True,
        )[0]

    def check_push(self) -> None:
        """Refuse a network whose second derivative silently leaves something out."""
        coefficients = normal_like(self.shape, self.term.output, seed=0)
        pulled = self.pull(coefficients)
        expected = torch.stack([part.square().sum() for part in pulled]).sum()
        advice = "Use `KFAC()`, `Diagonal()` or `Exact()`, which need one derivative only."
        lack = "The network has no second derivative"
        with blamed(RuntimeError, lambda error: SetupError(f"{lack}: {error}\n{advice}")):
            actual = (self.push(pulled) * coefficients).sum()
        if (actual - expected).abs() > 1e-2 * expected:
            raise SetupError(
                "The network's second derivative is incomplete, as with a `once_differentiable` "
                f"function. {advice}"
            )

    def _record_pull(self) -> tuple[Tensor, Sequence[Tensor]]:
        # `pull` is linear, so its own backward pass is `push`. Forward mode would be shorter, but
        # many operations lack it, and it is wrong for an Embedding with `padding_idx`.
        with torch.enable_grad(), quick_tangents(self.term.output):
            coefficients = self.term.output.new_zeros(self.shape, requires_grad=True)
            return coefficients, self.pull(coefficients)


class Linearization(Root):
    """A :class:`Root` that can also be read one example and one weight at a time.

    Attributes:
        sites: Where each weight that this batch uses meets the examples. ``None`` for a weight
            that enters through an operation with no rule.
    """

    def __init__(
        self,
        term: Term,
        scale: float,
        weights: Mapping[str, Tensor],
        kind: str,
        signs: Tensor | None,
        find_sites: SiteFinder,
    ) -> None:
        super().__init__(term, scale, weights, kind, signs)
        self.sites: dict[str, list[Site] | None] = find_sites(term.output, weights)

    def columns(
        self, names: Collection[str] | None = None, visitors: Visitors | None = None
    ) -> Iterator[Column]:
        """The rows of ``M``, one for every example at a time. Each costs a backward pass.

        Args:
            names: The weights that the columns will be asked about. By default all.
            visitors: Each is called with its site's :meth:`Column.delta`, which is not kept.
        """
        sites = self.sites if names is None else {name: self.sites[name] for name in names}
        for direction in self.directions():
            yield Column(self.term.output, direction, self.weights, sites, visitors)


def output_root(term: Term, scale: float, kind: str, signs: Tensor | None) -> LinearMap:
    """``R``, whose square is this ``kind`` of curvature in the term's outputs."""
    output = term.output
    target = term.target
    likelihood = term.likelihood
    if kind == "jacobian":
        return lambda coefficients: coefficients.reshape(output.shape)
    root_scale = (scale * current(term.weight, output)).sqrt()
    if kind == "ggn":
        root = likelihood.hessian_root(output, target)
        return lambda c: term.weighted(root(root_scale * c.reshape(output.shape)), 0.5)
    if signs is not None:
        direction = likelihood.hessian_root(output, target)(signs)
    else:
        with torch.enable_grad():
            total = likelihood.log_prob(output, target).sum()
        (direction,) = torch.autograd.grad(total, output, None, True, torch.is_grad_enabled())
    scaled = root_scale * term.weighted(direction, 0.5)
    return lambda coefficients: scaled * coefficients.reshape(-1, *[1] * (output.ndim - 1))
