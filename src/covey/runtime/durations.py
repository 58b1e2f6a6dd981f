"""How long each simulated client takes over a round, on a virtual clock."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from covey.errors import mistake, number_in

Durations = Iterable[float] | Mapping[Any, float] | Callable[[int], float]


def by_number(durations: Durations, names: Sequence[str]) -> Callable[[int], float]:
    """The function from a client's position to its seconds."""

    def checked(client: int, seconds: Any) -> float:
        return number_in(f"durations[{names[client]!r}]", seconds, 0)

    if callable(durations):
        function = durations
        return lambda client: checked(client, function(client))
    if isinstance(durations, Mapping):
        by_name = {str(name): seconds for name, seconds in durations.items()}
        durations = map(by_name.get, names[: len(by_name) + 1])  # type: ignore[arg-type]
    if not isinstance(durations, Iterable) or len(listed := list(durations)) != len(names):
        raise mistake(
            f"`durations` must give the seconds of each of the {len(names)} clients",
            "Give a list, a dict by name, or a function of the client's number.",
        )
    return list(map(checked, range(len(names)), listed)).__getitem__
