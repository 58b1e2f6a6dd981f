"""Sketches of the clients' values: the number of distinct values, and the frequent strings.

Strings are summed in an invertible Bloom lookup table. A string adds itself, its hash and 1, each
times its count, to one cell in each of four tables. A cell that holds only one string gives it
back, and removing that string frees others in turn. The hashes spread values evenly, and hide
nothing.
"""

import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from covey import language as cv
from covey.analytics.counts import cell_zeros
from covey.analytics.pools import Selection, at_most, pool_of, zeros
from covey.analytics.spread import own_rows
from covey.analytics.suppression import is_small
from covey.errors import mistake, whole_number
from covey.ir.trees import Array
from covey.language import Value
from covey.numerics import mixed

_MAPS, _BITS = 4096, 24
MAX_STRINGS = 2**20
MAX_LENGTH = 2**16  # bytes
_TABLES = 4
_SWEEPS = 32


def as_words(values: Array) -> Array:
    """Return each row's bits as uint32 words. Equal floats of any width agree, as do integers."""
    rows, width = values.shape[0], math.prod(values.shape[1:])
    values = values.reshape(rows, width)
    if values.dtype == np.uint8:
        fours = jnp.pad(values, [(0, 0), (0, -width % 4)]).reshape(rows, -(-width // 4), 4)
        return (fours.astype(np.uint32) << np.arange(0, 32, 8, dtype=np.uint32)).sum(2, np.uint32)
    if jnp.issubdtype(values.dtype, jnp.floating):
        values = lax.bitcast_convert_type(
            jnp.where(values == 0, 0, values.astype(np.float64)), np.uint64
        )
    bits = values.astype(np.uint64)
    return jnp.concatenate([bits, bits >> 32], 1).astype(np.uint32)


def hashed(words: Array) -> Array:
    """Hash each row of words to a uint64."""
    places = np.arange(1, words.shape[-1] + 1, dtype=np.uint64) << np.uint64(32)
    return mixed(mixed(words.astype(np.uint64) + places).sum(-1))


def distinct(rows: Any, of: Selection = None) -> Value:
    """Estimate the number of distinct values to about 1%, in one exchange.

    With several columns, it counts their distinct combinations. Rows with NaN are left out. One row
    can set a bit of the sketch, so the result is NaN if any client has a `min_cell` above 1.

    Args:
        rows: The clients' rows: the argument that `algorithm` passes to its function, or a
            `{T*}@CLIENTS` in a federated function.
        of: Local code that selects an array from a batch of rows. The default is the batch itself.

    References:
        Flajolet and Martin, 1985, "Probabilistic Counting Algorithms for Data Base Applications".

    Examples:
        >>> @cv.federated("{int32*}@CLIENTS")
        ... def patients(rows):
        ...     return cv.analytics.distinct(rows)
        >>> float(patients([[7, 8, 8], [8, 9]]))
        3.0
    """
    pool = pool_of(rows)
    pool.shape_of(of)

    def add(bits: Array, batch: Any, is_real: Array) -> Array:
        values = jnp.asarray(of(batch) if of else batch)
        hashes = hashed(as_words(values))
        is_real &= ~jnp.isnan(values).reshape(len(values), -1).any(1)
        rarity = jnp.minimum(lax.clz(hashes), _BITS - 1).astype(np.int32)
        return bits.at[rarity, (hashes % _MAPS).astype(np.int32)].max(is_real.astype(bits.dtype))

    def shown(bits: Array, least: Array) -> Any:
        return bits * (least <= 1), (least > 1).astype(np.int32)

    def likeliest(bits: Array, hiding: Array) -> Array:
        set_bits = (bits > 0).sum(1)
        chances = 0.5 ** np.minimum(np.arange(1, _BITS + 1), _BITS - 1) / _MAPS

        def halve(step: Array, log: Array) -> Array:
            gain = set_bits / jnp.expm1(jnp.exp(log) * chances) - (_MAPS - set_bits)
            return log + jnp.sign((gain * chances).sum()) * 8 * 0.5**step

        found = jnp.rint(jnp.exp(lax.fori_loop(0, 40, halve, np.float64(14))))
        return jnp.where(hiding > 0, np.nan, found)

    own = pool.totals(add, zeros(_BITS, _MAPS, dtype=np.int32))
    return cv.map(likeliest, *pool.sum(pool.hiding(shown, own)))


def encode(strings: Iterable[str], length: int = 32) -> NDArray[np.uint8]:
    """Encode strings as rows of bytes, which `frequent_strings` and `distinct` can take.

    Args:
        strings: The strings of one client.
        length: The bytes in a row, at most 65,536. A string whose UTF-8 is longer is refused, and a
            shorter one is padded with zeros.

    Returns:
        A `uint8` matrix with a row for each string.

    Examples:
        >>> cv.analytics.encode(["ab", "c"], length=3).tolist()
        [[97, 98, 0], [99, 0, 0]]
    """
    at_most("`length`", whole_number("length", length), MAX_LENGTH)
    encoded = [str(string).encode() for string in strings]
    if len(longest := max(encoded, key=len, default=b"")) > length:
        raise mistake(f"{longest.decode()!r:.60} has {len(longest)} bytes", "Raise `length`.")
    return np.array(encoded, f"S{length}").view(np.uint8).reshape(-1, length)


def decode(found: Any) -> dict[str, int]:
    """Turn the result of `frequent_strings` into a dict of counts by string, the greatest first.

    Args:
        found: That result, as a program returns it or as the history has it.

    Examples:
        >>> found = {"words": [[0x657965], [0x726165], [0]], "counts": [3, 1, 0]}
        >>> cv.analytics.decode(found)
        {'eye': 3, 'ear': 1}
    """
    strings = (row.tobytes().rstrip(b"\0") for row in np.asarray(found["words"], "<u4"))
    pairs = zip(strings, found["counts"], strict=True)
    return {string.decode(errors="replace"): int(count) for string, count in pairs if count}


def frequent_strings(
    rows: Any, of: Selection = None, *, each: int = 100, capacity: int = 1000
) -> Value:
    """Find the most frequent strings without listing them beforehand, in one exchange.

    Each client sorts all its rows at once, and adds the counts of its commonest strings to a table
    that can be summed. A string's count covers only the clients that sent it, so it is exact if
    none has more than `each` different strings. Strings with fewer rows than `min_cell` are
    `unlisted`, and so is the rarest other one if they would be too few by themselves.

    Args:
        rows: The clients' rows: the argument that `algorithm` passes to its function, or a
            `{T*}@CLIENTS` in a federated function.
        of: Local code that selects strings, as `encode` makes them, from a batch of rows. The
            default is the batch itself.
        each: How many strings each client sends, at most 2^20.
        capacity: How many different strings the table has room for, at most 2^20. With more, some
            or all become `unlisted`, but no wrong string is returned.

    Returns:
        At the server, `words` and `counts` for `decode`, and `unlisted`, the number of all other
        rows.

    References:
        Goodrich and Mitzenmacher, 2011, "Invertible Bloom Lookup Tables".

    Examples:
        >>> @cv.federated("{uint8[32]*}@CLIENTS")
        ... def wards(rows):
        ...     return cv.analytics.frequent_strings(rows, each=5, capacity=10)
        >>> north, south = cv.analytics.encode(["eye", "ear", "eye"]), cv.analytics.encode(["eye"])
        >>> cv.analytics.decode(wards([north, south]))
        {'eye': 3, 'ear': 1}
    """
    pool, each = pool_of(rows), at_most("`each`", whole_number("each", each), MAX_STRINGS)
    if pool.noise:
        raise mistake("strings cannot be found with noise", "List them, and use category_counts.")
    shape = pool.shape_of(of)
    zero = blank_sketch(capacity, shape[0] if len(shape) == 1 else 0)

    def add(total: Any, batch: Any) -> Any:
        strings = of(batch) if of else batch
        if strings.dtype != np.uint8 or strings.ndim != 2:
            raise mistake("frequent_strings takes strings as cv.analytics.encode gives them")
        words = as_words(strings)
        places = jnp.arange(words.shape[0], dtype=np.int64)
        hashes, order = lax.sort((hashed(words), places), num_keys=1)
        is_new = hashes != jnp.roll(hashes, 1)
        starts = lax.cummax(jnp.where(is_new, places, 0))
        runs = jnp.zeros_like(places).at[starts].add(1)
        counts, places = lax.top_k(jnp.pad(runs, (0, each)), each)
        chosen = words[order[jnp.minimum(places, order.shape[0] - 1)]]
        rarest = jnp.where(counts > 0, counts, counts[0]).min()
        return with_strings(total[0], chosen, counts), rarest

    def finish(sums: Any, lacks_rows: Array, rows: Array, least: Array) -> Any:
        found = strings_in(sums[0], capacity)
        counts = jnp.where((found["counts"] >= least) & ~lacks_rows, found["counts"], 0)
        is_rarest = jnp.arange(capacity) == (counts > 0).sum() - 1
        counts = jnp.where(is_rarest & is_small(rows - counts.sum(), least), 0, counts)
        unlisted = pool.unless(is_small(rows, least), rows - counts.sum())
        words = jnp.where(counts[:, None] > 0, found["words"], 0)
        return {"words": words, "counts": counts, "unlisted": unlisted}

    first = cv.eval(lambda: (jnp.zeros(zero.shape, zero.dtype), np.int64(0)), cv.CLIENTS)
    own = cv.reduce(add, first, cv.batches(pool.rows, None))
    sums = pool.sum_unless(lambda own, least: is_small(own[1], least), own)
    return cv.map(finish, *sums, pool.sum(own_rows(pool)), pool.pooled_least)


def blank_sketch(capacity: int, length: int) -> Any:
    """Return the shape of a sketch for `capacity` strings. A cell has a count, a hash and words."""
    at_most("`capacity`", whole_number("capacity", capacity), MAX_STRINGS)
    return cell_zeros(_TABLES, capacity // 2 + 64, 2 + -(-length // 4))


def with_strings(sketch: Array, words: Array, counts: Array) -> Array:
    hashes = hashed(words)
    entries = jnp.column_stack([jnp.ones_like(counts), hashes >> 32, words]).astype(np.int64)
    entries *= counts[:, None]
    return sketch.at[np.arange(_TABLES)[:, None], _cells(hashes, sketch.shape[1])].add(entries)


def strings_in(sketch: Array, capacity: int) -> dict[str, Array]:
    """Return the `words` and `counts` of all the strings that can be recovered from a sketch."""

    def sweep(step: Array, state: Any) -> Any:
        sketch, found = state
        table, cells = step % _TABLES, sketch[step % _TABLES]
        counts = cells[:, :1]
        entries = cells // jnp.maximum(counts, 1)
        hashes = hashed(words := entries[:, 2:].astype(np.uint32))
        is_alone = (entries * counts == cells).all(1) & (
            entries[:, 1] == (hashes >> 32).astype(int)
        )
        counts = jnp.where(is_alone, counts[:, 0], 0)
        freed = jnp.where(counts[:, None] > 0, entries.at[:, 0].set(counts), 0)
        return with_strings(sketch, words, -counts), found.at[table].add(freed)

    _, found = lax.fori_loop(0, _SWEEPS * _TABLES, sweep, (sketch, jnp.zeros_like(sketch)))
    found = found.reshape(-1, sketch.shape[2])
    found = found[jnp.argsort(-found[:, 0])[:capacity]]
    return {"words": found[:, 2:].astype(np.uint32), "counts": found[:, 0]}


def _cells(hashes: Array, size: int) -> Array:
    salts = np.arange(1, _TABLES + 1, dtype=np.uint64)[:, None]
    return (mixed(hashes + salts) % np.uint64(size)).astype(np.int32)
