"""A member's folder: its private key, which never leaves it, and its certificate."""

import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.x509.oid import NameOID

from covey.errors import CoveyError
from covey.federation.certificates import (
    ECDSA,
    PEM,
    Member,
    Role,
    checked_name,
    new_key,
    read_key,
    read_pem,
)
from covey.wire import files

KEY, REQUEST, CERTIFICATE, REVOKED = "key.pem", "request.pem", "certificate.pem", "revoked.pem"


def enrol(folder: Path, name: str, is_site: bool = True) -> Path:
    """Make a key in `folder`, and return the file that asks the authority for a certificate."""
    parts = {NameOID.COMMON_NAME: checked_name(name)}
    parts |= {} if is_site else {NameOID.ORGANIZATIONAL_UNIT_NAME: "no site"}
    subject = x509.Name([x509.NameAttribute(oid, text) for oid, text in parts.items()])
    if (folder / KEY).exists():
        raise CoveyError(f"{folder} has a key already, which is left as it is. Use a new folder.")
    builder = x509.CertificateSigningRequestBuilder().subject_name(subject)
    request = builder.sign(new_key(folder / KEY), hashes.SHA256())
    with files.replacing(folder / REQUEST) as file:
        file.write(request.public_bytes(PEM))
    return folder / REQUEST


class Identity:
    """`certificate.pem` holds the member's certificate, and then the authority's."""

    def __init__(self, folder: Path, *roles: Role) -> None:
        self.folder, path = folder, folder / CERTIFICATE
        if not (folder / KEY).exists():
            example = "fed/coordinator" if Role.COORDINATOR in roles else "fed/admin"
            raise CoveyError(f"{folder} has no {KEY}. Give a member's folder, as {example} is.")
        if not path.exists():
            raise CoveyError(
                f"{folder} has no {CERTIFICATE} yet. Send {REQUEST} to the federation's owner, "
                "who makes one with `covey federation sign`."
            )
        self._key = read_key(folder / KEY)
        try:
            own, self.authority = x509.load_pem_x509_certificates(read_pem(path))
            self.member = member = Member(own)
            role = member.role
        except (ValueError, IndexError):
            raise CoveyError(f"{path} is not a file that `covey federation` wrote") from None
        if own.public_key() != self._key.public_key():
            raise CoveyError(f"{path} is {member.name}'s, and was not made for the key beside it")
        if roles and role not in roles:
            wanted = " or ".join(roles)
            raise CoveyError(
                f"{member.name}, in {folder}, has the role {role}. This needs {wanted}."
            )
        if fault := member.out_of_date():
            raise CoveyError(fault)

    def sign(self, data: bytes) -> bytes:
        return self._key.sign(data, ECDSA)

    def tls(self) -> ssl.SSLContext:
        """A context that trusts the federation's authority alone, and demands a certificate."""
        serves = self.member.role is Role.COORDINATOR
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serves else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=self.authority.public_bytes(PEM).decode())
        context.load_cert_chain(self.folder / CERTIFICATE, self.folder / KEY)
        return context
