"""Everything that a run's tuning knows, in one value. Checkpoints hold it."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from lightning_marglik.cross_validation import Origin
from lightning_marglik.errors import SetupError
from lightning_marglik.likelihoods import Likelihood
from lightning_marglik.priors import Prior

# The fields that a checkpoint holds as they are, and its key for each.
_SAVED_AS = {name: name for name in ("covered", "anchors", "offsets", "n_data", "n_observations")}
_SAVED_AS |= {
    "pretrained": "pretrained",
    "initial": "initial",
    "confusions": "confusions",
    "estimator_memory": "calibration",
    "estimate": "estimate",
    "hyper_optimizer": "updater",
}


@dataclass(frozen=True)
class Dose:
    """How much of the prior the latest update put in force.

    Attributes:
        is_whole: Whether the prior stands in for the optimizers' decay, as a penalty would.
        fraction: Otherwise, the share that is added of the most that may be.
        changes: What that adds to each weight's decay, in its optimizer's units.
        gains: How far each weight's optimizer moves it, for a unit of rate and of gradient.
        goal: The misfit that the added decay holds the network at.
        goal_is_for: The name of the leading likelihood when the stand-in was last fitted.
    """

    is_whole: bool = False
    fraction: float = 0.0
    changes: dict[str, float] = field(default_factory=dict)
    gains: dict[str, float] = field(default_factory=dict)
    goal: float | None = None
    goal_is_for: str | None = None


@dataclass(frozen=True)
class Inputs:
    """For the weights whose inputs have precisions of their own, by name."""

    hidden: list[str] = field(default_factory=list)  # Those whose inputs are hidden units.
    relevance: dict[str, torch.Tensor] = field(default_factory=dict)
    haste: dict[str, float] = field(default_factory=dict)  # Multiplies the further decay.
    is_swept: bool = False


@dataclass(frozen=True)
class LossScale:
    """How the loss that training minimises relates to the likelihood.

    Attributes:
        called: For each term, whether ``training_step`` gets its loss by calling the likelihood.
        factor: The training loss over the declared one: 64 for a sum over batches of 64. ``None``
            until it has been measured.
        is_read: Whether the objective was read from ``training_step``.
        unit: How much the terms' own loss changes when their mean log likelihood changes by one.
    """

    called: list[bool]
    factor: float | None = None
    is_read: bool = False
    unit: float | None = None

    @property
    def per_nat(self) -> float:
        """How much the training loss changes when the mean log likelihood changes by one."""
        return (self.factor or 1) * (self.unit or 1)

    def of(self, losses: Iterable[tuple[Likelihood, bool]]) -> "LossScale":
        """The same for these likelihoods, at their present values, and whether each is called."""
        pairs = list(losses)
        units = {1.0 if called else likelihood.usual_scale() for likelihood, called in pairs}
        if len(units) > 1 and any(called for _, called in pairs):
            raise SetupError(
                "With several terms, `training_step` must get each Gaussian term's loss by "
                "calling its likelihood. `F.mse_loss` would leave out the noise that weighs it."
            )
        return replace(self, called=[called for _, called in pairs], unit=max(units))


@dataclass(frozen=True)
class State:
    """An update makes a new one. The decay in force is derived from it, by ``Decay``.

    Attributes:
        prior: The evidence's precisions, and the mean.
        values: The declared hyperparameters.
        dose: How much of the prior training gets.
        covered: The weights in the prior and in the log determinant.
        anchors: For each layer that feeds a normalisation, its weights' first squared norms.
        n_data: The size of the data set.
        n_observations: The labels, tokens or numbers in it.
        loss: The training loss's scale.
        pretrained: The matrices that were not random at the start, or ``None`` if that is unknown.
        initial: A pretrained network's trainable weights at the start, for cross-validation.
        confusions: For each tuned share of wrong labels, what ``Ridge.wrong_labels`` found.
        estimator_memory: What the estimator left for the next update.
        estimate: The last measured log determinant, as ``Earlier``'s fields and its ``step``.
        hyper_optimizer: Its state, and its scheduler's.
        offsets: Output biases that stay out of the prior, as they hold the targets' large mean.
        inputs: What goes with the precisions that single inputs have.
        is_tuned: Whether an update has set the precisions, which are otherwise the user's.
    """

    prior: Prior
    values: dict[str, torch.Tensor]
    dose: Dose
    covered: list[str]
    anchors: list[dict[str, float]]
    n_data: int
    n_observations: float
    loss: LossScale
    offsets: list[str]
    pretrained: list[str] | None = None
    initial: dict[str, torch.Tensor] = field(default_factory=dict)
    confusions: dict[str, dict[str, Any]] = field(default_factory=dict)
    estimator_memory: dict[str, Any] = field(default_factory=dict)
    estimate: dict[str, Any] = field(default_factory=dict)
    hyper_optimizer: dict[str, Any] = field(default_factory=dict)
    inputs: Inputs = field(default_factory=Inputs)
    is_tuned: bool = False

    @property
    def scale_free(self) -> set[str]:
        """The anchored weights."""
        return {name for layer in self.anchors for name in layer}

    @property
    def origin(self) -> Origin:
        """What is known of the weights that training began with."""
        mean = {n: x for n, x in self.prior.mean.items() if n in (self.pretrained or ())}
        return Origin(mean | self.initial, self.pretrained)

    def hyperparameters(self) -> dict[str, torch.Tensor]:
        """A copy on the CPU of the declared values, and of the precisions that are in use."""
        groups = self.prior.groups(self.covered)
        values = {name: self.prior.precision.values[i] for name, i in groups.items()} | self.values
        return {name: value.to("cpu", copy=True) for name, value in values.items()}

    def saved(self) -> dict[str, Any]:
        """Tensors and plain values: the parts of a checkpoint that :meth:`loaded` reads."""
        precision = self.prior.precision
        run = {key: getattr(self, name) for name, key in _SAVED_AS.items()} | {
            "precision": dict(zip(self.prior.names, precision.values.tolist(), strict=True)),
            "group_of": precision.group_of,
            "ratios": precision.ratios,
            "mean": self.prior.mean,
            "decay": asdict(self.dose),
            "inputs": asdict(self.inputs),
            "called": self.loss.called,
            "loss_factor": self.loss.factor,
            "is_read": self.loss.is_read,
            "loss_unit": self.loss.unit,
        }
        return {"hyperparameters": self.hyperparameters(), "run": run}

    @classmethod
    def loaded(cls, saved: dict[str, Any], device: torch.device) -> "State":
        """The state in a checkpoint of the present format."""
        run = saved["run"]
        labels = [name.partition("/")[2] for name in run["precision"]]
        prior = Prior.over({name: labels[i] for name, i in run["group_of"].items()}, device)
        prior = prior.at(run["precision"], run["group_of"]).with_ratios(run["ratios"])
        values = saved["hyperparameters"]
        mean = {name: value.to(device) for name, value in run["mean"].items()}
        return cls(
            prior=replace(prior, mean=mean),
            values={name: value for name, value in values.items() if name not in prior.names},
            dose=Dose(**run["decay"]),
            inputs=Inputs(**run["inputs"]),
            loss=LossScale(run["called"], run["loss_factor"], run["is_read"], run["loss_unit"]),
            **{name: run[key] for name, key in _SAVED_AS.items()},
        )
