"""What a user should know of files at hand, lest a number mislead."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping

from covey.errors import CoveyError
from covey.tabular.cells import Cells, Coded
from covey.tabular.methods.stats import Stats
from covey.tabular.methods.train import Train
from covey.tabular.question import Question
from covey.tabular.schema import Schema, text_key
from covey.tabular.spec import texts


def on_files(owned: Mapping[str, Cells], question: Question, stated: Schema) -> Iterator[str]:
    """Notes on each site's rows. `stated` has the columns as the job itself gives them."""
    method, schema, outcome, positive = question.method, question.selection.schema, "", []
    if isinstance(method, Train):
        outcome, positive = method.label, method.positive
    elif isinstance(method, Stats) and (curve := method.wishes.survival):
        outcome, positive = curve.event, texts(curve.positive)
    is_listed = outcome in stated.columns and stated.columns[outcome].categories
    if positive and outcome in schema.of_kind("category") and not is_listed:
        _refuse_other_codes(owned, outcome, positive)
    is_label = isinstance(method, Train) and outcome in schema.columns
    return _on_sites(owned, schema, outcome if is_label else None, positive)


def _on_sites(
    owned: Mapping[str, Cells], schema: Schema, label: str | None, positive: list[str]
) -> Iterator[str]:
    """Notes on sites whose categories or labels look wrong, which only local files can show.

    Raises if one site seems to spell the label's classes in its own way, until the job lists them.
    """
    for name, column in schema.of_kind("category").items():
        keys = {site: _keys_in(cells.categories[name]) for site, cells in owned.items()}
        sites_with = Counter(key for own in keys.values() for key in own)
        shared = {key for key, sites in sites_with.items() if sites > 1}
        apart = [site for site, own in keys.items() if len(own) > 1 and own.isdisjoint(shared)]
        if apart and sum(map(bool, keys.values())) > 1:
            what = f"the values of `{name}` at {', '.join(apart):.200} are at no other site"
            what += ". If they mean the same, spell them alike"
            is_open = any(keys[site].isdisjoint(map(text_key, positive)) for site in apart)
            if name == label and is_open and not column.categories:
                advice = "or list each site's as `positive`. If not, list all its `categories`."
                raise CoveyError(f"{what}, {advice}")
            yield what
    for site, cells in owned.items():
        if label and not cells.has(label).any():
            yield f"{site} has no row with a `{label}`, and so takes no part"


def _refuse_other_codes(owned: Mapping[str, Cells], name: str, positive: list[str]) -> None:
    """Raise if a site seems to code the outcome differently, as 0 and 1 against 1 and 2."""
    keys = {site: _keys_in(cells.categories[name]) for site, cells in owned.items()}
    wanted = set(map(text_key, positive))
    usual = set[str]().union(*(own for own in keys.values() if own & wanted))
    for site, own in keys.items():
        if len(own) == len(usual) == 2 and not own & wanted:
            raise CoveyError(
                f"{site} has {sorted(own)} in `{name}`, and so none that is `positive`, where "
                f"others have {sorted(usual)}. Give all sites the same codes. If they have, list "
                "all its `categories` in [columns]."
            )


def _keys_in(coded: Coded) -> set[str]:
    return set(itertools.compress(coded.keys, coded.counts()))
