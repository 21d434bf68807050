"""Learn from a first step how the model's batches become terms."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_marglik.batches import logits_of, output_and_target
from lightning_marglik.curvature.guard import guarded
from lightning_marglik.errors import NonFiniteError, SetupError, UnreadableError, blamed
from lightning_marglik.likelihoods import Likelihood
from lightning_marglik.objective import Objective
from lightning_marglik.ranks import Ranks
from lightning_marglik.reading.reader import Reader
from lightning_marglik.reading.tape import OWN_STEP, Tape
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.term import Term
from lightning_marglik.watching.recorder import Recorder


class FirstStep:
    """Waits for a step to show its loss, unless ``marglik_step`` describes that.

    Args:
        objective: As it is declared, with no reader.
        batch: The step's.
        index: Of that batch in its epoch.
        is_new: Whether the fit is. The likelihoods that the step calls then start from its targets.

    Attributes:
        recorder: ``None`` if there is nothing to wait for.
    """

    def __init__(self, objective: Objective, batch: Any, index: int, is_new: bool) -> None:
        self.objective = objective
        self.batch = Snapshot.of(batch)
        self.index = index
        self.recorder: Recorder | None = None
        self._stack = ExitStack()
        if hasattr(objective.model, "marglik_step"):
            return
        self.recorder = Recorder(objective.model, batch, objective.likelihood)
        self._stack.callback(self.recorder.close)

        def start(likelihood: Any, args: tuple[Tensor, ...]) -> None:
            if is_new and args[1:]:  # With no collective, as another rank may make no such call.
                likelihood.start_from(args[1].detach().flatten().cpu())

        for module in objective.model.modules():
            if isinstance(module, Likelihood) and any(module.children()):
                self._stack.enter_context(module.register_forward_pre_hook(start))

    @contextmanager
    def taken(self) -> Iterator[Snapshot | None]:
        """The batch, or the step's tape, unless it has none yet. The block is not recorded."""
        if not self.recorder:
            yield self.batch
            return
        tape = self.recorder.tape()
        if tape:
            self.close()  # Running the tape must not start the likelihoods again.
        with self.recorder.paused():
            yield tape

    def close(self) -> None:
        """Stop waiting."""
        self._stack.close()

    def require_one_loss(self) -> None:
        """Call it once the step is over."""
        if self.recorder and self.recorder.backward_passes > 1 and not self.objective.likelihood:
            raise UnreadableError(
                "`training_step` backpropagates several losses, and the evidence is of one. If "
                "they are the same loss, as in sharpness-aware training, name it with "
                f"`likelihood=`. Adversarial losses have no evidence. Otherwise: {OWN_STEP}"
            )


def start_from(objective: Objective, target: Tensor, ranks: Ranks) -> None:
    """Give the likelihood a start from every rank's targets, and all ranks the same values."""
    if objective.likelihood and objective.hyperparameters:
        objective.likelihood.start_from(torch.cat(ranks.gather(target.detach().flatten().cpu())))
    objective.assign(ranks.agree({n: h.value.cpu() for n, h in objective.hyperparameters.items()}))


def reading(
    declared: Objective, tape: Tape, names: Collection[str], ranks: Ranks, *, checks: bool
) -> Objective:
    """The objective that reads tapes. If it cannot, a declared likelihood is taken at its word."""
    with guarded(declared, names, ranks):
        try:
            reader = Reader.of(
                declared.model,
                tape,
                declared.likelihood,
                is_only_named=declared.is_only_named,
                checks=checks,
            )
        except UnreadableError as error:
            reader, refusal = None, error
        outline = reader.outline if reader else None
        if any(other != outline for other in ranks.gather(outline)):
            raise NonFiniteError("The ranks' steps took different losses.")
        if not (reader or declared.likelihood):
            raise refusal
    return declared.reading(reader) if reader else declared


def forward_gives(term: Term, model: nn.Module, batch: Snapshot) -> Term | None:
    """The term of ``forward`` on the batch's inputs, if it has the output of ``term``."""
    # A `forward` that the step does not use may fail in any way.
    with suppress(SetupError), blamed(Exception, lambda error: SetupError(error)):
        output, target = output_and_target(model, batch.restored(model))
        output = logits_of(output)
        if output.squeeze().shape == term.output.squeeze().shape and torch.allclose(
            output.reshape_as(term.output), term.output
        ):
            return Term(output, target, term.likelihood)
    return None
