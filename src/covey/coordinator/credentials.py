"""Passing renewed certificates and the revocation list on to the members."""

from cryptography import x509

from covey.errors import CoveyError
from covey.federation.identity import PEM, REVOKED, Identity, Member, read_pem
from covey.federation.messages import Credentials
from covey.wire import files

_FILE = "renewed.pem"


class Renewals:
    """The latest certificate of each key for which an admin has delivered one."""

    def __init__(self, identity: Identity) -> None:
        self._identity, self._path = identity, identity.folder / _FILE
        self._latest = dict[bytes, Member]()
        if self._path.exists() and (pem := read_pem(self._path)):
            self._latest = self._with(pem)

    def deliver(self, pem: bytes) -> None:
        """Keep these certificates for their members. The coordinator takes its own at once."""
        latest = self._with(pem)
        with files.replacing(self._path) as file:
            file.writelines(each.certificate.public_bytes(PEM) for each in latest.values())
        self._latest = latest
        if own := self.after(self._identity.member):
            self._identity.renew(own)

    def after(self, member: Member) -> bytes | None:
        """A certificate that outlasts the one that a member has shown."""
        found = self._latest.get(member.key)
        return found.certificate.public_bytes(PEM) if found and found.renews(member) else None

    def news(self, member: Member, lacks_revocations: bool) -> Credentials | None:
        path = self._identity.folder / REVOKED
        found = Credentials(self.after(member), read_pem(path) if lacks_revocations else None)
        return found if found != Credentials() else None

    def _with(self, pem: bytes) -> dict[bytes, Member]:
        try:
            members = [*self._latest.values(), *map(Member, x509.load_pem_x509_certificates(pem))]
        except ValueError:
            raise CoveyError("these are no certificates") from None
        if not all(member.is_issued_by(self._identity.authority) for member in members):
            raise CoveyError("a certificate is not one that this federation signed")
        return {member.key: member for member in sorted(members, key=lambda each: each.expires)}
