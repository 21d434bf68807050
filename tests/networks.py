"""One small network for each kind of layer, and for each awkward way of using one."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

CLASSES = 3


class Net(nn.Module):
    """A module from a function and its parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def bare(*shape):
    return nn.Parameter(torch.randn(*shape))


def headed(*layers):
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.LazyLinear(CLASSES))


def in_place(m, x):
    hidden = F.relu(m.a(x), inplace=True)
    out = m.b(hidden)
    out += hidden
    return F.relu(out, inplace=True)


def tied():
    net = Net(lambda m, x: m.head(m.embed(x).mean(1).tanh()), embed=nn.Embedding(CLASSES, 4))
    net.head = nn.Linear(4, CLASSES)
    net.head.weight = net.embed.weight
    return net


def routed(m, x):
    out = x.new_zeros(len(x), CLASSES)
    for expert, chosen in ((m.a, x[:, 0] > 0), (m.b, x[:, 0] <= 0)):
        if chosen.any():
            out[chosen] = expert(x[chosen])
    return out


def transformer(m, x):
    hidden = m.embed(x) + m.position(torch.arange(x.shape[1], device=x.device))
    hidden = torch.cat([m.token.expand(len(x), -1, -1), hidden], 1)
    return m.head(m.encoder(hidden)[:, 0])


def frozen_middle():
    net = headed(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    net[2].requires_grad_(False)
    return net


def recurrent(kind, **options):
    rnn = kind(2, 3, batch_first=True, **options)
    return headed(Net(lambda m, x: m.rnn(x)[0], rnn=rnn))


# name: (the network, one input's shape, the vocabulary if the inputs are tokens)
NETWORKS = {
    "mlp": (lambda: headed(nn.Linear(4, 5)), (4,), 0),
    "linear on a sequence": (lambda: headed(nn.Linear(2, 3)), (4, 2), 0),
    "one output channel": (lambda: headed(nn.Linear(4, 1), nn.Linear(1, 2)), (4,), 0),
    "conv1d": (lambda: headed(nn.Conv1d(2, 3, 3, padding=2, dilation=2)), (2, 5), 0),
    "conv2d": (lambda: headed(nn.Conv2d(2, 2, (3, 2), (2, 1), (1, 0))), (2, 4, 3), 0),
    "conv3d": (lambda: headed(nn.Conv3d(2, 2, 2, bias=False)), (2, 3, 2, 3), 0),
    "grouped conv": (lambda: headed(nn.Conv2d(4, 6, 2, groups=2)), (4, 3, 2), 0),
    "reflected conv": (lambda: headed(nn.Conv1d(1, 2, 3, 1, 1, padding_mode="reflect")), (1, 4), 0),
    "transposed conv": (lambda: headed(nn.ConvTranspose1d(4, 2, 3, 2, 1, 1, 2)), (4, 3), 0),
    "embedding": (lambda: headed(nn.Embedding(5, 2, padding_idx=0)), (4,), 5),
    "sparse embedding": (lambda: headed(nn.Embedding(5, 2, sparse=True)), (4,), 5),
    "batch norm": (lambda: headed(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2)), (1, 3, 3), 0),
    "layer norm": (lambda: headed(nn.Linear(2, 4), nn.LayerNorm(4)), (3, 2), 0),
    "group norm": (lambda: headed(nn.Conv1d(1, 4, 2), nn.GroupNorm(2, 4)), (1, 4), 0),
    "instance norm": (lambda: headed(nn.InstanceNorm1d(2, affine=True)), (2, 4), 0),
    "rms norm, prelu": (lambda: headed(nn.Linear(4, 4), nn.RMSNorm(4), nn.PReLU(4)), (4,), 0),
    "dropout": (lambda: headed(nn.Linear(4, 4), nn.Dropout()), (4,), 0),
    "weight norm": (lambda: headed(weight_norm(nn.Linear(4, 3))), (4,), 0),
    "cross attention": (
        lambda: headed(
            Net(
                lambda m, x: m.a(x[:, :2], x.sin(), x.cos())[0],
                a=nn.MultiheadAttention(4, 2, batch_first=True),
            )
        ),
        (3, 4),
        0,
    ),
    "transformer": (
        lambda: Net(
            transformer,
            embed=nn.Embedding(6, 4),
            position=nn.Embedding(4, 4),
            token=bare(1, 1, 4),
            encoder=nn.TransformerEncoderLayer(4, 2, 6, batch_first=True),
            head=nn.Linear(4, CLASSES),
        ),
        (4,),
        6,
    ),
    "rnn": (lambda: recurrent(nn.RNN, num_layers=2), (4, 2), 0),
    "gru": (lambda: recurrent(nn.GRU, bidirectional=True), (4, 2), 0),
    "lstm": (lambda: recurrent(nn.LSTM), (4, 2), 0),
    "tied": (tied, (4,), CLASSES),
    "called twice": (
        lambda: headed(Net(lambda m, x: m.a(m.a(x).sin()), a=nn.Linear(4, 4))),
        (4,),
        0,
    ),
    "bare parameters": (
        lambda: Net(
            lambda m, x: (x * m.scale.exp() + m.shift) @ m.matrix / m.divisor.cosh(),
            scale=bare(()),
            shift=bare(4),
            matrix=bare(4, CLASSES),
            divisor=bare(CLASSES),
        ),
        (4,),
        0,
    ),
    "in place": (lambda: headed(Net(in_place, a=nn.Linear(4, 4), b=nn.Linear(4, 4))), (4,), 0),
    "routed": (lambda: Net(routed, a=nn.Linear(4, CLASSES), b=nn.Linear(4, CLASSES)), (4,), 0),
    "frozen middle": (frozen_middle, (4,), 0),
    "checkpointed": (
        lambda: headed(
            Net(lambda m, x: checkpoint(m.a, x, use_reentrant=False), a=headed(nn.Linear(4, 4)))
        ),
        (4,),
        0,
    ),
}


def build(name, examples=9):
    """The network with random weights and running statistics, inputs, and labels."""
    make, shape, vocabulary = NETWORKS[name]
    size = (examples, *shape)
    x = torch.randint(vocabulary, size) if vocabulary else torch.randn(size)
    model = make()
    with torch.no_grad():
        model(x)
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model, x, torch.randint(CLASSES, (examples,))
