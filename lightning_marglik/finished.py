"""A trained model with the objective that training had, and no Trainer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from lightning_marglik.batches import batches_of, transferred
from lightning_marglik.cross_validation import Origin
from lightning_marglik.errors import SetupError
from lightning_marglik.hyperparameters import declared
from lightning_marglik.likelihoods.general import GeneralLoss
from lightning_marglik.objective import Objective
from lightning_marglik.priors import parameters_of
from lightning_marglik.ranks import Ranks
from lightning_marglik.reading.isolation import set_until_exit
from lightning_marglik.reading.modes import Modes
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.tuning.settings import Settings
from lightning_marglik.tuning.state import State
from lightning_marglik.watching.branches import as_in_training, modes_for
from lightning_marglik.watching.rehearsal import read_step
from lightning_marglik.watching.size import Counting

Initial = nn.Module | Mapping[str, Tensor]

_IDLE = SimpleNamespace(training=False, validating=False, testing=False, predicting=False)


@dataclass(frozen=True)
class Finished:
    """A run that is over.

    Attributes:
        objective: With the model.
        moved: The weights that training has moved.
        counting: How its examples are counted.
        seed: For all that is drawn.
        state: The tuner's, if the run had one.
        reading: The options of ``read_step``.
    """

    objective: Objective
    moved: list[str]
    counting: Counting
    seed: int
    state: State | None = None
    reading: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def untuned(
        cls,
        model: nn.Module,
        likelihood: str | nn.Module | None,
        *,
        temperature: float = 1.0,
        n_data: int | None = None,
        seed: int = 0,
    ) -> "Finished":
        """Of which only the model is known."""
        objective = Objective(model, likelihood, temperature)
        objective.modes = as_in_training(model, Modes()) if model.training else Modes()
        moved = [name for name, p in objective.parameters.items() if p.requires_grad]
        return cls(objective, moved, Counting(n_data), seed)

    @classmethod
    def tuned(cls, model: nn.Module, settings: Settings, saved: dict[str, Any]) -> "Finished":
        """From a tuner's ``saved`` state."""
        if not saved:
            raise SetupError(
                "The tuner has not been fitted in this process. Run `trainer.fit`, or give it its "
                "state from a checkpoint with `load_state_dict`."
            )
        objective = Objective(model, settings.likelihood, settings.temperature)
        state, watched = State.loaded(saved, objective.device), saved["watched"]
        if missing := [name for name in state.covered if name not in objective.parameters]:
            raise SetupError(f"This is not the model that was tuned: it lacks {missing}.")
        objective.modes = Modes(**watched["modes"])
        parameters = objective.parameters.items()
        moved = [name for name, p in parameters if p.requires_grad or name in state.covered]
        n_data = settings.n_data and int(settings.n_data)
        counting = Counting(n_data, is_time_major=watched["is_time_major"])
        reading = {"last": watched["last"], "checks": settings.check_loss}
        return cls(objective, moved, counting, settings.seed, state, reading)

    def batches(self, loader: Iterable[Any], tick: Callable[[], object]) -> Iterator[Snapshot]:
        """As ``training_step`` would get them. ``tick`` is called after each."""
        model, device = self.objective.model, self.objective.device
        for index, batch in enumerate(batches_of(loader)):
            if hasattr(model, "transfer_batch_to_device"):
                with ExitStack() as stack:
                    if getattr(model, "_trainer", True) is None:  # A hook may ask for the stage.
                        set_until_exit(stack, model, "_trainer", _IDLE)
                    batch = Snapshot.of(transferred(batch, model, device), waits=True)
            yield self.counting.counted(Snapshot.around(batch), loader, index)
            tick()

    def as_trained(
        self, batches: Sequence[Snapshot], loader: Any, **options: Any
    ) -> Sequence[Snapshot]:
        """Make the objective the one that training had, and give its ``batches`` or their tapes."""
        objective, model = self.objective, self.objective.model
        if batches and hasattr(model, "training_step"):
            is_read = bool(objective.reader or (self.state and self.state.loss.is_read))
            if not hasattr(model, "marglik_step") and (is_read or not objective.likelihood):
                options = {"loader": loader, "seed": self.seed, **self.reading, **options}
                batches = read_step(objective, batches, self.moved, self.counting, **options)
            if isinstance(objective.likelihood, GeneralLoss):
                raise SetupError(
                    "The loss in `training_step` is not a likelihood that the tuner knows, so only "
                    "its decay can be tuned. To judge what `forward` returns by one that it knows, "
                    "pass `likelihood=` to `assess` or `log_evidence`."
                )
            if not objective.reader:
                ranks = Ranks(objective.device)
                objective.modes = modes_for(objective, batches[0], self.moved, ranks)
        held = declared(model).values()  # The model's own values go with its weights.
        values = self.state.values.items() if self.state else ()
        objective.assign({n: x for n, x in values if objective.hyperparameters.get(n) not in held})
        return batches

    def began(self, initial: Initial | None) -> Origin:
        """Where training did, as far as that is known."""
        if initial is not None:
            weights = parameters_of(initial) if isinstance(initial, nn.Module) else initial
            if missing := [name for name in self.moved if name not in weights]:
                raise SetupError(
                    f"`initial` must be built as the model is, and it lacks {missing[:3]}."
                )
            return Origin({name: weights[name].detach() for name in self.moved}, [])
        return self.state.origin if self.state else Origin()
