"""A step that is built from random pieces gives its clean form's evidence, or is refused early."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_marglik.errors import UnreadableError
from tests.callback.test_branches import assert_as_clean
from tests.callback.test_reading import Heads

WORLD = {}
PIECES = {
    "branch": [None, "sigmoid", "unscale", "embedding", "layer"],
    "task": ["argument", "attribute", "nested", "buffer", "global"],
    "result": ["tensor", "aliases", "dict"],
    "write": [None, "operator", "column", "data"],
    "order": [None, "flipped", "halves"],
    "coefficient": ["constant", "ramp", "alternating", "attribute"],
}
REFUSED = {("task", "global"), ("write", "data")}


class InEval(nn.Module):
    def forward(self, z):
        return z if self.training else 7 - 3 * z


class Built(Heads):
    """With no ``pieces`` it is the clean form of the same function and the same training."""

    def __init__(self, loss, dropout, schedule, **pieces):
        super().__init__(Built.loss_of)
        self.criterion, self.schedule, self.pieces = loss, schedule, pieces
        self.dropout, self.last, self.options = nn.Dropout(dropout), InEval(), {"tasks": [0]}
        self.register_buffer("sign", torch.ones(()))

    def forward(self, x, sign, mask):
        sign = {
            "attribute": lambda: self.net.sign,
            "nested": lambda: self.options["tasks"][0],
            "buffer": lambda: self.sign,
            "global": lambda: WORLD["sign"],
        }.get(self.pieces.get("task"), lambda: sign)()
        h = self.net[:2](x)
        dropped = h * mask if self.training else h  # So that reordering keeps each row's mask.
        z = self.net[2](dropped) * sign
        branch = self.pieces.get("branch")
        if branch == "layer":
            z = self.last(z)
        elif branch and not self.training:
            z = {"sigmoid": z.sigmoid(), "unscale": 100 * z + 5, "embedding": h}[branch]
        copy = self.dropout(h)
        results = {"aliases": (h, copy, z, self.other(h)), "dict": {"h": h, "copy": copy, 2: z}}
        return results.get(self.pieces.get("result"), (None, None, z))

    def loss_of(self, b):
        piece, step = self.pieces.get, self.global_step
        self.net.sign = self.options["tasks"][0] = WORLD["sign"] = sign = (1.0, -0.5)[step % 2]
        self.sign.fill_(sign)
        order = torch.arange(len(b.x))
        order = {"flipped": order.flip(0), "halves": order.roll(3)}.get(piece("order"), order)
        given = sign if piece("task", "argument") == "argument" else None
        z = self(b.x[order], given, (b.x[order].repeat(1, 2) > -1).float())[2][order.argsort()]
        shift = torch.tensor([0.0, 1.0, 0.0])
        if piece("write") == "operator":
            z += shift
        elif piece("write"):
            (z.data if piece("write") == "data" else z)[:, 1] += 1
        else:
            z = z + shift
        self.coefficient = {
            "ramp": min(1.0, step / 2),
            "alternating": 0.5 + step % 2,
            "attribute": 1 / (1 + self.current_epoch),
        }.get(self.schedule, 1.0)
        return self.coefficient * self.criterion(z, b)


LOSSES = [
    lambda z, b: F.cross_entropy(z, b.y),
    lambda z, b: F.mse_loss(z, b.t),
    lambda z, b: F.binary_cross_entropy_with_logits(z, b.b),
]


@pytest.mark.filterwarnings("ignore:.*skipped a batch at start-up")
@pytest.mark.parametrize("seed", range(40))
def test_it_is_its_clean_form_or_is_refused(seed):
    stream = random.Random(seed)
    pieces = {name: stream.choice(options) for name, options in PIECES.items()}
    shared = stream.choice(LOSSES), stream.choice([0.0, 0.5]), pieces.pop("coefficient")
    built, clean = Built(*shared, **pieces), Built(*shared)
    if REFUSED & pieces.items():
        with pytest.raises(UnreadableError, match="when the tuner repeats"):
            assert_as_clean(built, clean)
        assert built.global_step <= 3
    else:
        assert_as_clean(built, clean)
