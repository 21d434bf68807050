"""What a released version saved opens whole, and means what it meant."""

import torch
import torch.nn.functional as F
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
    assert "carried over" not in callback.history[2]["estimator"]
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
        outputs = posterior.outputs(x := data.dataset.tensors[0][:5])
        torch.testing.assert_close(probit(outputs), RESULTS["probs"], rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(loaded.predict(x).probs, module.eval()(x).softmax(1))


def probit(outputs):
    """That version's predictive: the probit approximation to each class's log odds."""
    own = torch.eye(10)
    rivals = outputs.mean[:, None].masked_fill(own > 0, -torch.inf)
    directions = own - rivals.softmax(2)
    variances = (directions @ outputs.covariance_matrix * directions).sum(2)
    log_odds = (outputs.mean - rivals.logsumexp(2)) / (1 + torch.pi / 8 * variances).sqrt()
    return F.normalize(log_odds.sigmoid(), 1)


def test_a_posterior_of_format_2_follows_its_route():
    """Of the "gaussian nll" step of ``test_reading.py``, saved beside its predictions."""
    posterior = Posterior.load(FIXTURES / "posterior-2.pt", Plain())
    x, mean, std = torch.load(FIXTURES / "posterior-2-results.pt")
    found = posterior.predict(x)
    torch.testing.assert_close((found.mean, found.stddev), (mean, std), rtol=1e-3, atol=1e-5)
