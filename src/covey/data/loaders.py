"""Clients whose rows are loaded only when they are needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Loader:
    """`load(i)` gives client i's data. `identity` tells this source from others, for resuming.

    `function` is the user's own, if the rows come of one.
    """

    load: Callable[[int], Any]
    identity: str
    sizes: NDArray[np.int64] | None = None
    function: Callable[[int], Any] | None = None


@dataclass(frozen=True)
class Numbered(Sequence[str]):
    """The names "0", "1" and so on, which take no memory."""

    size: int

    def __len__(self) -> int:
        return self.size

    @overload
    def __getitem__(self, position: int) -> str: ...
    @overload
    def __getitem__(self, position: slice) -> list[str]: ...
    def __getitem__(self, position: int | slice) -> str | list[str]:
        found = range(self.size)[position]
        return list(map(str, found)) if isinstance(found, range) else str(found)

    def __contains__(self, name: object) -> bool:
        is_number = isinstance(name, str) and name.isdecimal() and len(name) < 20
        return is_number and str(number := int(str(name))) == name and number < self.size

    def index(self, name: Any, *_: Any) -> int:
        if name not in self:
            raise ValueError(name)
        return int(name)


def finder(names: Sequence[str]) -> Callable[[str], int | None]:
    """From a name to its position, in a time that does not grow with the names."""
    if isinstance(names, Numbered):
        return lambda name: names.index(name) if name in names else None
    return {name: position for position, name in enumerate(names)}.get
