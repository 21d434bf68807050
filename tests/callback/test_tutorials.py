"""Modules in the styles of tutorials and templates tune with no arguments."""

import math
import warnings

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader as GraphLoader
from torch_geometric.nn import GCNConv
from torchmetrics import Accuracy, MeanMetric
from transformers import DistilBertConfig, DistilBertForSequenceClassification

from lightning_marglik import MarginalLikelihoodTuner
from lightning_marglik.estimators import KFAC
from tests.modules import fit


def images():
    x = torch.rand(32, 1, 4, 4)
    return DataLoader(TensorDataset(x, x[:, 0, 0, :3].argmax(1)), 16, shuffle=True)


def convolutions(outputs):
    features = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(64, outputs))


class Base(L.LightningModule):
    loader = staticmethod(images)
    likelihood = "Categorical"
    observations = 32

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class AutoEncoder(Base):
    likelihood, observations = "Gaussian", 32 * 16

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 3))
        self.decoder = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 16))

    def forward(self, x):
        return self.encoder(x)

    def training_step(self, batch, batch_idx):
        pixels = batch[0].view(batch[0].size(0), -1)
        loss = F.mse_loss(self.decoder(self.encoder(pixels)), pixels)
        self.log("train_loss", loss)
        return loss


class Variational(AutoEncoder):
    likelihood = "Bernoulli"

    def __init__(self):
        super().__init__()
        self.spread = nn.Linear(16, 3)

    def training_step(self, batch, batch_idx):
        pixels = batch[0].flatten(1)
        code = torch.distributions.Normal(self.encoder(pixels), self.spread(pixels).exp())
        drawn = self.decoder(code.rsample()).sigmoid()
        divergence = torch.distributions.kl_divergence(code, torch.distributions.Normal(0, 1))
        return F.binary_cross_entropy(drawn, pixels, reduction="sum") + divergence.sum()


class FirstClassifier(Base):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(16, 8), nn.Linear(8, 3)

    def forward(self, x):
        x = F.dropout(self.hidden(x.view(len(x), -1)).relu(), 0.2, self.training)
        return F.log_softmax(self.out(x), dim=1)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.nll_loss(self(x), y)


class Template(Base):
    def __init__(self):
        super().__init__()
        self.net, self.criterion = convolutions(3), nn.CrossEntropyLoss()
        self.mean_loss, self.accuracy = MeanMetric(), Accuracy("multiclass", num_classes=3)

    def forward(self, x):
        return self.net(x)

    def shared_step(self, batch):
        logits = self.forward(batch[0])
        return self.criterion(logits, batch[1]), logits.argmax(1), batch[1]

    def training_step(self, batch, batch_idx):
        loss, predictions, targets = self.shared_step(batch)
        self.mean_loss(loss)
        self.accuracy(predictions, targets)
        self.log_dict({"loss": self.mean_loss, "accuracy": self.accuracy}, on_epoch=True)
        return loss


class Transfer(Base):
    def __init__(self):
        super().__init__()
        self.backbone, self.classifier = convolutions(8), nn.Linear(8, 3)

    def training_step(self, batch, batch_idx):
        self.backbone.eval()
        with torch.no_grad():
            features = self.backbone(batch[0])
        return F.cross_entropy(self.classifier(features), batch[1])


class Distilled(Base):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = convolutions(3), convolutions(3).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self.student(x)
        soft = F.kl_div(
            (logits / 2).log_softmax(1), (self.teacher(x) / 2).softmax(1), reduction="batchmean"
        )
        return 0.5 * F.cross_entropy(logits, y) + 2 * soft


class Mixed(Base):
    def __init__(self):
        super().__init__()
        self.model, self.criterion = convolutions(3), SoftTargetCrossEntropy()
        self.mixup = Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, prob=0.7, num_classes=3)

    def training_step(self, batch, batch_idx):
        x, y = self.mixup(*batch)
        return self.criterion(self.model(x), y)


class Manual(Base):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.model = convolutions(3)

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(F.cross_entropy(self.model(batch[0]), batch[1]))
        self.clip_gradients(optimizer, 0.5, "norm")
        optimizer.step()


