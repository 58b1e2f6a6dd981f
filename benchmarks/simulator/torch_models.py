"""The workloads' models, which every framework gets as PyTorch modules, and random transforms."""

import torch
from torch import nn
from workloads import CHARACTERS


class Augmented(torch.utils.data.Dataset):
    """Images with a random crop and flip, made one at a time as torchvision's transforms do."""

    def __init__(self, x, y):
        self.images, self.labels = torch.from_numpy(x).view(-1, 28, 28), y.tolist()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        top, left = torch.randint(9, (2,)).tolist()
        image = nn.functional.pad(self.images[index], [4] * 4)[top : top + 28, left : left + 28]
        return (image.flip(1) if torch.rand(1) < 0.5 else image).flatten(), self.labels[index]


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.path = nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)),
            nn.ReLU(),
            *(nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)),
        )
        narrowing = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential(*narrowing if stride > 1 else ())

    def forward(self, x):
        return (self.path(x) + self.shortcut(x)).relu()


class CharacterModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(CHARACTERS, 16)
        self.lstm = nn.LSTM(16, 128, batch_first=True)
        self.head = nn.Linear(128, CHARACTERS)

    def forward(self, x):
        return self.head(self.lstm(self.embedding(x))[0]).transpose(1, 2)


def build(name):
    if name == "linear":
        return nn.Sequential(nn.Linear(784, 10))
    if name == "mlp":
        return nn.Sequential(
            nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
        )
    if name == "lstm":
        return CharacterModel()
    if name == "resnet":
        return nn.Sequential(
            nn.Unflatten(1, (1, 28, 28)),
            *(nn.Conv2d(1, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
            *(Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
        )
    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
