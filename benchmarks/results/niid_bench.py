"""NIID-Bench (Li et al., arXiv:2102.02079): LeNet on Fashion-MNIST, split by Dirichlet 0.5.

Run as `python benchmarks/results/niid_bench.py fedavg`, or with scaffold, fedprox or fednova. It
trains on 30 million images. The same command resumes.
"""

import argparse

import optax
import torch
from fashion_images import load
from torch import nn

import covey as cv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("algorithm", choices=["fedavg", "scaffold", "fedprox", "fednova"])
name = parser.parse_args().algorithm

torch.manual_seed(0)
lenet = nn.Sequential(
    nn.Unflatten(1, (1, 28, 28)),
    *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
    nn.Flatten(),
    *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
)
model = cv.models.from_torch(lenet, nn.functional.cross_entropy)
optimizer = optax.chain(optax.add_decayed_weights(1e-5), optax.sgd(0.01, momentum=0.9))
algorithm = getattr(cv.algorithms, name)(model, optimizer, batch_size=64, epochs=10)
clients = cv.data.dirichlet(load("train"), clients=10, alpha=0.5, balanced=True)
job = cv.Job(algorithm, clients, rounds=50, test=load("t10k"))

run = cv.simulate(
    job,
    f"runs/niid-bench-{name}",
    on_round=lambda r: print(f"round {r['round']}: {r['test_accuracy']:.2%}", flush=True),
)
print(f"best test accuracy: {max(r['test_accuracy'] for r in run.history):.2%}")
