"""A callback base that the Trainers of ``lightning`` and of ``pytorch_lightning`` both accept."""

from importlib import import_module
from typing import TYPE_CHECKING

from lightning_utilities.core import rank_zero

# Whichever of the two is imported last claims the logger that they share. The user's keeps it.
_logger = rank_zero.log
_bases = [import_module(name).Callback for name in ("pytorch_lightning", "lightning.pytorch")]
if _logger.name != rank_zero.__name__:
    rank_zero.log = _logger

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:

    class Callback(*reversed(_bases)):
        """Both namespaces' ``Callback``."""


__all__ = ["Callback"]
