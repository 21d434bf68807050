"""Carry a result from a spawned or forked process to the one that started it.

Lightning returns only the weights and the metrics, and runs no hook in the main process.
"""

import os
import tempfile
import uuid
import weakref
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import torch


class Mailbox:
    """A temporary file, which exists only between :meth:`post` and :meth:`take`."""

    def __init__(self, path: Path | None = None, owner: int | None = None) -> None:
        self._path = path or Path(tempfile.gettempdir(), f"lightning_marglik-{uuid.uuid4()}.pt")
        self._owner = owner or os.getpid()
        if path is None:
            weakref.finalize(self, self._path.unlink, missing_ok=True)

    def post(self, message: dict[str, Any]) -> None:
        """Leave tensors and plain values for the process that made the mailbox."""
        self._path.touch(0o600)
        torch.save(message, self._path)

    def take(self) -> dict[str, Any] | None:
        """The message, once, and only in that process."""
        if os.getpid() != self._owner or not self._path.exists():
            return None
        message = torch.load(self._path, "cpu", weights_only=True)
        self._path.unlink()
        return message

    def __reduce__(self) -> Any:
        """A copy has a mailbox of its own, unless it is on its way to a spawned process."""
        return Mailbox, (self._path, self._owner) if get_spawning_popen() else ()
