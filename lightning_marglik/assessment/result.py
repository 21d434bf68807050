"""An assessment, and how it reads."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lightning_marglik.errors import SetupError
from lightning_marglik.priors import parameters_of


@dataclass(frozen=True, eq=False, repr=False)
class Assessment:
    """What to expect of a model on new examples. It prints as a few lines.

    Rows and indices are in the order of ``loader.dataset``. An example that the sampler never
    draws, or that a sample left out, has a row of NaN.

    Attributes:
        error: On new examples that are labelled as these were: the share of wrong predictions, or
            a regression's root mean squared error, in the loss's units.
        error_stderr: Its standard error, which includes the method's usual bias.
        training_error: The same on the training data.
        log_likelihood: Of one new example, at the network's own temperature. For a regression it
            is that of normal errors of the size ``error``.
        log_likelihood_stderr: Its standard error, from the choice of examples.
        out_of_sample: For each example, a prediction that has not seen its label: numbers, or
            probabilities as cleanlab takes them. Those have a column for each class, two for one
            binary label, or one for each of several labels.
        targets: The given classes, labels or numbers, with NaN for those that were not assessed.
        n_examples: How many were.
        doubts: The reasons, if any, not to trust it.
        temperature: What to divide the logits by, for the true labels. A regression has ``None``.
        wrong_share: A lower bound on the share of wrong labels, or ``None`` likewise.
        label_probabilities: Of each example's true label given the one that it has, with the
            columns of ``out_of_sample``, or ``None`` likewise.
        suspects: The examples whose label is more likely wrong than right, the likeliest first.
        target_spread: The standard deviation of a regression's targets.
        last_layer: The weights that the logits are proportional to, if there are such.
    """

    error: float
    error_stderr: float
    training_error: float
    log_likelihood: float
    log_likelihood_stderr: float
    out_of_sample: Tensor
    targets: Tensor
    n_examples: int
    doubts: list[str]
    temperature: float | None = None
    wrong_share: float | None = None
    label_probabilities: Tensor | None = None
    suspects: list[int] = field(default_factory=list)
    target_spread: float | None = None
    last_layer: dict[str, Tensor] = field(default_factory=dict)

    @torch.no_grad()
    def calibrate(self, model: nn.Module) -> None:
        """Divide the model's last linear layer by the temperature. A second call does nothing."""
        if self.temperature is None:
            raise SetupError("A regression has no temperature. Its errors have the size `error`.")
        if not self.last_layer:
            raise SetupError(
                "The logits do not come from a trained linear layer that serves nothing else. "
                f"Divide them by the temperature, {self.temperature:.3g}, yourself."
            )
        weights = parameters_of(model)
        cooled = {name: x / self.temperature for name, x in self.last_layer.items()}
        if not any(
            all(name in weights and weights[name].cpu().equal(x) for name, x in values.items())
            for values in (self.last_layer, cooled)
        ):
            raise SetupError("This model's last layer is not the one assessed. Assess it again.")
        for name, value in cooled.items():
            weights[name].copy_(value)

    def __repr__(self) -> str:
        style = ".3g" if self.temperature is None else ".1%"
        lines = [
            f"Expected {'RMSE' if self.temperature is None else 'error'} on new examples: "
            f"{self.error:{style}} ± {2 * self.error_stderr:{style}} (two standard errors). "
            f"On the {self.n_examples:,} assessed ones it is {self.training_error:{style}}."
        ]
        if self.temperature is not None:
            lines.append(
                f"Temperature: {self.temperature:.2f}. `calibrate(model)` divides the logits by it."
            )
            lines.append(
                f"Wrong labels: {self.wrong_share:.0%} or more, which the error includes. "
                f"`suspects` lists {len(self.suspects):,} examples."
                if self.wrong_share
                else "Wrong labels: there is no sign of any."
            )
        return "\n".join([*lines, *(f"Caution: {doubt}" for doubt in self.doubts)])
