"""The kind of step that changes each update by itself."""

import abc
import re
from collections.abc import Iterable, Mapping
from typing import Any

from covey.aggregators import memory
from covey.aggregators.vectors import Layout
from covey.errors import mistake
from covey.language import Value
from covey.types import CLIENTS, SERVER


def step_name(part: object) -> str:
    """What messages call a step: for a built-in one, the function that made it."""
    kind = type(part)
    is_ours = kind.__module__.startswith("covey.")
    return re.sub("(?<=.)(?=[A-Z])", "_", kind.__name__).lower() if is_ours else kind.__name__


class Step(abc.ABC):
    """Changes each client's update, in the federated language.

    `state` is what the server remembers for it before the first round, or None.
    """

    state: Any = None

    @abc.abstractmethod
    def apply(
        self, update: Value, weight: Value, state: Any
    ) -> tuple[Value, Any, dict[str, Value]]:
        """The new update, the next state and metrics. An update is a vector for each client."""


def through(
    steps: Iterable[Step], update: Value, weight: Value, layout: Layout, reports: bool = True
) -> Value:
    for step in steps:
        name, state, keep = type(step).__name__, None, None
        if step.state is not None:
            state, keep = memory.recall(name, step.state, SERVER)
        result = step.apply(update, weight, state)
        if not (isinstance(result, tuple) and len(result) == 3 and isinstance(result[2], Mapping)):
            raise mistake(
                f"{name}.apply must return (update, state, metrics)", "Metrics may be {}."
            )
        update = layout.checked(result[0], step, CLIENTS)
        memory.report(result[2] if reports else {})
        if keep:
            keep(result[1])
        elif result[1] is not None:
            what = f"{name}.apply returns a state, but the step has none to start from"
            raise mistake(what, "Set the class's `state` to the first one, or return None.")
    return update
