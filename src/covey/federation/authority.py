"""A federation's certificate authority. No running coordinator or site needs its key."""

import datetime as dt
import ipaddress
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from covey.errors import CoveyError
from covey.federation.identity import (
    CERTIFICATE,
    KEY,
    PEM,
    REVOKED,
    Member,
    Role,
    checked_name,
    enrol,
    name_in,
    new_key,
    read_key,
    read_pem,
    read_revoked,
)
from covey.wire import files

DAYS = 365
_AUTHORITY_DAYS = 20 * 365
_SLACK = dt.timedelta(hours=1)  # for clocks that are behind


def create(folder: Path, hosts: Sequence[str], port: int) -> "Authority":
    """Make the folders `authority`, `coordinator` and `admin`. Members dial the first host."""
    names = _coordinators_names(hosts, port)
    if any((folder / part).exists() for part in ("authority", "coordinator", "admin")):
        raise CoveyError(f"{folder} holds a federation already, which is left as it is")
    key = new_key(folder / "authority" / KEY)
    title = f"covey federation {x509.random_serial_number():x}"[:33]
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, title)])
    builder = _builder(subject, key.public_key(), _AUTHORITY_DAYS, is_authority=True)
    certificate = builder.issuer_name(subject).sign(key, hashes.SHA256())
    _write(folder / "authority" / CERTIFICATE, certificate.public_bytes(PEM))
    authority = Authority(folder)
    for role in (Role.COORDINATOR, Role.ADMIN):
        request = _read_request(enrol(folder / role, role))
        member = authority.issue(role, role, request.public_key(), DAYS, names)
        authority.hand_out(member, folder / role / CERTIFICATE)
    return authority


class Authority:
    """Issues, renews and revokes members' certificates, from a federation's folder."""

    def __init__(self, federation: Path) -> None:
        self._folder = folder = federation / "authority"
        if not (folder / CERTIFICATE).exists():
            raise CoveyError(f"{federation} is no folder that `covey federation create` made")
        self._key = read_key(folder / KEY)
        self.certificate = _read_certificate(folder / CERTIFICATE)
        self.revocation_list = folder / REVOKED
        paths = sorted(folder.glob("issued/*.pem"))
        self.members = [Member(_read_certificate(path)) for path in paths]  # oldest first

    def revoked(self) -> set[int]:
        if not self.revocation_list.exists():
            return set()
        return read_revoked(self.revocation_list.read_bytes(), self.certificate)

    def sign(self, request_file: Path, role: Role, days: int = DAYS) -> Member:
        """Issue a certificate for a request, with the `role` given here whatever it asked for."""
        if role is Role.COORDINATOR:
            raise CoveyError("a federation has one coordinator, which is made with it")
        request = _read_request(request_file)
        name, key = checked_name(name_in(request.subject)), request.public_key()
        for other in self._in_force(name.casefold()):
            if (other.name, other.role, other.certificate.public_key()) != (name, role, key):
                raise CoveyError(
                    f"{other.name} is enrolled already, as {other.role}. To give the name to "
                    "another key or role, first revoke it."
                )
        return self.issue(name, role, key, days, self._names())

    def renew(
        self, name: str, days: int, hosts: Sequence[str] = (), port: int | None = None
    ) -> Member:
        """A new certificate for the same key. The coordinator's may have a new address."""
        old = self._named(name)[-1]
        if (hosts or port) and old.role is not Role.COORDINATOR:
            raise CoveyError("only the coordinator has hosts and a port")
        address, *former = (str(name.value) for name in self._names())
        names = _coordinators_names(hosts or former, port or int(address.rpartition(":")[2]))
        return self.issue(old.name, old.role, old.certificate.public_key(), days, names)

    def revoke(self, name: str) -> None:
        """Add all of a member's certificates to the revocation list."""
        if any(m.name == name for m in self.members) and not self._in_force(name.casefold()):
            return
        members = self._named(name)
        if members[0].role is Role.COORDINATOR:
            raise CoveyError("the coordinator needs a new key too. Run `covey federation replace`.")
        admins = {
            m.name
            for m in self.members
            if m.role is Role.ADMIN and self._in_force(m.name.casefold())
        }
        if admins == {members[0].name}:
            raise CoveyError(
                f"{name} is the only admin, and it takes one to tell the coordinator. "
                "First sign another with --role admin, and then revoke with --as its folder."
            )
        self._revoke(members)

    def replace_coordinator(self, out: Path, days: int) -> Member:
        """Revoke the coordinator's certificates, and make a new key with its files in `out`."""
        old, names, role = self._named(Role.COORDINATOR), self._names(), Role.COORDINATOR
        member = self.issue(role, role, _read_request(enrol(out, role)).public_key(), days, names)
        self.hand_out(member, out / CERTIFICATE)
        self._revoke(old)
        _write(out / REVOKED, self.revocation_list.read_bytes())
        return member

    def latest(self) -> list[Member]:
        """Each member's longest-lasting certificate, unless it is revoked."""
        revoked, members = self.revoked(), sorted(self.members, key=lambda each: each.expires)
        return [
            *{x.name: x for x in members if x.certificate.serial_number not in revoked}.values()
        ]

    def _revoke(self, members: list[Member]) -> None:
        now = dt.datetime.now(dt.UTC)
        builder = x509.CertificateRevocationListBuilder(
            self.certificate.subject, now, self.certificate.not_valid_after_utc
        )
        for serial in self.revoked() | {member.certificate.serial_number for member in members}:
            entry = x509.RevokedCertificateBuilder(serial, now).build()
            builder = builder.add_revoked_certificate(entry)
        _write(self.revocation_list, builder.sign(self._key, hashes.SHA256()).public_bytes(PEM))

    def issue(
        self, name: str, role: Role, key: Any, days: float, coordinator: list[x509.GeneralName]
    ) -> Member:
        """Sign and record a certificate. Only the coordinator's names hosts and may serve TLS."""
        serves = role is Role.COORDINATOR
        parts = {NameOID.ORGANIZATIONAL_UNIT_NAME: role, NameOID.COMMON_NAME: name}
        subject = x509.Name([x509.NameAttribute(oid, str(text)) for oid, text in parts.items()])
        use = ExtendedKeyUsageOID.SERVER_AUTH if serves else ExtendedKeyUsageOID.CLIENT_AUTH
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        certificate = (
            _builder(subject, key, days, is_authority=False)
            .issuer_name(self.certificate.subject)
            .add_extension(issuer, False)
            .add_extension(x509.ExtendedKeyUsage([use]), False)
            .add_extension(x509.SubjectAlternativeName(coordinator[: None if serves else 1]), False)
            .sign(self._key, hashes.SHA256())
        )
        stamp = f"{dt.datetime.now(dt.UTC):%Y%m%dT%H%M%S%f}"
        (self._folder / "issued").mkdir(exist_ok=True)
        _write(self._folder / "issued" / f"{stamp}.pem", certificate.public_bytes(PEM))
        self.members.append(Member(certificate))
        return self.members[-1]

    def hand_out(self, member: Member, path: Path) -> None:
        """Write the file that a member keeps beside its key. It is no secret."""
        check_free(path, member.name)
        _write(path, member.certificate.public_bytes(PEM) + self.certificate.public_bytes(PEM))

    def _in_force(self, folded_name: str) -> list[Member]:
        revoked = self.revoked()
        return [
            member
            for member in self.members
            if member.name.casefold() == folded_name
            and member.certificate.serial_number not in revoked
        ]

    def _named(self, name: str) -> list[Member]:
        if not (members := self._in_force(name.casefold())):
            raise CoveyError(f"{name} is not enrolled, or is revoked. See `covey federation list`.")
        return members

    def _names(self) -> list[x509.GeneralName]:
        extensions = self._named(Role.COORDINATOR)[-1].certificate.extensions
        return list(extensions.get_extension_for_class(x509.SubjectAlternativeName).value)


