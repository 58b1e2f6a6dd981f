"""Checking a job against the owner's policy, and telling the owner what it would send."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from covey.errors import first_of
from covey.federation.messages import Cause, Failure, Purpose
from covey.federation.offers import Terms
from covey.federation.records import printable
from covey.site.history import epsilon_after, repeated
from covey.site.memory import shortfall
from covey.site.orders import MetricKind, PartReview, Release, Traffic
from covey.site.settings import Policy, PrivacyBudget, SiteSettings

_LARGE_EPSILON = 10  # at which one row can make a result 22,000 times as likely


@dataclass(frozen=True)
class Review:
    """What the site has found out for itself about a job, apart from `terms`, which are a claim."""

    site: str
    hash: str
    submitter: str
    rounds: int
    terms: Terms
    parts: Mapping[Purpose, PartReview]

    @property
    def exchanges(self) -> list[Traffic]:
        return [traffic for part in self.parts.values() for traffic in part.exchanges]

    @property
    def releases(self) -> dict[str, list[Release]]:
        """By data set, the noisy sums of one round with its scoring."""
        found: dict[str, list[Release]] = {}
        for part in self.parts.values():
            found.setdefault(part.data_set, []).extend(part.releases)
        return found


def enforce(settings: SiteSettings, review: Review) -> None:
    """Raise `Failure` unless the job keeps every rule. Its detail lists all that are broken."""
    breaches = [*breaches_of(settings.policy, review), *_exposures(settings, review)]
    held = max((part.least_memory for part in review.parts.values()), default=0)
    if why := shortfall(held, settings.engine):
        breaches.append((Cause.MEMORY_LIMIT, why))
    if breaches:
        raise Failure(breaches[0][0], "\n".join(dict.fromkeys(what for _, what in breaches)))


def breaches_of(policy: Policy, review: Review) -> Iterator[tuple[Cause, str]]:
    named = (len(part.sites) for purpose, part in review.parts.items() if purpose == "train")
    if (quorum := min([review.terms.quorum, *named])) < policy.min_quorum:
        yield Cause.QUORUM, f"its quorum is {quorum}, and min_quorum is {policy.min_quorum}"
    if (sent := sum(traffic.bytes_up for traffic in review.exchanges)) > policy.max_bytes:
        yield Cause.BYTES, f"it sends {sent:,} bytes, and max_bytes is {policy.max_bytes:,}"
    if any(traffic.has_unknown_sizes for traffic in review.exchanges) and not policy.unknown_sizes:
        yield Cause.BYTES, "it sends arrays whose size the data decides, and unknown_sizes is false"
    names = (metric.name for part in review.parts.values() for metric in part.metrics)
    if barred := [n for n in names if not any(fnmatchcase(n, p) for p in policy.metrics)]:
        yield Cause.METRICS, f"it reports {barred}, and metrics is {policy.metrics}"


def _exposures(settings: SiteSettings, review: Review) -> Iterator[tuple[Cause, str]]:
    least = settings.policy.secure_threshold
    for part in review.parts.values():
        if least:
            yield from ((Cause.UNMASKED, what) for what in part.unmasked)
        for traffic in part.exchanges:
            if 0 < (threshold := traffic.threshold) < least:
                what = f"a secure sum's threshold is {threshold}, and secure_threshold is {least}"
                yield Cause.UNMASKED, what
        masks = settings.roster is not None and any(traffic.masked for traffic in part.exchanges)
        if masks and (strangers := set(part.sites) - {*(settings.roster or ()), review.site}):
            yield Cause.ROSTER, f"it masks with {sorted(strangers)}, whom the roster lacks"
        if settings.data[part.data_set].budget and part.leaks:
            advice = "which needs dp_sgd, or gaussian followed by secure"
            yield Cause.UNPROTECTED, f"`{part.data_set}` has a budget, {advice}"
            yield from ((Cause.UNPROTECTED, what) for what in part.leaks)


def require_rows(count: int, min_rows: int) -> None:
    if count < min_rows:
        raise Failure(Cause.FEW_ROWS, f"it has {count} rows, and min_rows is {min_rows}")


def allowance(policy: Policy, review: Review, traffic: Traffic) -> int:
    """The most bytes of arrays in one upload. Those of unknown size share what is left."""
    spare = policy.max_bytes - sum(each.bytes_up for each in review.exchanges)
    sharing = sum(each.has_unknown_sizes for each in review.exchanges)
    return traffic.bytes_up + (spare // sharing if traffic.has_unknown_sizes else 0)


def in_words(review: Review, settings: SiteSettings) -> str:
    """Describe a job to the owner. Text from the job's author cannot break out of its line."""
    parts = review.parts.items()
    sections = {
        "Who asks": [f"{review.submitter}, who has signed the job."],
        "Which data": [line for each in parts for line in _data(*each, settings)],
        "What leaves": [*_leaving(review)],
        "Who can see it": [*_readers(review, settings), *about_noise(review, settings)],
        "How long": [*_duration(review)],
        "Technical details": [line for each in parts for line in _shapes(*each)],
    }
    return in_sections(sections)


