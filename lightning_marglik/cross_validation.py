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
from lightning_marglik.curvature.survey import examples_of, is_live
from lightning_marglik.devices import generator
from lightning_marglik.errors import NonFiniteError, SetupError
from lightning_marglik.priors import Precision
from lightning_marglik.ranks import Ranks
from lightning_marglik.term import Term

FOLDS = 10
_SPARE_FOLDS = 2  # Of a second split. They show how much the score depends on the split.
_WINDOW = 5
_LEAST_GAIN = 0.1
_MOST_STEPS = 100


def cross_validated(
    curvature: Curvature, precision: Precision, memory: int, sharers: Ranks
) -> tuple[float, float]:
    """The log likelihood of the data, each example left out with its fold, and its standard error.

    ``curvature`` has all the data, and ``sharers`` divide the folds. It holds ``memory`` bytes.
    """
    outputs = _Outputs(curvature)
    root = Products(curvature, precision, "ggn", memory / 2)
    jacobian = Products(curvature, precision, "jacobian", 0)
    zero = root.like.new_zeros(len(outputs.units))
    fit, slopes = outputs.fit(zero)

    def changes(split: Tensor, folds: int) -> Tensor:
        """How each output changes when its fold is left out, for the first ``folds``."""
        total = zero
        at_once = max(1, memory // bytes_per_fold(curvature))
        own = torch.arange(folds, device=split.device)[sharers.index :: sharers.size]
        for some in own.split(at_once) if len(own) else ():
            left_out = split == some[:, None]
            steps = _solve(partial(_without, root, left_out), jacobian.pull(-slopes * left_out))
            total = total + (jacobian.push(steps) * left_out).sum(0)
        return sharers.sum(total)

    first, second = splits(outputs.units, curvature.sample.seed)
    change = changes(first, FOLDS)
    other = changes(second, _SPARE_FOLDS).where(second < _SPARE_FOLDS, change)
    value = curvature.survey().log_likelihood - fit + outputs.fit(change)[0]
    # What each unit's log likelihood gains from one split to the other, by the midpoint rule.
    gains = zero.index_add(
        0, outputs.units, outputs.fit((change + other) / 2)[1] * (other - change)
    )
    stderr = gains.norm().item() * math.sqrt(FOLDS / _SPARE_FOLDS / 2)
    if not math.isfinite(value + stderr):
        raise NonFiniteError("The cross-validated log likelihood is not finite.")
    return value, stderr


def bytes_per_fold(curvature: Curvature) -> int:
    """The memory that one fold needs, beside the batches' graphs."""
    side = max(curvature.n_weights, sum(map(sum, curvature.rows("jacobian"))))
    return 16 * side * next(iter(curvature.weights.values())).element_size()


def splits(units: Tensor, seed: int) -> Iterator[Tensor]:
    """Two random splits into folds, in which elements with the same unit stay together."""
    stream = generator(units.device, seed)
    for _ in range(2):
        order = torch.randperm(int(units.max()) + 1, generator=stream, device=units.device)
        yield (order % FOLDS)[units]


class _Outputs:
    """The outputs that the weights move, as one vector in the order of ``Products``' rows.

    Attributes:
        units: For each element, the number of its example. If the rows of some output are not
            examples, as with flattened tokens, then the number of its batch.
    """

    def __init__(self, curvature: Curvature) -> None:
        survey = curvature.survey()
        batches = curvature.sample.batches
        if survey.n_data > 1.1 * survey.n_examples:
            raise SetupError(
                f"Cross-validation needs all {survey.n_data} examples, and the batches hold "
                f"{survey.n_examples}."
            )
        self._terms: list[tuple[Term, float]] = []
        by_example = []
        by_batch = []
        start = 0
        rows_are_examples = True
        for index, terms in enumerate(curvature.passes):
            for term, scale in zip(terms, survey.scales, strict=True):
                if is_live(term):
                    self._terms.append((term.detached(), scale))
                    rows = len(term.output)
                    width = term.output[0].numel()
                    by_example.append(torch.arange(start, start + rows).repeat_interleave(width))
                    by_batch.append(torch.full((rows * width,), index))
                    rows_are_examples &= examples_of(term, batches[index].counted) == rows
            start += max(len(term.output) for term in terms)
        if not rows_are_examples and len(batches) < FOLDS:
            raise SetupError(
                f"The outputs' rows are not examples, so cross-validation leaves out whole batches "
                f"and needs {FOLDS}, not {len(batches)}. Use smaller batches, or do not flatten "
                "the output in `marglik_step`."
            )
        units = torch.cat(by_example if rows_are_examples else by_batch)
        self.units = units.unique(return_inverse=True)[1].to(curvature.ranks.device)

    def fit(self, changes: Tensor) -> tuple[float, Tensor]:
        """The log likelihood if the outputs change by this much, and its gradient in them."""
        with torch.enable_grad():
            changes = changes.detach().requires_grad_()
            parts = changes.split([term.output.numel() for term, _ in self._terms])
            fits = torch.stack(
                [
                    scale
                    * replace(term, output=term.output + part.view_as(term.output)).log_likelihood()
                    for (term, scale), part in zip(self._terms, parts, strict=True)
                ]
            )
            (slopes,) = torch.autograd.grad(fits.sum(), changes)
        return sum(fits.tolist()), slopes


def _without(root: Products, left_out: Tensor, block: Tensor) -> Tensor:
    return block + root.pull(root.push(block) * ~left_out)


def _solve(multiply: Callable[[Tensor], Tensor], targets: Tensor) -> Tensor:
    """Conjugate gradients for each row, until five steps add less than a tenth to the gain.

    That leaves out the flattest directions, which training has hardly moved in either.
    """
    solution = torch.zeros_like(targets)
    residual = targets
    direction = targets
    squares = _dot(targets, targets)
    gains: list[float] = []
    while len(gains) < _MOST_STEPS:
        image = multiply(direction)
        length = (squares / _dot(direction, image)).nan_to_num(0, 0)
        solution = solution + length * direction
        residual = residual - length * image
        gains.append((length * squares).sum().item())
        if not sum(gains[-_WINDOW:]) > _LEAST_GAIN * sum(gains):
            break
        previous = squares
        squares = _dot(residual, residual)
        direction = residual + (squares / previous).nan_to_num(0, 0) * direction
    return solution


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1, keepdim=True)
