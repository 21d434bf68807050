"""Two real gloo processes on loopback, compared with one process."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from pytest import approx

from lightning_marglik import MarginalLikelihoodTuner
from lightning_marglik.errors import SetupError
from lightning_marglik.estimators import KFAC, Exact
from tests.callback import scenarios
from tests.callback.test_trajectories import assert_is_pinned
from tests.callback.trajectories import trajectory
from tests.modules import Plain, fit, loader, tuner

pytestmark = pytest.mark.xdist_group("distributed")
ROOT = Path(__file__).parents[2]


def launch(folder, *arguments):
    command = [sys.executable, "-m", "tests.callback.scenarios", str(folder), *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Every scenario, run in one pair of processes: starting them is most of the cost."""
    folder = tmp_path_factory.mktemp("ranks")
    launch(folder, "ddp")
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", scenarios.EQUAL)
def test_two_ranks_equal_one_process(name, ranks):
    alone = scenarios.EQUAL[name]({"devices": 1})
    torch.testing.assert_close(ranks[0][name], ranks[1][name], rtol=0, atol=0)
    torch.testing.assert_close(ranks[0][name], alone, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", scenarios.CLOSE)
def test_random_estimators_agree_within_their_error(name, ranks):
    alone = scenarios.CLOSE[name]({"devices": 1})
    torch.testing.assert_close(ranks[0][name], ranks[1][name], rtol=0, atol=0)
    torch.testing.assert_close(ranks[0][name], alone, rtol=0.08, atol=0)


def test_two_ranks_take_their_pinned_course(ranks):
    assert_is_pinned("two ranks", ranks[0]["trajectory"])


@pytest.mark.parametrize("case", ["all of the data", "a shard each", "a late shard"])
def test_the_evidence_and_the_posterior_are_of_all_the_data(case, ranks):
    alone, passes = ranks[0]["afterwards"]["the first alone"]
    for rank in ranks:
        found, own_passes = rank["afterwards"][case]
        assert found[:-1] == approx(alone[:-1], rel=1e-4)
        assert found[-1] == (approx(alone[-1]) if case == "all of the data" else None)
        assert case == "all of the data" or own_passes < 0.7 * passes


def test_ranks_follow_a_change_of_loss_together(ranks):
    assert ranks[0]["changing"] == ranks[1]["changing"]
    assert ["scale" in values for values in ranks[0]["changing"]] == [False, True, False]


def test_ranks_find_one_share_of_wrong_labels_and_train_through_them(ranks):
    share, error = ranks[0]["wrong labels"]
    assert ranks[1]["wrong labels"] == (share, error)
    assert share == approx(0.3, abs=0.05)
    assert error < 0.1


def test_ranks_with_different_models_work_alone(ranks):
    values = [rank["afterwards"]["different models"][0][0] for rank in ranks]
    assert values[0] == approx(ranks[0]["afterwards"]["the first alone"][0][0])
    assert values[1] != approx(values[0], rel=1e-2)
    assert all("all the data" in x["afterwards"]["shards for different models"] for x in ranks)


def test_ranks_take_smaller_pieces_together(ranks):
    alone = scenarios.outcome({"devices": 1}, estimator=Exact())
    for rank in ranks:
        torch.testing.assert_close(rank["no room on one rank"], alone, rtol=1e-3, atol=1e-5)


def test_the_calibrated_default_and_its_decay_follow_one_process(ranks):
    """They draw other signs and probes, so they agree only as two seeds do."""
    for shared, alone in zip(ranks[0]["trajectory"], trajectory(), strict=True):
        assert shared == approx(alone, rel=0.2)


def test_ranks_whose_first_steps_differ_start_on_the_next(ranks):
    assert len(ranks[0]["a late start"]) == 3
    assert ranks[0]["a late start"] == ranks[1]["a late start"]


def test_hand_made_shards_need_n_data(ranks):
    assert all("n_data=" in rank["own shards"] for rank in ranks)


def test_ranks_share_max_examples(ranks):
    assert ranks[0]["shared sample"] == 32


def test_ranks_use_one_set_of_running_statistics(ranks):
    during, afterwards = ranks[0]["batch norm"]
    assert during == approx(afterwards, rel=1e-5)


def test_a_nan_on_one_rank_skips_the_update_on_both(ranks):
    assert [rank["nan on one rank"] for rank in ranks] == [[0, 2]] * 2


def test_an_error_on_one_rank_is_raised_on_both(ranks):
    assert ranks[0]["error on one rank"] == "Another rank failed: KeyError('broken')"
    assert ranks[1]["error on one rank"] == "broken"


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_notebook"])
def test_results_reach_the_main_process(strategy, tmp_path):
    launch(tmp_path, strategy)
    found = torch.load(tmp_path / "main.pt")
    module, alone = scenarios.Robust(), tuner(likelihood=None, **scenarios.DETERMINISTIC)
    fit(module, alone, data=loader(batch_size=48))
    assert found["q"] == approx(float(module.loss.q), rel=1e-3)
    assert found["metrics"]["marglik/prior_precision"].item() == approx(
        alone.hyperparameters["prior_precision"].item(), rel=1e-3
    )

    assert found["evidence"] == approx(
        alone.evidence(module, loader(), estimator=KFAC()).value, rel=1e-3
    )

    rebuilt = MarginalLikelihoodTuner()
    rebuilt.load_state_dict(torch.load(found["checkpoint"])["callbacks"][rebuilt.state_key])
    assert found["history"] == rebuilt.history
    assert [r["value"] for r in rebuilt.history] == approx(
        [r["value"] for r in alone.history], rel=1e-3
    )


@pytest.mark.parametrize(
    "kind", [FSDPStrategy, ModelParallelStrategy, type("DeepSpeedStrategy", (), {})]
)
def test_sharded_strategies_are_refused_by_name(kind):
    trainer = fit(Plain(), max_epochs=0)
    trainer._accelerator_connector.strategy = kind()  # None of them can start on a CPU.
    with pytest.raises(SetupError, match=kind.__name__):
        tuner().setup(trainer, Plain(), "fit")
