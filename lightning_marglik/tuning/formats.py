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
        state = state | {"format": 2, "run": run}
    if version <= 2:  # The rest is found again in the first step.
        last = next(((x["epoch"], x["step"] - 1) for x in state["history"][::-1]), None)
        fresh: dict[str, Any] = {
            key: {} for key in ("initial", "calibration", "estimate", "confusions")
        }
        state = state | {
            "format": 3,
            "run": state["run"] | fresh | {"decay": _dose(state), "loss_unit": None},
            "watched": {"modes": {}, "last": last, "is_time_major": False},
        }
    return state


def _dose(state: dict[str, Any]) -> dict[str, Any]:
    """Format 2 held a share of the prior. The decay that it came to stays until an update."""
    run, own = state["run"], state.get("own_weight_decay", {})
    groups = [name.replace("prior_precision", "weight_decay") for name in run["precision"]]
    changes = {key: now - own.get(key, 0) for key, now in state.get("weight_decay", {}).items()}
    by_weight = {name: changes.get(groups[run["group_of"][name]]) for name in run["covered"]}
    return {
        "is_whole": run["decay"]["is_whole"],
        "fraction": min(1.0, run["decay"].get("fraction") or 0.0),
        "changes": {name: change for name, change in by_weight.items() if change},
        "gains": {name: 1 / x for name, x in run["decay"].get("divisors", {}).items()},
    }
