"""Pretrained networks from Hugging Face, and their data, for the recipes that fine-tune one."""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks import data

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def resnet(classes: int = 10) -> nn.Module:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes)


def enlarged_cifar(labels: int, seed: int, data_dir: Path) -> data.Split:
    """CIFAR-10 at 64 × 64, with 2,000 test images."""
    parts = (part[:2000] for part in data.images("cifar", labels, seed, data_dir))
    return data.Split(*(TensorDataset(F.interpolate(x, 64, mode="bilinear"), y) for x, y in parts))


@torch.no_grad()
def features(images: Tensor) -> Tensor:
    """What the frozen ResNet makes of them."""
    net = resnet(classes=0).eval()
    return torch.cat([net(x) for x in images.split(100)])


@cache
def resnet_features(labels: int, seed: int, data_dir: Path) -> data.Split:
    parts = (part.tensors for part in enlarged_cifar(labels, seed, data_dir))
    return data.Split(*(TensorDataset(features(x), y) for x, y in parts))


class MiniLM(nn.Module):
    """A classifier of padded token ids, trained whole or through LoRA."""

    def __init__(self, lora: bool = False) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        model = AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=4).train()
        self.model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS")) if lora else model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids, attention_mask=ids != 0).logits
