"""The keys of a job on a table, as its run records them."""

from typing import Any

import msgspec

from covey.describing.calls import called, in_words, shortened
from covey.tabular.expressions import written
from covey.tabular.methods.train import Train
from covey.tabular.question import Question

_RECORDED_APART = {"kind", "rounds", "seed"}


def keys_of(question: Question, least: int) -> dict[str, str]:
    """Each key that differs from its default. `least` is the `min_cell` in force."""
    selection, method, rules = question.selection, question.method, question.rules
    schema, keys = selection.schema, dict[str, Any]()
    if isinstance(method, Train):
        keys |= _changed(method.model) | _changed(method.settings)
        keys |= {"positive": list(method.positive) or None, "held_out": None, "compress": None}
        keys["l2"] = None if method.model.kind == "trees" else method.model.l2
        keys["held out"] = f"{100 * method.split.share:g}%"
    keys |= {"min_cell": least, "secure": rules.threshold or None}
    keys |= {"epsilon": rules.noise and rules.noise.epsilon}
    keys["filter"] = " and ".join(written(each, 2) for each in selection.where) or None
    keys["columns"] = ", ".join(selection.columns)
    for name, expression in selection.derived.items():
        keys[f"derived {name}"] = written(expression)
    kinds = (
        f"{name}: {called(column.kind, _changed(column)).removesuffix('()')}"
        for name, column in schema.columns.items()
    )
    keys |= {"read as": ", ".join(kinds), "clip": schema.clip or None} | _changed(schema.notation)
    known = {name: x for name, x in keys.items() if x is not None}
    return {name: shortened(x if isinstance(x, str) else in_words(x)) for name, x in known.items()}


def _changed(entry: msgspec.Struct) -> dict[str, Any]:
    """These structs leave out the fields that have their defaults."""
    given = msgspec.to_builtins(entry)
    return {name: value for name, value in given.items() if name not in _RECORDED_APART}
