"""What a released version saved opens whole, and means what it meant."""

import torch
from pytest import approx

from lightning_marglik import Posterior
from lightning_marglik.estimators import KFAC
from tests.callback import released
from tests.callback.test_resume import FIXTURES, assert_holds
from tests.modules import Plain, tuner

CHECKPOINT = FIXTURES / "format-1-calibrated.ckpt"
RESULTS = torch.load(FIXTURES / "format-1-results.pt")


def test_a_calibrated_run_with_anchors_goes_on():
    saved = torch.load(CHECKPOINT)["callbacks"]["MarginalLikelihoodTuner"]
    _, callback, _ = released.run(ckpt_path=CHECKPOINT, max_epochs=4)
    assert callback.history[:2] == saved["history"]
    assert [record["epoch"] for record in callback.history] == [0, 1, 2, 3]
    assert callback.history[2]["products"] > 0
    kept = {key: saved["run"][key] for key in ("anchors", "covered", "group_of", "loss_factor")}
    assert kept["anchors"]
    assert_holds(callback.state_dict()["run"], kept)


def test_its_evidence_and_its_posterior_are_what_they_were():
    (module, data), callback, checkpoint = released.problem(), tuner(), torch.load(CHECKPOINT)
    loaded = Posterior.load(FIXTURES / "posterior-1.pt", module)
    module.load_state_dict(checkpoint["state_dict"])
    callback.load_state_dict(checkpoint["callbacks"][callback.state_key])
    found = callback.evidence(module, data, estimator=KFAC())
    assert found.value == approx(RESULTS["evidence"], rel=1e-4)
    for posterior in loaded, callback.posterior(module, data, estimator=KFAC()):
        probs = posterior.predict(data.dataset.tensors[0][:5]).probs
        torch.testing.assert_close(probs, RESULTS["probs"], rtol=1e-3, atol=1e-5)


def test_a_posterior_of_format_2_follows_its_route():
    """Of the "gaussian nll" step of ``test_reading.py``, saved beside its predictions."""
    posterior = Posterior.load(FIXTURES / "posterior-2.pt", Plain())
    x, mean, std = torch.load(FIXTURES / "posterior-2-results.pt")
    found = posterior.predict(x)
    torch.testing.assert_close((found.mean, found.stddev), (mean, std), rtol=1e-3, atol=1e-5)
