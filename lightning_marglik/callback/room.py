"""Work that runs out of memory is tried again in smaller pieces.

It works in float32, on batches that may have been sized for mixed precision.
"""

from collections.abc import Callable

from lightning_marglik.errors import OutOfRoomError

_MOST_PIECES = 64
_WAY_OUT = 'Use smaller batches, fewer `max_examples`, or `subset="last_layer"`.'


class Room:
    """Remembers how many pieces of a batch have fitted. Ranks fail together, so they agree."""

    def __init__(self) -> None:
        self._pieces = 1

    def fit[T](self, work: Callable[[int], T], failure: type[Exception] = OutOfRoomError) -> T:
        """The result of ``work(pieces)`` for the fewest pieces that fit, or else a ``failure``."""
        pieces = self._pieces
        while True:
            try:
                result = work(pieces)
            except OutOfRoomError:
                if pieces >= _MOST_PIECES:
                    cause = f"The tuner ran out of memory, even with each batch in {pieces} pieces."
                    break
            except Exception as error:
                if pieces == self._pieces:
                    raise
                cause = f"The tuner ran out of memory, and pieces of a batch failed: {error}"
                break
            else:
                self._pieces = pieces
                return result
            pieces *= 2  # Outside the handler, whose traceback would hold the tensors.
        raise failure(f"{cause} {_WAY_OUT}")
