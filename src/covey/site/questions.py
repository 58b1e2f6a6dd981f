"""Reviewing a question or a study at a site, and telling the owner what it means."""

from collections.abc import Iterator

from covey.errors import first_of
from covey.federation.messages import Cause, Failure
from covey.federation.offers import Offer
from covey.site.mapping import source_of
from covey.site.orders import Metric, MetricKind, PartReview, Release, Traffic, failing_as
from covey.site.policy import Review, about_noise, in_sections
from covey.site.record import Entry
from covey.site.settings import SiteSettings
from covey.tabular.expressions import written
from covey.tabular.methods.train import ROWS_A_PARAMETER
from covey.tabular.pool import POOLED_FROM
from covey.tabular.question import METHODS, Proposal, Question, decoded, with_count
from covey.tabular.schema import name_key

MAX_DOWNLOAD = 2**30  # bytes
Asked = Question | Proposal


def asked_in(offer: Offer) -> Asked:
    part = offer.parts["train"]
    with failing_as(Cause.MALFORMED):
        if len(offer.parts) > 1 or len(set(part.sites)) < len(part.sites):
            raise Failure(Cause.MALFORMED, "it has a second part, or names a site twice")
        if part.proposal:
            return decoded(part.proposal, Proposal)
        question = decoded(part.question or b"", Question)
        if offer.rounds != question.rounds:
            raise Failure(Cause.MALFORMED, "it has another number of rounds than its question")
        return question


def part_of(asked: Asked, offer: Offer, settings: SiteSettings) -> PartReview:
    """What the site's policy needs to know. Raises unless the data set may be read as asked."""
    part = offer.parts["train"]
    if (data_set := settings.data.get(part.data_set)) is None:
        raise Failure(Cause.DATA_SET, f"the job wants the data set `{part.data_set}`")
    if not data_set.is_table:
        raise Failure(Cause.ROW_TYPE, "the job wants a table, and the data set has arrays")
    read = asked.selection.schema.columns
    allowed = set(map(name_key, data_set.fields or read))
    if barred := [name for name in read if name_key(name) not in allowed]:
        raise Failure(Cause.ROW_TYPE, f"the job reads the columns {barred}, which `fields` lacks")
    if lacking := [f"`{name}`" for name in read if source_of(data_set, name) is None]:
        raise Failure(Cause.COLUMN, f"the data set's `columns` lack {first_of(lacking, 50)}")
    threshold, metrics, releases = _threshold(asked, offer), ["statistics"], []
    unmasked = ["its sums are not masked"] * (not threshold)
    if isinstance(asked, Question):
        metrics, releases = asked.method.metrics, [Release(*c, True) for c in asked.charges]
    unmasked += ["it asks for results of this site alone"] * _is_by_site(asked)
    traffic = Traffic(
        0, MAX_DOWNLOAD, [], 0, False, ["sums"] * bool(threshold), [], threshold, releases
    )
    reported = [Metric(name, MetricKind.POOLED) for name in metrics]
    leaks = ["it sends sums without noise, as of held-out rows or with no `epsilon`"] * (
        not releases
    )
    last = [Release(*c, True) for c in asked.last_charges] if isinstance(asked, Question) else []
    return PartReview(
        part.data_set, "", part.sites, [traffic], reported, [], 0, unmasked, leaks, [], last
    )


def outside(study: Proposal, approved: Review, question: Question, review: Review) -> list[str]:
    """Each way in which a question goes beyond a study, whose own review is `approved`."""
    ours, theirs, reasons = approved.parts["train"], review.parts["train"], study.outside(question)
    if review.submitter != approved.submitter:
        reasons.append(f"the study is {approved.submitter}'s, and {review.submitter} asks")
    if theirs.data_set != ours.data_set:
        reasons.append(f"the study is of the data set `{ours.data_set}`")
    if theirs.sites != ours.sites or review.terms.quorum < approved.terms.quorum:
        reasons.append("it does not ask all of the study's sites together")
    return reasons


def _is_by_site(asked: Asked) -> bool:
    return asked.method.by_site if isinstance(asked, Question) else asked.by_site


def _threshold(asked: Asked, offer: Offer) -> int:
    """The fewest sites whose rows are in a masked sum, or 0 if sums are not masked."""
    least = asked.rules.threshold and max(asked.rules.threshold, offer.terms.quorum)
    return min(least, asked.method.cohort or least) if isinstance(asked, Question) else least


def in_words(asked: Asked, review: Review, settings: SiteSettings, purpose: str) -> str:
    """Describe it for a data protection officer. `purpose` is that of its study, if it has one."""
    selection, data_set = asked.selection, review.parts["train"].data_set
    is_study = isinstance(asked, Proposal)
    sections = {
        "Who asks, and why": [
            f"{review.submitter}, who has signed it.",
            f"The stated purpose is: {purpose}"
            if purpose
            else "It belongs to no study, and states no purpose.",
        ],
        "Which columns": [*_columns(asked, data_set)],
        "Which rows": [
            f"{selection.rows_in_words[0].upper()}{selection.rows_in_words[1:]}"
            + ", or any part of them that a question chooses." * is_study
            + "." * (not is_study)
        ],
        "What leaves": [*_leaving(asked), *_rules(asked, review, settings)],
        "Who can see it": [*_readers(asked, review)],
        "Until when": [*_duration(asked)],
    }
    if details := [*_reading(asked)]:
        sections["Technical details"] = details
    return in_sections(sections)


