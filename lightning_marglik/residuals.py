"""What a network's residuals say about its training: how far it has come, and what holds it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_marglik.curvature import Curvature
from lightning_marglik.curvature.survey import is_live
from lightning_marglik.errors import NonFiniteError
from lightning_marglik.estimators.base import Statistics, add_to
from lightning_marglik.hyperparameters import current
from lightning_marglik.priors import Prior
from lightning_marglik.term import Term

_MASKED = -80  # A logit below this has been set there to rule its class out, often to -100.
_SCALED = ("pull", "pull_from_mean", "misfit", "constant_misfit")


@dataclass(frozen=True)
class Residuals:
    """Measured in eval mode against hard labels, and scaled to the whole data set.

    Attributes:
        pull: ``θᵀ∇ log p(D)``, by which the data would still enlarge the weights. At an optimum
            under a precision ``λ`` it is ``λ‖θ‖²``, and whatever else regularises adds to it.
        pull_from_mean: The same for the weights' offsets from the prior's mean.
        explained: The share of a constant prediction's misfit that the network has removed.
        hardness: ``2 Σr² / Σ|r|`` for ``r`` = label - probability, up to 1. It is 1 if the network
            errs as often as it expects to, and near 0 if no example is close to being wrong.
            ``None`` if the targets are not labels.
        depth: The power by which the outputs scale with the weight matrices. It is the number of
            layers in a plain ReLU network, and less with normalisation or skip connections.
        accuracy: The share of the labels that the network predicts, if the targets are labels.
        signal: The targets' variance over their mean square, if they have a large mean.
    """

    pull: float
    pull_from_mean: float
    explained: float
    hardness: float | None
    depth: float
    accuracy: float | None = None
    signal: float | None = None


def watch_residuals(
    curvature: Curvature, prior: Prior, scale_free: Collection[str]
) -> Callable[[], Residuals]:
    """Take one gradient over the sample, alongside the next pass. The result sums it up.

    Call both inside ``guarded``, on every rank.
    """
    # With a mean, the offsets from it have a scale.
    weights = {n: w for n, w in curvature.weights.items() if prior.mean or n not in scale_free}
    means = _RunningMeans()
    by_term: dict[int, Statistics] = defaultdict(dict)

    def of_batch(terms: list[Term]) -> None:
        for i, term in enumerate(terms):
            if is_live(term):
                for name, value in _sums(term, partial(means.add, i), weights, prior).items():
                    add_to(by_term[i], name, value)

    depth = _depth(curvature, {name: w for name, w in weights.items() if w.ndim > 1})
    return partial(_summed_up, curvature, curvature.passes.alongside(of_batch), by_term, depth)


def _summed_up(
    curvature: Curvature, seen: list[None], by_term: Mapping[int, Statistics], depth: float
) -> Residuals:
    curvature.passes.completed(seen)
    scales = curvature.survey().scales
    sums = curvature.total(
        {name: scales[i] * value if name in _SCALED else value for name, value in of_term.items()}
        for i, of_term in by_term.items()
    )
    totals = torch.stack([sums[name] for name in (*_SCALED, "squares", "sizes")])
    if not totals.isfinite().all():
        raise NonFiniteError("The gradient on the sampled batches is not finite.")
    pull, pull_from_mean, misfit, constant, squares, sizes = totals.tolist()
    has_labels = "labels" in sums
    return Residuals(
        pull=pull,
        pull_from_mean=pull_from_mean,
        explained=(constant - misfit) / abs(constant) if constant else 0.0,
        hardness=min(1.0, 2 * squares / max(sizes, 1e-30)) if has_labels else None,
        depth=depth,
        accuracy=(sums["right"] / sums["labels"].clamp(min=1)).item() if has_labels else None,
        signal=(sums["spread"] / sums["raw"]).item() if "raw" in sums else None,
    )


def _depth(curvature: Curvature, matrices: Mapping[str, Tensor]) -> float:
    """``zᵀ J θ / zᵀ z`` over the matrices, for the outputs ``z`` on each rank's first batch."""
    outputs = [
        (t.output, is_free(t.output, t.likelihood.label_errors(t.output, t.target)))
        for t in curvature.passes.first()
        if is_live(t)
    ]
    sums = curvature.total(
        {
            "growth": _inner(_gradients(z, z.where(free, 0), matrices), matrices, z),
            "size": z.where(free, 0).square().sum(),
        }
        for z, free in outputs
    )
    return (sums["growth"] / sums["size"]).nan_to_num(0, 0, 0).item() if sums else 0.0


class _RunningMeans:
    """Each term's mean output so far, which a batch of one example could not give alone."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, torch.Size], Tensor] = {}

    def add(self, index: int, output: Tensor, free: Tensor) -> Tensor:
        key = index, output.shape[1:]
        sums = torch.stack([output.where(free, 0).sum(0), free.sum(0)])
        total, count = self._sums[key] = sums + self._sums.get(key, 0)
        return (total / count).where(free, output)


def is_free(output: Tensor, label_errors: Tensor | None) -> Tensor:
    """Which outputs are the network's, and not a mask's."""
    return output > (-torch.inf if label_errors is None else _MASKED)


def _sums(
    term: Term,
    mean_so_far: Callable[[Tensor, Tensor], Tensor],
    weights: Mapping[str, Tensor],
    prior: Prior,
) -> dict[str, Tensor]:
    likelihood = term.likelihood
    target = term.target.detach()
    factor = current(term.weight, term.output).detach()
    with torch.enable_grad():
        misfit = factor * term.weighted(likelihood.misfit(term.output, target)).sum()
    (slopes,) = torch.autograd.grad(misfit, term.output, materialize_grads=True)
    is_far = likelihood.is_far_from_zero(target)
    if is_far:  # A passing error in that mean would swamp the rest.
        slopes = slopes - slopes.mean(0)
    gradients = _gradients(term.output, slopes, weights)
    pull = -_inner(gradients, weights, slopes)
    errors = likelihood.label_errors(term.output, target)
    constant = mean_so_far(term.output.detach(), is_free(term.output, errors))
    sizes = torch.zeros_like(pull) if errors is None else errors.abs()
    weighted = sizes if errors is None else term.weighted(sizes)
    sums = {
        "pull": pull,
        "pull_from_mean": pull + _inner(gradients, prior.mean, slopes) if prior.mean else pull,
        "misfit": misfit.detach(),
        "constant_misfit": factor * term.weighted(likelihood.misfit(constant, target)).sum(),
        "squares": (weighted * sizes).sum(),
        "sizes": weighted.sum(),
    }
    if is_far:
        numbers = target.to(pull)
        sums |= {
            "spread": (numbers - numbers.mean(0)).square().sum(),
            "raw": numbers.square().sum(),
        }
    if errors is None:
        return sums
    labels = likelihood.count(term.output, target)
    return sums | {"labels": labels, "right": labels * likelihood.accuracy(term.output, target)}


def _gradients(
    output: Tensor, direction: Tensor, weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    if not weights:
        return {}
    slopes = torch.autograd.grad(
        output, [*weights.values()], direction, retain_graph=True, materialize_grads=True
    )
    return {name: slope.to_dense() for name, slope in zip(weights, slopes, strict=True)}


def _inner(gradients: Mapping[str, Tensor], points: Mapping[str, Tensor], like: Tensor) -> Tensor:
    products = [(g * points[name]).sum() for name, g in gradients.items()]
    return torch.stack([like.new_zeros(()), *products]).sum()
