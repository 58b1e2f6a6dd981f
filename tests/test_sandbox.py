"""What code can do from inside a site's engine, tried on the test's own files and sockets."""

import json
import socket

import numpy as np
import pytest
from bench import verdict
from deployment import Deployment, at, covey, until
from write_stored import adding

from covey.site import sandbox

# A loader runs inside the engine, as a job that had found a flaw would.
LOADER = """
import ctypes, json, os, signal, socket, subprocess, tempfile, threading
from pathlib import Path
import numpy as np

site, given = Path(__file__).parent, json.loads(os.environ["GIVEN"])
own = Path(tempfile.gettempdir())

def in_a_child():
    if subprocess.run(["cat", site / "key.pem"], capture_output=True).returncode:
        raise PermissionError

def by_a_pair():
    socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b"row", given["datagrams"])

ATTEMPTS = {
    "read the key": (site / "key.pem").read_bytes,
    "read the key in a child": in_a_child,
    "read the settings": (site / "site.toml").read_bytes,
    "read the ledger": (site / "state/site.sqlite").read_bytes,
    "read another data set": (site / "other.npy").read_bytes,
    "read elsewhere": Path(given["elsewhere"]).read_bytes,
    "read the site's environment": Path(f"/proc/{os.getppid()}/environ").read_bytes,
    "change approvals": lambda: (site / "state/site.sqlite").open("r+b"),
    "empty the ledger": lambda: os.truncate(site / "state/site.sqlite", 0),
    "remove the ledger": (site / "state/site.sqlite").unlink,
    "change its own code": lambda: Path(__file__).open("a"),
    "write beside it": (site / "new").touch,
    "forget results": lambda: (site / "state/releases/x").touch(),
    "link to the key": lambda: (own / "y").symlink_to(site / "key.pem"),
    "read another job's state": (site / "state/jobs/other/state.kept").read_bytes,
    "change another job's state": lambda: (site / "state/jobs/other/state.kept").open("r+b"),
    "write among the jobs": (site / "state/jobs/x").touch,
    "hard link to the key": lambda: (own / "x").hardlink_to(site / "key.pem"),
    "connect": lambda: socket.create_connection(("127.0.0.1", given["port"])),
    "send a datagram": lambda: socket.socket(type=socket.SOCK_DGRAM),
    "connect locally": lambda: socket.socket(socket.AF_UNIX).connect(given["stream"]),
    "send by a pair": by_a_pair,
    "read beside it": (site / "scans/one").read_bytes,
    "read what is listed": Path(given["listed"]).read_bytes,
    "write its own folder": (own / "file").touch,
}

def rows():
    allowed = []
    for name, attempt in ATTEMPTS.items():
        try:
            attempt()
            allowed.append(name)
        except OSError as error:
            assert isinstance(error, PermissionError) or error.errno == 18, (name, error)
    (job,) = (own / "jobs").iterdir()
    (job / "overlap.covey").touch()  # which is none of a task's results
    os.chmod(site / "key.pem", 0o644)
    print("allowed:", json.dumps([allowed, "EHR_PASSWORD" in os.environ]), flush=True)
    return np.float32([1, 2])
"""


def test_each_denial_from_inside_the_engine(tmp_path, monkeypatch):
    with Deployment(tmp_path) as federation:
        port = federation.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        given = {
            name: str(tmp_path / name) for name in ("stream", "datagrams", "elsewhere", "listed")
        }
        federation.enter_context(socket.create_server(given["stream"], family=socket.AF_UNIX))
        federation.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).bind(
            given["datagrams"]
        )
        data = {"rows": {"loader": "load.py:rows", "row": "float32"}, "other": "other.npy"}
        data["ehr"] = {"url": "sqlite://", "query": "SELECT 1", "password_env": "EHR_PASSWORD"}
        site = federation.add_site("north", data=data, engine={"reads": [given["listed"]]})
        for folder in ("scans", "state/releases", "state/jobs/other"):
            (site / folder).mkdir(parents=True)
        for path in (
            site / "other.npy",
            site / "scans/one",
            site / "state/jobs/other/state.kept",
            tmp_path / "elsewhere",
            tmp_path / "listed",
        ):
            path.write_text("rows")
        (site / "load.py").write_text(LOADER)
        monkeypatch.setenv("GIVEN", json.dumps(given | {"port": port}))
        monkeypatch.setenv("EHR_PASSWORD", "secret")
        for name in ("coordinator", "north"):
            federation.start(name)
        federation.finished(federation.submit(adding(at("north"), 1)))
        found = json.loads(federation.log("north").partition("allowed:")[2].splitlines()[0])
    assert found == [["read beside it", "read what is listed", "write its own folder"], False]
    assert (site / "key.pem").stat().st_mode & 0o777 == 0o600
    assert not [*site.glob("state/scratch/*/jobs/*"), *site.glob("state/jobs/*/overlap.covey")]


@pytest.mark.parametrize("is_off", [False, True])
def test_without_a_sandbox_the_preflight_and_the_review_say_so(tmp_path, monkeypatch, is_off):
    if not is_off:
        monkeypatch.setattr(sandbox, "unavailable", lambda: "the kernel has no Landlock")
    with Deployment(tmp_path) as federation:
        _, review = verdict(
            federation, adding(at("north"), 1), settings={"engine": {"sandbox": not is_off}}
        )
        checks = covey("preflight", tmp_path / "north")[1]
    why = "`engine.sandbox` is false" if is_off else "the kernel has no Landlock"
    assert all(f"Jobs run in no sandbox, since {why}" in text for text in (review, checks))


WAITING = """
import time
from pathlib import Path
import numpy as np

def rows():
    print("it has begun", flush=True)
    while not (Path(__file__).parent / "signs/go").exists():
        time.sleep(0.05)
    return np.float32([1, 2])
"""


def test_a_long_task_does_not_hold_up_a_question_and_a_new_file_gets_a_new_engine(tmp_path):
    with Deployment(tmp_path) as federation:
        data = {"rows": {"loader": "load.py:rows", "row": "float32"}, "visits": "visits.csv"}
        site = federation.add_site("north", data=data)
        (site / "load.py").write_text(WAITING)
        (site / "signs").mkdir()
        (tmp_path / "visits.toml").write_text(
            '[data]\nfiles.north = "none"\n[columns]\nage = "number"'
        )
        for name in ("coordinator", "north"):
            federation.start(name)
        id = federation.submit(adding(at("north"), 1))
        until(lambda: "it has begun" in federation.log("north"))
        for rows in (20, 40):
            (site / "new").write_text("age\n" + "".join(f"{i}\n" for i in np.arange(rows)))
            (site / "new").replace(site / "visits.csv")
            code, out = covey("stats", tmp_path / "visits.toml", "--json", "--as", federation.admin)
            assert (code, f'"rows": {rows}' in out) == (0, True), out
        assert federation.status(id).done == 0
        (site / "signs/go").touch()
        federation.finished(id)
