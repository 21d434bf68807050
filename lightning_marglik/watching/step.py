"""One training step under watch, and what is learnt from it."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_marglik.curvature.guard import guarded
from lightning_marglik.errors import OutOfRoomError, UnreadableError
from lightning_marglik.likelihoods import Likelihood
from lightning_marglik.objective import Objective
from lightning_marglik.ranks import Ranks
from lightning_marglik.reading.reader import Reader, not_as_declared
from lightning_marglik.reading.tape import OWN_STEP, Tape
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.term import Term
from lightning_marglik.watching.branches import as_in_training, modes_for
from lightning_marglik.watching.declared import declared_factor
from lightning_marglik.watching.recorder import Recorder
from lightning_marglik.watching.reservoir import Draw
from lightning_marglik.watching.size import Counting
from lightning_marglik.watching.witness import Witness


class Step:
    """Tapes the step that is about to run.

    Args:
        objective: With the model.
        batch: The step's.
        draw: Where that comes from.
        counting: How its examples are counted.
        is_examined: Whether to keep what :meth:`examine` needs.
        is_new: Whether the fit is. The likelihoods that the step calls then start from its targets.

    Attributes:
        called: The likelihoods that an examined step has called.
    """

    def __init__(
        self,
        objective: Objective,
        batch: Any,
        draw: Draw,
        counting: Counting,
        *,
        is_examined: bool,
        is_new: bool = False,
    ) -> None:
        self.objective, self.draw, self.counting = objective, draw, counting
        self.called: set[nn.Module] = set()
        self._batch = Snapshot.of(batch) if is_examined and not objective.reader else None
        self._is_new = is_new
        self._hooks = ExitStack()
        witness = Witness(objective) if is_examined else None
        self.recorder = Recorder(objective, batch, counting.origins(batch, draw.loader), witness)
        for module in {*objective.model.modules(), objective.likelihood} if is_examined else ():
            if isinstance(module, Likelihood):
                self._hooks.enter_context(module.register_forward_pre_hook(self._note))

    @property
    def batch(self) -> Snapshot:
        """As it was before an examined step, unless the objective is read."""
        assert self._batch
        return self.counted(self._batch)

    def tape(self) -> Tape | None:
        """``None`` until the step has a loss. From then on, the tuner's own passes may run."""
        if not (tape := self.recorder.tape()):
            return None
        self._hooks.close()
        if self._batch:
            self.counting.note_first(tape, self.draw.loader, self.recorder.is_time_major)
        return self.counted(tape)

    def counted(self, batch: Any) -> Any:
        """A snapshot of this step, with its examples counted."""
        return self.counting.counted(batch, self.draw.loader, self.draw.place)

    def close(self) -> None:
        """Stop waiting."""
        self._hooks.close()
        self.recorder.close()

    def begin(
        self, tape: Tape, names: Collection[str], ranks: Ranks, checks: bool, pieces: int
    ) -> float | None:
        """Examine a fit's first step, and let the objective follow it unless that is declared."""
        objective = self.objective
        if not hasattr(objective.model, "marglik_step"):
            objective.reader = objective.reader or first_reader(objective, checks=checks)
            self.examine(tape, names, ranks, checks=checks, pieces=pieces)
            start_reading(objective, tape.pieces(pieces)[:1], names, ranks, self._is_new)
        if objective.reader:
            return None
        return self.examine(tape, names, ranks, checks=checks, pieces=pieces)

    def require_size(self, tape: Tape, terms: Sequence[Term]) -> None:
        """Refuse unless each of the step's terms knows how many examples it is drawn from."""
        is_read, counting = bool(self.objective.reader), self.counting
        sizeless = [term for term in terms if term.n_data is None]
        if tape.drawn and any(tape.draws([term.output], term.target) for term in sizeless):
            counting.require_rows(tape.drawn, is_read)
        if sizeless and not counting.n_data:
            counting.require_certain(self.draw.loader, tape, self.draw.place, is_read)

    def examine(
        self, tape: Tape, names: Collection[str], ranks: Ranks, *, checks: bool, pieces: int = 1
    ) -> float | None:
        """Set the objective's modes, and refuse it if it is not what this step computed.

        Returns:
            The step's loss over a declared one, if that can be told.
        """
        objective, witness = self.objective, self.recorder.witness
        assert witness
        objective.modes = as_in_training(
            objective.model, objective.modes, is_mixed=witness.is_mixed
        )
        shown = tape if objective.reader else self.batch
        objective.modes = modes_for(objective, shown.pieces(pieces)[0], names, ranks)
        factor = None
        with suppress(OutOfRoomError), ranks.together():  # These need the whole batch.
            if checks and objective.reader:
                witness.verify(objective, tape, names, ranks)
            elif checks:
                factor = declared_factor(objective, self.batch, tape, self.called, names)
        known = [each for each in ranks.gather(factor) if each is not None]
        return sum(known) / len(known) if known else None

    def require_one_loss(self) -> None:
        """Call it once the first step is over."""
        if (
            self.recorder.has_rivals
            and self.objective.reader
            and not self.objective.reader.declared
        ):
            raise UnreadableError(
                "`training_step` backpropagates several losses for several optimizers, and the "
                "evidence is of one. To take the first, name it with `likelihood=`. Adversarial "
                f"losses have no evidence. Otherwise: {OWN_STEP}"
            )

    def _note(self, likelihood: Any, args: tuple[Tensor, ...]) -> None:
        # With no collective, as another rank may make no such call.
        if self._is_new and args[1:] and likelihood not in self.called:
            likelihood.start_from(args[1].detach().flatten().cpu())
        self.called.add(likelihood)


def start_from(objective: Objective, target: Tensor, ranks: Ranks) -> None:
    """Give the likelihood a start from every rank's targets, and all ranks the same values."""
    if objective.likelihood and objective.hyperparameters:
        objective.likelihood.start_from(torch.cat(ranks.gather(target.detach().flatten().cpu())))
    objective.assign(ranks.agree({n: h.value.cpu() for n, h in objective.hyperparameters.items()}))


def first_reader(objective: Objective, *, checks: bool) -> Reader:
    """One that has read no tape yet."""
    held = [module for module in objective.model.modules() if isinstance(module, Likelihood)]
    made = list(dict.fromkeys([*held, *filter(None, [objective.likelihood])]))
    return Reader(made, objective.likelihood, objective.is_given, objective.is_only_named, checks)


def read(
    objective: Objective, tapes: Iterable[Any], names: Collection[str], ranks: Ranks
) -> Reader:
    """The objective's reader, for the terms of these tapes."""
    assert objective.reader
    with guarded(objective, names, ranks):
        return objective.reader.over(objective.model, objective.modes, tapes, ranks)


def start_reading(
    objective: Objective, tapes: Iterable[Any], names: Collection[str], ranks: Ranks, is_new: bool
) -> None:
    """Follow the terms of these tapes. If none can be read, take a declared likelihood's word."""
    declared = objective.likelihood
    try:
        reader = read(objective, tapes, names, ranks)
        reader.require_terms(UnreadableError)
        if declared and objective.is_given and is_new:
            leading = reader.likelihood(reader.places[0].kind)
            if type(leading) is not type(declared):
                raise not_as_declared(type(leading).__name__, declared)
    except UnreadableError:
        if not declared:
            raise
        objective.reader = None
    else:
        objective.follow(reader)
