"""Choosing the scales and the categories that every site will use."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from covey.errors import CoveyError, first_of
from covey.tabular.disclosure import Flags, is_small
from covey.tabular.methods.columns import Counted
from covey.tabular.pool import Pool
from covey.tabular.preparation import Preparation, Scale, require_limits, with_derived
from covey.tabular.schema import MOST_FOUND, NO, YES, Column, cased_among, in_order, text_key
from covey.tabular.selection import Selection
from covey.tabular.sums import Steps
from covey.tabular.trees.ensemble import MAX_BINS

MAX_INPUTS = 20_000
_MOST_COMPARED = 2048  # categories and flags
_BLOCK = 2**13  # rows
_ADVICE = "Merge rare values with `derive`, or leave out their rows with `where`."


class Chooser:
    """Chooses a model's inputs from its columns' counts, and notes what it leaves out and why.

    `thin` marks the cells that are small in some fold. Trees take rare categories and missing
    values as they are, since each of their leaves has enough rows.
    """

    def __init__(
        self,
        pool: Pool,
        columns: dict[str, Counted],
        label: str,
        thin: Mapping[str, Flags],
        for_trees: bool,
    ) -> None:
        self._pool, self._selection, self._label = pool, pool.rows.selection, label
        self._columns, self._unflagged, self._fills = columns, set[str](), dict[str, str]()
        self._left_out, self._for_trees = dict[str, str](), for_trees
        for name, each in columns.items():
            rare = each.table.hidden if name in self._selection.derived else each.table.rare
            few = pool.few + " in some fold" * (name in thin and not rare.any())
            rare = rare & (not for_trees) | thin.get(name, False)
            if name == label:
                continue
            if each.withheld or rare[: each.table.revealed if each.values else -1].any():
                self._leave_out(name, each.withheld or f"a category of it has {few}")
            elif rare[-1] and each.values:
                self._unflag(name, f"{few} lack it")
            elif rare[-1] and each.categories and not each.table.counts[-2]:
                self._fills[name] = each.categories[each.table.counts[:-2].argmax()]
                pool.notes.append(f"{few} lack `{name}`, and are given its commonest category")

    def part_near_twins(self) -> Steps[None]:
        """Of two categories or flags that differ in only a few rows, leave out the later."""
        used = (c for n, c in self._columns.items() if n != self._label and n not in self._left_out)
        cells = [(each, cell) for each in used for cell in self._flags_of(each)]
        if self._for_trees or not self._pool.has_rules or not 1 < len(cells) <= _MOST_COMPARED:
            return
        own = np.zeros((len(cells), len(cells)), np.int64)
        for start in range(0, len(self._pool.rows.cells), _BLOCK):
            flags = [each.table.labels[start : start + _BLOCK] == cell + 1 for each, cell in cells]
            own += ((x := np.array(flags, np.float32)) @ x.T).astype(np.int64)

        def rule(both: Any) -> Any:
            apart = both.diagonal() + both.diagonal()[:, None] - 2 * both
            return np.triu(is_small(apart, self._pool.least))

        for pair in np.argwhere((yield from self._pool.judged(own, rule))):
            (a, _), (b, _) = twins = [cells[i] for i in pair]
            if a is not b and all(cell in self._flags_of(each) for each, cell in twins):
                if a.values and not a.table.revealed:
                    a, b = b, a
                why = f"{self._pool.few} set it apart from `{a.name}`"
                (self._unflag if b.values and not b.table.revealed else self._leave_out)(
                    b.name, why
                )

    def preparation(self, positive: list[str]) -> Preparation:
        """The preparation, once the moments are known. Constant columns are left out."""
        columns, scales, label = {}, dict[str, Scale](), self._label
        for name, each in self._columns.items():
            column, table = self._selection.kinds[name], each.table
            is_varied = int(np.count_nonzero((table.counts > 0) | table.hidden & ~table.rare)) > 1
            if name in self._left_out:
                continue
            if column.kind == "number":
                std = (each.variance or 0) ** 0.5
                is_spread = std > 2**-52 * abs(each.mean or 0)  # more than rounding
                is_flagged = name not in self._unflagged and bool(
                    table.counts[-1] or table.hidden[-1]
                )
                is_varied = is_spread or (is_flagged and each.has_values)
                scale = Scale(each.mean or 0, std if is_spread else 1.0, is_flagged)
                if self._for_trees and name == label:  # so that no site's rounding changes a tree
                    digits = 5 - math.floor(math.log10(scale.spread))
                    scale = Scale(round(scale.center, digits), round(scale.spread, digits))
                scales |= {name: scale} if is_varied or name == label else {}
            elif not column.categories:
                column = replace(column, categories=in_order(each.categories))
                is_varied = is_varied and bool(each.categories)
                if name == label:
                    _check_classes(label, each.categories, positive)
            if self._for_trees and name != label and len(column.categories or ()) > MAX_BINS:
                common = np.argsort(-table.counts[:-2] * ~table.hidden[:-2], kind="stable")
                texts = [each.categories[i] for i in sorted(common[:MAX_BINS])]
                column = replace(column, categories=texts)
                self._pool.notes.append(f"trees use the {MAX_BINS} commonest values of `{name}`")
            if is_varied or name == label:
                columns[name] = column
            else:
                self._pool.notes.append(f"`{name}` is the same in all rows, so no model uses it")
        if self._left_out and columns.keys() == {label}:
            causes = first_of([f"`{name}`: {why}" for name, why in self._left_out.items()], 3)
            raise CoveyError(
                f"the model is refused, since it has no column left ({causes}). {_ADVICE}"
            )
        fills = {name: text for name, text in self._fills.items() if name in columns}
        return replace(_checked(self._selection, columns, label, scales, positive), fills=fills)

    def _flags_of(self, each: Counted) -> list[int]:
        """The cells of a column's table that the model can tell apart, if there are several."""
        table, is_number = each.table, each.values is not None
        is_bare = each.name in self._left_out or (
            is_number and not table.revealed and each.name in self._unflagged
        )
        cells = np.flatnonzero(((table.counts > 0) | table.hidden) & ~table.rare).tolist()
        return [] if is_bare or len(cells) < 2 else cells

    def _leave_out(self, name: str, why: str) -> None:
        self._left_out[name] = why
        self._pool.notes.append(f"`{name}` is left out of the model, since {why}. {_ADVICE}")

    def _unflag(self, name: str, why: str) -> None:
        self._unflagged.add(name)
        self._pool.notes.append(
            f"the model has no flag for a missing `{name}`, since {why}. Such rows get its mean."
        )


