"""Asking real sites about their tables, and proposing a study to them."""

import datetime as dt
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from covey.deploy.job_files import load_table
from covey.deploy.submitting import Say, cancel, download, follow, linked, logged
from covey.errors import CoveyError, first_of
from covey.federation import client, records
from covey.federation.identity import Identity
from covey.federation.link import Link
from covey.federation.messages import Cause, JobList, JobState, JobStatus, Report, Sites
from covey.federation.offers import MAX_JOB, Offer, Part, SignedOffer, Terms
from covey.runs.progress import UNSEEN, Progress
from covey.runs.run import Run, open_run
from covey.tabular.composing import Composer
from covey.tabular.pool import POOLED_FROM, Rules
from covey.tabular.question import METHODS, Proposal, Question, decoded


@dataclass(frozen=True)
class OpenStudy:
    """A study that is offered to its sites."""

    id: str
    offer: Offer
    proposal: Proposal

    @classmethod
    def of(cls, member: Path, id: str) -> "OpenStudy":
        async def fetched(link: Link) -> tuple[JobStatus, Offer]:
            status = await link.ask("GET", f"/jobs/{id}", JobStatus)
            return status, await _offer_of(link, id)

        status, offer = linked(member, fetched)
        if not (proposal := offer.parts["train"].proposal):
            raise CoveyError(f"job {id} is no study. `covey study propose` prints a study's id.")
        if status.state is not JobState.RUNNING:
            ended = "has ended" if status.state is JobState.FINISHED else f"is {status.state}"
            raise CoveyError(f"the study {id} {ended}. Propose it again.")
        return cls(id, offer, decoded(proposal, Proposal))

    @classmethod
    def titled(cls, member: Path, title: str) -> "OpenStudy":
        """The member's own latest study of this title."""
        jobs = linked(member, lambda link: link.ask("GET", "/jobs", JobList)).jobs
        wanted = title, Identity(member).member.name, JobState.RUNNING
        if ids := [job.id for job in jobs if (job.title, job.submitter, job.state) == wanted]:
            return cls.of(member, ids[-1])
        raise CoveyError(f"you have no open study {title!r}. Offer it with `covey study propose`.")


