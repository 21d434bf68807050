"""The training data as a table: each example once, in the data set's order."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_marglik.cross_validation.refit import MOST_ROWS
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.curvature.survey import is_live
from lightning_marglik.errors import SetupError
from lightning_marglik.finished import Finished
from lightning_marglik.loaders import drawn_from, over
from lightning_marglik.posterior.targets import described
from lightning_marglik.ranks import Ranks
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.spool import Spool
from lightning_marglik.watching.size import loaders_in

_AS_FORWARD = (
    "To assess what `forward` returns for the batches as they are, call "
    "`assess(model, loader, likelihood=...)`."
)


@dataclass(frozen=True)
class Table:
    """The examples that are assessed.

    Attributes:
        batches: Or their tapes.
        indices: Each row's place in the data set.
        size: The data set's.
        is_sampled: Whether training had more examples.
        is_augmented: Whether an example differs each time that it is read.
    """

    batches: Sequence[Snapshot]
    indices: Tensor
    size: int
    is_sampled: bool
    is_augmented: bool = False

    @classmethod
    def among(cls, batches: Sequence[Snapshot]) -> "Table":
        """Of batches or tapes in any order, or of some from all over them if they are too many."""
        sizes = [batch.examples or 0 for batch in batches]
        every = next((n for n in range(1, len(sizes)) if sum(sizes[::n]) <= MOST_ROWS), len(sizes))
        if not 0 < (rows := sum(sizes[::every])) <= MOST_ROWS:
            raise SetupError(f"An assessment needs batches of at most {MOST_ROWS} examples.")
        return cls(batches[::every], torch.arange(rows), rows, every > 1)

    def require_rows(self, rows: int) -> None:
        """Refuse outputs that are not one row for each example."""
        if rows != len(self.indices):
            raise SetupError(_not_a_table(f"it has no row for each of the {len(self.indices)}"))

    def placed(self, rows: Tensor) -> Tensor:
        """A row for each example of the data set, with NaN for those that are not here."""
        return rows.new_full((self.size, *rows.shape[1:]), torch.nan).index_put_(
            (self.indices,), rows
        )


def read_table(run: Finished, loader: Any, tick: Callable[[], object]) -> Table:
    """A random sample if there are too many, or the first ones of data with no indices."""
    if len(loaders_in(loader)) > 1:
        raise SetupError("An assessment is of one loader. Pass the one that has the labels.")
    if (known := drawn_from(loader)) is None:
        given, rows, is_sampled = _first_ones(run, loader, tick)
        return Table(run.as_trained(given, loader), torch.arange(rows), rows, is_sampled)
    stream = torch.Generator().manual_seed(run.seed)
    indices = known[torch.randperm(len(known), generator=stream)[:MOST_ROWS].sort().values]
    given = _first_ones(run, ordered := over(loader, indices), tick)[0]
    again = next(run.batches(ordered, tick))
    is_same = all(map(_is_same, given[0].tree.tensors, again.tree.tensors))
    batches = run.as_trained(given, ordered)
    return Table(batches, indices, len(loader.dataset), len(known) > MOST_ROWS, not is_same)


def _first_ones(
    run: Finished, loader: Iterable[Any], tick: Callable[[], object]
) -> tuple[Sequence[Snapshot], int, bool]:
    """The batches that fit, their examples, and whether more followed."""
    given, rows = Spool[Snapshot](), 0
    for batch in run.batches(loader, tick):
        if not given:
            _require_a_table(run, batch, loader)
        if rows + (batch.examples or 0) > MOST_ROWS:
            if given:
                return given, rows, True
            batch = batch.pieces(-(-(batch.examples or 0) // MOST_ROWS))[0]
            return [batch], batch.examples or 0, True
        given.append(batch)
        rows += batch.examples or 0
    if not given:
        raise SetupError("The loader has no batches.")
    return given, rows, False


def _require_a_table(run: Finished, batch: Snapshot, loader: Any) -> None:
    """By one batch, so that a refusal is quick. Reversing it must just reverse its targets."""
    dim = int(batch.is_time_major)
    is_even = all(shape[dim : dim + 1] == (batch.examples,) for shape in batch.shapes)
    flipped = replace(batch, tree=batch.tree.map(lambda x: x.flip(dim) if x.ndim else x))
    pair = run.as_trained([batch, flipped if is_even else batch], loader, checks=False)
    with guarded(run.objective, run.moved, Ranks(run.objective.device)), torch.enable_grad():
        found = [[term for term in run.objective.terms(x) if is_live(term)] for x in pair]
    if [*map(len, found)] != [1, 1]:
        raise SetupError(f"An assessment needs one loss, and the same in each step. {_AS_FORWARD}")
    (term,), (other,) = found
    if (kind := described(term)) is None or kind["kind"] == "poisson":
        raise SetupError(
            f"There is no assessment for {type(term.likelihood).__name__}. There is for classes, "
            "binary labels and regression, and `log_evidence` scores any likelihood."
        )
    if len(term.output) != batch.examples or term.output[0].squeeze().ndim > 1:
        raise SetupError(_not_a_table(f"{batch.examples} give {tuple(term.output.shape)}"))
    if is_even and not _is_same(term.target.flip(0), other.target):
        raise SetupError(
            "`training_step` mixes or reorders its examples, so a row of its loss is not one "
            f"example's. {_AS_FORWARD}"
        )


def _is_same(first: Tensor, second: Tensor) -> bool:
    if first.layout != torch.strided or first.is_nested:
        return True
    return first.shape == second.shape and first.float().allclose(second.float(), 1e-3, 1e-4, True)


def _not_a_table(cause: str) -> str:
    return (
        f"An assessment needs one vector of outputs for each example, and in the loss {cause}. "
        "For tokens and pixels, `log_evidence` gives a cross-validated score."
    )
