"""Rank trained models without a validation set."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_marglik.assessment import Assessment
from lightning_marglik.errors import SetupError
from lightning_marglik.evidence import Evidence

_Score = tuple[str, Callable[[Any], tuple[Any, Any]]]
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
    "assessment": (
        "expected log likelihood",
        lambda a: (a.log_likelihood, a.log_likelihood_stderr),
    ),
    "bic": ("-BIC / 2", lambda e: (-e.bic / 2, 0.0)),
}
_NOT_ASKED = "Estimate its evidence with `cross_validate=True`, or name another score with `by=`."
_SAME = {
    "n_data": "Train and estimate them all on the same data.",
    "quantity": "Estimate them all with one estimator and temperature.",
    "scaling": "Estimate them all on the whole data set.",
}


@dataclass(frozen=True)
class Ranking:
    """Models in order, best first. It prints as a table.

    Attributes:
        evidences: Each model's evidence or assessment, best first.
        by: The name of the score that ranks them, or ``None`` if none can be trusted. They are
            then in the order given, all with rank 1, and the table says why.
    """

    evidences: dict[str, Any]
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
        ranks, results = list(self.ranks.values()), self.evidences.values()
        cells = [*map(_of_assessment if self.by == "assessment" else _of_evidence, results)]
        rows = [["rank", "model", *cells[0]]] + [
            [
                f"{rank}{'=' * (ranks.count(rank) > 1)}" if self.by else "?",
                " ".join(str(name).split()) + "*" * bool(_warning(result)),
                *row.values(),
            ]
            for rank, (name, result), row in zip(ranks, self.evidences.items(), cells, strict=True)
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
        lines += dict.fromkeys(f"* {text}" for text in map(_warning, results) if text)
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
            f"{name!r}: {evidence.cross_validation_failure or _NOT_ASKED}"
            for name, evidence in self.evidences.items()
            if evidence.cross_validated is None
        )
        return "\n".join(
            ["No order: only cross-validation can be trusted, and some lack it.", *reasons]
        )


def _of_evidence(e: Evidence) -> dict[str, str]:
    score = "" if e.cross_validated is None else f"{e.cross_validated:.1f}"
    return {
        "evidence": f"{e.value:.1f} ± {e.stderr / 2:.1f}",
        "fit": f"{e.log_likelihood:.1f}",
        "complexity": f"{e.complexity:.1f}",
        "effective parameters": f"{e.effective_parameters:.1f}",
        "fit - effective": f"{e.information:.1f} ± {e.effective_parameters_stderr:.1f}",
        "BIC": f"{e.bic:.1f}",
        "cross-validated": score and f"{score} ± {e.cross_validated_stderr:.1f}",
    }


def _of_assessment(a: Assessment) -> dict[str, str]:
    style = ".3g" if a.temperature is None else ".1%"
    return {
        "error": f"{a.error:{style}} ± {a.error_stderr:{style}}",
        "log likelihood": f"{a.log_likelihood:.3f} ± {a.log_likelihood_stderr:.3f}",
    }


def _warning(result: Evidence | Assessment) -> str:
    if isinstance(result, Assessment):
        return "Its assessment has a caution." * bool(result.doubts)
    return "The estimator did not reach its tolerance." * (not result.converged)


def compare(evidences: Mapping[str, Evidence | Assessment], *, by: str | None = None) -> Ranking:
    """Rank models that were trained on the same data.

    Args:
        evidences: By the models' names, either all assessments or all evidences. Assessments are
            ranked by their log likelihood.
        by: For evidences: ``"cross_validation"``, which follows the test log likelihood most
            closely, ``"information"`` (log likelihood minus effective parameters), ``"evidence"``
            or ``"bic"``. By default the first, or no order if some model lacks that score.
    """
    results: dict[str, Any] = dict(evidences)
    kinds = {type(result) for result in results.values()}
    if kinds not in ({Evidence}, {Assessment}):
        raise SetupError("`compare` needs at least one evidence or assessment, and not both kinds.")
    options = ["assessment"] if Assessment in kinds else [x for x in _SCORES if x != "assessment"]
    if by and by not in options:
        raise SetupError(f"`by` must be one of {options}, got {by!r}.")
    for field, advice in _SAME.items():
        key = "n_examples" if Assessment in kinds and field == "n_data" else field
        values = {name: getattr(result, key, None) for name, result in results.items()}
        if len(set(values.values())) > 1:
            raise SetupError(f"These results differ in `{key}`: {values}. {advice}")
    spreads = {name: x.target_spread for name, x in results.items() if x.target_spread}
    if spreads and max(spreads.values()) > 1.05 * min(spreads.values()):
        raise SetupError(
            "The models' targets are scaled differently, so their scores are in different units. "
            f"Their standard deviations are {spreads}. Train them all on the same targets."
        )
    score = _SCORES[by or options[0]][1]
    if lacking := [name for name, result in results.items() if score(result)[0] is None]:
        if by:
            raise SetupError(f"Estimate the evidences of {lacking} with `cross_validate=True`.")
        return Ranking(results, None)
    order = sorted(results, key=lambda name: -score(results[name])[0])
    return Ranking({name: results[name] for name in order}, by or options[0])
