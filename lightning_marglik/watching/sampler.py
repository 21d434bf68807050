"""Take a sample of the steps that training makes, and examine a few of them."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from lightning_marglik.errors import NonFiniteError
from lightning_marglik.ranks import Ranks
from lightning_marglik.reading.tape import Tape
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.watching.reservoir import Draw, Reservoir
from lightning_marglik.watching.step import Step


class Sampler:
    """Fills a reservoir: with tapes if the objective reads them, and else with batches.

    Steps 0, 1, 6, 31, 156 and so on are examined. Each is checked once more after the next step,
    which may have changed something that its tape does not hold.

    Args:
        first: The step that start-up has examined. It is the first to join the sample.
        reservoir: For the sample.
        ranks: They examine the same steps.
        checks: Whether to refuse an objective that is not what a step computed.
        step: The first one's number.

    Attributes:
        called: The likelihoods that an examined step has called.
        losses_in_a_step: How many a manual optimizer step adds up. Lightning would average them.
    """

    def __init__(
        self, first: Step, reservoir: Reservoir, ranks: Ranks, checks: bool, step: int
    ) -> None:
        self.reservoir = reservoir
        self.called = set(first.called)
        self.losses_in_a_step = 1
        self._objective, self.counting = first.objective, first.counting
        self._ranks = ranks
        self._checks = checks
        self._first: Step | None = first
        self._step: Step | None = first
        self._is_wanted = True
        self._examined: tuple[Step, Tape] | None = None
        self._due = _next_after(step)

    def before_batch(self, batch: Any, draw: Draw, step: int, is_sampled: bool) -> None:
        """Keep the batch or begin to tape its step, if it is wanted or due to be examined."""
        self.close()
        objective, is_due = self._objective, step >= self._due
        self._due = _next_after(step)
        self._is_wanted = is_sampled and self.reservoir.wants(draw)
        if is_due or (self._is_wanted and objective.reader):
            self._step = Step(objective, batch, draw, self.counting, is_examined=is_due)
        elif self._is_wanted:
            counted = self.counting.counted(Snapshot.of(batch), draw.loader, draw.place)
            self.reservoir.keep(counted, draw)

    def after_batch(self, trainable: Callable[[], Collection[str]], is_last: bool) -> float | None:
        """Keep the step if it had a loss. An examined one may show a declared loss's factor."""
        step, first, earlier, ranks = self._step, self._first, self._examined, self._ranks
        self._first = self._examined = factor = None
        self.close()
        tape = step and step.tape()
        if step and self._is_wanted and (kept := tape if self._objective.reader else step.batch):
            self.reservoir.keep(kept, step.draw)
        is_examined = step and step.recorder.witness and all(ranks.gather(bool(tape)))
        if not (earlier or is_examined):
            return None
        names = trainable()
        with suppress(NonFiniteError), ranks.together():
            if earlier and (witness := earlier[0].recorder.witness):
                witness.verify(self._objective, earlier[1], names, ranks)
            if is_examined and step and tape:
                self.called |= step.called
                # Between epochs, callbacks may change the model in any way.
                is_delayed = bool(self._checks and self._objective.reader and not is_last)
                self._examined = (step, tape) if is_delayed else None
                if step is not first:
                    factor = step.examine(
                        tape, names, ranks, checks=self._checks and not is_delayed
                    )
        return factor

    def close(self) -> None:
        """Stop waiting for a step."""
        if self._step:
            self._step.close()
        self._step = None


def _next_after(step: int) -> int:
    """They grow far apart, and fall on different places of a short cycle."""
    due = 1
    while due <= step:
        due = 5 * due + 1
    return due
