"""A small CNN on Fashion-MNIST (Xiao et al. 2017), with random crops and flips, on 100 clients.

This needs `pip install torch torchvision`, and downloads the images into ./data.
"""

import torch
from torch import nn
from torchvision import datasets, transforms

import covey as cv

torch.manual_seed(0)
crops = [transforms.RandomCrop(28, padding=2), transforms.RandomHorizontalFlip()]
augment = transforms.Compose([*crops, transforms.ToTensor()])
train = datasets.FashionMNIST("data", transform=augment, download=True)
held = datasets.FashionMNIST("data", train=False, transform=transforms.ToTensor(), download=True)
validation, test = torch.utils.data.random_split(held, [2000, 8000])

module = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Conv2d(16, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
)
optimizer = torch.optim.SGD(module.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)

model = cv.models.from_torch(module, nn.CrossEntropyLoss())
algorithm = cv.algorithms.fedavg(model, scheduler, batch_size=32)
clients = cv.data.dirichlet(train, 100, alpha=0.5, labels=train.targets)
scores = {"validation": validation, "test": test, "score_every": 5, "best": "validation_accuracy"}
job = cv.Job(algorithm, clients, rounds=50, cohort=10, **scores)