@dataclass
class AtSites:
    """Asks as the member whose folder is `member`. `options` are fields of `Terms`."""

    member: Path
    quorum: int | None = None
    options: dict[str, float] = field(default_factory=dict)
    say: Say = logged
    study: OpenStudy | None = None

    def propose(self, table: Composer) -> str:
        """Offer the study in a TOML file to its sites, and return its id."""
        if (entry := table.spec.study) is None:
            raise CoveyError(f"{table.path} needs [study], with title, purpose, until and methods")
        if entry.until < dt.date.today():
            raise CoveyError(f"{table.path}: `until` is {entry.until}, which is past")
        methods = [name.strip().lower() for name in entry.methods]
        if unknown := [f"`{name}`" for name in methods if name not in METHODS]:
            table.note(f"this covey has only {', '.join(METHODS)}, and not {first_of(unknown)}")
        sites = self._sites(table)
        rules = table.rules(len(sites), is_real=True)
        about = entry.purpose, entry.until, methods
        proposal = Proposal(*about, table.everything(), rules, entry.by_site)
        part = Part(b"", table.data_set, {}, sites, proposal=msgspec.json.encode(proposal))
        terms = Terms.of(quorum=len(sites))
        return self._submit(Offer(entry.title, os.urandom(16), 1, terms, {"train": part}, b""))

    def submit(self, table: Composer, question: Question) -> str:
        """Submit a question as a job of its own, and return its id."""
        return self._submit(
            offer_of(table, question, self._sites(table), self.quorum, self.options)
        )

    def answer(
        self,
        table: Composer,
        question: Question,
        out: Path | None = None,
        progress: Progress = UNSEEN,
    ) -> Run:
        """Ask within the study, and wait. An interrupt cancels the question."""
        assert self.study
        if out:
            client.require_new(out)
        id, sites = self.study.id, self.study.offer.parts["train"].sites
        offer = offer_of(table, question, sites, len(sites), {**self.options, "study": id})
        for reason in self.study.proposal.outside(question_in(offer)):
            self.say(f"The question waits for the sites' owners, since {reason}.")
        signed = SignedOffer.by(Identity(self.member), offer)

        try:
            linked(self.member, lambda link: client.submit(link, signed))
            return self._result(signed.id(), out, progress)
        except KeyboardInterrupt:
            with suppress(CoveyError):
                cancel(self.member, signed.id())
            raise
        except CoveyError as error:
            if str(Report(Cause.DECLINED)) not in str(error):
                raise
            raise CoveyError(
                f"{error}\nAn owner has declined this question or withdrawn from the study. To go "
                "on without a site, propose the study again, and list the others as `sites`."
            ) from None

    def result(self, id: str, table: Composer, question: Question) -> Run:
        """Wait for the job `id`, which must have asked this question."""
        part = linked(self.member, lambda link: _offer_of(link, id)).parts["train"]
        if part != offer_of(table, question, part.sites, None, {}).parts["train"]:
            raise CoveyError(f"job {id} is not of these columns with these settings")
        return self._result(id, None, UNSEEN)

    def _result(self, id: str, out: Path | None, progress: Progress) -> Run:
        follow(self.member, id, self.say, progress)
        with tempfile.TemporaryDirectory() as scratch:
            download(self.member, id, folder := out or Path(scratch) / "run", bool(out))
            return open_run(folder)

    def _sites(self, table: Composer) -> list[str]:
        """Those that the file names, or else all that have its data set."""
        spec, known = table.spec, linked(self.member, lambda link: link.ask("GET", "/sites", Sites))
        if named := (spec.study.sites if spec.study else []) or list(spec.data.files):
            return list(dict.fromkeys(named))
        if found := sorted(site.name for site in known.sites if table.data_set in site.data_sets):
            return found
        raise CoveyError(
            f"no site with the data set `{table.data_set}` has connected. See `covey jobs sites`, "
            "and give the data set's `name` under [data]."
        )

    def _submit(self, offer: Offer) -> str:
        signed, part = SignedOffer.by(Identity(self.member), offer), offer.parts["train"]
        linked(self.member, lambda link: client.submit(link, signed))
        self.say(
            f"Submitted {offer.title} to {len(part.sites)} sites ({first_of(part.sites)}), with a "
            f"quorum of {offer.terms.quorum}.\nOwners can approve it by its hash, {signed.hash()}."
        )
        return signed.id()


def offer_of(
    table: Composer,
    question: Question,
    sites: list[str],
    quorum: int | None,
    options: Mapping[str, float | str],
) -> Offer:
    """`question` for these sites. The default quorum is over half of them, and at least three."""
    question = table.placed(question, table.rules(count := len(sites), is_real=True))
    if quorum is None:
        quorum = max(count // 2 + 1, min(count, POOLED_FROM), question.rules.threshold)
    if (terms := Terms.of(quorum=quorum, **options)).quorum > count:
        raise CoveyError(f"a quorum of {quorum} cannot be met by {count} sites")
    if terms.over_selection > 1:
        raise CoveyError("a question about a table keeps its sites, so it has no over-selection")
    part = Part(b"", table.data_set, {}, sites, question=msgspec.json.encode(question))
    title = table.title_of(question)[:200]
    return Offer(title, os.urandom(16), question.rounds, terms, {"train": part}, b"")


def proposal_in(path: Path) -> tuple[str, str, Proposal]:
    """A study's title, data set and bounds, from its TOML file."""
    table = load_table(path, False, lambda note: None)
    if (entry := table.spec.study) is None:
        raise CoveyError(f"{path} has no [study]")
    about = entry.purpose, entry.until, entry.methods
    return entry.title, table.data_set, Proposal(*about, table.everything(), Rules())


def question_in(offer: Offer) -> Question:
    return decoded(offer.parts["train"].question or b"", Question)


async def _offer_of(link: Link, id: str) -> Offer:
    with tempfile.TemporaryDirectory() as scratch:
        await link.fetch(f"/jobs/{id}/files/offer.covey", path := Path(scratch) / "offer", MAX_JOB)
        return records.read(path, SignedOffer).offer()
