"""The fit behind the fixtures of commit e9b1917, with BatchNorm and a calibrated estimator.

``format-1-calibrated.ckpt`` is its second epoch's checkpoint, and ``posterior-1.pt`` its posterior
by ``KFAC()``. ``format-1-results.pt`` holds that commit's evidence and first five predictions.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.modules import Plain, fit, tuner


def problem():
    torch.manual_seed(0)
    x = torch.randn(256, 24)
    net = nn.Sequential(nn.Linear(24, 48), nn.BatchNorm1d(48), nn.Tanh(), nn.Linear(48, 10))
    return Plain(net), DataLoader(TensorDataset(x, x[:, :10].argmax(1)), 32)


def run(*callbacks, **options):
    (module, data), callback = problem(), tuner(every_n_epochs=1)
    fit(module, callback, *callbacks, data=data, **options)
    return module, callback, data
