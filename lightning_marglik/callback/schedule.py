"""When updates are due. It depends on counts of epochs and steps, never on the clock."""

import math
from typing import Any

from lightning.pytorch import Trainer

from lightning_marglik.errors import SetupError
from lightning_marglik.tuning import policy
from lightning_marglik.tuning.settings import Settings


class Schedule:
    """Gives each update out exactly once, whatever checkpoint a run resumes from.

    Lightning may skip or repeat the end-of-epoch hook around a checkpoint. So an epoch is closed
    once, by its own end or by the next one's start, and its update is owed until it has run.

    Attributes:
        epochs: The run's length, or infinity if it is not known.
        owed: The epochs whose update has not run yet.
        is_late: Whether one has had to wait.
        has_seen_last_batch: Whether the present epoch's training is over.
    """

    def __init__(self, trainer: Trainer, settings: Settings, saved: dict[str, Any] | None) -> None:
        self._trainer = trainer
        self._every_n_steps = settings.every_n_steps
        self.epochs, self._steps = _length(trainer)
        self._burn_in = self._limits_of_burn_in(settings.burn_in)
        self._short_until = (0.0, 0.0)
        self._batches_seen = self._count = self._last_count = 0
        self.is_late = False
        self.has_seen_last_batch = False
        self._every_n_epochs = settings.every_n_epochs
        self._spacing = math.inf
        self._epochs_done = 0.0
        # SWA adds an epoch that only renews BatchNorm's statistics.
        self._last_epoch = min(getattr(c, "swa_end", math.inf) for c in trainer.callbacks)  # type: ignore[attr-defined]
        self.owed: list[int] = []
        self._closed = trainer.current_epoch - 1
        self._last_step = trainer.global_step
        self._first: int | None = None
        if saved:
            self.owed = [*saved["owed"]]
            self._closed = saved["closed"]
            self._first = saved["first"]

    @property
    def is_due(self) -> bool:
        """Whether to make the owed updates now. They wait for a sample that a resume cut short."""
        trainer = self._trainer
        batches, step = self._short_until
        is_short = self._batches_seen < batches and trainer.global_step < step
        return bool(self.owed) and (trainer.should_stop or self.is_over or not is_short)

    @property
    def may_update(self) -> bool:
        """Whether an update could use the present batch."""
        trainer = self._trainer
        epoch = trainer.current_epoch
        if self.owed or self._every_n_steps:
            return True
        if self._first is not None:
            return self._is_turn_of(epoch)
        epochs, steps = self._burn_in
        is_counted = trainer.lightning_module.automatic_optimization
        most_steps = trainer.global_step + trainer.num_training_batches if is_counted else math.inf
        return epoch + 1 > epochs or most_steps > steps

    @property
    def batches_per_update(self) -> float:
        """As many as the last epoch had, or 1 if the present sample may come from far fewer."""
        trainer = self._trainer
        is_cut_short = 0 <= trainer.max_steps < trainer.global_step + self._last_count
        is_unknown = self._every_n_steps or self.owed or is_cut_short
        return 1 if is_unknown else max(1, self._last_count)

    def start_sampling(self, batch_index: int, capacity: float, *, is_resumed: bool) -> None:
        """Note that sampling starts at this batch. Checkpoints do not hold earlier ones."""
        trainer = self._trainer
        if is_resumed and (self._every_n_steps or batch_index or self.owed):
            batches = min(capacity, trainer.num_training_batches)
            self._short_until = batches, trainer.global_step + (self._every_n_steps or math.inf)

    def budget(self, n_data: int, labels: float) -> float:
        """Space the updates out, and give the examples that each may read, unless that is all.

        Args:
            n_data: The examples in an epoch.
            labels: Those of an average example.
        """
        fewest = min(n_data, max(policy.FEWEST_EXAMPLES, policy.FEWEST_LABELS / labels))
        self._spacing = max(self.epochs / policy.UPDATES, fewest / n_data / policy.SAMPLED)
        share = policy.SAMPLED * self._spacing
        return share * n_data if share < 1 else math.inf

    @property
    def is_nearly_over(self) -> bool:
        """Whether the run is in its last steps, if its length is known."""
        steps, epochs = self._trainer.global_step / self._steps, self._epochs_done / self.epochs
        return max(steps, epochs) > 1 - policy.SETTLING

    @property
    def is_over(self) -> bool:
        """Whether the step just made is the last that the Trainer's limits allow."""
        trainer = self._trainer
        is_last_epoch = trainer.current_epoch + 1 >= self.epochs and trainer.is_last_batch
        return is_last_epoch or trainer.global_step >= self._steps

    def pace(self, last: int) -> float:
        """The steps since the ``last`` update's over those that the default leaves, up to 1."""
        step = self._trainer.global_step
        wait = policy.LONGEST_WAIT / (1 + policy.LONGEST_WAIT)
        usual = step * min(wait, self._spacing / (self._epochs_done or 1))
        return min(1.0, (step - last) / (usual or 1))

    def close(self, epoch: int) -> None:
        """Note that ``epoch`` is over, and owe its update if it has one."""
        counts = self._closed < epoch <= self._last_epoch and self._is_burnt_in(epoch + 1)
        if counts and self._is_turn_of(epoch) and not self._every_n_steps:
            self.owed.append(epoch)
        if epoch > self._closed:
            self._closed, self._last_count, self._count = epoch, self._count, 0

    def before_batch(self) -> None:
        """Close the previous epoch, if its own end has not."""
        self.has_seen_last_batch = False
        self.close(self._trainer.current_epoch - 1)

    def after_batch(self, batch_index: int) -> None:
        """Owe an update if ``every_n_steps`` asks for one."""
        trainer = self._trainer
        every = self._every_n_steps
        self._batches_seen += 1
        self._count += 1
        self.has_seen_last_batch = trainer.is_last_batch
        self.is_late = bool(self.owed)
        self._epochs_done = trainer.current_epoch + (batch_index + 1) / trainer.num_training_batches
        if (
            every
            and trainer.global_step // every > self._last_step // every
            and self._is_burnt_in(self._epochs_done)
        ):
            self.owed.append(trainer.current_epoch)
        self._last_step = trainer.global_step

    def describe(self) -> str:
        """For the start-up summary."""
        count = self._every_n_steps or self._every_n_epochs
        unit = "step" if self._every_n_steps else "epoch"
        every = f"every {count} {unit}s" if count != 1 else f"every {unit}"
        every = every if count else "at epochs that grow further apart"
        epochs, steps = self._burn_in
        burn_in = f"{epochs:g} epochs" if math.isfinite(epochs) else f"{steps:g} steps"
        return f"{every}, after a burn-in of {burn_in}"

    def problem(self) -> str | None:
        """Why no update would affect training, if that can be known now."""
        if self.epochs <= self._burn_in[0] < math.inf:
            return (
                f"training ends within the burn-in of {self._burn_in[0]:g} epochs; lower `burn_in`"
            )
        if self._every_n_steps and self._steps < self._every_n_steps:
            return f"training ends after {self._steps:g} steps; lower `every_n_steps`"
        if not self._every_n_steps and self.epochs <= self._burn_in[0] // 1 + 1 < math.inf:
            return "the only update comes when training is over; set `every_n_steps`"
        if (
            not self._every_n_steps
            and self.epochs == math.inf == self._trainer.num_training_batches
        ):
            return "its first epoch may never end; set `every_n_steps`"
        return None

    def state_dict(self) -> dict[str, Any]:
        """Plain values for a checkpoint."""
        return {"owed": list(self.owed), "closed": self._closed, "first": self._first}

    def _limits_of_burn_in(self, burn_in: float | None) -> tuple[float, float]:
        """In epochs and in steps. Burn-in ends with whichever is passed first."""
        if burn_in is None:
            epochs = min(policy.LONGEST_BURN_IN, policy.BURN_IN * self.epochs)
            return epochs, policy.BURN_IN * self._steps
        if isinstance(burn_in, int) or burn_in == 0:
            return burn_in, math.inf
        if min(self.epochs, self._steps) == math.inf:
            raise SetupError(
                f"`burn_in={burn_in}` is a fraction of training, which has no set length. Set "
                "`max_epochs` or `max_steps`, or give `burn_in` in whole epochs."
            )
        return burn_in * self.epochs, burn_in * self._steps

    def _is_turn_of(self, epoch: int) -> bool:
        """By default the last epoch has an update too, for the values that are read afterwards."""
        turn = self._first or 0
        if self._every_n_epochs:
            return (epoch - turn) % self._every_n_epochs == 0
        while turn < epoch:
            turn += max(1, int(min(self._spacing, policy.LONGEST_WAIT * (turn + 1))))
        return turn == epoch or epoch < min(self.epochs, self._last_epoch + 1) <= epoch + 1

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
