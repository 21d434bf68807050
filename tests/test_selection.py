from dataclasses import replace

import matplotlib
import pytest

from lightning_marglik import compare, log_evidence
from lightning_marglik import plotting as plots
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, SLQ, Exact
from tests.modules import Plain, loader, mlp, tuned

matplotlib.use("agg")


def evidence(estimator=None, n=48, **fields):
    found = log_evidence(mlp(), loader(n), likelihood="categorical", estimator=estimator or Exact())
    return replace(found, **fields)


def test_ranks_by_the_chosen_score_and_marks_ties():
    error = {"effective_parameters_stderr": 1.0, "effective_parameters": 10.0}
    runs = {
        "third": evidence(log_likelihood=-30.0, value=-40.0, **error),
        "first": evidence(log_likelihood=-20.0, value=-90.0, **error),
        "close second": evidence(log_likelihood=-22.0, value=-60.0, **error),
    }
    assert compare(runs).by is None
    ranking = compare(runs, by="information")
    assert ranking.ranks == {"first": 1, "close second": 1, "third": 3}
    assert compare(runs, by="evidence").names == ["third", "close second", "first"]
    _, first, _, third, footer = str(ranking).splitlines()
    assert first.split()[:11] == [
        "1=",
        "first",
        "-90.0",
        "±",
        "0.0",
        "-20.0",
        "70.0",
        "10.0",
        "-30.0",
        "±",
        "1.0",
    ]
    assert third.split()[0] == "3"
    assert "fit - effective parameters" in footer


def test_refuses_to_mix_what_cannot_be_compared():
    assert len(compare({"a": evidence(), "b": evidence(SLQ(probes=2))}, by="evidence").names) == 2
    with pytest.raises(SetupError, match="one estimator"):
        compare({"a": evidence(), "b": evidence(KFAC())})
    with pytest.raises(SetupError, match="same data"):
        compare({"a": evidence(), "b": evidence(n=30)})


def test_plots_show_the_numbers_and_keep_names_as_text():
    module, name = Plain(), r"_$\oops{$"
    callback = tuned(module, prior={name: "net.0"})
    found = callback.evidence(module, loader())
    axes = [
        plots.plot_hyperparameters(callback.history),
        plots.plot_evidence(callback.history),
        plots.plot_effective_parameters(found),
        plots.plot_comparison(compare({name: found})),
    ]
    for ax in axes:
        ax.figure.canvas.draw()
    values = [record["hyperparameters"][f"prior_precision/{name}"] for record in callback.history]
    assert list(axes[0].lines[0].get_ydata()) == pytest.approx(values)
    assert list(axes[1].lines[1].get_ydata()) == [
        record["log_evidence"] for record in callback.history
    ]
    assert [bar.get_width() for bar in axes[2].patches] == list(found.by_group.values())
    assert list(axes[3].lines[0].get_xdata()) == [found.cross_validated]
