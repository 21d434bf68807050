"""What the tuner reads from a Trainer, and the one thing that it rearranges in it."""

import random
from typing import Any

from lightning_marglik.curvature import Sample
from lightning_marglik.errors import SetupError
from lightning_marglik.ranks import Ranks
from lightning_marglik.snapshots import Snapshot
from lightning_marglik.tuning.settings import Settings
from lightning_marglik.watching.size import Counting

_REFUSED = (
    "FSDPStrategy",
    "DeepSpeedStrategy",
    "ModelParallelStrategy",
    "XLAStrategy",
    "SingleDeviceXLAStrategy",
)


def is_a(thing: Any, *class_names: str) -> bool:
    """``isinstance`` by name, since each of Lightning's two namespaces has its own classes."""
    return any(base.__name__ in class_names for base in type(thing).__mro__)


def require_whole_weights(trainer: Any) -> None:
    """Refuse a strategy that shards them."""
    if is_a(trainer.strategy, *_REFUSED):
        raise SetupError(
            f"{type(trainer.strategy).__name__} is not supported: the tuner needs all the weights "
            'on each rank, as plain tensors. Use one device or `strategy="ddp"`.'
        )


def counting(trainer: Any, settings: Settings) -> Counting:
    """How the examples of its loaders are counted."""
    n_data = settings.n_data and int(settings.n_data)
    return Counting(n_data, trainer.world_size, trainer.num_training_batches)


def scaler(trainer: Any) -> Any:
    """The gradient scaler, if there is one."""
    return getattr(trainer.precision_plugin, "scaler", None)


def ranks(trainer: Any) -> Ranks:
    """The processes that train."""
    return Ranks(trainer.strategy.root_device, trainer.global_rank, trainer.world_size)


def is_spawned(trainer: Any) -> bool:
    """Whether this process was started for the fit, and has a copy of the user's tuner."""
    return is_a(trainer.strategy.launcher, "_MultiProcessingLauncher")


def may_unfreeze(trainer: Any) -> bool:
    """Whether a callback is there to unfreeze layers later."""
    return any(is_a(callback, "BaseFinetuning") for callback in trainer.callbacks)


def sample(trainer: Any, settings: Settings, batches: list[Snapshot]) -> Sample:
    """The seed follows from the step, so a resumed run draws what the whole run would have."""
    seed = random.Random(f"{settings.seed} {trainer.global_step}").getrandbits(31)
    size = counting(trainer, settings).size(trainer.train_dataloader)  # Loaders may be reloaded.
    return Sample(batches, ranks(trainer), size, seed)


def follow_checkpoint_editors(trainer: Any, tuner: Any) -> None:
    """Move behind callbacks that rewrite checkpoints, such as ``WeightAveraging``.

    Otherwise they would replace the tuned hyperparameters. Lightning is going through the old list.
    """
    callbacks = trainer.callbacks
    last = max(i for i, each in enumerate(callbacks) if _edits_checkpoints(each))
    before = [each for each in callbacks[: last + 1] if each is not tuner]
    trainer.callbacks = [*before, tuner, *callbacks[last + 1 :]]


def _edits_checkpoints(callback: Any) -> bool:
    """Those that save them must stay last, or they would miss the update of the step they save."""
    has_hook = type(callback).on_save_checkpoint.__qualname__ != "Callback.on_save_checkpoint"
    return has_hook and not is_a(callback, "Checkpoint")
