"""What this package raises. Each message names the cause and the way out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_marglik.devices import is_out_of_memory


class MarglikError(RuntimeError):
    """The base of every error that this package raises."""


class SetupError(MarglikError, ValueError):
    """The model, the data or an argument is unsupported or ambiguous."""


class UnreadableError(SetupError):
    """``training_step`` does not show a likelihood, or cannot be repeated."""


class OutdatedError(MarglikError):
    """A sampled step has other terms than expected. The tuner reads the sample again."""


class TooLargeError(MarglikError):
    """An estimator would need more memory than its ``max_memory``."""


class NonFiniteError(MarglikError):
    """The evidence or its gradient is NaN or infinite. The tuner skips such an update."""


class OutOfRoomError(NonFiniteError):
    """The device ran out of memory. The tuner tries smaller pieces, and then skips the update."""


@contextmanager
def blamed(kinds: Any, explain: Callable[[Exception], MarglikError]) -> Iterator[None]:
    """Give errors of these ``kinds`` an explanation. Running out of memory is never one of them."""
    try:
        yield
    except kinds as error:
        if isinstance(error, MarglikError) or is_out_of_memory(error):
            raise
        raise explain(error) from error


@contextmanager
def room_failures() -> Iterator[None]:
    """Turn each device's way of running out of memory into one error."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MarglikError) or not is_out_of_memory(error):
            raise
        raise OutOfRoomError(str(error)) from error


@contextmanager
def numerical_failures() -> Iterator[None]:
    """Turn a failed factorisation, an overflow or a problem grown too large into one error."""
    try:
        yield
    except Exception as error:
        if isinstance(error, TooLargeError):
            raise NonFiniteError(str(error)) from error
        # A failure in `forward` comes wrapped in advice on how to read the batch.
        cause = error.__cause__ if isinstance(error, SetupError) else error
        if not isinstance(cause, torch.linalg.LinAlgError | ArithmeticError):
            raise
        raise NonFiniteError(f"{type(cause).__name__}: {cause}") from cause
