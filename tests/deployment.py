"""A federation of real processes on loopback, for tests."""

import asyncio
import contextlib
import io
import socket
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import numpy as np
import psutil
import typer

import covey as cv
from covey.cli import app
from covey.federation import authority, client, identity
from covey.federation.identity import Role
from covey.federation.link import Link, retrying
from covey.federation.messages import Hello, JobState, JobStatus
from covey.runtime.submission import clients_by_purpose, submission_of, terms_for

OPEN_POLICY = {"approve_from": ["admin"], "metrics": ["*"], "min_quorum": 1, "min_rows": 0}


def until(condition, seconds=120, pause=0.02):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "this did not come about"
        time.sleep(pause)
    return found


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def covey(*args):
    """The exit code and all the output of a command, run in this process."""
    with io.StringIO() as out, contextlib.redirect_stdout(out), contextlib.redirect_stderr(out):
        try:
            code = typer.main.get_command(app)(list(map(str, args)), standalone_mode=False)
        except cv.CoveyError as error:
            code = 1
            print("error:", error, *getattr(error, "__notes__", []))
        return code or 0, out.getvalue()


def submission(job, member, **terms):
    data_sets = {purpose: c.source.name for purpose, c in clients_by_purpose(job).items()}
    terms = terms_for(job, terms.pop("quorum", None), **terms)
    return submission_of(job, "job.py", terms, data_sets, identity.Identity(member))


class Deployment(contextlib.ExitStack):
    """`wrappers` has, by member, a command to start its process under."""

    def __init__(self, root, hosts=("localhost", "127.0.0.1")):
        super().__init__()
        self.root, self.port, self.processes, self.wrappers = Path(root), free_port(), {}, {}
        self.admin = self.root / "admin"
        self.authority = authority.create(self.root, hosts, self.port)
        self.callback(lambda: [self.kill(name) for name in list(self.processes)])

    def enrol(self, name, role=Role.SITE, days=1):
        member = self.authority.sign(identity.enrol(self.root / name, name), role, days)
        self.authority.hand_out(member, self.root / name / identity.CERTIFICATE)
        return self.root / name

    def add_site(self, name, rows=(), policy=None, **settings):
        """A site whose data set "rows" is one array."""
        folder = self.root / name if (self.root / name).exists() else self.enrol(name)
        np.save(folder / "rows.npy", np.asarray(rows, "float32"))
        settings = {"data": {"rows": "rows.npy"}, "policy": OPEN_POLICY | (policy or {})} | settings
        (folder / "site.toml").write_bytes(msgspec.toml.encode(settings))
        return folder

    def start(self, name, *options):
        kind = "server" if name == "coordinator" else "site"
        command = [sys.executable, "-m", "covey", kind, self.root / name, *map(str, options)]
        with (self.root / f"{name}.log").open("ab") as log:
            wrapped = [*self.wrappers.get(name, ()), *command]
            self.processes[name] = subprocess.Popen(wrapped, stdout=log, stderr=log)

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def log(self, name):
        return (self.root / f"{name}.log").read_text()

    def call(self, work, member=None):
        async def linked():
            async with Link(identity.Identity(member or self.admin)) as link:
                return await retrying(lambda: work(link), 20)

        return asyncio.run(linked())

    def ready(self):
        self.call(lambda link: link.ask("GET", "/hello", Hello))
        return self

    def submit(self, job, member=None, **terms):
        made = submission(job, member or self.admin, **terms)
        return self.ready().call(lambda link: client.submit(link, made), member).id

    def status(self, id):
        return self.call(lambda link: link.ask("GET", f"/jobs/{id}", JobStatus))

    def end_of(self, id):
        return until(lambda: (s := self.status(id)).state is not JobState.RUNNING and s, pause=0.1)

    def run_folder(self, id):
        return self.root / "coordinator" / "runs" / id

    def finished(self, id):
        status = self.end_of(id)
        assert (status.state, status.note) == (JobState.FINISHED, "")
        return cv.open_run(self.run_folder(id))

    def audit(self):
        async def entries(link):
            return [entry async for entry in client.audit(link)]

        return self.call(entries)


def at(*sites):
    return cv.data.at_sites("rows", np.zeros(2, "float32"), sites=sites)
