"""FedBN (Li et al. 2021): FedAvg in which each client keeps its BatchNorm layers to itself.

shared weights:                       w = sum_k n_k w_k / sum_k n_k
BatchNorm's scale, shift, statistics: stay as client k's own training left them
"""

import glob
import re
from dataclasses import replace
from typing import Unpack

from covey.algorithms.algorithm import Algorithm
from covey.algorithms.fedavg import fedavg
from covey.algorithms.optimizers import Scheduled
from covey.algorithms.training import Options
from covey.errors import mistake
from covey.models.model import Model, checked_model
from covey.models.names import names_in

_MEAN = r"(?:batch_stats\.)?(.+\.)(?:running_)?mean(?:\.value)?"  # in PyTorch and in Flax


def fedbn(
    model: Model, optimizer: Scheduled | None = None, **options: Unpack[Options]
) -> Algorithm:
    """FedBN. Clients keep each layer with a buffer `running_mean` or `mean`, and any in `local`."""
    means = (re.fullmatch(_MEAN, name) for name in names_in(checked_model(model).buffers))
    layers = tuple(found[1] for found in means if found)
    found = [n for n in names_in(model.params) if n.removeprefix("params.").startswith(layers)]
    if not layers and not options.get("local"):
        raise mistake(
            "this model has no BatchNorm layer that covey can recognise",
            "Name the layers that clients keep with local=, or use fedavg.",
        )
    if not options.setdefault("local_buffers", True):
        raise mistake(
            "fedbn keeps buffers at the clients", "To share them, use fedavg with local=."
        )
    local = options.get("local", ())
    options["local"] = [*([local] if isinstance(local, str) else local), *map(glob.escape, found)]
    return replace(fedavg(model, optimizer, **options), name="fedbn")
