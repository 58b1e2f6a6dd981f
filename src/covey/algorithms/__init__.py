"""Federated training algorithms, and `Training`, from which to build your own."""

from covey.algorithms.averaging import fedadagrad, fedadam, fedavg, fedavgm, fedsgd, fedyogi
from covey.algorithms.drift import fednova, fedprox, scaffold
from covey.algorithms.kmeans import kmeans
from covey.algorithms.newton import newton
from covey.algorithms.personalization import ditto, fedbn
from covey.algorithms.private_steps import dp_sgd
from covey.algorithms.training import Training

__all__ = [
    "Training",
    "ditto",
    "dp_sgd",
    "fedadagrad",
    "fedadam",
    "fedavg",
    "fedavgm",
    "fedbn",
    "fednova",
    "fedprox",
    "fedsgd",
    "fedyogi",
    "kmeans",
    "newton",
    "scaffold",
]
