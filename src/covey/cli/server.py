"""`covey server`."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli.common import run_service
from covey.errors import CoveyError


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
) -> None:
    """Run a coordinator. Jobs that it had not finished go on."""
    allowed = {}
    for name, _, file in (entry.partition("=") for entry in python or ()):
        if not Path(file).is_file():
            raise CoveyError(f"--python takes NAME=FILE, and {file!r} is no file")
        allowed[name] = Path(file).absolute()
    from covey.coordinator.server import serve

    run_service(serve(folder, bind, port, rate, allowed))
