"""Five algorithms, two ways to share out the digits, and three seeds, with a CNN in PyTorch.

Run `pip install scikit-learn torch`, then `python digits_sweep.py`, which goes on after a stop.
It ends with a table of the means over the seeds, a figure, and a page with all the curves.
"""

import itertools

import optax
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import covey as cv

digits = load_digits()
images = digits.images[:, None].astype("float32") / 16
x, x_test, y, y_test = train_test_split(images, digits.target, random_state=0)

for seed in range(3):
    torch.manual_seed(seed)
    network = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, 10)
    )
    model = cv.models.from_torch(network, nn.CrossEntropyLoss())
    names = "fedavg", "fedprox", "scaffold", "fednova", "fedadam"
    for name, alpha in itertools.product(names, (0.1, 1.0)):
        job = cv.Job(
            getattr(cv.algorithms, name)(model, optax.sgd(0.1), batch_size=16, epochs=2),
            cv.data.dirichlet((x, y), clients=20, alpha=alpha, seed=seed),
            rounds=30,
            cohort=10,
            seed=seed,
            test=(x_test, y_test),
        )
        run = cv.simulate(job, f"runs/sweep/{name}-{alpha}-{seed}")
        print(f"{name}, alpha {alpha}, seed {seed}: {run.history[-1]['test_accuracy']:.3f}")

comparison = cv.compare("runs/sweep", mean=True, target=0.9)
print(comparison)
comparison.plot().savefig("sweep.pdf")
comparison.save("sweep.html")
