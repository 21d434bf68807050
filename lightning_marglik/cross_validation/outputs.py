"""A network's outputs on its training data as one vector, and how well other vectors fit."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor
from torch.autograd.functional import vjp

from lightning_marglik.curvature import Curvature
from lightning_marglik.curvature.linearization import output_root
from lightning_marglik.curvature.survey import examples_of, is_live
from lightning_marglik.devices import generator, widest_float
from lightning_marglik.errors import SetupError
from lightning_marglik.likelihoods import Poisson
from lightning_marglik.residuals import is_free
from lightning_marglik.term import Term, joined

FOLDS = 6


class TrainingOutputs:
    """The outputs that the weights move, in the order of ``Products``' rows.

    Its methods take a row of such outputs for each fold, and a mask of those that count.
    Logits that the network has masked stay as they are.

    Attributes:
        own: The network's.
        constant: Outputs that know nothing of the inputs: their means, or logits of zero.
        is_table: Whether they are one vector for each example, of ``own.numel() / rows`` numbers.
        rows: How many rows the terms have.
        terms: Those, with alike batches joined.
        spread: The standard deviation of the targets that are no labels, if there are any.
    """

    def __init__(self, curvature: Curvature) -> None:
        batches, device = curvature.sample.batches, curvature.ranks.device
        found: list[tuple[int, Term]] = []
        by_example, by_batch = [], []
        start = 0
        rows_are_examples = True
        for index, terms in enumerate(curvature.passes):
            for place, term in enumerate(terms):
                if is_live(term):
                    found.append((place, _unbounded(term.detached())))
                    rows, width = len(term.output), term.output[0].numel()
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
        self._units = units.unique(return_inverse=True)[1].to(device)
        scales = curvature.survey().scales
        groups = [list(group) for _, group in groupby(found, _kind)]
        self._terms = [(joined([t for _, t in group]), scales[group[0][0]]) for group in groups]
        outputs = [term.output.to(widest_float(device)) for term, _ in self._terms]
        self.own = torch.cat([output.flatten() for output in outputs])
        are_labels = [term.likelihood.has_labels for term, _ in self._terms]
        self._free = torch.cat([each.flatten() for each in map(is_free, outputs, are_labels)])
        self.constant = torch.cat([*map(_constant, outputs, are_labels)])
        self.rows = sum(map(len, outputs))
        self.terms = [term for term, _ in self._terms]
        values = [t.target.flatten().float() for t in self.terms if not t.likelihood.has_labels]
        self.spread = torch.cat(values).nan_to_num().std().item() if values else None
        forms = {(place, term.output.shape[1:]) for place, term in found}
        is_vector = outputs[0][0].squeeze().ndim <= 1
        self.is_table = rows_are_examples and len(forms) == 1 and is_vector

    def table(self, outputs: Tensor) -> Tensor:
        """With a row for each example. A masked logit is as the network's, but finite."""
        return outputs.where(self._free, self.own.clamp(min=-1e4)).view(self.rows, -1)

    def left_out(self, seed: int) -> Tensor:
        """A random split, as a mask for each fold. If rows are not examples, it is by batches."""
        units = self._units
        count = int(units.max()) + 1
        order = torch.randperm(count, generator=generator(units.device, seed), device=units.device)
        return (order % FOLDS)[units] == torch.arange(min(count, FOLDS), device=units.device)[
            :, None
        ]

    def fit(self, outputs: Tensor, counted: Tensor) -> tuple[float, Tensor]:
        """The log likelihood, with the network's own outputs elsewhere, and its gradient."""
        with torch.enable_grad():
            leaf = outputs.detach().requires_grad_()
            terms = self._stacked(leaf.where(counted & self._free, self.own))
            value = torch.stack([scale * term.log_likelihood() for term, scale in terms]).sum()
            return value.item(), torch.autograd.grad(value, leaf)[0]

    def curvature(self, outputs: Tensor, counted: Tensor, directions: Tensor) -> Tensor:
        """Of minus each fold's log likelihood, along its direction."""
        total = outputs.new_zeros(len(outputs), 1)
        counted = counted & self._free
        terms = self._stacked(outputs.where(counted, self.own))
        for (term, scale), part in zip(terms, self._parts(directions * counted), strict=True):
            along = part.reshape(term.output.shape)
            rooted = vjp(output_root(term, scale, "ggn", None), along, along)[1]
            total += rooted.reshape(len(outputs), -1).square().sum(1, keepdim=True)
        return total

    def _parts(self, outputs: Tensor) -> tuple[Tensor, ...]:
        return outputs.split([term.output.numel() for term, _ in self._terms], 1)

    def _stacked(self, outputs: Tensor) -> Iterator[tuple[Term, float]]:
        """Each term once, with the folds' examples one after another."""
        for (term, scale), part in zip(self._terms, self._parts(outputs), strict=True):
            output = part.reshape(-1, *term.output.shape[1:])
            yield replace(joined([term] * len(outputs)), output=output), scale


def _kind(placed: tuple[int, Term]) -> Hashable:
    """What two batches must share to be joined. A loss that is read makes a likelihood for each."""
    place, term = placed
    settings = [x.tolist() if isinstance(x, Tensor) else x for x in vars(term.likelihood).values()]
    parts = term.output, term.target, term.example_weight
    return place, repr([settings, term.weight]), [x if x is None else x.shape[1:] for x in parts]  # type: ignore[return-value]


def _unbounded(term: Term) -> Term:
    """A rate is fitted by its logarithm, which cannot leave the likelihood's domain."""
    if not isinstance(term.likelihood, Poisson) or term.likelihood.log_input:
        return term
    return replace(term, output=term.output.clamp(min=1e-8).log(), likelihood=Poisson())


def _constant(output: Tensor, has_labels: bool) -> Tensor:
    """The logits' means could be far enough out to leave no curvature."""
    if has_labels:
        return output.new_zeros(output.numel())
    means = output.reshape(-1, output.shape[-1] if output.ndim > 1 else 1).mean(0)
    return means.repeat(output.numel() // len(means))
