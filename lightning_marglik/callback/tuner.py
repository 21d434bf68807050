"""The callback: it decides when work is due, and delegates."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_marglik.callback import report
from lightning_marglik.callback.fit import Fit
from lightning_marglik.callback.formats import FORMAT, upgraded
from lightning_marglik.callback.namespaces import Callback
from lightning_marglik.callback.results import at_tuned_values
from lightning_marglik.callback.schedule import Schedule
from lightning_marglik.callback.settings import Settings
from lightning_marglik.errors import NonFiniteError, SetupError
from lightning_marglik.estimators import Auto, LogDetEstimator
from lightning_marglik.evidence import Evidence, assess
from lightning_marglik.hyperparameters import Hyperparameter
from lightning_marglik.likelihoods import Likelihood
from lightning_marglik.posterior import Posterior
from lightning_marglik.posterior.predictive import copy_of
from lightning_marglik.priors import Patterns
from lightning_marglik.tuning.report import Report, report_on

_REFUSED = (
    "FSDPStrategy",
    "DeepSpeedStrategy",
    "ModelParallelStrategy",
    "XLAStrategy",
    "SingleDeviceXLAStrategy",
)


class MarginalLikelihoodTuner(Callback):
    """Tunes weight decay and declared hyperparameters during training, by the Laplace evidence.

    After burn-in it samples the epoch's batches, estimates the evidence on them, and moves the
    hyperparameters. It adds the weight decay that training lacks, or lowers a far too strong one.

    Args:
        likelihood: ``"categorical"``, ``"bernoulli"``, ``"gaussian"``, a ``Likelihood``, or
            ``None`` for the module's only ``Likelihood`` attribute.
        apply: ``"missing"`` adds only the decay that training lacks. ``"all"`` puts the whole
            prior in the place of the optimizer's decay, as the papers do.
        prior: ``"scalar"``, ``"layerwise"``, ``"tensorwise"``, parameter-name patterns by group
            name, or ``"fixed"``, which leaves training's own weight decay alone.
        prior_precision: A prior to train under until the first update: one value, or one for
            each group. By default training is the user's own until then.
        prior_mean: ``"zero"``, or ``"initial"`` to shrink toward the weights at the start.
        estimator: Of the log determinant. By default :class:`~.estimators.Auto`.
        subset: ``"all"``, ``"last_layer"``, or parameter-name patterns. Other weights keep the
            optimizer's own decay.
        n_data: The number of training examples, where the loader does not make it certain.
        burn_in: A float is a fraction of training, and an int a number of epochs. By default
            a tenth of training, and at most 2 epochs if the run may be stopped early.
        every_n_epochs: Between updates. By default 1, or more if the default estimator's updates
            would outweigh the training between them.
        every_n_steps: Update within epochs instead, after this many optimizer steps.
        hyper_steps: The hyper-optimizer's steps in one update.
        max_examples: Sampled for one update, over all ranks, in whole batches. ``None`` takes all.
        fixed_point: ``False`` hands the prior and the Gaussian noise to the hyper-optimizer.
        gradient_clip_val: The largest norm of the hyper-gradient, which is per example.
        check_loss: ``False`` skips the check that the training loss is the likelihood's.
        temperature: Divides the log likelihood. Above 1 the data count less, and decay is stronger.
        seed: For the tuner's own randomness. It never draws from the global streams.

    Attributes:
        hyperparameters: The present values by name, on the CPU.
        history: A dict for each update: ``epoch``, ``step``, ``log_evidence`` per example, the
            fields of its :class:`Evidence`, how much of its precision training ``felt``, and the
            ``hyperparameters`` and ``weight_decay`` that it led to.

    Example:
        >>> import lightning as L
        >>> tuner = MarginalLikelihoodTuner(likelihood="categorical")
        >>> trainer = L.Trainer(max_epochs=100, callbacks=[tuner])
    """

    def __init__(
        self,
        *,
        likelihood: str | Likelihood | None = None,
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
        self.history: list[dict[str, Any]] = []
        self.hyperparameters: dict[str, Tensor] = {}
        self._skipped = 0
        self._saved: dict[str, Any] = {}
        self._fit: Fit | None = None

    @property
    def weight_decay(self) -> dict[str, float]:
        """The decay now in force, as the ``weight_decay`` of the user's own optimizer.

        The key is ``"weight_decay"``, with ``/<group>`` where the prior has several groups, and
        ``/<optimizer>`` where optimizers differ in kind. A decay that cannot be put in an
        optimizer's units is listed beside its own, under ``/penalty``, as an L2 coefficient.
        Where a group's weights differ, the value is that of those whose decay has changed most.
        """
        if self._fit is None:
            return dict(self._saved.get("weight_decay", {}))
        return {key: change.now for key, change in self._fit.run.decay.by_group().items()}

    def report(self) -> Report:
        """What was changed, whether it settled, and anything to distrust. Print it."""
        return report_on(self.history, self.state_dict())

    def penalty(self) -> Tensor:
        """The tuner's part of the decay as a term of the loss, for those who add it themselves.

        In a step that backpropagates it, the tuner adds no decay of its own. It is zero while
        nothing is added, and with ``prior="fixed"``.
        """
        return self._fit.run.penalty.value() if self._fit else torch.zeros(())

    @torch.inference_mode(False)
    def evidence(
        self,
        model: nn.Module,
        loader: Iterable[Any],
        *,
        estimator: LogDetEstimator | None = None,
        subset: Patterns | None = None,
        cross_validate: bool | None = None,
    ) -> Evidence:
        """An accurate estimate over all the training data, at the tuned values, with its error.

        Args:
            model: The module that was tuned, with the weights to judge.
            loader: The training data. It is read once, and held in memory.
            estimator: By default ``Exact`` if that is cheap, and ``SLQ`` if not.
            subset: Fewer weights than were tuned, such as ``"last_layer"``.
            cross_validate: Whether to find ``Evidence.cross_validated``, by which ``compare``
                ranks best. It costs about 300 epochs. By default only with the default
                estimator, and only where it can be done.
        """
        with at_tuned_values(model, loader, self.settings, self.state_dict(), subset) as parts:
            return assess(*parts, estimator, cross_validate)

    @torch.inference_mode(False)
    def posterior(
        self,
        model: nn.Module,
        loader: Iterable[Any],
        *,
        estimator: LogDetEstimator | None = None,
        subset: Patterns | None = None,
    ) -> Posterior:
        """The Laplace posterior at the tuned values, to predict with uncertainty.

        Args:
            model: The module that was tuned. The posterior keeps a copy.
            loader: The training data. It is read once, and held in memory.
            estimator: ``Exact``, ``KFAC`` or ``Diagonal``. By default ``Exact`` up to a matrix
                of side 4,000, and ``KFAC`` beyond.
            subset: Fewer weights than were tuned, such as ``"last_layer"``.
        """
        own = copy_of(model)
        with at_tuned_values(model, loader, self.settings, self.state_dict(), subset) as parts:
            curvature, prior = parts
            return Posterior.fit(curvature, prior.precision, estimator, own)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        kinds = [kind.__name__ for kind in type(trainer.strategy).__mro__]
        if stage == "fit" and any(kind in _REFUSED for kind in kinds):
            raise SetupError(
                f"{kinds[0]} is not supported: the tuner needs all the weights on each rank, as "
                'plain tensors. Use one device or `strategy="ddp"`.'
            )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        _follow_checkpoint_editors(trainer, self)
        self._saved = self.state_dict() if trainer.global_step else {}
        if not self._saved:
            self.history, self.hyperparameters, self._skipped = [], {}, 0
        self._fit, self._schedule = (
            None,
            Schedule(trainer, self.settings, self._saved.get("schedule")),
        )
        if problem := self._schedule.problem():
            rank_zero_warn(f"MarginalLikelihoodTuner may not affect this run: {problem}.")

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._schedule.close(trainer.current_epoch - 1)
        if self._fit is None and not any(map(is_lazy, pl_module.parameters())):
            with self._skipping("a batch at start-up"):
                self._fit = Fit(
                    trainer, self.settings, batch, batch_idx, self._schedule, self._saved
                )
                self.hyperparameters = self._fit.run.values
        if self._fit:
            self._fit.before_batch(batch, batch_idx)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self._fit:
            self._fit.before_backward()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        if self._fit:
            self._fit.before_step(optimizer)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit:
            self._fit.after_batch()
            self._schedule.after_batch(batch_idx)
            if self.settings.every_n_steps and self._schedule.is_due:
                self._update(self._fit)
            elif _is_monitored(trainer) and report.EVIDENCE not in trainer.callback_metrics:
                self._measure(self._fit)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._schedule.close(trainer.current_epoch)
        if self._fit and self._fit.reservoir:
            if self._schedule.is_due:
                self._update(self._fit)
            elif _is_monitored(trainer):
                self._measure(self._fit)
            if not self.settings.every_n_steps:
                self._fit.reservoir.clear()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit is None:
            return
        # A run resumed from after an epoch's last batch has no batch to make its update from.
        if self._fit.has_seen_last_batch:
            self.on_train_epoch_end(trainer, pl_module)
            checkpoint.get("callbacks", {})[self.state_key] = self.state_dict()
        for name, module in pl_module.named_modules(remove_duplicate=False):
            if isinstance(module, Hyperparameter) and f"{name}.value" in checkpoint["state_dict"]:
                checkpoint["state_dict"][f"{name}.value"] = module.value.clone()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit:
            self._fit.run.restore(self.hyperparameters)  # Weight averaging averages buffers too.
            self._fit.close()
            rank_zero_info(str(self.report()))
            if not (self.history or self._schedule.problem()):
                rank_zero_warn(
                    "MarginalLikelihoodTuner made no update: training stopped before one worked. "
                    "If it stopped early, lower `burn_in`."
                )

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._fit:
            self._fit.close()

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values only, so that checkpoints load with ``weights_only=True``."""
        if self._fit is None:
            return self._saved
        return {
            "format": FORMAT,
            "history": list(self.history),
            "hyperparameters": self.hyperparameters,
            "weight_decay": self.weight_decay,
            "own_weight_decay": {key: c.own for key, c in self._fit.run.decay.by_group().items()},
            "skipped": self._skipped,
            "schedule": self._schedule.state_dict(),
            "run": self._fit.run.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the history and the values now, and the rest when training resumes."""
        self._saved, self._fit = upgraded(state_dict), None
        self.history = list(self._saved.get("history", []))
        self.hyperparameters = dict(self._saved.get("hyperparameters", {}))
        self._skipped = self._saved.get("skipped", 0)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the results and the saved state, and no hold on the Trainer."""
        kept = {name: value for name, value in vars(self).items() if name != "_schedule"}
        return kept | {"_saved": self.state_dict(), "_fit": None}

    @torch.inference_mode(False)
    def _update(self, fit: Fit) -> None:
        step = fit.trainer.global_step
        while self._schedule.owed:
            epoch = self._schedule.owed.pop(0)
            with self._skipping(f"the update of epoch {epoch}"), fit.sampled() as sample:
                evidence, findings = fit.run.update(sample, step)
                self.hyperparameters, decay = fit.run.values, self.weight_decay
                entry = report.record(evidence, self.hyperparameters, epoch, step)
                self.history.append(entry | findings | {"weight_decay": decay})
                report.log(fit.trainer, evidence, self.hyperparameters, decay)
        if not self._schedule.is_late:  # Otherwise the next sample would be short in its turn.
            fit.reservoir.clear()

    @torch.inference_mode(False)
    def _measure(self, fit: Fit) -> None:
        """Log the evidence and change nothing, so that whatever monitors it finds a value."""
        with self._skipping("an estimate"), fit.sampled() as sample:
            report.log(
                fit.trainer, fit.run.measure(sample), self.hyperparameters, self.weight_decay
            )

    @contextmanager
    def _skipping(self, what: str) -> Iterator[None]:
        try:
            yield
        except NonFiniteError as error:
            self._skipped += 1
            rank_zero_warn(f"MarginalLikelihoodTuner skipped {what} and keeps its values. {error}")


def _follow_checkpoint_editors(trainer: Any, tuner: Callback) -> None:
    """Move behind callbacks that rewrite checkpoints, such as ``WeightAveraging``.

    Otherwise they would replace the tuned hyperparameters. Lightning is going through the old list.
    """
    callbacks = trainer.callbacks
    last = max(i for i, own in enumerate(callbacks) if _edits_checkpoints(own))
    before = [own for own in callbacks[: last + 1] if own is not tuner]
    trainer.callbacks = [*before, tuner, *callbacks[last + 1 :]]


def _edits_checkpoints(callback: Any) -> bool:
    return type(callback).on_save_checkpoint.__qualname__ != "Callback.on_save_checkpoint"


def _is_monitored(trainer: Any) -> bool:
    watchers = [*trainer.callbacks, *trainer.lr_scheduler_configs]
    return any(str(getattr(own, "monitor", "")).startswith("marglik/") for own in watchers)
