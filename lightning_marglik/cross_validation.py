"""Cross-validation without retraining: leave out a fold by a Newton step from the trained weights.

Without fold ``k``, the weights would move by ``-(G - Gₖ + Λ)⁻¹ ∇ log p(Dₖ | θ)``. The linearised
network turns that into new outputs for the fold. It is exact for linear regression.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lightning_marglik.curvature import Curvature
from lightning_marglik.curvature.products import Products
from lightning_marglik.errors import NonFiniteError
from lightning_marglik.hyperparameters import current
from lightning_marglik.objective import Term
from lightning_marglik.priors import Precision

FOLDS = 10
_SPARE_FOLDS = 2  # Of a second split. They show how much the score depends on the split.
_WINDOW, _LEAST_GAIN, _MOST_STEPS = 5, 0.1, 100


def cross_validated(
    curvature: Curvature, precision: Precision, memory: float
) -> tuple[float, float]:
    """The log likelihood of the data, each example left out with its fold, and its standard error.

    It runs in one process, and holds about ``memory`` bytes.
    """
    terms = [(batch.term.detached(), batch.scale) for batch in curvature.batches("jacobian")]
    first, second = splits([term for term, _ in terms], curvature.sample.seed)
    root = Products(curvature, precision, "ggn", memory / 2)
    jacobian = Products(curvature, precision, "jacobian", 0)
    slopes = torch.cat([scale * _slope(term).flatten() for term, scale in terms])
    at_once = max(1, int(memory / bytes_per_fold(curvature)))

    def changes(split: Tensor, folds: int) -> Tensor:
        """How each output changes when its fold is left out, for the first ``folds``."""
        total = torch.zeros_like(slopes)
        for some in torch.arange(folds, device=split.device).split(at_once):
            left_out = split == some[:, None]
            multiply = partial(_without, root, left_out)
            steps = _solve(multiply, jacobian.pull(-slopes * left_out))
            total += (jacobian.push(steps) * left_out).sum(0)
        return total

    own = changes(first, FOLDS)
    other = changes(second, _SPARE_FOLDS).where(second < _SPARE_FOLDS, own)
    value = variance = slopes.new_zeros((), dtype=precision.values.dtype)
    for (term, scale), moved, again in zip(
        terms, _moved(terms, own), _moved(terms, other), strict=True
    ):
        value = value + scale * moved.log_likelihood()
        fit, refit = (term.likelihood.log_prob(t.output, term.target) for t in (moved, again))
        gaps = scale * current(term.weight, fit) * (fit - refit)
        variance = variance + gaps.square().sum() / 2 * FOLDS / _SPARE_FOLDS
    if not math.isfinite(value + variance):
        raise NonFiniteError("The cross-validated log likelihood is not finite.")
    return value.item(), variance.sqrt().item()


def bytes_per_fold(curvature: Curvature) -> int:
    """The memory that one fold needs, beside the batches' graphs."""
    side = max(curvature.n_weights, sum(map(sum, curvature.rows("jacobian"))))
    return 16 * side * next(iter(curvature.weights.values())).element_size()


def splits(terms: list[Term], seed: int) -> Iterator[Tensor]:
    """Two random splits of the examples, each as the fold of every output element."""
    generator = torch.Generator().manual_seed(seed)
    widths = torch.cat([torch.full((len(t.output),), t.output[0].numel()) for t in terms])
    for _ in range(2):
        folds = torch.randperm(len(widths), generator=generator) % FOLDS
        yield folds.repeat_interleave(widths).to(terms[0].output.device)


def _slope(term: Term) -> Tensor:
    with torch.enable_grad():
        output = term.output.detach().requires_grad_()
        return torch.autograd.grad(replace(term, output=output).log_likelihood(), output)[0]


def _moved(terms: list[tuple[Term, float]], changes: Tensor) -> Iterator[Term]:
    parts = changes.split([term.output.numel() for term, _ in terms])
    for (term, _), part in zip(terms, parts, strict=True):
        yield replace(term, output=term.output + part.view(term.output.shape))


def _without(root: Products, left_out: Tensor, block: Tensor) -> Tensor:
    return block + root.pull(root.push(block) * ~left_out)


def _solve(multiply: Callable[[Tensor], Tensor], targets: Tensor) -> Tensor:
    """Conjugate gradients for each row, until five steps add less than a tenth to the gain.

    That leaves out the flattest directions, which training has hardly moved in either.
    """
    solution, residual, direction = torch.zeros_like(targets), targets, targets
    squares = _dot(targets, targets)
    gains: list[float] = []
    while len(gains) < _MOST_STEPS:
        image = multiply(direction)
        length = (squares / _dot(direction, image)).nan_to_num(0, 0)
        solution, residual = solution + length * direction, residual - length * image
        gains.append((length * squares).sum().item())
        if not sum(gains[-_WINDOW:]) > _LEAST_GAIN * sum(gains):
            break
        previous, squares = squares, _dot(residual, residual)
        direction = residual + (squares / previous).nan_to_num(0, 0) * direction
    return solution


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1, keepdim=True)
