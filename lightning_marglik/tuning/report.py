"""What a fit changed, in a few plain lines."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile, pairwise
from typing import Any

import torch

from lightning_marglik.tuning import policy

_MOST_NAMES = 3
_LAST_UPDATES = 3
_MOST_DRIFT = 1.5
_FIT = "The training misfit was {misfit:.1%}, for a goal of {goal:.1%}."
_LIMITS = {
    "not begun": "The network has not begun to fit its data.",
    "loose": f"{_FIT} It needed no more decay.",
    "close": f"{_FIT} The decay was still rising.",
    "evidence": f"{_FIT} The evidence asked for no more decay than it had.",
    "speed": f"{_FIT} A faster decay would have left the weights mostly noise.",
}
_NEXT = "For classes or a regression, `tuner.assess(model, loader)` gives the error to expect."


@dataclass(frozen=True, repr=False)
class Report:
    """Prints what the tuner changed, whether that settled, and anything to distrust.

    Attributes:
        changes: A sentence each on the decay, the declared hyperparameters and the fit.
        settled: Whether each declared value, and the whole prior's decay, stayed
            within a factor of 1.5 over the last three updates.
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
        changes[:0] = _decay_change(history, state)
    if state:
        found, values = state["run"]["confusions"].items(), state["hyperparameters"]
        changes += [_wrong_labels(each, values[name]) for name, each in found]
    if history and (accuracy := history[-1].get("training_accuracy") or 0) > 0:
        changes.append(f"The network predicts {accuracy:.1%} of its sampled training labels.")
    cautions = _cautions(history, state) if state else ()
    return Report(tuple(changes), _has_settled(history), tuple(cautions), len(history))


def mean_decay(
    history: Sequence[Mapping[str, Any]], key: str, own: float, distance: float
) -> float:
    """The mean of one decay since the tuner first changed it, weighed by the learning rate.

    Args:
        history: Each update's decays, and the ``distance`` at which they came into force.
        key: The decay's name.
        own: The user's.
        distance: The sum of the learning rates so far.
    """
    course = [(x["distance"], x["weight_decay"].get(key, own)) for x in history if "distance" in x]
    course = list(dropwhile(lambda point: point[1] == own, course))
    if not course or course[0][0] >= distance:
        return own
    spans = pairwise([*course, (distance, own)])
    total = sum(decay * (end - start) for (start, decay), (end, _) in spans)
    return total / (distance - course[0][0])


def _decay_change(history: Sequence[Mapping[str, Any]], state: Mapping[str, Any]) -> Iterator[str]:
    own, now = state["own_weight_decay"], state["weight_decay"]
    parts = [
        f"{key} was {'raised' if now[key] > own.get(key, 0) else 'lowered'} "
        f"from {own.get(key, 0):.3g} to {now[key]:.3g}"
        for key in now
        if now[key] != own.get(key, 0)
    ]
    if parts:
        is_whole = state["run"]["decay"]["is_whole"]
        yield f"In your optimizer's units, {some(parts)}{'' if is_whole else ' on average'}."
    else:
        yield "Nothing was added to your own weight decay."
    if state.get("settling", {}).get("is_done"):
        yield "The run ended on the mean of its last steps' weights, which are less noisy."
    judged = [record for record in history if "limit" in record]
    if judged and now:
        yield _LIMITS[_limit(judged[-1])].format(**judged[-1])
    elif now and not state["run"]["decay"]["is_whole"]:
        yield "No update has measured the fit, which the added decay follows."


def _limit(record: Mapping[str, Any]) -> str:
    """What limited the decay at an update, or else how the fit stood against its goal."""
    if record["limit"] != "goal":
        return str(record["limit"])
    if record["misfit"] >= policy.BEGUN:
        return "not begun"
    return "loose" if record["misfit"] > record["goal"] else "close"


def _declared_values(values: Mapping[str, torch.Tensor]) -> list[str]:
    parts = [
        f"{name} = {value.mean():.3g}" + " on average" * (value.numel() > 1)
        for name, value in values.items()
        if not name.startswith("prior_precision")
    ]
    return [f"It ended with {some(parts)}."] if parts else []


def _wrong_labels(found: Mapping[str, Any], share: torch.Tensor) -> str:
    if not found["share"]:
        return "There was no clear sign of wrong labels."
    kind = ", and some classes are confused with others" * ("confused" in found["pattern"])
    action = "Training left them out" if share else "The network never began to memorise them"
    return f"About {found['share']:.0%} of the labels look wrong{kind}. {action}."


def _has_settled(history: Sequence[Mapping[str, Any]]) -> bool:
    """Judges the declared values, and the decay unless it is meant to follow the fit."""
    last = [
        record["hyperparameters"] | ({} if "goal" in record else record.get("weight_decay", {}))
        for record in history[-_LAST_UPDATES:]
    ]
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


def some(parts: Sequence[str]) -> str:
    """The first few, and how many more there are."""
    rest = f", and {len(parts) - _MOST_NAMES} more" if len(parts) > _MOST_NAMES else ""
    return ", ".join(parts[:_MOST_NAMES]) + rest
