"""Choosing the scales and the categories that every site will use."""

from msgspec.structs import replace

from covey.errors import CoveyError
from covey.tabular.readings import Preparation, Scale
from covey.tabular.schema import MOST_FOUND, Column, Schema, cased_among, text_key
from covey.tabular.summary import Categories, Numbers, Summary

MAX_INPUTS = 20_000
_YES, _NO = {"yes", "y", "true", "t", "1", "ja"}, {"no", "n", "false", "f", "0", "nein"}


def from_summary(schema: Schema, label: str, positive: list[str], found: Summary) -> Preparation:
    """Choose the preparation from a survey's statistics. Constant columns are left out."""
    if not found.rows:
        held = " but those that are held out. Lower `held_out`." * bool(found.held_out)
        raise CoveyError(f"no row has a label under `{label}`{held}")
    columns, scales = {}, {}
    for name, column in schema.columns.items():
        facts = found.columns[name]
        if isinstance(facts, Numbers):
            is_spread = (facts.std or 0) > 2**-52 * abs(facts.mean or 0)  # more than rounding
            if is_spread or (facts.count and facts.missing) or name == label:
                spread = facts.std if is_spread and facts.std else 1.0
                columns[name], scales[name] = (
                    column,
                    Scale(facts.mean or 0, spread, facts.missing > 0),
                )
        elif isinstance(facts, Categories):
            commonest = sorted(facts.categories, key=lambda text: -facts.categories[text])
            kept = column.categories or [t for t in facts.categories if t in commonest[:MOST_FOUND]]
            if name == label and not column.categories and len(commonest) >= MOST_FOUND:
                advice = 'For an amount, use kind = "linear". Or else list them in [columns].'
                raise CoveyError(f"the label `{label}` has very many classes. {advice}")
            if name == label and facts.hidden and not column.categories:
                kept = _with_rare(kept, positive, label)
            if name == label and not column.categories:
                _refuse_synonyms(label, kept, positive)
            if name == label or (kept and max(facts.categories.values()) < found.rows):
                columns[name] = replace(column, categories=kept)
    return _checked(replace(schema, columns=columns), label, scales, positive)


def from_schema(schema: Schema, label: str, positive: list[str]) -> Preparation:
    """Choose the preparation from the job's stated ranges and categories, without using any row."""
    require_limits(schema, but=label if positive else "")
    scales = {}
    for name, column in schema.of_kind("number").items():
        low, high = column.range or (0, 1)
        scales[name] = Scale((low + high) / 2, (high - low) / 4, flagged=True)
    return _checked(schema, label, scales, positive)


def require_limits(schema: Schema, but: str = "") -> None:
    columns = schema.of_kind("number", "category").items()
    if open := [n for n, column in columns if not (column.range or column.categories) and n != but]:
        raise CoveyError(
            f"with an `epsilon`, [columns] must give a `range` or the `categories` of "
            f"{', '.join(open):.300}, since any that came from the rows would tell of them.\n"
            "  `covey schema FILE` drafts them. Or leave a column out, with `ignore`."
        )


def _with_rare(classes: list[str], positive: list[str], label: str) -> list[str]:
    """Add the `positive` classes to those found, since sites do not report their rare ones."""
    keys = set(map(text_key, classes))
    classes = [*classes, *(text for text in positive if text_key(text) not in keys)]
    if len(classes) < 2 or set(map(text_key, classes)) == set(map(text_key, positive)):
        raise CoveyError(
            f"the sites tell only of {classes} in `{label}`, and keep in its rarer values "
            "(min_cell). List all its `categories` in [columns]."
        )
    return classes


def _refuse_synonyms(label: str, classes: list[str], positive: list[str]) -> None:
    keys = set(map(text_key, positive))
    for words in (_YES, _NO):
        alike = [text for text in classes if text_key(text) in words]
        if len(alike) > 1 and not (keys and len({text_key(text) in keys for text in alike}) == 1):
            yes = [text for text in classes if text_key(text) in _YES]
            raise CoveyError(
                f"`{label}` has {alike}, which seem to mean the same. Under [data], list all "
                f"that are class 1, as positive = {yes}, or else its `categories` in [columns]."
            )


def _checked(
    schema: Schema, label: str, scales: dict[str, Scale], positive: list[str]
) -> Preparation:
    column: Column = schema.columns[label]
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
    return preparation
