"""FedAvg as a loop in plain PyTorch."""

import copy

import torch
from torch.utils.data import DataLoader


def outputs_of(module, batch):
    """The module's outputs for a batch, and the batch's labels."""
    if isinstance(batch, dict):
        return module(**{n: x for n, x in batch.items() if n != "labels"}), batch["labels"]
    return module(*batch[:-1]), batch[-1]


def fedavg(module, loss, datasets, optimizer_of, rounds=1, after=None, **loading):
    """The state after some rounds. `after(module, start)` runs between backward and step."""
    module = copy.deepcopy(module).train()
    for round in range(1, rounds + 1):
        states, sizes = [], []
        for dataset in datasets:
            local, rows = copy.deepcopy(module), 0
            optimizer = optimizer_of(local, round) if rounds > 1 else optimizer_of(local)
            for batch in DataLoader(dataset, **loading):
                optimizer.zero_grad()
                outputs, y = outputs_of(local, batch)
                loss(outputs, y).backward()
                if after:
                    after(local, module)
                optimizer.step()
                rows += len(y)
            states.append(local.state_dict())
            sizes.append(rows)
        module.load_state_dict({n: _mean([s[n] for s in states], sizes) for n in states[0]})
    return dict(module.state_dict())


def _mean(tensors, sizes):
    if not tensors[0].is_floating_point():
        return torch.stack(tensors).amax(0)
    return sum(x.double() * size for x, size in zip(tensors, sizes, strict=True)) / sum(sizes)


def assert_same_weights(actual, expected, tolerance=1e-5):
    actual = {name: torch.as_tensor(x) for name, x in actual.items()}
    torch.testing.assert_close(actual, dict(expected), atol=tolerance, rtol=tolerance)
