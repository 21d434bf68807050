"""One fit's tuning: the prior, the weights that it covers, and their updates."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_marglik.batches import tensors_in
from lightning_marglik.callback.settings import Settings
from lightning_marglik.curvature import Curvature, Sample
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.curvature.scale import scale_free
from lightning_marglik.curvature.survey import Survey
from lightning_marglik.errors import SetupError, numerical_failures
from lightning_marglik.estimators import KFAC, Auto, LogDetEstimator
from lightning_marglik.evidence import Estimate, Evidence
from lightning_marglik.likelihoods import Gaussian
from lightning_marglik.objective import Objective
from lightning_marglik.priors import Prior, group_labels
from lightning_marglik.residuals import measure_residuals
from lightning_marglik.subsets import select
from lightning_marglik.tuning import rules
from lightning_marglik.tuning.decay import Decay, DecayState, Demand
from lightning_marglik.tuning.optimizers import coupled_decay
from lightning_marglik.tuning.penalty import Penalty
from lightning_marglik.update import Updater


class Run:
    """Built on the first batch, because only a forward pass shows what the objective uses.

    Attributes:
        survey: Of the first batch.
        covered: The weights in the prior and in the log determinant.
        loss_factor: The training loss over the declared one; 64 for a sum over batches of 64.
            ``None`` until the loss check has measured it.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        optimizers: Sequence[Optimizer],
        first: Sample,
        saved: dict[str, Any] | None,
    ) -> None:
        self.settings = settings
        self.objective = Objective(model, settings.likelihood, settings.temperature)
        self.is_fixed = settings.prior == "fixed"
        self.parameters = self.objective.parameters
        self.subset = select(self.objective, settings.subset, self._trainable(optimizers), first)
        with guarded(self.objective, self._candidates(optimizers), first.ranks) as weights:
            self.survey: Survey = Curvature(self.objective, weights, first).survey
        self.covered, self.n_observations = self.survey.used, self.survey.n_observations
        self.likelihoods = [term.likelihood for term in self.survey.terms[0]]
        self.loss_factor: float | None = None
        self.called = [False] * len(self.likelihoods)
        self._n_data, self._has_moved = self.survey.n_data, saved is not None

        self.prior = Prior(self._group_labels(optimizers, saved), self.objective.device)
        if settings.prior_mean == "initial":
            self.prior.mean = {name: self.parameters[name].detach().clone() for name in self.subset}
        self._calibration: dict[str, Any] = {}
        self._resolved: dict[Hashable, LogDetEstimator] = {}
        self._own_decay: dict[int, float] = {}
        self.decay = Decay(
            self.prior,
            applies_all=settings.apply == "all",
            is_given=settings.prior_precision is not None,
        )
        self.decay.optimizers = optimizers
        self.penalty = Penalty(self.decay)
        self.updater = Updater(
            self.objective,
            self.prior,
            fixed_point=settings.fixed_point,
            steps=settings.hyper_steps,
            clip=settings.gradient_clip_val,
            configure=getattr(model, "configure_hyper_optimizer", None),
        )
        if saved:
            self._load(saved)

    @property
    def values(self) -> dict[str, Tensor]:
        """A copy of every hyperparameter, with the precisions of the groups that are in use."""
        groups, precision = self.prior.groups(self.covered), self.prior.precision.values
        declared = {name: h.value for name, h in self.objective.hyperparameters.items()}
        values = {name: precision[index] for name, index in groups.items()} | declared
        return {name: value.detach().to("cpu", copy=True) for name, value in values.items()}

    @property
    def decay_scale(self) -> float:
        """The weight decay, beside the training loss, that a precision of 1 amounts to."""
        pairs = zip(self.likelihoods, self.called, strict=True)
        scales = {1.0 if called else own.usual_scale() for own, called in pairs}
        if len(scales) > 1 and any(self.called):
            raise SetupError(
                "With several terms, `training_step` must get each Gaussian term's loss by "
                "calling its likelihood. `F.mse_loss` would leave out the noise that weighs it."
            )
        return (
            (self.loss_factor or 1) * max(scales) * self.settings.temperature / self.n_observations
        )

    def begin(self, optimizers: Sequence[Optimizer], first: Sample) -> None:
        """Set the values that a new fit starts from."""
        if isinstance(own := self.objective.likelihood, Gaussian):
            own.start_from(
                torch.cat(first.ranks.gather(self.survey.terms[0][0].target.flatten().cpu()))
            )
        self.read_precision(optimizers)
        if not (self.is_fixed or self.prior.mean):
            with guarded(
                self.objective,
                [n for n in self.subset if self.parameters[n].is_floating_point()],
                first.ranks,
            ) as weights:
                batches = Curvature(self.objective, weights, first).first_batch("ggn")
                found = set().union(*first.ranks.gather(set().union(*map(scale_free, batches))))
                self.prior.anchor({name: w for name, w in weights.items() if name in found})

    def read_precision(self, optimizers: Sequence[Optimizer]) -> None:
        """Take the precision that the user gave, or else what their weight decay implies."""
        self._own_decay = self._decay_by_group(optimizers)
        self._assign_precision()

    def _assign_precision(self) -> None:
        if self.settings.prior_precision is not None:
            self.prior.assign(self.settings.prior_precision, self.prior.groups(self.covered))
        else:
            for index, decay in self._own_decay.items():
                self.prior.precision.values[index] = decay / self.decay_scale

    def apply(self) -> None:
        """Make training feel the present prior."""
        if not self.is_fixed:
            self.decay.cover(
                {name: self.parameters[name] for name in self.covered}, self.decay_scale
            )

    def measure(self, sample: Sample) -> Evidence:
        """Estimate the evidence, and change nothing."""
        with self._estimating(sample, dict(self._calibration)) as (estimate, _):
            return estimate.evidence

    def update(self, sample: Sample, steps: int) -> tuple[Evidence, dict[str, Any]]:
        """Move the hyperparameters and the decay, ``steps`` into a run, or raise.

        Returns the evidence before the move, and what the history keeps of the decision.
        """
        calibration = dict(self._calibration)
        with self._estimating(sample, calibration) as (estimate, estimator):
            survey = estimate.curvature.survey
            findings: dict[str, Any] = {}
            self._judge(estimate, estimator)
            if self.is_fixed:
                values = self.updater(estimate, lean=1.0)
            else:
                values, findings = self._decide(estimate, estimator, steps)
        self._calibration = calibration
        self._n_data = survey.n_data
        self._has_moved = True
        self.covered = survey.used
        self.n_observations = survey.n_observations
        self.prior.precision.values.copy_(values.pop("prior_precision"))
        self.restore(values)
        if self.is_fixed:
            self.read_precision(self.decay.optimizers)
        self.apply()
        return estimate.evidence, findings

    @contextmanager
    def _estimating(
        self, sample: Sample, calibration: dict[str, Any]
    ) -> Iterator[tuple[Estimate, LogDetEstimator]]:
        optimizers = self.decay.optimizers
        if self.is_fixed:
            self.read_precision(optimizers)
        with (
            guarded(self.objective, self._candidates(optimizers), sample.ranks) as weights,
            numerical_failures(),
        ):
            curvature = Curvature(self.objective, weights, sample)
            estimator = self._estimator(curvature).remembering(calibration)
            yield Estimate(curvature, self.prior, estimator), estimator

    def _decide(
        self, estimate: Estimate, estimator: LogDetEstimator, steps: int
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        residuals = measure_residuals(estimate.curvature, self.prior)
        divisors = self.decay.measure_divisors(estimate.curvature.ranks)
        lean = rules.lean(residuals) if self._leans(estimator) else 1.0
        values = self.updater(estimate, lean)
        precision = values["prior_precision"]
        demand = Demand(
            residuals,
            at_fixed_point=lean * estimate.log_det.effective_parameters.sum().item(),
            at_precision=(precision @ estimate.squared_norms).item(),
            n_observations=estimate.curvature.survey.n_observations,
        )
        self.decay.state = self.decay.decide(precision, demand, divisors, steps)
        return values, {
            "felt": demand.felt,
            "hardness": residuals.hardness,
            "has_begun_to_fit": rules.has_begun_to_fit(residuals),
            "depth": residuals.depth,
        }

    def _judge(self, estimate: Estimate, estimator: LogDetEstimator) -> None:
        c, r = estimate.curvature, estimate.log_det
        d = r.effective_parameters.sum().item()
        if self.prior.anchors:
            per, estimate.squared_norms = self.prior.at(c.weights)
            power = min(1.0, d / max(r.value, 1e-30))
            size = {n: torch.tensor(float(w.numel())) for n, w in c.weights.items()}
            f = per.per_group(
                {n: s * per.factors.get(n, 1.0) ** -power for n, s in size.items()}
            ) / per.per_group(size).clamp(min=1)
            r = replace(r, effective_parameters=r.effective_parameters * f)
        if isinstance(self.settings.estimator, Auto) and type(estimator) is KFAC:
            rank = sum(map(sum, c.rows("ggn"))) * c.survey.n_data / c.survey.n_examples
            deep = sum(w.ndim > 1 for w in c.weights.values()) > 1
            r = r.times(
                min(0.5 if deep else 1.0, rank / max(r.effective_parameters.sum().item(), 1e-30))
            )
        estimate.log_det = r

    def _leans(self, estimator: LogDetEstimator) -> bool:
        """A chosen estimator is taken at its word, and plain K-FAC counts too many as it is."""
        is_default = isinstance(self.settings.estimator, Auto) and self.settings.fixed_point
        return is_default and self.decay.is_deep

    def plan(self, first: Sample, n_examples: int) -> tuple[str, dict[str, str], float]:
        """The estimator's name, its treatment of each weight, and an update's cost in epochs.

        Raises now if it would be too large.
        """
        with guarded(self.objective, self.covered, first.ranks) as weights:
            curvature = Curvature(self.objective, weights, first)
            growth = n_examples / curvature.survey.n_examples
            estimator = self.settings.estimator.resolve(curvature, growth)
            cost = estimator.cost(curvature, growth) * n_examples / self.survey.n_data
            return estimator.name, estimator.plan(curvature, growth), cost

    def restore(self, values: dict[str, Tensor]) -> None:
        """Write ``values`` into the declared hyperparameters."""
        for name, hyperparameter in self.objective.hyperparameters.items():
            hyperparameter.value.copy_(values.get(name, hyperparameter.value))

    def note_losses(self, called: set[nn.Module]) -> None:
        """Remember which likelihoods ``training_step`` calls for its loss."""
        self.called = [own in called for own in self.likelihoods]
        self.apply()

    def note_factor(self, factor: float | None) -> None:
        """Keep the first factor that is measured. The start must still equal the user's decay."""
        if self.loss_factor is None and factor is not None:
            self.loss_factor = factor if abs(factor - 1) > 0.02 else 1.0
        if not self._has_moved:
            self._assign_precision()
        self.apply()

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values for a checkpoint."""
        return {
            "precision": dict(
                zip(self.prior.names, self.prior.precision.values.tolist(), strict=True)
            ),
            "group_of": self.prior.precision.group_of,
            "n_data": self._n_data,
            "mean": self.prior.mean,
            "anchors": self.prior.anchors,
            "covered": self.covered,
            "n_observations": self.n_observations,
            "loss_factor": self.loss_factor,
            "called": self.called,
            "calibration": self._calibration,
            "updater": self.updater.state_dict(),
            "decay": asdict(self.decay.state),
        }

    def _load(self, state: dict[str, Any]) -> None:
        if list(state["precision"]) != self.prior.names or bool(state["mean"]) != bool(
            self.prior.mean
        ):
            raise SetupError(
                f"The checkpoint's prior, with the groups {list(state['precision'])}, is not this "
                "tuner's. Resume with the same `prior`, `prior_mean` and `subset`, or load the "
                "weights alone with `load_from_checkpoint`."
            )
        self.prior.assign(state["precision"], self.prior.groups(self.subset))
        self.prior.mean = {n: mean.to(self.parameters[n]) for n, mean in state["mean"].items()}
        self.prior.anchors, self._calibration = state["anchors"], state["calibration"]
        self.covered, self.n_observations = state["covered"], state["n_observations"]
        self.loss_factor, self.called = state["loss_factor"], state["called"]
        self.updater.load_state_dict(state["updater"])
        self.decay.state = DecayState(**state["decay"])

    def _estimator(self, curvature: Curvature) -> LogDetEstimator:
        """Choosing takes passes of its own, so it is done once for a problem's size."""
        batches = curvature.sample.batches
        numbers = sum(tensor.numel() for tensor in tensors_in(batches))
        shares = curvature.ranks.gather((len(batches), numbers.bit_length()))
        size = (*curvature.weights, *shares, curvature.sample.n_data)
        if size not in self._resolved:
            self._resolved[size] = self.settings.estimator.resolve(curvature)
        return self._resolved[size]

    def _trainable(self, optimizers: Sequence[Optimizer]) -> list[str]:
        trained = coupled_decay(optimizers)
        return [name for name, p in self.parameters.items() if p.requires_grad and p in trained]

    def _candidates(self, optimizers: Sequence[Optimizer]) -> list[str]:
        subset = set(self.subset)
        return [name for name in self._trainable(optimizers) if name in subset]

    def _decay_by_group(self, optimizers: Sequence[Optimizer]) -> dict[int, float]:
        decay = coupled_decay(optimizers)
        largest: dict[int, float] = {}
        for name, index in self.prior.precision.group_of.items():
            if value := decay.get(self.parameters[name]):
                largest[index] = max(value, largest.get(index, 0))
        return largest

    def _group_labels(
        self, optimizers: Sequence[Optimizer], saved: dict[str, Any] | None
    ) -> dict[str, str]:
        """A fixed prior has one group for each weight decay that the optimizers use."""
        if not self.is_fixed:
            return group_labels(self.subset, self.settings.prior)
        if saved:  # The optimizers may have gained groups since.
            names = [name.partition("/")[2] for name in saved["precision"]]
            return {name: names[index] for name, index in saved["group_of"].items()}
        decay = coupled_decay(optimizers)
        labels = {name: f"decay_{decay.get(self.parameters[name], 0):g}" for name in self.subset}
        return labels if len(set(labels.values())) > 1 else group_labels(self.subset, "scalar")
