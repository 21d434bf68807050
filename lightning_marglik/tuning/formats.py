"""The versions of the state that the tuner saves in checkpoints."""

from typing import Any

from lightning_marglik.errors import SetupError

FORMAT = 3


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """``state`` in the present format."""
    version = state.get("format", FORMAT)
    if version > FORMAT:
        raise SetupError(
            f"The checkpoint's tuner state has format {version}, and this version reads up to "
            f"{FORMAT}. Upgrade lightning_marglik."
        )
    if version == 1:
        # It knew one way to decay, the whole prior, which stays until an update. Its calibration
        # does not say which estimate it was measured against, so that update measures it again.
        run = state["run"] | {"decay": {"is_whole": True}, "calibration": {}}
        run |= {"is_read": False, "offsets": [], "ratios": {}, "inputs": {}, "pretrained": None}
        state = state | {
            "format": 2,
            "run": run,
            "schedule": state["schedule"] | {"is_urgent": False},
        }
    if version <= 2:  # The rest is found again in the first step.
        last = next(((x["epoch"], x["step"] - 1) for x in state["history"][::-1]), None)
        state = state | {
            "format": 3,
            "run": state["run"] | {"loss_unit": None, "initial": {}},
            "watched": {"modes": {}, "last": last, "is_time_major": False},
        }
    return state
