"""Finding the values that a column has at the sites, when the question lists none.

Values are added up in an invertible Bloom lookup table (Goodrich and Mitzenmacher, 2011). Each adds
its count, and its words times that count, to one cell in each of four tables. A cell that holds one
value gives it back, and removing that value frees others. Sites first send only hashes. They spell
a category out once it is known to have enough rows.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from covey.errors import CoveyError, first_of
from covey.numerics import mixed
from covey.tabular.cells import Coded, hash_of
from covey.tabular.expressions import Expression, evaluated, values_sought, written
from covey.tabular.pool import Pool
from covey.tabular.schema import MOST_FOUND, TEXT_BYTES, case_in_doubt, codes_in_doubt
from covey.tabular.sums import Integers, Steps, summed

T = TypeVar("T")
Keys = NDArray[np.uint64]
Found = list[dict[bytes, int]]  # for each column, the rows of each value

_TABLES, _FEWEST_CELLS, _MOST_CELLS = 4, 2**7, 2**16
_KEY = 8  # bytes


def keys_of(coded: Coded) -> Keys:
    return np.array([hash_of(key) for key in coded.keys], np.uint64)


def tallied(
    columns: Sequence[tuple[Keys, Integers]], then: Callable[[list[tuple[Keys, Integers]]], T]
) -> Steps[T]:
    """Pool each column's counts by key. Only the coordinator sees them, and calls `then`."""

    def as_keys(found: Found) -> T:
        pairs = ((np.frombuffer(b"".join(x), "<u8"), np.array([*x.values()], int)) for x in found)
        return then(list(pairs))

    own = [
        {int(key).to_bytes(_KEY, "little"): n for key, n in zip(*column, strict=True) if n}
        for column in columns
    ]
    return _pooled(own, _KEY, as_keys)


def commonest(pool: Pool, columns: Sequence[Coded]) -> Steps[list[Keys]]:
    """The keys of each column's commonest categories, among those with enough rows."""

    def chosen(found: list[tuple[Keys, Integers]]) -> list[Keys]:
        orders = ((keys, n, np.lexsort((keys, -n))[:MOST_FOUND]) for keys, n in found)
        return [keys[order[n[order] >= pool.least]] for keys, n, order in orders]

    if not columns:
        return []
    return (yield from tallied([(keys_of(c), _weights(pool, c)) for c in columns], chosen))


def spellings(
    pool: Pool, columns: dict[str, Coded], keys: Sequence[Keys]
) -> Steps[list[list[str]]]:
    """The text for each of these keys, as most rows spell it."""

    def commonest_texts(found: Found) -> list[list[str]]:
        texts = []
        for name, counts in zip(columns, found, strict=True):
            ranked = sorted(counts, key=lambda word: (counts[word], word))
            spelt = [(word[0], word[1:].rstrip(b"\0").decode(errors="replace")) for word in ranked]
            if codes := codes_in_doubt([text] for _, text in spelt):  # each may be another site's
                raise CoveyError(case_in_doubt(name, codes))
            texts.append([text for _, text in sorted(dict(spelt).items())])
        return texts

    own: Found = []
    for coded, wanted in zip(columns.values(), keys, strict=True):
        places = {key: place for place, key in enumerate(wanted.tolist())}
        rows = zip(keys_of(coded).tolist(), coded.texts, _weights(pool, coded), strict=True)
        own.append({bytes([places[k]]) + t.encode(): n for k, t, n in rows if n and k in places})
    return (yield from _pooled(own, TEXT_BYTES + 2, commonest_texts)) if columns else []


