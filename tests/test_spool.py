"""After training, a data set passes through memory and does not stay in it."""

import gc

import torch
import torch.nn.functional as F
from pytest import approx
from torch.utils.data import DataLoader, TensorDataset

from lightning_marglik import spool
from lightning_marglik.estimators import KFAC
from tests.modules import Plain, mlp, tuned


def test_what_went_to_the_file_comes_back(monkeypatch):
    monkeypatch.setattr(spool, "_ROOM", 100)
    items = [{"x": x, "again": [x], "text": f"é{i}"} for i, x in enumerate(torch.randn(5, 10))]
    kept = spool.Spool(iter(items))
    assert not kept.is_in_memory
    assert [kept[1] is items[1], kept[2] is items[2]] == [True, False]
    for found, item in zip(kept[::-2], items[::-2], strict=True):
        assert found["x"].equal(item["x"])
        assert (found["again"][0] is found["x"], found["text"]) == (True, item["text"])


def test_the_results_are_the_same_and_few_batches_are_alive(monkeypatch):
    x = torch.randn(40 * 7, 4)
    module, data = Plain(mlp(), F.mse_loss), DataLoader(TensorDataset(x, x[:, :3].sin()), 7)
    callback = tuned(module, data, {"max_epochs": 1}, likelihood=None)
    calls, alive = iter(range(10**6)), []

    def results():
        evidence = callback.evidence(module, iter(data), estimator=KFAC(), cross_validate=False)
        posterior = callback.posterior(module, iter(data), estimator=KFAC(), calibrate=False)
        spread = posterior.predict(x[:2]).stddev
        return evidence.value, evidence.gradient["noise"].item(), *spread.flatten().tolist()

    def count(*_):
        if next(calls) % 40 == 39:
            alive.append(
                sum(type(t) is torch.Tensor and t.shape[:1] == (7,) for t in gc.get_objects())
            )

    module.net.register_forward_hook(count)
    expected = results()
    assert max(alive) < 40 * 5  # The batches and their tapes, and no graph.
    alive.clear()
    monkeypatch.setattr(spool, "_ROOM", 0)
    assert results() == approx(expected, rel=1e-4)
    assert 0 < max(alive) < 30
