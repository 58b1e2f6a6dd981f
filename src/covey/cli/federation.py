"""The commands that set a federation up: `covey federation`, `covey enrol` and `covey server`."""

import asyncio
import contextlib
import datetime as dt
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from covey.cli.common import print_table, run_service
from covey.errors import CoveyError
from covey.federation import authority, identity
from covey.federation.authority import DAYS, Authority
from covey.federation.identity import Member, Role, fingerprint
from covey.site import settings
from covey.wire import files

app = typer.Typer(help="Create a federation, and say who belongs to it.", no_args_is_help=True)
Folder = Annotated[Path, typer.Argument(help="The federation's folder.")]
Days = Annotated[int, typer.Option(min=1, max=3650, help="How long the certificate lasts.")]
CertificateOut = Annotated[Path, typer.Option(help="Where to write the member's certificate.")]
Port = Annotated[int, typer.Option(min=1, max=65535, help="The port that members dial.")]
Admin = Annotated[
    Path | None,
    typer.Option("--as", help="The admin who tells the coordinator. FOLDER/admin if unset."),
]
_HOST = "A name or address of the coordinator. Repeat it for more; members dial the first."


@app.command()
def create(
    folder: Folder,
    host: Annotated[list[str], typer.Option(help=_HOST)] = ["localhost", "127.0.0.1"],  # noqa: B006
    port: Port = 8443,
) -> None:
    """Create a federation.

    This makes a certificate authority, and folders for the coordinator and the first admin.
    """
    made = authority.create(folder, host, port)
    print(
        f"Created a federation at {made.members[0].address}.\n"
        f"  Its fingerprint, for members to compare: {fingerprint(made.certificate)}\n"
        f"  {folder / 'authority'} signs certificates. Keep it safe, and off the coordinator.\n"
        f"  Start the coordinator: covey server {folder / 'coordinator'}\n"
        f"  Submit jobs:           covey jobs submit JOB --as {folder / 'admin'}"
    )


@app.command()
def sign(
    folder: Folder,
    request: Annotated[Path, typer.Argument(help="The request.pem that `covey enrol` wrote.")],
    out: Annotated[
        Path | None,
        typer.Option(help="Where to write the certificate. Beside the request if unset."),
    ] = None,
    role: Annotated[
        Role | None,
        typer.Option(case_sensitive=False, help="The member's role. The default is site."),
    ] = None,
    days: Days = DAYS,
) -> None:
    """Sign a new member's request, and write its certificate."""
    issuer, (name, is_site) = Authority(folder), authority.applicant(request)
    if not (role or is_site):
        raise CoveyError(f"{name!r} is no site. Give --role submitter, admin or monitor.")
    authority.check_free(out := _file(out or request.with_name(identity.CERTIFICATE)), name)
    _hand_out(issuer, issuer.sign(request, role or Role.SITE, days), out)


@app.command()
def renew(
    folder: Folder,
    name: Annotated[
        str | None, typer.Argument(help="A member. If unset, all whose end is near.")
    ] = None,
    out: CertificateOut = Path(identity.CERTIFICATE),
    days: Days = DAYS,
    host: Annotated[
        list[str] | None, typer.Option(help=f"For the coordinator alone. {_HOST}")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="For the coordinator alone: a new port.")
    ] = None,
    within: Annotated[
        int, typer.Option(min=1, help="With no name: the days within which an end is near.")
    ] = 60,
    member: Admin = None,
) -> None:
    """Issue new certificates for members' existing keys.

    With no name, the coordinator passes them on, and members take them without a break. Run that
    regularly. With a name, this writes a file, which the member puts in place of its old one.
    """
    issuer = Authority(folder)
    if name:
        authority.check_free(_file(out), name)
        _hand_out(issuer, issuer.renew(name, days, host or (), port), out)
        return
    if host or port:
        raise CoveyError("to move the coordinator, name it")
    end = dt.datetime.now(dt.UTC) + dt.timedelta(within)
    for each in issuer.latest():
        if each.out_of_date():  # and so cannot connect
            print(f"The certificate of {each.name} has ended. Renew it by name, or revoke it.")
        elif each.expires < end:
            print(f"Renewed {each.name} until {issuer.renew(each.name, days).expires:%F}.")
    pem = b"".join(each.certificate.public_bytes(identity.PEM) for each in issuer.latest())
    _tell(member or folder / "admin", "/certificates", pem)
    print("The coordinator has every member's latest certificate, and passes each on.")


@app.command()
def replace(
    folder: Folder,
    out: Annotated[Path, typer.Option(help="A new folder for the coordinator's new files.")],
    days: Days = DAYS,
) -> None:
    """Give the coordinator a new key, and revoke its old one.

    Members refuse the old key once they have reached the new one, or have been given revoked.pem.
    """
    made = Authority(folder).replace_coordinator(out, days)
    print(
        f"Wrote a new key to {out}, valid until {made.expires:%F}.\n"
        f"  Copy its key.pem, certificate.pem and {identity.REVOKED} over those in the "
        "coordinator's folder, and start it again.\n"
        f"  If the old key was stolen, also have each member put {identity.REVOKED} beside its key."
    )


