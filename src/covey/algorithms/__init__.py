"""Training algorithms, each written in the public language."""

from covey.algorithms.ditto import ditto
from covey.algorithms.fedadagrad import fedadagrad
from covey.algorithms.fedadam import fedadam
from covey.algorithms.fedavg import fedavg
from covey.algorithms.fedavgm import fedavgm
from covey.algorithms.fedbn import fedbn
from covey.algorithms.fednova import fednova
from covey.algorithms.fedprox import fedprox
from covey.algorithms.fedsgd import fedsgd
from covey.algorithms.fedyogi import fedyogi
from covey.algorithms.kmeans import kmeans
from covey.algorithms.newton import newton
from covey.algorithms.private_steps import dp_sgd
from covey.algorithms.scaffold import scaffold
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
