"""Three algorithms over three seeds, with a torchvision model and augmentation on Fashion-MNIST.

Run `pip install torch torchvision`, then `python fashion_mnist_sweep.py`, which goes on after a
stop. It downloads the images into ./data, prints a table, and draws partition.png and accuracy.png.
"""

import functools

import torch
from torch import nn
from torchvision import datasets, models, transforms

import covey as cv

crops = [transforms.RandomCrop(28, padding=2), transforms.RandomHorizontalFlip()]
augment = transforms.Compose([*crops, transforms.ToTensor()])
augmented = datasets.FashionMNIST("data", transform=augment, download=True)
plain = datasets.FashionMNIST("data", transform=transforms.ToTensor())
labels = [plain.classes[target] for target in plain.targets.tolist()]


def network():
    """A RegNet of one block, for grey images. Any other module can take its place."""
    block = models.regnet.BlockParams([1], [32], [32], [1], [2])
    module = models.RegNet(block, stem_width=16, norm_layer=functools.partial(nn.GroupNorm, 2))
    module.stem[0] = nn.Conv2d(1, 16, 3, stride=2, padding=1, bias=False)
    module.avgpool, module.fc = nn.Identity(), nn.Linear(32 * 7 * 7, 10)
    return module


def experiment(algorithm, seed):
    clients = cv.data.dirichlet(augmented, clients=10, alpha=0.1, labels=labels, seed=seed)
    train, test = clients.split(0.1, stratify=True, unaugmented=plain, seed=seed)
    torch.manual_seed(seed)
    module = network()
    model = cv.models.from_torch(module, nn.CrossEntropyLoss())
    optimizer = torch.optim.SGD(module.parameters(), lr=0.03)
    training = algorithm(model, optimizer, batch_size=16, steps=5)
    return cv.Job(training, train, rounds=20, test=test, score_every=4, seed=seed)


for seed in range(3):
    for algorithm in (cv.algorithms.fedavg, cv.algorithms.fedadam, cv.algorithms.ditto):
        job = experiment(algorithm, seed)
        run = cv.simulate(job, f"runs/fashion/{algorithm.__name__}-{seed}")
        print(f"{algorithm.__name__}, seed {seed}: {run.history[-1]['test_accuracy']:.3f}")

comparison = cv.compare("runs/fashion", mean=True)
print(comparison)
comparison.plot("test_accuracy").savefig("accuracy.png", dpi=200)
job.clients.plot().savefig("partition.png", dpi=200)
