"""The calls that a user makes on the tuner once training is over."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from lightning_marglik.assessment import Assessment, assessed
from lightning_marglik.callback import logs
from lightning_marglik.devices import moved
from lightning_marglik.estimators import LogDetEstimator
from lightning_marglik.evidence import Evidence
from lightning_marglik.finished import Finished, Initial
from lightning_marglik.posterior import Posterior
from lightning_marglik.posterior.fitting import fitted
from lightning_marglik.posterior.inputs import Forward
from lightning_marglik.priors import Patterns
from lightning_marglik.trained import Trained, at_tuned_values
from lightning_marglik.tuning.settings import Settings


class Afterwards(ABC):
    """Assesses a tuned model, and gives its evidence and its posterior, from the saved state."""

    settings: Settings
    _device: torch.device | None  # That trained.

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All that is known of the run."""

    @torch.inference_mode(False)
    def assess(
        self, model: nn.Module, loader: Iterable[Any], *, initial: Initial | None = None
    ) -> Assessment:
        """What a validation set would say: the error to expect, a temperature, the wrong labels.

        Args:
            model: The module that was tuned, with the weights to judge.
            loader: The training data, best without random augmentation. Each example is read
                once. Beyond 10,000 a sample is taken.
            initial: As for :meth:`evidence`.
        """
        with self._finished(model) as (run, tick):
            return assessed(run, loader, initial, tick)

    @torch.inference_mode(False)
    def evidence(
        self,
        model: nn.Module,
        loader: Iterable[Any],
        *,
        estimator: LogDetEstimator | None = None,
        subset: Patterns | None = None,
        cross_validate: bool | None = None,
        initial: Initial | None = None,
    ) -> Evidence:
        """An accurate estimate over all the training data, at the tuned values, with its error.

        Args:
            model: The module that was tuned, with the weights to judge.
            loader: The training data. It is read once. Beyond 64 MiB it waits in a temporary file.
            estimator: By default ``Exact`` if that is cheap, and ``SLQ`` if not.
            subset: Fewer weights than were tuned, such as ``"last_layer"``.
            cross_validate: Whether to find ``Evidence.cross_validated``, by which ``compare``
                ranks. By default wherever it can be done.
            initial: For that, a pretrained module or its ``state_dict`` as it was before the fit,
                if the tuner asks for it.
        """
        with self._trained(model, loader, subset) as task:
            evidence = task.evidence(estimator)
            return task.cross_validated(evidence, estimator, cross_validate, initial)

    @torch.inference_mode(False)
    def posterior(
        self,
        model: nn.Module,
        loader: Iterable[Any],
        *,
        estimator: LogDetEstimator | None = None,
        subset: Patterns | None = None,
        forward: Forward | None = None,
        calibrate: bool = True,
    ) -> Posterior:
        """The Laplace posterior at the tuned values, to predict with uncertainty.

        Args:
            model: The module that was tuned. The posterior keeps a copy.
            loader: The training data. It is read once. Beyond 64 MiB it waits in a temporary file.
            estimator: ``Exact``, ``KFAC`` or ``Diagonal``. By default ``Exact`` while that is
                small and quick to predict with, and ``KFAC`` beyond.
            subset: Fewer weights than were tuned, such as ``"last_layer"``.
            forward: How to predict, as ``forward(model, *inputs)``, if the module's own
                ``forward`` does not return what the loss takes.
            calibrate: Whether ``predict`` takes the temperature that :meth:`assess` finds, or
                narrows a regression's intervals to the error that it expects.
        """
        with self._trained(model, loader, subset) as task:
            return fitted(task, estimator, forward, calibrate)

    @contextmanager
    def _trained(
        self, model: nn.Module, loader: Iterable[Any], subset: Patterns | None
    ) -> Iterator[Trained]:
        """The model at the tuned values, with all its data."""
        with self._finished(model) as (run, tick):
            yield at_tuned_values(run, loader, subset, tick)

    @contextmanager
    def _finished(self, model: nn.Module) -> Iterator[tuple[Finished, Callable[[], object]]]:
        """The run, on the device that trained, and what advances a progress bar."""
        saved = self.state_dict()
        with moved(model, self._device), logs.progress(getattr(model, "_trainer", None)) as tick:
            yield Finished.tuned(model, self.settings, saved), tick
