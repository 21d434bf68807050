"""Connect a run to a Trainer's batches, optimizers and ranks."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.seed import isolate_rng
from torch.optim import Optimizer
from tqdm.auto import tqdm

from lightning_marglik.callback import report
from lightning_marglik.callback.data import Reservoir
from lightning_marglik.callback.loss_check import LossCheck
from lightning_marglik.callback.run import Run
from lightning_marglik.callback.schedule import Schedule
from lightning_marglik.callback.settings import Settings
from lightning_marglik.callback.size import require_certain_size, training_size
from lightning_marglik.curvature import Sample
from lightning_marglik.estimators import Auto
from lightning_marglik.ranks import Ranks

# Near a uniform prediction many losses share a gradient, so some later steps are checked too.
_CHECKED_STEPS = (0, 1, 2, 16, 64)


class Fit:
    """What the tuner holds from the first batch of one ``trainer.fit`` on.

    Attributes:
        run: The prior and the hyperparameters.
        reservoir: The batches for the next update.
        has_seen_last_batch: Whether the present epoch's training is over.
    """

    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        batch: Any,
        index: int,
        schedule: Schedule,
        saved: dict[str, Any],
    ) -> None:
        self.trainer, self._settings = trainer, settings
        self._ranks = Ranks(trainer.strategy.root_device, trainer.global_rank, trainer.world_size)
        self.reservoir = Reservoir(trainer, settings.seed)
        first, module = self._sample([batch]), trainer.lightning_module
        with isolate_rng(include_cuda=False), self._ranks.together():
            self.run = run = Run(module, settings, trainer.optimizers, first, saved.get("run"))
            if not settings.n_data and any(term.n_data is None for term in run.survey.terms[0]):
                require_certain_size(trainer, run.survey.n_examples if index == 0 else None)
            n_examples = self._limit_sample(run.survey.n_data, run.survey.n_examples)
            estimator, plan, cost = run.plan(first, n_examples)
            if saved:
                run.restore(saved["hyperparameters"])
            else:
                run.begin(trainer.optimizers, first)
        run.apply()
        schedule.start_sampling(index, self.reservoir.capacity, is_resumed=bool(saved))
        if isinstance(settings.estimator, Auto):
            schedule.space_out(cost)
        how = f"{estimator}, on {n_examples} examples, {schedule.describe()}"
        rank_zero_info(report.summary(run, plan, how))
        self.has_seen_last_batch = False
        self._checked_steps = {*_CHECKED_STEPS, *([] if saved else [trainer.global_step])}
        self._check: LossCheck | None = None
        self._factors: list[float | None] = []
        self._gradient_norm = 0.0

    def before_batch(self, batch: Any, index: int) -> None:
        """Sample the batch, and watch the step if it is one of the first."""
        run, self.has_seen_last_batch = self.run, False
        self.reservoir.offer(batch, index)
        run.decay.optimizers = self.trainer.optimizers
        if not run.is_fixed:
            run.penalty.attach()
        if self.trainer.global_step in self._checked_steps:
            tunes = bool(run.objective.hyperparameters) or not run.is_fixed
            compare = tunes and self._settings.check_loss
            self._check = LossCheck(run.objective, run.likelihoods, batch, compare)

    def before_backward(self) -> None:
        """Let the check see a watched step's gradients."""
        if self._check:
            self._check.before_backward(self._loss_scale())

    def before_step(self, optimizer: Optimizer) -> None:
        """Add the tuner's decay. A fused optimizer gets its gradients still scaled."""
        if self._check and self._check.has_seen_a_loss:
            self._judge(self._check)
        if self._factors:
            factors, self._factors = self._factors, []
            # The accumulated batches' shares add up to the step's.
            self.run.note_factor(None if None in factors else sum(filter(None, factors)))
        unscales = getattr(optimizer, "_step_supports_amp_scaling", False)  # As GradScaler asks.
        self.run.penalty.add(optimizer, self._loss_scale() if unscales else 1.0)

    def after_batch(self) -> None:
        """Judge a watched batch that no optimizer step followed."""
        if self._check:
            self._judge(self._check)
        self.has_seen_last_batch = self.trainer.is_last_batch

    @contextmanager
    def sampled(self) -> Iterator[Sample]:
        """The reservoir as a sample, with a progress bar if its passes take a while."""
        bar = self.trainer.progress_bar_callback
        quiet = not (bar and self.trainer.is_global_zero and getattr(bar, "is_enabled", True))
        with (
            tqdm(desc="Evidence", unit=" passes", delay=2, leave=False, disable=quiet) as progress,
            isolate_rng(include_cuda=False),
        ):
            yield replace(self._sample(self.reservoir.batches()), tick=progress.update)

    def close(self) -> None:
        """Remove every hook, and let go of the batches."""
        if self._check:
            self._check.close()
        self.has_seen_last_batch = False
        self.run.penalty.release()
        self.reservoir.clear()

    def _judge(self, check: LossCheck) -> None:
        self._check = None
        check.close()
        self.run.note_losses(check.called)
        with isolate_rng(include_cuda=False), self._ranks.together():
            own = check.factor(self.run.covered, self._gradient_norm)
            known = [factor for factor in self._ranks.gather(own) if factor is not None]
        self._gradient_norm = max(self._gradient_norm, check.gradient_norm)
        self._factors.append(sum(known) / len(known) if known else None)

    def _sample(self, batches: list[Any]) -> Sample:
        """The seed follows from the step, so a resumed run draws what the whole run would have."""
        seed = random.Random(f"{self._settings.seed} {self.trainer.global_step}").getrandbits(31)
        size = self._settings.n_data or training_size(self.trainer)  # Loaders may be reloaded.
        return Sample(batches, self._ranks, None if isinstance(size, str) else int(size), seed)

    def _limit_sample(self, n_data: int, per_batch: int) -> int:
        """Set how many batches to keep, and return how many examples that is."""
        most = self._settings.max_examples
        if most is None:
            return n_data
        batches = max(1, most // per_batch, math.ceil(n_data / per_batch) if n_data <= most else 0)
        self.reservoir.capacity = batches
        return min(n_data, batches * per_batch)

    def _loss_scale(self) -> float:
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        return scaler.get_scale() if scaler else 1.0
