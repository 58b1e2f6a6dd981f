"""How a method asks for sums over the sites, and how numbers become the integers that are added.

A method is a generator that every party runs: each site on its rows, and the coordinator on none.
It yields requests, and is resumed with their results. So all parties take the same steps, and a
site sends only what its own code has decided to.
"""

import itertools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Integers = NDArray[np.int64]

BITS = 56  # of a sum, with its sign. 2^14 sites may each add a limb of 41 bits.
_UNITS = 2.0 ** np.array([20, -21, -62])  # of a float's limbs
_WORDS, _ONE = 69, 2**1100  # a fraction is this many words of 32 bits, in units of 1 / _ONE


@dataclass(frozen=True)
class Request:
    """A party's `integers`, which are added modulo 2**bits, and what it sends as it is, `each`.

    Only the coordinator calls `then`, on the total and on each site's `each` by name. Every party
    is resumed with the plain data that it returns.
    """

    integers: Integers
    bits: int
    each: Any
    then: Callable[[Integers, dict[str, Any]], Any]


Steps = Generator[list[Request], list[Any], T]


def summed(
    *arrays: NDArray[Any], bits: int = BITS, then: Callable[..., Any] | None = None
) -> Steps[Any]:
    """Add up each of `arrays` over the sites, and return the totals as a list.

    Integers are exact if their total fits `bits`. Floats are kept to 2^-62, and an array with one
    of 2^61 or more gives NaN. With `then`, the totals stay at the coordinator, and this returns
    `then(*totals)`.
    """
    parts = [_limbs(x) if x.dtype.kind == "f" else x.astype(np.int64).ravel() for x in arrays]
    ends = list(itertools.accumulate(map(len, parts), initial=0))
    forms = [(x.shape, x.dtype.kind == "f") for x in arrays]

    def decoded(total: Integers) -> list[NDArray[Any]]:
        each = zip(itertools.pairwise(ends), forms, strict=True)
        return [
            (_floats(total[a:b]) if is_float else total[a:b]).reshape(shape)
            for (a, b), (shape, is_float) in each
        ]

    integers = np.concatenate([*parts, np.zeros(0, np.int64)])
    if then:
        return (yield [Request(integers, bits, None, lambda total, _: then(*decoded(total)))])[0]
    if not len(integers):
        return decoded(integers)
    return decoded((yield [Request(integers, bits, None, lambda total, _: total)])[0])


def summed_exactly(values: Sequence[Fraction]) -> Steps[list[Fraction]]:
    """Add up numbers of any size that a float64 can have, so that no digit is lost in the sum."""
    size = 4 * _WORDS
    data = b"".join(int(x * _ONE).to_bytes(size, "little", signed=True) for x in values)
    (totals,) = yield from summed(np.frombuffer(data, "<u4").reshape(-1, _WORDS))

    def joined(words: Integers) -> Fraction:
        low, carries = (int.from_bytes(x.astype("<u4"), "little") for x in (words, words >> 32))
        half = 2 ** (8 * size - 1)
        return Fraction((low + (carries << 32) + half) % (2 * half) - half, _ONE)

    return list(map(joined, totals))


def collected(each: Any, then: Callable[[dict[str, Any]], T]) -> Steps[T]:
    """Send plain data to the coordinator unmasked, and return what it makes of all the sites'."""
    return (yield [Request(np.zeros(0, np.int64), BITS, each, lambda _, all: then(all))])[0]  # type: ignore[no-any-return]


def together(*steps: Steps[Any]) -> Steps[list[Any]]:
    """Take the steps of several computations side by side, so that they share their exchanges."""
    results: list[Any] = [None] * len(steps)
    told: dict[int, Any] = dict.fromkeys(range(len(steps)))
    while True:
        asked = {}
        for i, answers in told.items():
            try:
                asked[i] = steps[i].send(answers)
            except StopIteration as end:
                results[i] = end.value
        if not asked:
            return results
        remaining = iter((yield list(itertools.chain(*asked.values()))))
        told = {i: [next(remaining) for _ in requests] for i, requests in asked.items()}


def alone(steps: Steps[T], watch: Callable[[Request, Any], None] = lambda *_: None) -> T:
    """Take the steps of a computation as its only site, which so sends nothing.

    `watch` gets each request with its result.
    """
    told = None
    while True:
        try:
            requests = steps.send(told)  # type: ignore[arg-type]
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        told = [each.then(each.integers, {"": each.each}) for each in requests]
        for request, result in zip(requests, told, strict=True):
            watch(request, result)


def known(value: T) -> Steps[T]:
    """A result that needs no exchange."""
    yield from ()
    return value


def bits_for(most: int) -> int:
    """The width, in whole bytes, of a sum whose entries are at most `most` in size."""
    return most.bit_length() // 8 * 8 + 8


def _limbs(array: NDArray[Any]) -> Integers:
    """An array's limbs, and then 1 if it does not fit them."""
    fits = (abs(array) < 2.0**61).all()
    rest, limbs = array.ravel() * 1.0 if fits else np.zeros(array.size), []
    for unit in _UNITS:
        limbs.append(np.trunc(rest / unit))
        rest -= limbs[-1] * unit
    return np.concatenate([*limbs, [not fits]]).astype(np.int64)


def _floats(limbs: Integers) -> NDArray[np.float64]:
    high, middle, low = limbs[:-1].reshape(3, -1) * _UNITS[:, None]
    return np.asarray(high + middle + low + (np.nan if limbs[-1] else 0))
