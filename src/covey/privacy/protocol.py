"""What the two sides of the masking protocol have in common (Bonawitz et al. 2017).

docs/protocol.md describes its steps.
"""

import enum
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import msgspec
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from covey.federation.records import Name, Record
from covey.privacy import shamir
from covey.privacy.graph import Abort
from covey.privacy.rings import Summand

MAX_MESSAGE = 2**22  # bytes, apart from a masked input
SEALED_SHARES, SEAL = 2 * shamir.SIZE + 16, 16  # bytes, under AES-GCM

_Key = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
_Short = Annotated[bytes, msgspec.Meta(max_length=2**12)]


class MaskingStep(enum.IntEnum):
    """CONFIRM is left out unless a member that has shared its secrets sends no input."""

    ADVERTISE = 0
    SHARE = 1
    MASK = 2
    CONFIRM = 3
    UNMASK = 4


class Advert(Record, frozen=True):
    """A member's keys for one run, and the hash of its own mask's key.

    `complete` says that it takes part only on a complete graph.
    """

    name: Name
    seal_key: _Key
    mask_key: _Key
    own_hash: _Key
    complete: bool
    certificate: _Short = b""
    signature: _Short = b""


class Members(Record, frozen=True):
    """All the `names` in the ring's order, and the adverts of one member's holders in theirs."""

    names: list[Name]
    complete: bool
    adverts: list[Advert]


class Boxes(Record, frozen=True):
    """Sealed shares, seals or revealed shares, each for, from or of the member of that name."""

    by_name: dict[Name, bytes]


class Survivors(Record, frozen=True):
    """Who sent an input. With no `confirmations`, this asks for one. With them, for shares."""

    names: list[Name]
    confirmations: Boxes | None


Question = Members | Boxes | Survivors
QUESTIONS: dict[MaskingStep, type[Question]] = {
    MaskingStep.SHARE: Members,
    MaskingStep.MASK: Boxes,
    MaskingStep.CONFIRM: Survivors,
    MaskingStep.UNMASK: Survivors,
}


@dataclass(frozen=True)
class Agreement:
    """What every party knows for itself before a run. `place` names the job and its exchange.

    `is_signed(name, certificate, signature, data)` says whether that member signed the data.
    """

    place: str
    summands: list[Summand]
    threshold: int
    is_signed: Callable[[str, bytes, bytes, bytes], bool]

    def to_sign(self, advert: Advert) -> bytes:
        fields = msgspec.structs.astuple(advert)[:-2]
        return b"covey advert 1:" + digest(self.place, fields)

    def check(self, advert: Advert, name: str) -> None:
        signed = advert.certificate, advert.signature, self.to_sign(advert)
        if advert.name != name or not self.is_signed(name, *signed):
            raise Abort(f"the keys of {name} are not signed by a site that is known here")

    def run_id(self, members: Members) -> bytes:
        """Every key depends on this, so members who were told different things share none.

        On a complete graph it covers all the adverts, so that no two runs can be spliced.
        """
        adverts = members.adverts if len(members.adverts) == len(members.names) else []
        terms = self.place, self.summands, self.threshold
        return digest(terms, members.names, members.complete, adverts)


def place_of(job_hash: str, purpose: str, round: int, exchange: int) -> str:
    return f"{job_hash} {purpose} {round} {exchange}"


def digest(*parts: object) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).digest()


def public_key(secret: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def agreed_key(own: X25519PrivateKey, other: bytes, run_id: bytes) -> bytes:
    try:
        shared = own.exchange(X25519PublicKey.from_public_bytes(other))
    except ValueError:
        raise Abort("a member's key is not valid") from None
    return HKDF(hashes.SHA256(), 32, run_id, b"covey masking 1").derive(shared)