def in_sections(sections: Mapping[str, list[str]]) -> str:
    lines = (
        line
        for heading, section in sections.items()
        for line in (f"{heading}:", *(f"  {sentence}" for sentence in section))
    )
    return "\n".join(printable(line, 2000) for line in lines)


def _data(purpose: Purpose, part: PartReview, settings: SiteSettings) -> Iterator[str]:
    verb = "computes on" if purpose == "train" else "scores the model on"
    yield f"It {verb} the data set {part.data_set!r}."
    for name in part.python:
        where = f", from {settings.python[name]}" if name in settings.python else ""
        yield f"It runs this site's own Python code {name!r}{where}."


def _leaving(review: Review) -> Iterator[str]:
    size = f"{sum(traffic.bytes_up for traffic in review.exchanges):,} bytes"
    more = " or more" * any(traffic.has_unknown_sizes for traffic in review.exchanges)
    yield f"In each round, {size}{more} of numbers that the job computes from the rows."
    metrics = [metric for part in review.parts.values() for metric in part.metrics]
    for kind, words in (
        (MetricKind.POOLED, "over all sites"),
        (MetricKind.PER_SITE, "for this site alone"),
    ):
        if names := [repr(metric.name) for metric in metrics if metric.kind is kind]:
            yield f"From that come the metrics {', '.join(names)}, {words}."
    yield from dict.fromkeys(remark for part in review.parts.values() for remark in part.remarks)


def _readers(review: Review, settings: SiteSettings) -> Iterator[str]:
    train = review.parts.get("train")
    if thresholds := [traffic.threshold for traffic in review.exchanges if traffic.masked]:
        yield f"This site masks its update, in sums over at least {min(thresholds)} sites."
    in_clear = [review.terms.quorum] if train and train.unmasked and len(train.sites) > 1 else []
    if any(count < 3 for count in (*thresholds, *in_clear)):
        yield "In a sum over two sites, the other site can work out this site's update."
    if not any(part.unmasked for part in review.parts.values()):
        which = ", and at which of its checks" * (not settings.policy.secure_threshold)
        yield (
            "All that comes of the rows reaches the coordinator only in sums, apart from whether "
            f"the job fails on them{which}."
        )
    if train and train.unmasked and thresholds:
        clear = _listed([kind for traffic in train.exchanges for kind in traffic.up])
        yield f"Not all is masked. The coordinator sees these values of this site: {clear}."
    elif train and train.unmasked:
        yield "The coordinator sees this site's update, which is not masked and can reveal rows."
    if any(part.unmasked for part in review.parts.values() if part is not train):
        yield "The coordinator and the submitter see this site's own scores."
    yield "The submitter gets the results, and the other sites get what each round starts from."
    if train:
        named, quorum = first_of(list(map(repr, train.sites))), review.terms.quorum
        yield f"It names {len(train.sites):,} sites ({named}), with a quorum of {quorum}."


def about_noise(review: Review, settings: SiteSettings) -> Iterator[str]:
    """Sentences on differential privacy, each about all of the job's plans together."""
    parts = review.parts.values()
    for name, releases in review.releases.items():
        if releases and not any(part.leaks for part in parts if part.data_set == name):
            terms = settings.data[name].budget or PrivacyBudget(1, 1e-5)
            last = [x for part in parts if part.data_set == name for x in part.last_releases]
            epsilon = epsilon_after([*repeated(releases, review.rounds), *last], terms)
            yield (
                f"This site's own noise covers all that leaves of {name!r}. All the rounds cost a "
                f"{terms.unit} epsilon {epsilon:.4g} at delta {terms.delta:g}."
            )
            if epsilon > _LARGE_EPSILON:
                yield "With so large an epsilon, the noise hides next to nothing."


def _duration(review: Review) -> Iterator[str]:
    rounds = f"{review.rounds:,} round{'s' * (review.rounds != 1)}"
    yield f"It has {rounds}, and no end date. A site cannot stop a coordinator from repeating one."
    yield "`covey decline` takes this site out at any time. The results so far stay with the job."
    if kept := sum(part.state_bytes for part in review.parts.values()):
        yield f"It keeps {kept:,} bytes at this site between rounds."


def _shapes(purpose: Purpose, part: PartReview) -> Iterator[str]:
    work = "a round" if purpose == "train" else "scoring"
    yield f"For {work}, the rows of {part.data_set!r} are {part.row}."
    for traffic in part.exchanges:
        more = " and more, as much as the data decides" * traffic.has_unknown_sizes
        receives, sends = f"{traffic.bytes_down:,} bytes", f"{traffic.bytes_up:,} bytes{more}"
        yield f"This site receives {receives}, and sends {sends}:"
        if traffic.up or not traffic.masked:
            yield f"  {_listed(traffic.up)}" + " in the clear, and" * bool(traffic.masked)
        if traffic.masked:
            among = f"masked, in a sum of at least {traffic.threshold} sites"
            yield f"  {_listed(traffic.masked)} {among}"


def _listed(types: list[str]) -> str:
    arrays = [f"{n} of {kind}" if n > 1 else kind for kind, n in Counter(types).items()]
    return ", ".join(arrays) or "nothing"