def note_absent_values(pool: Pool) -> Steps[None]:
    """Note the values that expressions look for and hardly any row has, as after a typing error.

    A filter's are counted among the rows that the earlier filters leave, a study's own being first.
    """
    cells, selection = pool.rows.cells, pool.rows.selection
    expressions = *selection.where, *selection.derived.values()
    sought = {x: [*values_sought(x, selection.schema.columns)] for x in expressions}
    if pool.rules.noise or not any(sought.values()):
        return
    kept, counts, least = np.ones(len(cells), bool), dict[Expression, int](), max(pool.least, 1)
    for expression, equalities in sought.items():
        for equality in equalities:
            counts.setdefault(equality, int(np.sum(kept & (evaluated(equality, cells) == 1))))
        if expression in selection.where:
            kept &= evaluated(expression, cells) == 1
    own = np.minimum(list(counts.values()), least)
    (totals,) = yield from summed(own if pool.is_pooled else least * (own == least))
    if absent := [written(x) for x, total in zip(counts, totals, strict=True) if total < least]:
        rows = f"{pool.few}, or none, have" if pool.has_rules else "no row has"
        advice = "Check the spelling. For an empty cell, write missing(column)."
        pool.notes.append(f"{rows} {first_of(absent)}. {advice}")


def _weights(pool: Pool, coded: Coded) -> Integers:
    """Each category's rows. Where they would be seen, only whether they are enough."""
    counts = coded.counts()
    return counts if pool.is_pooled or not pool.has_rules else pool.least * (counts >= pool.least)


def _pooled(own: Found, length: int, then: Callable[[Found], T]) -> Steps[T]:
    """Add up counts of byte strings, in tables that grow until they can be read."""
    rows = [i.to_bytes(2) + word.ljust(length, b"\0") for i, x in enumerate(own) for word in x]
    words = np.frombuffer(b"".join(rows), "<u2").reshape(-1, 1 + length // 2).astype(np.int64)
    counts = np.array([count for column in own for count in column.values()], np.int64)

    def read(sketch: Integers) -> Any:
        found: Found = [defaultdict(int) for _ in own]
        for row, count in _emptied(sketch):
            word = row.astype("<u2").tobytes()
            found[int.from_bytes(word[:2])][word[2:]] += count
        return None if sketch.any() else [then(found)]

    size = _FEWEST_CELLS
    while size <= _MOST_CELLS:
        _add(sketch := np.zeros((_TABLES, size, 3 + words.shape[1]), np.int64), words, counts)
        if told := (yield from summed(sketch, then=read)):
            return told[0]  # type: ignore[no-any-return]
        size *= 8
    raise CoveyError(
        "the sites have too many different categories to tell of. In [columns], list the "
        'categories that matter, or make a column with very many "text".'
    )


def _hashed(words: Integers) -> Keys:
    places = np.arange(1, words.shape[1] + 1, dtype=np.uint64) << np.uint64(32)
    return mixed(mixed(words.astype(np.uint64) + places).sum(1, np.uint64))  # type: ignore[no-any-return]


def _entries(words: Integers) -> Integers:
    """A 1, two words of the hash, by which a lone value is known, and then the words."""
    check = (_hashed(words) >> np.uint64(32)).astype(np.int64)
    return np.column_stack([np.ones(len(words), np.int64), check >> 16, check & 0xFFFF, words])


def _add(sketch: Integers, words: Integers, counts: Integers) -> None:
    hashes, entries = _hashed(words), _entries(words) * counts[:, None]
    for number, table in enumerate(sketch, 1):
        np.add.at(table, mixed(hashes + np.uint64(number)) % np.uint64(len(table)), entries)


def _emptied(sketch: Integers) -> list[tuple[Integers, int]]:
    """Take every value that can be read out of `sketch`, with its count."""
    found: list[tuple[Integers, int]] = []
    while len(found) < sketch.size:  # which only a spoilt sum could exceed
        before = len(found)
        for table in sketch:
            cells = table[table[:, 0] > 0]
            words = cells[:, 3:] // cells[:, :1]
            is_alone = (_entries(words) * cells[:, :1] == cells).all(1)
            _add(sketch, words[is_alone], -cells[is_alone, 0])
            found += zip(words[is_alone], cells[is_alone, 0].tolist(), strict=True)
        if len(found) == before:
            break
    return found
