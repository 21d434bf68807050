"""Pictures of a run, an assessment and a comparison. Needs the ``plot`` extra.

Each function draws on ``ax``, or on a new figure, and returns the axes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes
from torch import Tensor

from lightning_marglik.assessment import Assessment
from lightning_marglik.errors import SetupError
from lightning_marglik.evidence import Evidence
from lightning_marglik.selection import Ranking

History = Sequence[Mapping[str, Any]]
_MOST_LABELS = 12
_MOST_BARS = 30


def plot_hyperparameters(history: History, ax: Axes | None = None) -> Axes:
    """Each value in ``tuner.history`` over training. A tensor shows as its mean."""
    ax = _axes(ax, history)
    lines: dict[str, list[tuple[int, float]]] = {}
    for record in history:
        for name, value in record["hyperparameters"].items():
            lines.setdefault(name, []).append((record["step"], torch.tensor(value).mean().item()))
    for points in lines.values():
        ax.plot(*zip(*points, strict=True), marker=".")
    values = [value for points in lines.values() for _, value in points]
    if min(values) > 0 and max(values) > 20 * min(values):
        ax.set_yscale("log")
    if len(lines) <= _MOST_LABELS:
        ax.legend(ax.lines[-len(lines) :], [_plain(name) for name in lines], frameon=False)
    ax.set(title="Hyperparameters", xlabel="Training step")
    return ax


def plot_evidence(history: History, ax: Axes | None = None) -> Axes:
    """The evidence per example over training, as the fit minus the complexity."""
    ax = _axes(ax, history)
    steps = [record["step"] for record in history]
    fit, value = ([r[key] / r["n_data"] for r in history] for key in ("log_likelihood", "value"))
    ax.plot(steps, fit, marker=".", label="fit (log likelihood)")
    ax.fill_between(steps, value, fit, color="0.9", label="complexity")
    ax.plot(steps, value, marker=".", label="log evidence")
    ax.legend(frameon=False)
    ax.set(title="Evidence", xlabel="Training step", ylabel="Nats per example")
    return ax


def plot_effective_parameters(evidence: Evidence, ax: Axes | None = None) -> Axes:
    """How many directions the data determine in each layer, or group of the prior."""
    ax = _axes(ax, evidence.by_group)
    names = [
        name.removeprefix("prior_precision").lstrip("/") or "all" for name in evidence.by_group
    ]
    ax.barh(range(len(names)), list(evidence.by_group.values()))
    _label_rows(ax, names)
    ax.set(title="Effective parameters")
    return ax


def plot_relevance(
    relevance: Tensor, names: Sequence[str] | None = None, ax: Axes | None = None
) -> Axes:
    """One layer of ``tuner.relevance()``: its 30 most relevant inputs, and the others' sum."""
    names = [str(index) for index in range(len(relevance))] if names is None else list(names)
    if len(names) != len(relevance):
        raise SetupError(f"There are {len(names)} names for {len(relevance)} inputs.")
    ax = _axes(ax, names)
    values, order = relevance.sort(descending=True)
    labels = [names[index] for index in order[:_MOST_BARS].tolist()]
    bars = values[:_MOST_BARS].tolist()
    if len(rest := values[_MOST_BARS:]):
        labels.append(f"{len(rest)} others")
        bars.append(rest.sum().item())
    ax.barh(range(len(bars)), bars)
    _label_rows(ax, labels)
    ax.set(title="Relevance", xlabel="Share of the layer's")
    return ax


def plot_comparison(ranking: Ranking, ax: Axes | None = None) -> Axes:
    """Each model's score with its 95% interval, best on top."""
    ax = _axes(ax, ranking.names)
    scores, errors = zip(*ranking.scores.values(), strict=True)
    ax.errorbar(scores, range(len(scores)), xerr=[1.96 * error for error in errors], fmt="o")
    _label_rows(ax, ranking.names)
    ax.set(title="Comparison", xlabel=f"{ranking.label.capitalize()} (nats, higher is better)")
    return ax


def plot_reliability(check: Assessment, ax: Axes | None = None) -> Axes:
    """How often ``out_of_sample``'s likeliest label is the given one, in ten equal groups."""
    predicted, given = _likeliest(check, check.out_of_sample)
    confidence, is_right = predicted.values.flatten(), (predicted.indices == given).flatten()
    order = confidence.argsort()
    groups = [x for x in order[~given.flatten()[order].isnan()].tensor_split(10) if len(x)]
    ax = _axes(ax, groups)
    ax.plot([0, 1], [0, 1], color="0.8", label="calibrated")
    means = ([each[x].float().mean().item() for x in groups] for each in (confidence, is_right))
    ax.plot(*means, marker="o", label="left-out predictions")
    ax.legend(frameon=False)
    ax.set(title="Reliability", xlabel="Confidence", ylabel="Share that match the label")
    return ax


def plot_suspects(check: Assessment, ax: Axes | None = None) -> Axes:
    """The 30 likeliest suspects, with their given label and the one that is probably true."""
    rows = check.suspects[:_MOST_BARS]
    if not rows or check.label_probabilities is None:
        raise SetupError("There is nothing to plot: the assessment has no suspects.")
    predicted, given = _likeliest(check, check.label_probabilities)
    ax, names, bars = _axes(ax, rows), [], []
    for row in rows:
        column = int((predicted.values[row] * (predicted.indices[row] != given[row])).argmax())
        where = f"{row}, label {column}" if given.shape[1] > 1 else row
        names.append(f"{where}: {given[row, column]:.0f} → {predicted.indices[row, column]}")
        bars.append(predicted.values[row, column].item())
    ax.barh(range(len(bars)), bars)
    _label_rows(ax, names)
    ax.set(title="Suspects (example: given → likeliest)", xlabel="Probability of the likeliest")
    return ax


def _likeliest(check: Assessment, probabilities: Tensor) -> tuple[Any, Tensor]:
    """The highest probabilities with their classes, and the given classes: a column per label."""
    if check.temperature is None:
        raise SetupError("This plot is of classes or binary labels, and not of a regression.")
    if check.targets.ndim > 1:
        return torch.stack([1 - probabilities, probabilities], -1).max(-1), check.targets
    return probabilities[:, None].max(-1), check.targets[:, None]


def _axes(ax: Axes | None, content: object) -> Axes:
    if not content:
        raise SetupError("There is nothing to plot: the tuner has made no update yet.")
    ax = ax or plt.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _label_rows(ax: Axes, names: Sequence[str]) -> None:
    ax.set_yticks(range(len(names)), [_plain(name) for name in names])
    ax.set_ylim(len(names) - 0.5, -0.5)


def _plain(name: str) -> str:
    """Matplotlib would read what stands between dollar signs as a formula."""
    return str(name).replace("$", r"\$")