def _tell(admin: Path, path: str, data: bytes) -> None:
    from covey.federation.link import Link

    async def tell() -> None:
        async with Link(identity.Identity(admin, Role.ADMIN)) as link:
            await link.tell("PUT", path, data=data)
            with contextlib.suppress(CoveyError):  # as when the admin has revoked itself
                await link.hello()  # which brings the admin's own renewal

    asyncio.run(tell())


@app.command()
def revoke(
    folder: Folder,
    name: str,
    member: Admin = None,
) -> None:
    """Revoke a member's certificates.

    This also tells the coordinator, which disconnects the member at once.
    """
    issuer = Authority(folder)
    issuer.revoke(name)
    try:
        _tell(member or folder / "admin", "/revoked", issuer.revocation_list.read_bytes())
    except CoveyError as error:
        raise CoveyError(
            f"{name} is revoked here, but the coordinator does not know yet: {error}\n"
            f"  Run this again, or copy {issuer.revocation_list} to its folder and start it again."
        ) from None
    print(f"{name} is revoked, and the coordinator refuses it.")


@app.command("list")
def members(folder: Folder) -> None:
    """List every certificate that was issued."""
    issuer = Authority(folder)
    revoked = issuer.revoked()

    def row(member: Member) -> list[str]:
        state = "out of date" if member.out_of_date() else "valid"
        state = "revoked" if member.certificate.serial_number in revoked else state
        serial = f"{member.certificate.serial_number:x}"[:8]
        return [member.name, member.role, f"{member.expires:%F}", state, serial]

    print_table(["name", "role", "until", "state", "serial"], map(row, issuer.members))


def enrol(
    folder: Annotated[Path, typer.Argument(help="A new folder for the member's key.")],
    name: Annotated[
        str | None, typer.Option(help="The member's name. The folder's if unset.")
    ] = None,
    site: Annotated[bool, typer.Option(help="Also write a site.toml to fill in.")] = True,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FILE", help="A data set for the site.toml. Repeat it for more."),
    ] = None,
) -> None:
    """Make a new member's key and certificate request.

    The private key stays in the folder. Send the request to the federation's owner to sign.
    """
    path, data_sets = folder / settings.FILE, _named_files("--data", data)
    if data_sets and (path.exists() or not site):
        cause = f"{path} is left as it is" if site else "--no-site writes none"
        raise CoveyError(f"--data goes into a new site.toml, and {cause}. Leave out --data.")
    request = identity.enrol(folder, name or folder.resolve().name, site)
    print(
        f"Send {request} to the federation's owner. "
        f"Put the {identity.CERTIFICATE} that comes back beside it."
    )
    if site and not path.exists():
        entries = msgspec.toml.encode({name: str(file) for name, file in data_sets.items()})
        with files.replacing(path) as target:
            target.write(settings.TEMPLATE.encode().replace(b"[data]\n", b"[data]\n" + entries))
        what = "Check the site's policy" if data else "Name the site's data and set its policy"
        print(f"{what} in {path}. Then: covey preflight {path}")


def _named_files(option: str, entries: list[str] | None) -> dict[str, Path]:
    found = {}
    for name, _, file in (entry.partition("=") for entry in entries or ()):
        if not (name and file):
            raise CoveyError(f"{option} takes NAME=FILE, and {name or file!r} is only one of them")
        if not (path := Path(file).expanduser()).is_file():
            raise CoveyError(f"{option} takes NAME=FILE, and {file!r} is no file")
        if name in found:
            raise CoveyError(f"{option} has the name {name!r} twice")
        found[name] = path.absolute()
    return found


def _file(out: Path) -> Path:
    return out / identity.CERTIFICATE if out.is_dir() else out


def _hand_out(issuer: Authority, member: Member, path: Path) -> None:
    issuer.hand_out(member, path := _file(path))
    print(
        f"Wrote {path} for the {member.role} {member.name}, valid until {member.expires:%F}. "
        f"It goes beside the member's key, as {identity.CERTIFICATE}."
    )


def server(
    folder: Annotated[Path, typer.Argument(help="The coordinator's folder.")],
    bind: Annotated[
        str, typer.Option(help="The address to listen on. 0.0.0.0 is all.")
    ] = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="The port, if not the one that members dial."),
    ] = None,
    rate: Annotated[
        float, typer.Option(min=1, help="The most requests a second from one member.")
    ] = 1000,
    python: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FILE", help="Python code that jobs may run here."),
    ] = None,
    tunnels: Annotated[
        bool, typer.Option("--tunnels", help="Also serve members through proxies that end TLS.")
    ] = False,
    rehearsal: Annotated[bool, typer.Option("--rehearsal", hidden=True)] = False,
) -> None:
    """Run a coordinator, and resume any jobs that it was running."""
    allowed = _named_files("--python", python)
    from covey.coordinator.server import serve

    run_service(serve(folder, bind, port, rate, allowed, tunnels, rehearsal))


def backup(
    folder: Annotated[Path, typer.Argument(help="The coordinator's folder.")],
    out: Annotated[Path, typer.Option(help="A new folder for the copy.")],
) -> None:
    """Copy a coordinator's folder, even while it runs.

    To restore it, run `covey server` on the copy. It has the coordinator's key, so keep it safe.
    """
    from covey.coordinator.backups import back_up

    back_up(folder, out)
    print(f"Copied {folder} to {out}.")
