"""Check that ``training_step`` minimises the declared likelihood, and find the factor between them.

The prior's strength is relative to the loss, so any other loss would be regularised wrongly.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_marglik.curvature.guard import guarded
from lightning_marglik.devices import random_states, set_random_states
from lightning_marglik.errors import OutOfRoomError, SetupError
from lightning_marglik.hyperparameters import current
from lightning_marglik.likelihoods import Likelihood
from lightning_marglik.objective import Objective
from lightning_marglik.ranks import Ranks
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.term import Term
from lightning_marglik.watching.recording import Recording, Replay

_WAY_OUT = (
    "With neither `likelihood=` nor `marglik_step`, the tuner reads the step as it is written. "
    "Otherwise make `marglik_step` describe the same objective."
)


class LossCheck:
    """Watches one ``training_step``, and then compares gradients at the network's output.

    Attributes:
        called: The likelihoods that the step used as its loss.
        has_seen_a_loss: Whether anything was backpropagated.
        gradient_norm: The size of the gradient that was compared.
    """

    def __init__(
        self, objective: Objective, likelihoods: list[Likelihood], batch: Any, compare: bool
    ) -> None:
        self.called: set[nn.Module] = set()
        self.has_seen_a_loss = False
        self.gradient_norm = 0.0
        self._objective = objective
        self._batch = Snapshot.of(batch)
        self._random_states = random_states(objective.device)
        self._stack = ExitStack()
        self._recording = Recording(objective.model, self._stack) if compare else None
        for likelihood in set(likelihoods):
            self._stack.enter_context(likelihood.register_forward_hook(self._note_likelihood))

    def close(self) -> None:
        """Stop watching."""
        self._stack.close()

    def before_backward(self, loss_scale: float) -> None:
        """Keep the gradients of the coming backward pass, which carry ``loss_scale``."""
        self.has_seen_a_loss = True
        if self._recording:
            self._recording.loss_scale = loss_scale

    def factor(self, names: list[str], usual_norm: float) -> float | None:
        """The training loss over the declared one, or ``None`` if this step cannot tell.

        Differences that are small beside ``usual_norm`` pass: they may be mere rounding.
        """
        if not (self._recording and self._recording.calls and self.has_seen_a_loss):
            return None
        try:
            terms, pair = self._replay(self._recording, names)
        except OutOfRoomError:
            return None
        if pair is None or not all(g.isfinite().all() and g.any() for g in pair):
            return None
        actual, expected = pair
        factor = ((actual @ expected) / (expected @ expected)).item()
        self.gradient_norm = actual.norm().item()
        share = 0.05 if self._recording.is_coarse else 0.005
        if (actual - max(factor, 0) * expected).norm() > share * max(
            self.gradient_norm, usual_norm
        ):
            declared = " + ".join(type(term.likelihood).__name__ for term in terms)
            raise SetupError(
                f"The loss in `training_step` is not that of the declared likelihood, {declared}: "
                "their gradients at the network's output differ. The output must be logits (for "
                "Gaussian, the mean). Class weights, label smoothing and the weights of terms "
                f"must be declared. {_WAY_OUT}"
            )
        return factor

    def _replay(
        self, recording: Recording, names: list[str]
    ) -> tuple[list[Term], tuple[Tensor, Tensor] | None]:
        objective = self._objective
        with (
            guarded(objective, names, Ranks(objective.device)),
            ExitStack() as stack,
            torch.enable_grad(),
        ):
            set_random_states(objective.device, self._random_states)  # A step may draw targets.
            replay = Replay(recording, stack)
            terms = objective.terms(self._batch)
            pair = replay.gradients(torch.stack([self._loss(term) for term in terms]).sum())
        if replay.other_inputs and not hasattr(objective.model, "marglik_step"):
            raise SetupError(
                "`training_step` changes the inputs before the network sees them, so the "
                f"evidence would be for other data. {_WAY_OUT}"
            )
        return terms, pair

    def _loss(self, term: Term) -> Tensor:
        likelihood = term.likelihood
        loss = likelihood.forward if likelihood in self.called else likelihood.usual_loss
        output = term.output
        if term.example_weight is not None:  # The same gradient as the weighted mean's.
            shares = term.weighted(torch.ones_like(output)) * likelihood.mass(output, term.target)
            output = output.detach() + (output - output.detach()) * (shares / term.mass()).detach()
        return current(term.weight, output) * loss(output, term.target)

    def _note_likelihood(self, likelihood: nn.Module, _: Any, loss: Tensor) -> None:
        if loss.requires_grad:
            self.called.add(likelihood)
