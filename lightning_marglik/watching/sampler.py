"""Take a sample of the steps that training makes."""

from typing import Any

from lightning_marglik.objective import Objective
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.watching.recorder import Recorder
from lightning_marglik.watching.reservoir import Draw, Reservoir


class Sampler:
    """Fills a reservoir: with tapes if the objective reads them, and else with batches."""

    def __init__(self, objective: Objective, reservoir: Reservoir) -> None:
        self.reservoir = reservoir
        self._objective = objective
        self._taping: tuple[Recorder, Draw] | None = None

    def before_batch(self, batch: Any, draw: Draw) -> None:
        """Keep the batch, or begin to tape its step, if the reservoir has a place for it."""
        self.after_batch()
        objective = self._objective
        if not self.reservoir.wants(draw):
            return
        if objective.reader:
            self._taping = Recorder(objective.model, batch, objective.likelihood), draw
        else:
            self.reservoir.keep(Snapshot.of(batch), draw)

    def after_batch(self) -> None:
        """Keep the tape, unless the step had no loss."""
        if self._taping:
            recorder, draw = self._taping
            self._taping = None
            recorder.close()
            if tape := recorder.tape():
                self.reservoir.keep(tape, draw)