def from_limits(selection: Selection, label: str, positive: list[str]) -> Preparation:
    """Choose the preparation from the job's stated ranges and categories, without using any row."""
    require_limits(selection.kinds, but=label if positive else "")
    scales = {}
    for name in selection.of_kind("number"):
        low, high = selection.kinds[name].range or (0, 1)
        scales[name] = Scale((low + high) / 2, (high - low) / 4, flagged=True)
    return _checked(selection, selection.kinds, label, scales, positive)


def _check_classes(label: str, classes: list[str], positive: list[str]) -> None:
    if len(classes) >= MOST_FOUND:
        advice = 'For an amount, use kind = "linear". Or else list them in [columns].'
        raise CoveyError(f"the label `{label}` has very many classes. {advice}")
    classes = in_order(classes)
    keys = set(map(text_key, positive))
    for words in (YES, NO):
        alike = [text for text in classes if text_key(text) in words]
        if len(alike) > 1 and not (keys and len({text_key(text) in keys for text in alike}) == 1):
            yes = [text for text in classes if text_key(text) in YES]
            raise CoveyError(
                f"`{label}` has {alike}, which seem to mean the same. Under [data], list all "
                f"that are class 1, as positive = {yes}, or else its `categories` in [columns]."
            )


def _checked(
    selection: Selection,
    columns: dict[str, Column],
    label: str,
    scales: dict[str, Scale],
    positive: list[str],
) -> Preparation:
    schema, column = replace(selection.schema, columns=columns), columns[label]
    classes = column.categories or []
    if positive:
        cased = cased_among(classes)
        keys = {text_key(text, cased) for text in positive}
        others = [text for text in classes if text_key(text, cased) not in keys]
        if classes and others == classes:
            raise CoveyError(f"`{label}` has {classes}, and none of `positive`, {positive}")
        if classes and not others:
            raise CoveyError(f"all of {classes}, which `{label}` has, are `positive`")
        classes = [*others, *positive] if len(others) == len(positive) == 1 else ["0", "1"]
    elif column.kind == "category" and len(classes) < 2:
        raise CoveyError(f"a model needs two classes, and the label `{label}` has only {classes}")
    preparation = Preparation(schema, label, scales, classes, positive)
    if not 0 < len(preparation.inputs) <= MAX_INPUTS:
        what = f"the columns give a model {len(preparation.inputs):,} inputs"
        raise CoveyError(f"{what}, and it needs 1 to {MAX_INPUTS:,}. See them with `covey stats`.")
    return with_derived(preparation, selection)
