"""Rank trained models without a validation set."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_marglik.errors import SetupError
from lightning_marglik.evidence import Evidence

_Score = tuple[str, Callable[[Evidence], tuple[Any, Any]]]
"""What it is, and its value and standard error. Higher is better."""

_SCORES: dict[str, _Score] = {
    "cross_validation": (
        "cross-validated fit",
        lambda e: (e.cross_validated, e.cross_validated_stderr),
    ),
    "information": (
        "fit - effective parameters",
        lambda e: (e.information, e.effective_parameters_stderr),
    ),
    "evidence": ("log evidence", lambda e: (e.value, e.stderr / 2)),
    "bic": ("-BIC / 2", lambda e: (-e.bic / 2, 0.0)),
}


@dataclass(frozen=True)
class Ranking:
    """Models in order, best first. It prints as a table.

    Attributes:
        evidences: Each model's evidence, best first.
        by: The name of the score that ranks them, or ``None`` if none can be trusted. They are
            then in the order given, all with rank 1, and the table says why.
    """

    evidences: dict[str, Evidence]
    by: str | None

    @property
    def names(self) -> list[str]:
        """Best first."""
        self._score()
        return list(self.evidences)

    @property
    def label(self) -> str:
        """What the score is."""
        return self._score()[0]

    @property
    def scores(self) -> dict[str, tuple[float, float]]:
        """Each model's score and its standard error."""
        return {name: self._score()[1](evidence) for name, evidence in self.evidences.items()}

    @property
    def ranks(self) -> dict[str, int]:
        """From 1. A model shares the rank of the one that leads its tie, within 95% error."""
        if self.by is None:
            return dict.fromkeys(self.evidences, 1)
        ranks: dict[str, int] = {}
        rank = 0
        leader = (math.inf, 0.0)
        for place, (name, (score, error)) in enumerate(self.scores.items(), start=1):
            if leader[0] - score > 1.96 * math.hypot(leader[1], error):
                rank = place
                leader = (score, error)
            ranks[name] = rank
        return ranks

    def __str__(self) -> str:
        ranks = list(self.ranks.values())
        header = ["rank", "model", "evidence", "fit", "complexity", "effective parameters"]
        rows = [[*header, "fit - effective", "BIC", "cross-validated"]] + [
            [
                f"{rank}{'=' * (ranks.count(rank) > 1)}" if self.by else "?",
                " ".join(str(name).split()) + "*" * (not e.converged),
                f"{e.value:.1f} ± {e.stderr / 2:.1f}",
                f"{e.log_likelihood:.1f}",
                f"{e.complexity:.1f}",
                f"{e.effective_parameters:.1f}",
                f"{e.information:.1f} ± {e.effective_parameters_stderr:.1f}",
                f"{e.bic:.1f}",
                ""
                if e.cross_validated is None
                else "{:.1f} ± {:.1f}".format(*_SCORES["cross_validation"][1](e)),
            ]
            for rank, (name, e) in zip(ranks, self.evidences.items(), strict=True)
        ]
        if not any(row[-1] for row in rows[1:]):
            rows = [row[:-1] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                c.ljust(w) if i < 2 else c.rjust(w)
                for i, (c, w) in enumerate(zip(row, widths, strict=True))
            )
            for row in rows
        ]
        lines.append(self._footer())
        if not all(evidence.converged for evidence in self.evidences.values()):
            lines.append("* The estimator did not reach its tolerance.")
        return "\n".join(lines)

    __repr__ = __str__

    def _score(self) -> _Score:
        if self.by is None:
            raise SetupError(self._footer())
        return _SCORES[self.by]

    def _footer(self) -> str:
        if self.by:
            return f"Ranked by {self.label}; = marks a tie within its error."
        reasons = (
            f"{name!r}: {why}"
            for name, evidence in self.evidences.items()
            if (why := evidence.cross_validation_failure)
        )
        return "\n".join(
            ["No order: only cross-validation can be trusted, and it failed.", *reasons]
        )


def compare(evidences: Mapping[str, Evidence], *, by: str | None = None) -> Ranking:
    """Rank models that were trained on the same data.

    Args:
        evidences: By the models' names, from ``tuner.evidence`` or ``log_evidence``.
        by: ``"cross_validation"``, which follows the test log likelihood most closely,
            ``"information"`` (log likelihood minus effective parameters), ``"evidence"`` or
            ``"bic"``. By default the first. If that failed for some model, there is no order; if it
            was turned off for some, the second is taken.
    """
    lacking = [name for name, evidence in evidences.items() if evidence.cross_validated is None]
    if not by and not any(evidence.cross_validation_failure for evidence in evidences.values()):
        by = "information" if lacking else "cross_validation"
    if by == "cross_validation" and lacking:
        raise SetupError(f"Estimate the evidences of {lacking} with `cross_validate=True`.")
    if by and by not in _SCORES:
        raise SetupError(f"`by` must be one of {list(_SCORES)}, got {by!r}.")
    if not evidences:
        raise SetupError("`compare` needs at least one evidence.")
    for field, advice in (
        ("n_data", "Train and estimate them all on the same data."),
        ("quantity", "Estimate them all with one estimator and temperature."),
        ("scaling", "Estimate them all on the whole data set."),
    ):
        values = {name: getattr(evidence, field) for name, evidence in evidences.items()}
        if len(set(values.values())) > 1:
            raise SetupError(f"These evidences differ in `{field}`: {values}. {advice}")
    if not by:
        return Ranking(dict(evidences), None)
    order = sorted(evidences, key=lambda name: -_SCORES[by][1](evidences[name])[0])
    return Ranking({name: evidences[name] for name in order}, by)
