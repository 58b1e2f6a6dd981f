"""A job as sites see it: plans and terms, signed by whoever submitted it."""

import hashlib
from typing import Annotated

import msgspec
from cryptography import x509

from covey import wire
from covey.errors import CoveyError
from covey.federation import records
from covey.federation.identity import PEM, Identity, Member, Role, signer
from covey.federation.messages import Purpose
from covey.federation.records import JobId, Name, Positive, Record

MAX_JOB = 2**34  # bytes of a whole submission
_CONTEXT = b"covey offer 1:"

_Duration = Annotated[float, msgspec.Meta(gt=0, le=1e9)]


class Terms(Record, frozen=True):
    """The options that a job was submitted with, which say how its rounds run among real sites.

    `study` is the id of the study whose approval is to cover a question.
    """

    quorum: Positive
    over_selection: Annotated[float, msgspec.Meta(ge=1, le=10)] = 1.0
    deadline: _Duration = 600.0
    wait: _Duration = 86400.0
    study: JobId | None = None

    @classmethod
    def of(cls, **options: object) -> "Terms":
        try:
            return msgspec.convert(options, cls)
        except msgspec.ValidationError as error:
            raise CoveyError(f"an option is out of range: {error}".replace("$.", "--")) from None


class Part(Record, frozen=True):
    """The training or the test of an offer: a serialised plan, and the data that it runs on.

    `headers` has, by path, the column names of any array that is a data frame. In place of a
    plan, it may have a `question` about a table or a study's `proposal`, in JSON. Only a job on a
    table from before covey 0.4 has a `reading`.
    """

    plan: bytes
    data_set: Name
    headers: dict[str, list[str]]
    sites: list[Name]
    reading: bytes | None = None
    question: bytes | None = None
    proposal: bytes | None = None


class Offer(Record, frozen=True):
    """All that sites are told of a job.

    `nonce` makes each submission a distinct job. `first_state` is every site's initial state.
    """

    title: Name
    nonce: bytes
    rounds: Positive
    terms: Terms
    parts: dict[Purpose, Part]
    first_state: bytes

    @property
    def has_plans(self) -> bool:
        return not any(part.question or part.proposal for part in self.parts.values())


class SignedOffer(Record, frozen=True):
    """A serialised `Offer`, with its submitter's certificate and signature."""

    content: bytes
    certificate: bytes
    signature: bytes

    @classmethod
    def by(cls, identity: Identity, offer: Offer) -> "SignedOffer":
        content = bytes(wire.dumps(offer))
        signature = identity.sign(_CONTEXT + hashlib.sha256(content).digest())
        return cls(content, identity.member.certificate.public_bytes(PEM), signature)

    def hash(self) -> str:
        """The SHA-256 of the offer, by which a site's owner approves it."""
        return hashlib.sha256(self.content).hexdigest()

    def id(self) -> str:
        return records.job_id(self.hash())

    def offer(self) -> Offer:
        return records.read(self.content, Offer)

    def submitter(self, authority: x509.Certificate) -> Member:
        """The member who signed this. Raises unless that member may submit jobs."""
        data = _CONTEXT + bytes.fromhex(self.hash())
        member = signer(self.certificate, self.signature, data, authority)
        if member and member.role in (Role.SUBMITTER, Role.ADMIN):
            return member
        raise CoveyError("the job is not signed by one of this federation's submitters")
