"""What sites with the default policy would refuse of a job, as their own checks find it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from covey.errors import first_of
from covey.federation.messages import Failure
from covey.federation.offers import Offer
from covey.job.installed import python_names
from covey.job.job import Job
from covey.runtime.submission import clients_by_purpose
from covey.site.orders import Context
from covey.site.policy import Review, breaches_of, require_rows
from covey.site.settings import DataSet, Policy
from covey.site.validation import validated
from covey.types import CLIENTS


def default_refusals(job: Job, offer: Offer, job_file: Path) -> list[str]:
    """A sentence for each reason why a default site would not run `offer`, though approved."""
    policy, sites = Policy(), defaultdict[str, list[str]](list)
    by_purposes = {}  # sites that have the same parts of the job review it alike
    for name in dict.fromkeys(name for part in offer.parts.values() for name in part.sites):
        purposes = tuple(purpose for purpose, part in offer.parts.items() if name in part.sites)
        if purposes not in by_purposes:
            by_purposes[purposes] = list(_on_review(job, offer, job_file, name, policy))
        for reason in (*by_purposes[purposes], *_on_reading(job, name, policy)):
            sites[reason].append(name)
    return _in_words(sites)


def default_refusals_of_question(offer: Offer, rows: Mapping[str, int]) -> list[str]:
    """The same for a question to sites with so many `rows`."""
    policy, sites = Policy(), defaultdict[str, list[str]](list)
    for name, count in rows.items():
        breaches = breaches_of(policy, Review(name, "", "", offer.rounds, offer.terms, {}))
        for reason in (*(reason for _, reason in breaches), *_on_count(count, policy)):
            sites[reason].append(name)
    return _in_words(sites)


def _in_words(sites: Mapping[str, list[str]]) -> list[str]:
    return [
        f"With the default policy, site{'s' * (len(names) > 1)} {first_of(names)} would refuse "
        f"the job: {reason}."
        for reason, names in sites.items()
    ]


def _on_review(job: Job, offer: Offer, job_file: Path, site: str, policy: Policy) -> Iterator[str]:
    data = {
        offer.parts[purpose].data_set: DataSet(loader=f"rows.py:{purpose}", row=str(clients.row))
        for purpose, clients in clients_by_purpose(job).items()
    }
    try:
        parts = validated(offer, Context(site, data, {}, policy.min_rows, policy.min_cell))
    except Failure as failure:
        names = [name for plan in job.plans for name in python_names(plan, CLIENTS)]
        yield failure.detail.reveal()
        python = dict.fromkeys(names, str(job_file))
        try:
            parts = validated(offer, Context(site, data, python, policy.min_rows, policy.min_cell))
        except Failure:  # the rehearsal's own sites refuse it too, and say why
            return
    reviews = {purpose: part.review for purpose, part in parts.items()}
    review = Review(site, "", "", offer.rounds, offer.terms, reviews)
    yield from (reason for _, reason in breaches_of(policy, review))


def _on_reading(job: Job, site: str, policy: Policy) -> Iterator[str]:
    for purpose, clients in clients_by_purpose(job).items():
        if site in clients.names:
            count = int(clients.sizes[clients.names.index(site)])
            yield from (
                f"as {purpose} data, " * (purpose != "train") + why
                for why in _on_count(count, policy)
            )


def _on_count(rows: int, policy: Policy) -> Iterator[str]:
    try:
        require_rows(rows, policy.min_rows)
    except Failure as failure:
        yield failure.detail.reveal()
