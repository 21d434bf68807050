"""When updates are due. It depends on counts of epochs and steps, never on the clock."""

import math
from typing import Any

from lightning.pytorch import Trainer

from lightning_marglik.callback.settings import Settings
from lightning_marglik.errors import SetupError

_FEWEST_UPDATES = 15


class Schedule:
    """Gives each update out exactly once, whatever checkpoint a run resumes from.

    Lightning may skip or repeat the end-of-epoch hook around a checkpoint. So an epoch is closed
    once, by its own end or by the next one's start, and its update is owed until it has run.

    Attributes:
        owed: The epochs whose update has not run yet.
    """

    def __init__(self, trainer: Trainer, settings: Settings, saved: dict[str, Any] | None) -> None:
        self._trainer, self._every_n_steps = trainer, settings.every_n_steps
        self._epochs, self._steps = _length(trainer)
        self._burn_in = (settings.burn_in, math.inf)
        if isinstance(settings.burn_in, float) and settings.burn_in > 0:
            if min(self._epochs, self._steps) == math.inf:
                raise SetupError(
                    f"`burn_in={settings.burn_in}` is a fraction of training, which has no set "
                    "length. Set `max_epochs` or `max_steps`, or give `burn_in` in whole epochs."
                )
            self._burn_in = (settings.burn_in * self._epochs, settings.burn_in * self._steps)
        self._every_n_epochs = settings.every_n_epochs or 1
        self._is_chosen = settings.every_n_epochs is not None
        # SWA adds an epoch that only renews BatchNorm's statistics.
        self._last_epoch = min(getattr(c, "swa_end", math.inf) for c in trainer.callbacks)  # type: ignore[attr-defined]
        self.owed: list[int] = []
        self._closed, self._last_step = trainer.current_epoch - 1, trainer.global_step
        self._first: int | None = None
        if saved:
            self.owed, self._closed, self._first = [*saved["owed"]], saved["closed"], saved["first"]

    def space_out(self, cost: float) -> None:
        """Unless the user chose, update every ``cost`` epochs, but at least 15 times."""
        if not self._is_chosen and (math.isfinite(self._epochs) or self._steps == math.inf):
            left = self._epochs - self._burn_in[0]
            self._every_n_epochs = max(1, int(min(math.ceil(cost), left / _FEWEST_UPDATES)))

    def close(self, epoch: int) -> None:
        """Note that ``epoch`` is over, and owe its update if it has one."""
        counts = self._closed < epoch <= self._last_epoch and self._is_burnt_in(epoch + 1)
        is_its_turn = (epoch - (self._first or 0)) % self._every_n_epochs == 0
        if counts and is_its_turn and not self._every_n_steps:
            self.owed.append(epoch)
        self._closed = max(self._closed, epoch)

    def after_batch(self, batch_index: int) -> None:
        """Owe an update if ``every_n_steps`` asks for one."""
        trainer, every = self._trainer, self._every_n_steps
        epochs = trainer.current_epoch + (batch_index + 1) / trainer.num_training_batches
        if (
            every
            and trainer.global_step // every > self._last_step // every
            and self._is_burnt_in(epochs)
        ):
            self.owed.append(trainer.current_epoch)
        self._last_step = trainer.global_step

    def describe(self) -> str:
        """For the start-up summary."""
        every = (
            f"{self._every_n_steps} step"
            if self._every_n_steps
            else f"{self._every_n_epochs} epoch"
        )
        epochs, steps = self._burn_in
        burn_in = f"{epochs:g} epochs" if math.isfinite(epochs) else f"{steps:g} steps"
        return f"every {every}(s), after a burn-in of {burn_in}"

    def problem(self) -> str | None:
        """Why no update would affect training, if that can be known now."""
        if self._epochs <= self._burn_in[0] < math.inf:
            return (
                f"training ends within the burn-in of {self._burn_in[0]:g} epochs; lower `burn_in`"
            )
        if self._every_n_steps and self._steps < self._every_n_steps:
            return f"training ends after {self._steps:g} steps; lower `every_n_steps`"
        if not self._every_n_steps and self._epochs <= self._burn_in[0] // 1 + 1 < math.inf:
            return "the only update comes when training is over; set `every_n_steps`"
        if (
            not self._every_n_steps
            and self._epochs == math.inf == self._trainer.num_training_batches
        ):
            return "its first epoch may never end; set `every_n_steps`"
        return None

    def state_dict(self) -> dict[str, Any]:
        """Plain values for a checkpoint."""
        return {"owed": list(self.owed), "closed": self._closed, "first": self._first}

    def _is_burnt_in(self, epochs: float) -> bool:
        """Once over it stays over, also if a resumed run is made longer."""
        passed = zip((epochs, self._trainer.global_step), self._burn_in, strict=True)
        if self._first is None and any(done > limit + 1e-9 for done, limit in passed):
            self._first = math.ceil(epochs) - 1
        return self._first is not None


def _length(trainer: Trainer) -> tuple[float, float]:
    """The run's length in epochs and in optimizer steps; infinite where it is not known."""
    epochs, steps = (
        math.inf if limit is None or limit < 0 else limit
        for limit in (trainer.max_epochs, trainer.max_steps)
    )
    batches = trainer.num_training_batches
    if not (0 < batches < math.inf and trainer.lightning_module.automatic_optimization):
        return epochs, steps
    per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
    return min(epochs, steps / per_epoch), min(steps, epochs * per_epoch)