def describe(entry: Entry, review: Review, asked: Asked | None) -> None:
    """Fill in what a job asked of the entry's data set, what left, and whether that was masked."""
    parts = [part for part in review.parts.values() if part.data_set == entry.data]
    traffic = [exchange for part in parts for exchange in part.exchanges]
    if isinstance(asked, Question):
        entry.question = str(asked)
        entry.left = "counts and sums, which give " + "; ".join(
            asked.method.in_words(asked.selection)
        )
    else:
        entry.question = f"its own code, for up to {review.rounds:,} rounds"
        entry.left = "arrays of " + first_of([x for t in traffic for x in (*t.masked, *t.up)], 50)
    if not any(exchange.masked for exchange in traffic):
        entry.masked = "no"
    else:
        entry.masked = "partly" if any(part.unmasked for part in parts) else "yes"


def _columns(asked: Asked, data_set: str) -> Iterator[str]:
    selection = asked.selection
    names = [f"{name!r} ({column.kind})" for name, column in selection.schema.columns.items()]
    yield f"Of the data set {data_set!r}, it reads {len(names):,} column{'s' * (len(names) != 1)}."
    yield from (", ".join(names[i : i + 6]) for i in range(0, len(names), 6))
    yield from (f"It derives {name!r} as {written(x)}." for name, x in selection.derived.items())
    if isinstance(asked, Proposal):
        yield "A question may derive further columns from these."


def _leaving(asked: Asked) -> Iterator[str]:
    yield "No rows, but counts and sums over them, which this site's own code computes. They give:"
    if isinstance(asked, Question):
        yield from (f"- {what}" for what in asked.method.in_words(asked.selection))
        return
    for name in with_count(asked.methods):
        unknown = "a method that this release of covey lacks, and that a later one may run"
        yield f"- {name}: {METHODS[name].about if name in METHODS else unknown}"
    yield "A result may say how many rows each filter leaves out, the study's own included."


def _rules(asked: Asked, review: Review, settings: SiteSettings) -> Iterator[str]:
    least = max(settings.policy.min_cell, asked.rules.min_cell)
    if isinstance(asked, Question) and asked.rules.noise and asked.method.charges(1):
        yield "It has noise, so this site's disclosure rules (min_cell) cannot be enforced on it."
        yield from about_noise(review, settings)
        if not asked.charges:
            yield "Its scores have no noise."
    elif least > 1:
        whose = "of all the sites" if _is_pooled(review) else "of this site"
        yield (
            f"This site's disclosure rules apply. No result rests on fewer than {least} "
            f"rows {whose}, "
            f"or gives such a count by subtraction, and a model has {ROWS_A_PARAMETER} "
            "rows for each parameter, or for trees that least count in each leaf. "
            "A question whose rows differ by only a few from an earlier one's "
            "waits for you."
        )
    else:
        yield "This site's min_cell is below 2, so a result may describe a single row."


def _is_pooled(review: Review) -> bool:
    return review.exchanges[0].threshold >= POOLED_FROM


def _readers(asked: Asked, review: Review) -> Iterator[str]:
    yield f"{review.submitter} and the federation's admins get the results."
    if threshold := review.exchanges[0].threshold:
        yield (
            f"This site masks its counts and sums. The coordinator and the other sites see only "
            f"totals over at least {threshold} sites, which include small counts that no "
            "result shows."
        )
    else:
        yield (
            "The coordinator sees this site's update: its own counts and sums, which "
            "are not masked."
        )
    sites = review.parts["train"].sites
    if len(sites) > 1 and (threshold or review.terms.quorum) < POOLED_FROM:
        yield "In a sum over two sites, the other site can work out this site's part."
    if _is_by_site(asked):
        yield (
            f"The coordinator and {review.submitter} also see results of this site alone, such as "
            "its own scores or estimates."
        )
    yield (
        f"It names {len(sites):,} sites ({first_of([*map(repr, sites)])}), with a quorum of "
        f"{review.terms.quorum}."
    )


def _duration(asked: Asked) -> Iterator[str]:
    if isinstance(asked, Proposal):
        yield (
            f"Until the end of {asked.until}, each question inside these bounds is "
            "answered at once."
        )
        yield "Any other waits for you. The site's record lists the questions."
    else:
        rounds = f", in at most {asked.rounds:,} rounds" * (asked.rounds > 1)
        yield f"It is answered once{rounds}."
    yield "You may withdraw this site at any time. Results given by then stay given."


def _reading(asked: Asked) -> Iterator[str]:
    schema = asked.selection.schema
    if header := schema.notation.header:
        yield f"Unless the data set says otherwise, it takes the file's columns to be {header}."
    if sheet := schema.notation.sheet:
        yield f"Unless the data set says otherwise, it reads the sheet {sheet!r}."
    if subheader := schema.notation.subheader:
        yield f"It passes over rows just under the header that have a cell of {subheader}."
    for name, column in schema.columns.items():
        if column.categories:
            yield f"In {name!r} it looks for {column.categories}."
        if column.missing:
            yield f"In {name!r} it takes {column.missing} for no value."
        if column.range:
            what = "clips it" if schema.clip else "fails, and the submitter learns that"
            yield f"For a {name!r} outside {list(column.range)}, it {what}."
