"""Fine-tune a Hugging Face encoder on 300 labels: plain AdamW, the defaults, and an initial mean.

The task needs no download beyond the model: tell from the first paragraph of a docstring which
of four scikit-learn packages it documents.
"""

import argparse
import ast
import random
from pathlib import Path
from typing import Any

import lightning as L
import sklearn
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader
from torchmetrics.functional import accuracy
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from lightning_marglik import MarginalLikelihoodTuner

PACKAGES = ("linear_model", "metrics", "datasets", "model_selection")
LABELS = 300


class TextClassifier(L.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=len(PACKAGES)
        ).train()

    def forward(self, **inputs: Tensor) -> Any:
        return self.model(**inputs)

    def training_step(self, batch: dict[str, Tensor], _: int) -> Tensor:
        return self(**batch).loss

    def test_step(self, batch: dict[str, Tensor], _: int) -> None:
        logits, y = self(**batch).logits, batch["labels"]
        scores = {
            "nll": F.cross_entropy(logits, y),
            "accuracy": accuracy(logits, y, "multiclass", num_classes=len(PACKAGES)),
        }
        self.log_dict(scores, batch_size=len(y))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def paragraphs() -> list[tuple[str, int]]:
    labels = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted((Path(sklearn.__file__).parent / package).rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
                    labels[ast.get_docstring(node).split("\n\n")[0]] = label
    return list(labels.items())


def run(name: str, seed: int, epochs: int, *callbacks: L.Callback) -> dict[str, float]:
    L.seed_everything(seed, verbose=False)
    tokenize, texts = AutoTokenizer.from_pretrained(name), paragraphs()
    random.shuffle(texts)
    rows = [{**tokenize(text, truncation=True, max_length=16), "labels": y} for text, y in texts]
    pad, model = DataCollatorWithPadding(tokenize), TextClassifier(name)
    trainer = L.Trainer(
        max_epochs=epochs,
        callbacks=list(callbacks),
        devices=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, DataLoader(rows[:LABELS], 20, shuffle=True, collate_fn=pad))
    return trainer.test(model, DataLoader(rows[LABELS:], 100, collate_fn=pad), verbose=False)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    runs = {
        "AdamW": [],
        "defaults": [MarginalLikelihoodTuner()],
        "initial mean": [MarginalLikelihoodTuner(prior_mean="initial")],
    }
    results = {
        name: run(args.model, args.seed, args.epochs, *tuners) for name, tuners in runs.items()
    }
    for name, scores in results.items():
        print(f"{name:14} test NLL {scores['nll']:.3f}, accuracy {scores['accuracy']:.1%}")


if __name__ == "__main__":
    main()
