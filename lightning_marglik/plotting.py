"""Pictures of a run and of a comparison. Needs the ``plot`` extra.

Each function draws on ``ax``, or on a new figure, and returns the axes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes
from torch import Tensor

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
