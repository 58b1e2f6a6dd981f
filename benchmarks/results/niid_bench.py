"""NIID-Bench (Li et al., arXiv:2102.02079): LeNet on Fashion-MNIST, split by Dirichlet 0.5.

Run as `python benchmarks/results/niid_bench.py fedavg`, or with scaffold, fedprox or fednova. It
trains on 30 million images. The same command resumes.
"""

import argparse

import optax
from fashion_images import load
from lenet import lenet

import covey as cv

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("algorithm", choices=["fedavg", "scaffold", "fedprox", "fednova"])
name = parser.parse_args().algorithm

optimizer = optax.chain(optax.add_decayed_weights(1e-5), optax.sgd(0.01, momentum=0.9))
algorithm = getattr(cv.algorithms, name)(lenet(0), optimizer, batch_size=64, epochs=10)
clients = cv.data.dirichlet(load("train"), clients=10, alpha=0.5, balanced=True)
job = cv.Job(algorithm, clients, rounds=50, test=load("t10k"))

run = cv.simulate(
    job,
    f"runs/niid-bench-{name}",
    on_round=lambda r: print(f"round {r['round']}: {r['test_accuracy']:.2%}", flush=True),
)
print(f"best test accuracy: {max(r['test_accuracy'] for r in run.history):.2%}")
