"""LeNet as NIID-Bench has it, with 44,426 weights, for rows of 784 pixels."""

import torch
from torch import nn

import covey as cv


def lenet(seed):
    torch.manual_seed(seed)
    module = nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )
    return cv.models.from_torch(module, nn.functional.cross_entropy)
