"""Bringing a chunk's rows into one small table, where the population's are not all at hand."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from covey.data.clients import Unloaded
from covey.data.table import Rows, Table
from covey.simulator.chunks import Chunk


def loaded(chunk: Chunk, is_too_large: Callable[[Table], bool]) -> Chunk:
    """Rows that are `Unloaded`, or in a table that `is_too_large`, are replaced by a copy."""
    for slot, first in enumerate(chunk.own[0] if chunk.own else ()):
        if isinstance(first, Unloaded):
            clients = first.clients
            chunk = _with_table(chunk, slot, clients.table, clients.expected_sizes)
        elif isinstance(first, Rows) and is_too_large(first.table):
            chunk = _with_table(chunk, slot, first.table, first.table.distinct_sizes)
    return chunk


def _with_table(chunk: Chunk, slot: int, like: Table, expected: Any) -> Chunk:
    parties, failed = dict[int, Any](), dict(chunk.failed)
    for i, own in enumerate(chunk.own):
        try:
            parties[i] = own[slot].columns
        except Exception as error:
            failed[chunk.positions[i]] = error
    # Each length of table is compiled anew, so there are few. Rows that are not used cost nothing.
    room = chunk.capacity * max(int(expected[len(expected) // 2]), 1)
    while room < sum(len(columns[0]) for columns in parties.values()):
        room *= 4
    blank = [[column[:0] for column in like.columns]]
    table = replace(Table.joining([*parties.values()] or blank, room), expected=expected)
    own = [
        [*chunk.own[i][:slot], table.rows(party), *chunk.own[i][slot + 1 :]]
        for party, i in enumerate(parties)
    ]
    positions = [chunk.positions[i] for i in parties]
    return replace(
        chunk, positions=positions, seeds=chunk.seeds[list(parties)], own=own, failed=failed
    )
