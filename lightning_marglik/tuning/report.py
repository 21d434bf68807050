"""What a fit changed, in a few plain lines."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

import torch

_MOST_NAMES = 3
_LAST_UPDATES = 3
_MOST_DRIFT = 1.5
_FAR_LESS = 0.6
_NEXT = "For the error to expect on new data, call `tuner.assess(model, loader)`."


@dataclass(frozen=True, repr=False)
class Report:
    """Prints what the tuner changed, whether that settled, and anything to distrust.

    Attributes:
        changes: A sentence each on the decay, the declared hyperparameters and the fit.
        settled: Whether every value stayed within a factor of 1.5 over the last three updates.
        cautions: A sentence for each reason to doubt the result.
        updates: How many were made.
    """

    changes: tuple[str, ...]
    settled: bool
    cautions: tuple[str, ...]
    updates: int

    def __repr__(self) -> str:
        count = f"{self.updates or 'no'} update{'s' * (self.updates > 1)}"
        state = "settled" if self.settled else "had not settled when training ended"
        title = f"MarginalLikelihoodTuner made {count}" + (
            f" and {state}." if self.updates else "."
        )
        return "\n  ".join([title, *self.changes, *self.cautions, *[_NEXT] * bool(self.updates)])


def report_on(history: Sequence[Mapping[str, Any]], state: Mapping[str, Any]) -> Report:
    """Write the report from the tuner's ``history`` and its saved ``state``."""
    changes = _declared_values(state.get("hyperparameters", {}))
    if "weight_decay" in state:
        changes.insert(0, _decay_change(history, state["own_weight_decay"], state["weight_decay"]))
    if history and (accuracy := history[-1].get("training_accuracy") or 0) > 0:
        changes.append(f"The network predicts {accuracy:.1%} of its sampled training labels.")
    cautions = _cautions(history, state) if state else ()
    return Report(tuple(changes), _has_settled(history), tuple(cautions), len(history))


def _decay_change(
    history: Sequence[Mapping[str, Any]], own: Mapping[str, float], now: Mapping[str, float]
) -> str:
    if not now:
        return "The weight decay was left to your optimizer."
    if changed := [key for key in now if now[key] != own.get(key, 0)]:
        parts = [
            f"{key} was {'raised' if now[key] > own.get(key, 0) else 'lowered'} "
            f"from {own.get(key, 0):.3g} to {now[key]:.3g}{_usually(history, key, now[key])}"
            for key in changed
        ]
        return f"In your optimizer's units, {some(parts)}."
    past = [pair for record in history for pair in record.get("weight_decay", {}).items()]
    if added := [value for key, value in past if value > own.get(key, 0)]:
        return f"The weight decay rose as far as {max(added):.3g}, and ended at your own."
    if not history:
        return "Training was your own; nothing was added."
    if not history[-1].get("has_begun_to_fit", True):
        return "The network has not begun to fit its data, so nothing was added."
    return "Your recipe already regularises enough; nothing was added."


def _usually(history: Sequence[Mapping[str, Any]], key: str, last: float) -> str:
    """The last decay can be far from the usual one, most of all as a learning rate dies away."""
    usual = median([r.get("weight_decay", {}).get(key, last) for r in history] or [last])
    is_near = max(usual, last) <= _MOST_DRIFT * min(usual, last)
    return "" if is_near else f" (its median over the updates was {usual:.3g})"


def _declared_values(values: Mapping[str, torch.Tensor]) -> list[str]:
    parts = [
        f"{name} = {value.mean():.3g}" + " on average" * (value.numel() > 1)
        for name, value in values.items()
        if not name.startswith("prior_precision")
    ]
    return [f"It ended with {some(parts)}."] if parts else []


def _has_settled(history: Sequence[Mapping[str, Any]]) -> bool:
    """Judges what training gets: the decay and the declared values, but not the precision."""
    last = [r["hyperparameters"] | r.get("weight_decay", {}) for r in history[-_LAST_UPDATES:]]
    if len(last) < _LAST_UPDATES:
        return False
    names = [name for name in last[-1] if not name.startswith("prior_precision")]
    sizes = (torch.tensor([values.get(name, 0.0) for values in last]).abs() for name in names)
    return all(bool((size.amax(0) <= _MOST_DRIFT * size.amin(0)).all()) for size in sizes)


def _cautions(history: Sequence[Mapping[str, Any]], state: Mapping[str, Any]) -> Iterator[str]:
    if skipped := state.get("skipped"):
        yield f"Estimates that were skipped with a warning, and changed nothing: {skipped}."
    if history and (unused := set.intersection(*({*r.get("unused", ())} for r in history))):
        yield f"No sampled loss depended on {some(sorted(unused))}, which kept their first values."
    if 0 < len(history) < _LAST_UPDATES:
        yield "So few updates can do little. `every_n_steps` makes more of them."
    if history and history[-1].get("is_upper_estimate"):
        yield "The log determinant is an upper estimate, so the logged evidence is too low."
    fallbacks = history[-1].get("fallbacks", {}) if history else {}
    if matrices := [name for name, block in fallbacks.items() if "vector" not in block]:
        yield f"K-FAC could not factor {some(matrices)}, and approximates them otherwise."
    if exempt := state.get("exempt"):
        yield f"No decay reached {some(exempt)}, which have weight_decay=0 beside decayed weights."
    felt = [r["felt"] for r in history[-_LAST_UPDATES:] if r.get("has_begun_to_fit")]
    if state["run"]["decay"]["is_whole"] or len(felt) < _LAST_UPDATES:
        return
    if (mean := fmean(felt)) < _FAR_LESS:
        yield (
            f"Training feels {max(0, mean):.0%} of the decay that the evidence asks for. More can "
            'cost accuracy; if the network is overconfident, `apply="all"` is worth a try.'
        )


def some(parts: Sequence[str]) -> str:
    """The first few, and how many more there are."""
    rest = f", and {len(parts) - _MOST_NAMES} more" if len(parts) > _MOST_NAMES else ""
    return ", ".join(parts[:_MOST_NAMES]) + rest
