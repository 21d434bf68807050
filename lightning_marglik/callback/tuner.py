"""The callback: it decides when work is due, and delegates."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_marglik.callback import logs, trainers
from lightning_marglik.callback.afterwards import Afterwards
from lightning_marglik.callback.assembly import assembled
from lightning_marglik.callback.mailbox import Mailbox
from lightning_marglik.callback.namespaces import Callback
from lightning_marglik.callback.parts import Parts
from lightning_marglik.callback.room import Room
from lightning_marglik.callback.schedule import Schedule
from lightning_marglik.errors import NonFiniteError, TooLargeError
from lightning_marglik.estimators import Auto, LogDetEstimator
from lightning_marglik.hyperparameters import Hyperparameter
from lightning_marglik.objective import Objective
from lightning_marglik.tuning.formats import FORMAT, upgraded
from lightning_marglik.tuning.optimizers import trained
from lightning_marglik.tuning.relevance import by_layer
from lightning_marglik.tuning.report import Report, mean_decay, report_on
from lightning_marglik.tuning.settings import Settings
from lightning_marglik.watching.reservoir import Draw
from lightning_marglik.watching.step import Step


class MarginalLikelihoodTuner(Afterwards, Callback):
    """Tunes weight decay and declared hyperparameters during training, by the Laplace evidence.

    After burn-in it samples the epoch's batches, estimates the evidence on them, and moves the
    hyperparameters. It adds the weight decay that training lacks, or lowers a far too strong one.

    Args:
        likelihood: By default it is read from the loss that ``training_step`` computes. A name
            such as ``"gaussian"``, a torch loss module or a ``Likelihood`` takes its place.
        apply: ``"missing"`` adds only the decay that training lacks. ``"all"`` puts the whole
            prior in the place of the optimizer's decay, as the papers do.
        prior: ``"scalar"``, ``"layerwise"``, ``"tensorwise"``, or parameter-name patterns by group
            name. ``"inputwise"`` adds a precision for each input of the first layer, and
            ``"unitwise"`` for each hidden unit too. ``"fixed"`` leaves training's decay alone.
        prior_precision: A prior to train under until the first update: one value, or one for
            each group. By default training is the user's own until then.
        prior_mean: ``"zero"``, or ``"initial"`` to shrink toward the weights at the start.
        estimator: Of the log determinant. By default :class:`~.estimators.Auto`.
        subset: ``"all"``, ``"last_layer"``, or parameter-name patterns. Other weights keep the
            optimizer's own decay.
        n_data: The number of training examples, where the loader does not make it certain.
        burn_in: A float is a fraction of training, and an int a number of epochs. By default
            a tenth of training, and at most 2 epochs.
        every_n_epochs: Between updates, each of which then measures the curvature. By default a
            run has about ten, and with the default estimator most reuse an earlier estimate.
        every_n_steps: Update within epochs instead, after this many optimizer steps.
        hyper_steps: The hyper-optimizer's steps in one update.
        max_examples: The most to sample for one update, over all ranks, in whole batches. A short
            run takes fewer, as do examples of over 128 KiB. ``None`` takes all.
        fixed_point: ``False`` hands the prior and the Gaussian noise to the hyper-optimizer.
        gradient_clip_val: The largest norm of the hyper-gradient, which is per example.
        check_loss: ``False`` skips the checks that the tuner sees the loss that training takes.
        temperature: Divides the log likelihood. Above 1 the data count less, and decay is stronger.
        seed: For the tuner's own randomness. It never draws from the global streams.

    Example:
        >>> import lightning as L
        >>> class Line(L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.net = nn.Linear(1, 1)
        ...
        ...     def training_step(self, batch, _):
        ...         return nn.functional.mse_loss(self.net(batch[0]), batch[1])
        ...
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.2)
        >>> x = torch.randn(2000, 1)
        >>> data = torch.utils.data.TensorDataset(x, 2 * x + 0.5 * torch.randn(2000, 1))
        >>> tuner = MarginalLikelihoodTuner()
        >>> trainer = L.Trainer(max_epochs=10, callbacks=[tuner], barebones=True)
        >>> trainer.fit(Line(), torch.utils.data.DataLoader(data, batch_size=500))
        >>> round(tuner.hyperparameters["noise"].item(), 1)
        0.5
    """

    def __init__(
        self,
        *,
        likelihood: str | nn.Module | None = None,
        apply: str = "missing",
        prior: str | dict[str, str | list[str]] = "scalar",
        prior_precision: float | dict[str, float] | None = None,
        prior_mean: str = "zero",
        estimator: LogDetEstimator | None = None,
        subset: str | list[str] = "all",
        n_data: int | None = None,
        burn_in: int | float | None = None,
        every_n_epochs: int | None = None,
        every_n_steps: int | None = None,
        hyper_steps: int = 30,
        max_examples: int | None = 2048,
        fixed_point: bool = True,
        gradient_clip_val: float | None = None,
        check_loss: bool = True,
        temperature: float = 1.0,
        seed: int = 0,
    ) -> None:
        self.settings = Settings(
            likelihood=likelihood,
            apply=apply,
            prior=prior,
            prior_precision=prior_precision,
            prior_mean=prior_mean,
            estimator=Auto() if estimator is None else estimator,
            subset=subset,
            n_data=n_data,
            burn_in=burn_in,
            every_n_epochs=every_n_epochs,
            every_n_steps=every_n_steps,
            hyper_steps=hyper_steps,
            max_examples=max_examples,
            fixed_point=fixed_point,
            gradient_clip_val=gradient_clip_val,
            check_loss=check_loss,
            temperature=temperature,
            seed=seed,
        )
        self._history: list[dict[str, Any]] = []
        self._mailbox = Mailbox()
        self._skipped = 0
        self._saved: dict[str, Any] = {}
        self._device: torch.device | None = None  # That trained.
        self._first: Step | None = None
        self._kept: list[str] | None = None  # The weights that remain, if the model has changed.
        self._parts: Parts | None = None

    @property
    def hyperparameters(self) -> dict[str, Tensor]:
        """The present values by name, on the CPU."""
        self._collect()
        if not self._parts:
            return dict(self._saved.get("hyperparameters", {}))
        return self._parts.state.hyperparameters()

    @property
    def history(self) -> list[dict[str, Any]]:
        """A dict for each update.

        It has ``epoch``, ``step``, ``log_evidence`` per example, the fields of its
        :class:`Evidence`, the network's ``misfit`` and its ``goal``, and the ``hyperparameters``
        and ``weight_decay`` that it led to, with what set that decay's ``limit``.
        """
        self._collect()
        return self._history

    @property
    def weight_decay(self) -> dict[str, float]:
        """A constant ``weight_decay`` for the user's optimizer, which stands for this run's.

        It is the mean since the tuner first changed it, weighed by the learning rate. Under the
        whole prior it is the latest. :attr:`history` has the decay that each update put in force.

        The key is ``"weight_decay"``, with ``/<group>`` where the prior has several groups, and
        ``/<optimizer>`` where optimizers differ in kind. Where a group's weights differ, the value
        is the mean of those that the tuner has changed.
        """
        self._collect()
        if not (parts := self._parts):
            return dict(self._saved.get("weight_decay", {}))
        decay, distance = parts.penalty.decay, parts.penalty.gauge.distance
        # A run that was resumed from a released checkpoint has no distances until its next update.
        if decay.state.dose.is_whole or not any("distance" in record for record in self._history):
            return decay.in_force()
        changes = decay.by_group().items()
        return {key: mean_decay(self._history, key, x.own, distance) for key, x in changes}

    def relevance(self) -> dict[str, Tensor]:
        """For each layer whose inputs have their own precisions, how much each input matters.

        A layer's values sum to 1. A hidden unit is an input of the layer that follows it.
        A layer with several matrices, such as a recurrent one, is listed by their names.
        """
        return by_layer(self.state_dict())

    def report(self) -> Report:
        """What was changed, whether it settled, and anything to distrust. Print it."""
        return report_on(self.history, self.state_dict())

    def penalty(self) -> Tensor:
        """The tuner's part of the decay as a term of the loss, for those who add it themselves.

        In a step that backpropagates it, the tuner adds no decay of its own. It is zero while
        nothing is added, and with ``prior="fixed"``.
        """
        if self._first:
            self._start(self._first.objective.model.trainer)
        return self._parts.penalty.value() if self._parts else torch.zeros(())

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            trainers.require_whole_weights(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        trainers.follow_checkpoint_editors(trainer, self)
        self.load_state_dict(self.state_dict() if trainer.global_step else {})
        self._device = trainer.strategy.root_device
        self._room = Room()
        self._losses: int | None = 0  # Since the gradients were empty, until the first step.
        self._schedule = Schedule(trainer, self.settings, self._saved.get("schedule"))
        if problem := self._schedule.problem():
            rank_zero_warn(f"MarginalLikelihoodTuner may not affect this run: {problem}.")

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._schedule.before_batch()
        self._end_first_step()
        if self._parts and (objective := self._parts.laplace.objective).is_stale:
            held = {*pl_module.parameters()}
            self.load_state_dict(self.state_dict())
            self._kept = [name for name, p in objective.parameters.items() if p in held]
        self._last = trainer.current_epoch, trainer.global_step
        place = trainer.current_epoch, batch_idx, trainer.train_dataloader
        draw = Draw(*place, self._schedule.batches_per_update, trainer.is_last_batch)
        if parts := self._parts:
            if trainer.optimizers is not parts.penalty.decay.optimizers:
                parts.adopt(trainer, parts.state)
            if not self.settings.is_fixed:
                parts.penalty.attach()
            is_sampled = self._schedule.may_update or logs.is_monitored(trainer)
            parts.sampler.before_batch(batch, draw, trainer.global_step, is_sampled)
        elif not any(map(is_lazy, pl_module.parameters())):
            objective = Objective(pl_module, self.settings.likelihood, self.settings.temperature)
            objective.assign_patterns(self._saved.get("run", {}).get("confusions", {}))
            counting, is_new = trainers.counting(trainer, self.settings), not self._saved
            self._first = Step(objective, batch, draw, counting, is_examined=True, is_new=is_new)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        is_rival = self._first and self._first.recorder.has_rivals
        if not (self._losses is None or pl_module.automatic_optimization or is_rival):
            gradients = (p.grad for p in pl_module.parameters() if p.grad is not None)
            self._losses = 1 + self._losses * any(g.to_dense().any() for g in gradients)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        self._start(trainer)
        if parts := self._parts:
            if self._losses:
                parts.sampler.losses_in_a_step = self._losses
                if not self._saved and parts.state.loss.factor:
                    parts.note_factor(trainer, parts.state.loss.factor * self._losses)
            self._losses = None
            parts.penalty.add(optimizer, trainers.scaler(trainer))

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._start(trainer)
        if self._first:
            self._first.require_one_loss()
        self._end_first_step()
        if parts := self._parts:
            parts.penalty.rest()
            names = partial(trained, parts.laplace.objective.parameters, trainer.optimizers)
            factor = parts.sampler.after_batch(names, trainer.is_last_batch)
            if factor and not parts.state.loss.factor:
                parts.note_factor(trainer, factor * parts.sampler.losses_in_a_step)
            self._schedule.after_batch(batch_idx)
            if self._schedule.is_nearly_over:
                parts.settle(self._schedule.is_over)
            if self._schedule.is_due:
                self._update(trainer, parts)
            elif logs.is_monitored(trainer) and logs.EVIDENCE not in trainer.callback_metrics:
                self._measure(trainer, parts)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._schedule.close(trainer.current_epoch)
        self._losses = None  # A raw optimizer never tells of its step.
        if (parts := self._parts) and parts.sampler.reservoir:
            if self._schedule.is_due:
                self._update(trainer, parts)
            elif logs.is_monitored(trainer):
                self._measure(trainer, parts)
            if not (self.settings.every_n_steps or self._schedule.owed):
                parts.sampler.reservoir.clear()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if not self._parts:
            return
        # A run resumed from after an epoch's last batch has no batch to make its update from.
        if self._schedule.has_seen_last_batch:
            self.on_train_epoch_end(trainer, pl_module)
            checkpoint.get("callbacks", {})[self.state_key] = self.state_dict()
        for name, module in pl_module.named_modules(remove_duplicate=False):
            if isinstance(module, Hyperparameter) and f"{name}.value" in checkpoint["state_dict"]:
                checkpoint["state_dict"][f"{name}.value"] = module.value.clone()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._let_go()
        if parts := self._parts:
            parts.laplace.objective.assign(parts.state.values)  # Weight averaging covers buffers.
            rank_zero_info(str(self.report()))
            if trainers.is_spawned(trainer) and trainer.local_rank == 0:
                self._mailbox.post({"state": self.state_dict(), "device": self._device})
            if not (self.history or self._schedule.problem()):
                rank_zero_warn(
                    "MarginalLikelihoodTuner made no update: training stopped before one worked. "
                    "If it stopped early, lower `burn_in`."
                )

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._let_go()

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values only, so that checkpoints load with ``weights_only=True``."""
        self._collect()
        if not self._parts:
            return self._saved
        decay, objective = self._parts.penalty.decay, self._parts.laplace.objective
        changes = decay.by_group()
        return decay.state.saved() | {
            "format": FORMAT,
            "history": list(self.history),
            "weight_decay": self.weight_decay,
            "own_weight_decay": {key: change.own for key, change in changes.items()},
            "exempt": decay.exempt(),
            "skipped": self._skipped,
            "labels_per_example": self._parts.labels,
            "settling": self._parts.settling.state_dict(),
            "gauge": self._parts.penalty.gauge.state_dict(),
            "watched": {
                "modes": asdict(objective.modes),
                "last": self._last,
                "is_time_major": self._parts.sampler.counting.is_time_major,
            },
            "schedule": self._schedule.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the history and the values now, and the rest when training resumes."""
        self._mailbox.take()
        self._let_go()
        self._saved = upgraded(state_dict)
        self._parts = self._kept = None
        self._history = list(self._saved.get("history", []))
        self._skipped = self._saved.get("skipped", 0)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the results and the saved state, and no hold on the Trainer."""
        self._saved = self.state_dict()  # Its tensors must live until spawned processes have them.
        return vars(self) | {"_first": None, "_parts": None, "_schedule": None, "_device": None}

    def _collect(self) -> None:
        """Take over the results of a fit that ran in spawned processes."""
        if message := self._mailbox.take():
            self.load_state_dict(message["state"])
            self._device = message["device"]

    def _start(self, trainer: Any) -> None:
        """Make the parts, as soon as the first step has shown what they need."""
        if self._parts or not (first := self._first):
            return
        tape = first.tape()
        with first.recorder.paused(), self._skipping("a batch at start-up"):
            if tape:
                given = trainer, self.settings, self._saved, self._kept, self._schedule, first, tape
                self._parts = parts = self._room.fit(partial(assembled, *given), TooLargeError)
                if not self.settings.is_fixed:
                    parts.penalty.join_step()
        if tape and not self._parts:  # The next step gets its turn.
            self._end_first_step()

    def _end_first_step(self) -> None:
        if self._first:
            self._first.close()
        self._first = None

    @torch.inference_mode(False)
    def _update(self, trainer: Any, parts: Parts) -> None:
        """Measure, decide, and adopt the decision. A failure before that changes nothing."""
        step = trainer.global_step
        if parts.laplace.objective.is_stale:  # The update waits for steps of the new model.
            return
        while self._schedule.owed:
            epoch = self._schedule.owed.pop(0)
            with self._skipping(f"the update of epoch {epoch}"):
                pace = self._schedule.pace(self.history[-1]["step"] if self.history else 0)
                decide = partial(parts.following, partial(parts.decide, pace), trainer)
                update, state = self._room.fit(decide)
                evidence = logged = update.measurement.evidence
                if logs.is_monitored(trainer) and not update.measurement.estimate:
                    # Other epochs measure it, and a reused estimate would not compare with theirs.
                    logged = self._room.fit(partial(parts.evidence, trainer))
                reasons = parts.conclude(trainer, update, state)
                values = self.hyperparameters
                self.history.append(logs.record(evidence, values, epoch, step) | reasons)
                logs.log(trainer, logged, values, reasons["weight_decay"])
        if not self._schedule.is_late:  # Otherwise the next sample would be short in its turn.
            parts.sampler.reservoir.clear()

    @torch.inference_mode(False)
    def _measure(self, trainer: Any, parts: Parts) -> None:
        """Log the evidence and change nothing, so that whatever monitors it finds a value."""
        with self._skipping("an estimate"):
            evidence = self._room.fit(partial(parts.following, parts.evidence, trainer))
            logs.log(trainer, evidence, self.hyperparameters, parts.penalty.decay.in_force())

    def _let_go(self) -> None:
        """Remove every hook, and drop the batches."""
        self._end_first_step()
        if parts := self._parts:
            self._schedule.has_seen_last_batch = False
            parts.penalty.release()
            parts.sampler.close()
            parts.sampler.reservoir.clear()

    @contextmanager
    def _skipping(self, what: str) -> Iterator[None]:
        try:
            yield
        except NonFiniteError as error:
            self._skipped += 1
            rank_zero_warn(f"MarginalLikelihoodTuner skipped {what} and keeps its values. {error}")