def applicant(request_file: Path) -> tuple[str, bool]:
    """The name that a request asks for, and whether it is a site's."""
    subject = _read_request(request_file).subject
    return name_in(subject), not subject.get_attributes_for_oid(NameOID.ORGANIZATIONAL_UNIT_NAME)


def check_free(path: Path, name: str) -> None:
    """Raise if writing `name`'s certificate to `path` would replace another member's."""
    if path.exists() and Member(_read_certificate(path)).name.casefold() != name.casefold():
        raise CoveyError(f"{path} is another member's, and is left as it is. Give --out FILE.")


def _coordinators_names(hosts: Sequence[str], port: int) -> list[x509.GeneralName]:
    """The subject alternative names of the coordinator: its URL, and then each host."""
    names: list[x509.GeneralName] = []
    for host in hosts:
        try:
            names.append(x509.IPAddress(ipaddress.ip_address(host)))
        except ValueError:
            if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", host, re.ASCII):
                raise CoveyError(
                    f"{host!r} is not a host. Give a name or an IP address alone, as in "
                    "--host covey.example.org, and any port with --port."
                ) from None
            names.append(x509.DNSName(host.lower()))
    first = f"[{hosts[0]}]" if ":" in hosts[0] else hosts[0].lower()
    return [x509.UniformResourceIdentifier(f"https://{first}:{port}"), *names]


def _builder(
    subject: x509.Name, key: Any, days: float, is_authority: bool
) -> x509.CertificateBuilder:
    now = dt.datetime.now(dt.UTC)
    end = now + dt.timedelta(days)
    usage = x509.KeyUsage(
        True, False, False, False, False, is_authority, is_authority, False, False
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(min(now, end) - _SLACK)
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
        .add_extension(usage, True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), False)
    )


def _read_request(path: Path) -> x509.CertificateSigningRequest:
    try:
        request = x509.load_pem_x509_csr(read_pem(path))
        key = request.public_key()
        if request.is_signature_valid and isinstance(key, ec.EllipticCurvePublicKey):
            return request
    except ValueError:
        pass
    raise CoveyError(f"{path} is not a request that `covey enrol` wrote, or it was changed")


def _read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(read_pem(path))
    except ValueError:
        raise CoveyError(f"{path} is not a certificate, and is left as it is") from None


def _write(path: Path, content: bytes) -> None:
    with files.replacing(path) as file:
        file.write(content)
