"""The parts of the secure aggregation protocol (Bonawitz et al. 2017) that both sides use.

These are secret sharing, the graph of neighbours, the messages and key agreement.
"""

import enum
import functools
import hashlib
import math
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated

import msgspec
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from covey.errors import CoveyError
from covey.federation.records import Name, Record
from covey.privacy.rings import Summand

SIZE = 32
_PRIME = 2**255 - 19
MAX_MEMBERS, MAX_COMPLETE = 2**14, 2**11
_ALWAYS_COMPLETE = 64  # with at most this many members, a sparse graph saves little
_COLLUDING, _DROPPING = 0.1, 0.2  # the fractions of members that a sparse graph tolerates
_RISK_TO_PRIVACY, _RISK_TO_FINISH = 2**-40, 2**-20
MAX_MESSAGE = 2**22  # bytes, apart from a masked input
SEALED_SHARES, SEAL = 2 * SIZE + 16, 16  # bytes, under AES-GCM
_Key = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
_Short = Annotated[bytes, msgspec.Meta(max_length=2**12)]


def new_secret() -> bytes:
    return secrets.randbelow(_PRIME).to_bytes(SIZE)


def split(secret: bytes, holders: int, threshold: int) -> list[bytes]:
    """Split a secret into Shamir shares. Fewer than `threshold` of them reveal nothing of it."""
    coefficients = [secrets.randbelow(_PRIME) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret))
    shares = []
    for x in range(1, holders + 1):
        value = 0
        for coefficient in coefficients:
            value = value * x + coefficient
        shares.append((value % _PRIME).to_bytes(SIZE))
    return shares


def join(shares: Mapping[int, bytes]) -> bytes:
    """Recover a secret from shares keyed by their holders' positions, with a single inversion."""
    xs, above, below = [position + 1 for position in shares], 0, 1
    for x, share in zip(xs, shares.values(), strict=True):
        divisor = x * math.prod([other - x for other in xs if other != x])
        above = (above * divisor + int.from_bytes(share) * below) % _PRIME
        below = below * divisor % _PRIME
    return (above * math.prod(xs) * pow(below, -1, _PRIME) % _PRIME).to_bytes(SIZE)


class Abort(CoveyError):
    """The protocol cannot go on safely. Nothing more is revealed."""


def too_few(threshold: int, count: int) -> str:
    return f"a secure sum needs {threshold} clients, and has {count}"


@dataclass(frozen=True)
class Graph:
    """`size` members on a ring, each with the `degree` nearest as its neighbours.

    `threshold` members must be in the sum. A member's secret is shared among its neighbours and
    itself, and `quorum` of those give it back. Both are majorities.
    """

    size: int
    threshold: int
    degree: int
    quorum: int

    def holders(self, position: int) -> list[int]:
        if self.degree == self.size - 1:
            return list(range(self.size))
        reach = self.degree // 2
        return [other % self.size for other in range(position - reach, position + reach + 1)]


@functools.lru_cache
def graph_of(size: int, least: int, complete: bool) -> Graph:
    """Choose the sparsest safe graph, or the complete one. `least` is the plan's threshold."""
    threshold, limit = max(least, size // 2 + 1, 2), MAX_COMPLETE if complete else MAX_MEMBERS
    if size < threshold:
        raise Abort(too_few(threshold, size))
    if size > limit:
        raise Abort(f"this secure sum may have at most {limit:,} clients, and has {size:,}")
    if not complete and size > _ALWAYS_COMPLETE:
        for degree in range(2, size - 1, 2):
            if _is_safe(graph := Graph(size, threshold, degree, degree // 2 + 1)):
                return graph
    return Graph(size, threshold, size - 1, threshold)


def _is_safe(graph: Graph) -> bool:
    """Whether the risks are small enough, for a ring in random order (Bell et al. 2020)."""
    size, degree = graph.size, graph.degree
    colluding, dropping = math.ceil(_COLLUDING * size), math.ceil(_DROPPING * size)

    def anyone_has(at_least: int, among: int, marked: int) -> float:
        """Bound the chance that some member has `at_least` marked ones in `among` neighbours."""
        counts = range(at_least, min(among, marked) + 1)
        ways = sum(math.comb(marked, n) * math.comb(size - 1 - marked, among - n) for n in counts)
        return size * ways / math.comb(size - 1, among)

    parted = anyone_has(degree // 2, degree // 2, size - graph.threshold + colluding)
    exposed = anyone_has(graph.quorum, degree, colluding)
    lost = anyone_has(degree - graph.quorum + 1, degree, dropping)
    return parted + exposed < _RISK_TO_PRIVACY and lost < _RISK_TO_FINISH


class MaskingStep(enum.IntEnum):
    """The protocol's steps. CONFIRM runs only if a member shared its secrets but sent no input."""

    ADVERTISE = 0
    SHARE = 1
    MASK = 2
    CONFIRM = 3
    UNMASK = 4


class Advert(Record, frozen=True):
    """A member's public keys for one run, and the hash of the key of its own mask.

    `complete` says that the member takes part only on a complete graph.
    """

    name: Name
    seal_key: _Key
    mask_key: _Key
    own_hash: _Key
    complete: bool
    certificate: _Short = b""
    signature: _Short = b""


class Members(Record, frozen=True):
    """All members' `names` in ring order, and the adverts of those who hold one member's shares."""

    names: list[Name]
    complete: bool
    adverts: list[Advert]


class Boxes(Record, frozen=True):
    """Encrypted shares, confirmation seals or revealed shares, keyed by a member's name."""

    by_name: dict[Name, bytes]


class Survivors(Record, frozen=True):
    """The members who sent an input.

    Without `confirmations`, it asks a member to confirm the list. With them, it asks for shares.
    """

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
        """Hash the run's terms, so that members who were told different terms share no key.

        Every pairwise key derives from it. On a complete graph it covers all the adverts, so that
        no two runs can be spliced.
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


def agreed_key(
    own: X25519PrivateKey, other: bytes, run_id: bytes, use: bytes = b"covey masking 1"
) -> bytes:
    try:
        shared = own.exchange(X25519PublicKey.from_public_bytes(other))
    except ValueError:
        raise Abort("a member's key is not valid") from None
    return HKDF(hashes.SHA256(), 32, run_id, use).derive(shared)
