"""What a user should know of the files and of a survey's results, lest a number mislead."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping

from covey.errors import CoveyError
from covey.tabular.cells import Cells, Coded
from covey.tabular.readings import Preparation
from covey.tabular.schema import Schema, cased_among, text_key
from covey.tabular.summary import Categories, Summary


def on_sites(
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
            what = f"no other site has a `{name}` of those at {', '.join(apart):.200}"
            what += ". If they mean the same, spell them alike"
            is_open = any(keys[site].isdisjoint(map(text_key, positive)) for site in apart)
            if name == label and is_open and not column.categories:
                advice = "or list each site's as `positive`. If not, list all its `categories`."
                raise CoveyError(f"{what}, {advice}")
            yield what
    for site, cells in owned.items():
        if label and not cells.has(label, schema).any():
            yield f"{site} has no row with a `{label}`, and so takes no part"


def refuse_other_codes(owned: Mapping[str, Cells], name: str, positive: list[str]) -> None:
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


def on_statistics(found: Summary, distinct: list[str]) -> Iterator[str]:
    for name in distinct:
        if getattr(found.columns[name], "distinct", None) is None:
            yield f"`{name}` has no distinct count, since some site keeps small cells in"
    if found.survival and found.survival.hidden:
        yield (
            f"the survival curve lacks {found.survival.hidden:,} rows, of sites with too few "
            "events or too few without one, and so may be biased"
        )


def on_training(found: Summary, schema: Schema, preparation: Preparation) -> Iterator[str]:
    if found.unlabelled:
        yield f"dropped {found.unlabelled:,} of the rows, with no `{preparation.label}`"
    for name in schema.columns:
        facts = found.columns[name]
        if name == preparation.label:
            yield from _on_classes(facts, preparation) if isinstance(facts, Categories) else ()
        elif name not in preparation.schema.columns:
            is_hidden = facts.hidden and not facts.count
            cause = (
                "has only values that are too rare to tell of"
                if is_hidden
                else "is the same in all rows"
            )
            yield f"`{name}` {cause}, so no model uses it"
        elif isinstance(facts, Categories) and facts.other:
            yield f"{facts.other:,} training rows have an unlisted `{name}`, which counts as none"


def _on_classes(facts: Categories, preparation: Preparation) -> Iterator[str]:
    key = functools.partial(text_key, cased=cased_among(facts.categories))
    label, positive = preparation.label, set(map(key, preparation.positive))
    counts = [
        f"{text}{' (positive)' * (key(text) in positive)}: {count:,}"
        for text, count in facts.categories.items()
    ]
    yield f"the training rows of `{label}` are {', '.join(counts):.500}"
    seen = {key(text) for text, count in facts.categories.items() if count}
    if unseen := [text for text in preparation.positive if key(text) not in seen]:
        yield f"no site tells of a training row whose `{label}` is {unseen}, which `positive` lists"
    if not positive and (unknown := facts.other + facts.hidden):
        yield (
            f"{unknown:,} training rows have a `{label}` that is unlisted or rare at "
            "their site. Those in no class are dropped. List the `categories` in [columns]"
        )
