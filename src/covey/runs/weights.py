"""A run's weights in the form in which its job gave them, such as a PyTorch `state_dict`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from covey.ir import trees
from covey.ir.trees import Array
from covey.job.job import Job
from covey.runs.run import Run


def weights_in(job: Job, state: Any) -> Any:
    model = job.algorithm.model
    return model.weights(*job.algorithm.weights_in(state).values()) if model else state


def weights_from(job: Job, state: Sequence[Array], stored: Any = None) -> Any:
    """A copy of the weights among a state's arrays, or of the `stored` ones of a run folder."""
    arrays = list(state)
    if stored is not None:
        places = trees.split(job.compiled.layout[0])[1]
        for at, array in zip(places, trees.split(stored)[1], strict=True):
            if type(at) is int:
                arrays[at] = array
    return weights_in(job, trees.unflatten(job.state_type, map(np.array, arrays)))


def in_form_of(job: Job, run: Run) -> Run:
    """A run of `job` that was opened from its folder, with weights as `cv.simulate` gives them."""
    arrays = job.compiled.resumed(run.state, job.initial_state, accept_changes=False)
    state = trees.unflatten(job.state_type, map(np.array, arrays))
    best = None if run.best_weights is None else weights_from(job, arrays, run.best_weights)
    return replace(run, weights=weights_in(job, state), state=state, best_weights=best)
