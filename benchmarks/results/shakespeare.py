"""A character LSTM with a client for each speaking role, beside a bigram model.

Run as `python benchmarks/results/shakespeare.py FILE`, where the file is Andrej Karpathy's "Tiny
Shakespeare": speeches between blank lines, each headed by `NAME:`.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import optax
import torch
from torch import nn

import covey as cv

LENGTH = 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("--rounds", type=int, default=100)
args = parser.parse_args()

speeches = defaultdict(str)
for speech in args.file.read_text(encoding="utf-8").split("\n\n"):
    role, _, lines = speech.strip("\n").partition(":\n")
    speeches[role] += lines + "\n"
alphabet = {letter: i for i, letter in enumerate(sorted(set("".join(speeches.values()))))}


def windows(text):
    """Runs of characters, and for each character the one that follows it."""
    ids, count = np.array([alphabet[letter] for letter in text]), (len(text) - 1) // LENGTH
    return tuple(ids[i : i + count * LENGTH].reshape(count, LENGTH) for i in (0, 1))


roles = cv.data.from_clients(
    {r: windows(text) for r, text in speeches.items() if len(text) > LENGTH}
)
train, test = roles.split(0.2)
print(roles)


class CharacterModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(len(alphabet), 16)
        self.lstm = nn.LSTM(16, 128, batch_first=True)
        self.head = nn.Linear(128, len(alphabet))

    def forward(self, x):
        return self.head(self.lstm(self.embedding(x))[0]).transpose(1, 2)


torch.manual_seed(0)
model = cv.models.from_torch(CharacterModel(), nn.functional.cross_entropy)
job = cv.Job(
    cv.algorithms.fedavg(model, optax.sgd(2.0), batch_size=8), train, args.rounds, cohort=20
)
print(cv.evaluate(job, cv.simulate(job), test))

counts = np.full((len(alphabet),) * 2, 0.1)
for x, y in train:
    np.add.at(counts, (x, y), 1)
surprise = -np.log(counts / counts.sum(1, keepdims=True))
print(f"pooled bigram loss: {np.concatenate([surprise[x, y] for x, y in test]).mean():.4g}")
