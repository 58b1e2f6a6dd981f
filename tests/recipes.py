"""Six models as researchers use them, each with a loss and the rows of three small clients.

`make test-all` installs torchvision in a folder of its own. Its compiled operators, which no model
here uses, do not load beside PyTorch's CPU build, and that would break importing transformers.
"""

import functools
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

import covey as cv

SIZES = 12, 7, 13


class Recipe(NamedTuple):
    module: nn.Module
    loss: Any
    datasets: list
    collate: Any = None


class Items(torch.utils.data.Dataset):
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


@functools.cache
def torchvision():
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    sys.path.append(folder := str(Path(sys.prefix, "torchvision")))
    import torchvision

    sys.path.remove(folder)
    del sys.modules["torchvision"]
    return torchvision


def datasets_of(item):
    return [Items(item() for _ in range(size)) for size in SIZES]


def on_images(module, side):
    def item():
        return torch.randn(3, side, side), int(torch.randint(10, ()))

    return Recipe(module, F.cross_entropy, datasets_of(item))


def resnet():
    return on_images(torchvision().models.resnet18(num_classes=10), 64)


def mobilenet():
    return on_images(torchvision().models.mobilenet_v3_small(num_classes=10, dropout=0.0), 64)


def vit():
    module = torchvision().models.VisionTransformer(32, 4, 4, 4, 64, 128, num_classes=10)
    nn.init.normal_(module.heads.head.weight, std=0.1)  # zeros would stop every other gradient
    return on_images(module, 32)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(self.block(*sizes) for sizes in [(1, 8), (8, 16), (16, 32)])
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in (16, 8))
        self.up = nn.ModuleList(self.block(2 * n, n) for n in (16, 8))
        self.head = nn.Conv2d(8, 3, 1)

    @staticmethod
    def block(inputs, outputs):
        return nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True)),
            *(nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True)),
        )

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(F.max_pool2d(x, 2) if skips else x))
        for grow, block, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, grow(x)], 1))
        return self.head(x)


def unet():
    def item():
        return torch.randn(1, 32, 32), torch.randint(3, (32, 32))

    return Recipe(UNet(), F.cross_entropy, datasets_of(item))


class PackedLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 8, padding_idx=0)
        self.lstm, self.head = nn.LSTM(8, 16, 2, bidirectional=True), nn.Linear(32, 2)

    def forward(self, tokens, lengths):
        packed = pack_padded_sequence(self.embedding(tokens), lengths.cpu(), True, False)
        return self.head(torch.cat(list(self.lstm(packed)[1][0][-2:]), 1))


def sentence(words):
    return torch.randint(1, words, (int(torch.randint(3, 20, ())),))


def with_lengths(items):
    tokens, labels = zip(*items, strict=True)
    lengths = torch.tensor(list(map(len, tokens)))
    return pad_sequence(tokens, batch_first=True), lengths, torch.tensor(labels)


def lstm():
    def item():
        return sentence(50), int(torch.randint(2, ()))

    return Recipe(PackedLSTM(), F.cross_entropy, datasets_of(item), with_lengths)


def with_masks(items):
    tokens = pad_sequence([item["input_ids"] for item in items], batch_first=True)
    labels = torch.tensor([item["label"] for item in items])
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def distilbert():
    import peft
    import transformers

    rates = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], 0.0)
    base = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**rates))
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"])

    def item():
        return {"input_ids": sentence(30000), "label": int(torch.randint(2, ()))}

    def loss(outputs, y):
        return F.cross_entropy(outputs.logits, y)

    return Recipe(peft.get_peft_model(base, lora), loss, datasets_of(item), with_masks)


RECIPES = {make.__name__: make for make in (resnet, mobilenet, vit, unet, lstm, distilbert)}


def recipe(name):
    torch.manual_seed(0)
    return RECIPES[name]()


def optimizer_of(module):
    return torch.optim.SGD(module.parameters(), 1e-3, momentum=0.9, weight_decay=1e-4)


def job_of(recipe):
    model = cv.models.from_torch(recipe.module, recipe.loss)
    algorithm = cv.algorithms.fedavg(
        model, optimizer_of(recipe.module), batch_size=8, shuffle=False
    )
    clients = cv.data.from_clients(recipe.datasets, collate=recipe.collate)
    return cv.Job(algorithm, clients, 1, test=recipe.datasets[0], masking=False)