class Segmenter(Base):
    likelihood, observations = "Bernoulli", 32 * 16

    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1))
        self.register_buffer("mean", torch.tensor(0.5))

    @staticmethod
    def loader():
        return DataLoader(
            [{"image": x, "mask": x > 0.6, "name": "a"} for x, _ in images().dataset], 16
        )

    def training_step(self, batch, batch_idx):
        logits, mask = self.model(batch["image"] - self.mean), batch["mask"].float()
        overlap = 2 * (logits.sigmoid() * mask).sum() / (logits.sigmoid() + mask).sum()
        loss = F.binary_cross_entropy_with_logits(logits, mask) + 1 - overlap
        return {"loss": loss, "hits": ((logits > 0) == mask).sum()}


class Forecaster(Base):
    likelihood = "Huber"

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 6, batch_first=True), nn.Linear(6, 1)

    @staticmethod
    def loader():
        windows = (torch.arange(37.0) / 3).sin().unfold(0, 6, 1)
        return DataLoader(TensorDataset(windows[:, :-1, None], windows[:, -1]), 16)

    def training_step(self, batch, batch_idx):
        states, _ = self.lstm(batch[0])
        return nn.SmoothL1Loss()(self.head(states[:, -1]).squeeze(), batch[1])


class WordModel(Base):
    observations = 32 * 4

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    @staticmethod
    def loader():
        return DataLoader(torch.randint(7, (32, 5)), 16)

    def forward(self, words):
        mask = nn.Transformer.generate_square_subsequent_mask(words.size(1))
        return self.head(self.layer(self.embed(words), mask)).log_softmax(-1).view(-1, 7)

    def training_step(self, words, batch_idx):
        return F.nll_loss(self(words[:, :-1]), words[:, 1:].reshape(-1))


class Sentences(Base):
    def __init__(self):
        super().__init__()
        config = DistilBertConfig(vocab_size=7, dim=4, n_layers=1, n_heads=2, hidden_dim=4)
        self.model = DistilBertForSequenceClassification(config)

    @staticmethod
    def loader():
        return DataLoader(
            [{"input_ids": i, "labels": i[0] % 2} for i in torch.randint(7, (32, 5))], 16
        )

    def forward(self, **inputs):
        return self.model(**inputs)

    def training_step(self, batch, batch_idx):
        return self(**batch)[0]


class Nodes(Base):
    observations = 10

    def __init__(self):
        super().__init__()
        self.first, self.second = GCNConv(4, 6), GCNConv(6, 3)

    @staticmethod
    def loader():
        x, edges = torch.randn(30, 4), torch.randint(30, (2, 50))
        return GraphLoader([Data(x, edges, y=x[:, :3].argmax(1), train=torch.arange(30) < 10)])

    def training_step(self, graph, batch_idx):
        logits = self.second(self.first(graph.x, graph.edge_index).relu(), graph.edge_index)
        return F.cross_entropy(logits[graph.train], graph.y[graph.train])


STYLES = [*Base.__subclasses__(), Variational]


@pytest.mark.parametrize("style", STYLES)
def test_it_is_tuned(style, caplog, monkeypatch):
    # torch_geometric 2.8 reads its layers' annotations by a private function that Python changed.
    monkeypatch.setattr("torch_geometric.inspector.eval_type", lambda value, _: value)
    module, data, tuner = style(), style.loader(), MarginalLikelihoodTuner()
    with warnings.catch_warnings(), caplog.at_level("INFO"):
        warnings.filterwarnings("error", "MarginalLikelihoodTuner")
        fit(module, tuner, data=data, max_epochs=4)
    assert len(tuner.history) == 4
    assert f"Evidence: {style.likelihood}," in caplog.text
    assert ("other terms" in caplog.text) == (style in (Variational, Distilled, Segmenter))
    assert tuner.state_dict()["run"]["n_observations"] == pytest.approx(style.observations)
    afterwards = tuner.evidence(module, data, estimator=KFAC())
    assert math.isfinite(afterwards.value)
    if style not in (Mixed, Variational):  # Their steps draw random numbers.
        assert afterwards.log_likelihood == pytest.approx(
            tuner.history[-1]["log_likelihood"], rel=0.1
        )
