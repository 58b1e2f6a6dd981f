"""Keeping a federation running: a reverse proxy, renewals, a new key, backups and restores."""

import asyncio
import http.client
import shutil
import sqlite3
import ssl
import time
from contextlib import closing

import jax.numpy as jnp
import numpy as np
import pytest
from deployment import Deployment, at, covey, free_port, until
from servers import reverse_proxy
from studies import succeeding
from write_stored import adding

import covey as cv
from covey.coordinator.store import PrivacyState
from covey.federation.identity import Identity
from covey.federation.link import Link
from covey.federation.messages import JobState
from covey.site.history import History


@pytest.fixture
def federation(tmp_path):
    with Deployment(tmp_path) as deployment:
        yield deployment


def hello(folder):
    async def greet():
        async with Link(Identity(folder)) as link:
            return await link.hello()

    return asyncio.run(greet())


def test_behind_a_reverse_proxy_that_can_speak_for_nobody(federation, monkeypatch):
    root, inner = federation.root, free_port()
    public = federation.enter_context(reverse_proxy(root, federation.port, inner))
    with pytest.raises(cv.CoveyError, match="nor from an authority that this machine trusts"):
        hello(federation.admin)
    monkeypatch.setenv("SSL_CERT_FILE", str(public))
    with pytest.raises(cv.CoveyError, match=r"status 502\. .* must run with --tunnels"):
        hello(federation.admin)
    federation.add_site("north", [1, 2])
    federation.start("coordinator", "--port", inner, "--tunnels")
    federation.start("north")
    assert federation.finished(federation.submit(adding(at("north"), 2))).state.tolist() == [6, 6]
    tls = ssl.create_default_context(cafile=public)
    with closing(http.client.HTTPSConnection("localhost", federation.port, context=tls)) as direct:
        direct.request("GET", "/v1/jobs")
        assert direct.getresponse().status == 403
    # What a trusted proxy leads to must still be this federation's coordinator.
    with Deployment(root / "other") as other:
        federation.kill("coordinator")
        other.start("coordinator", "--port", inner, "--tunnels")
        until(lambda: "listening" in other.log("coordinator"))
        with pytest.raises(cv.CoveyError, match=r"behind the proxy .* is not from this federation"):
            hello(federation.admin)


def test_certificates_renew_with_no_break_in_a_job(federation):
    root, seconds = federation.root, 14
    federation.add_site("north", [1, 2], {"min_seconds_between": 0.2})
    for name in ("coordinator", "north"):
        federation.authority.hand_out(
            federation.authority.renew(name, seconds / 86400), root / name / "certificate.pem"
        )
        next(
            x
            for x in sorted((root / "authority/issued").iterdir())
            if name.encode() in ssl.PEM_cert_to_DER_cert(x.read_text())
        ).unlink()
        federation.start(name)
    end = time.monotonic() + seconds
    id = federation.submit(adding(at("north"), 1000))
    assert "Renewed north" in succeeding("federation", "renew", root)
    until(lambda: time.monotonic() > end + 1)
    done = federation.status(id).done
    until(lambda: federation.status(id).done > done + 2)
    assert not any(
        words in federation.log("north").partition("is connected")[2]
        for words in ("Trying again", "refused")
    )
    assert {line["clients"] for line in cv.open_run(federation.run_folder(id)).history} == {1}
    assert "valid for 364 more days" in covey("preflight", root / "north")[1]


def test_a_replaced_coordinator_is_refused_by_members_that_have_heard(federation):
    root = federation.root
    federation.add_site("north")
    shutil.copytree(root / "coordinator", root / "stolen")
    succeeding("federation", "replace", root, "--out", root / "new")
    shutil.copytree(root / "new", root / "coordinator", dirs_exist_ok=True)
    for name in ("coordinator", "north"):
        federation.start(name)
    until(lambda: (root / "north/state/revoked.pem").exists())
    hello(federation.admin)
    federation.kill("coordinator")
    shutil.copytree(root / "stolen", root / "coordinator", dirs_exist_ok=True)
    federation.start("coordinator")
    until(lambda: "is revoked, so nothing is sent" in federation.log("north"))
    with pytest.raises(cv.CoveyError, match="is revoked"):
        hello(federation.admin)


def test_a_backup_of_a_running_coordinator_finishes_its_job(federation):
    root = federation.root
    federation.add_site("north", [1, 2], {"min_seconds_between": 0.05})
    for name in ("coordinator", "north"):
        federation.start(name)

    def one_round(total, rows):
        return total + cv.sum(cv.map(jnp.sum, cv.sequence_sum(rows))), {}

    id = federation.submit(cv.Job(cv.Algorithm(one_round, np.float32(0)), at("north"), 40))
    until(lambda: federation.status(id).done > 3)
    succeeding("backup", root / "coordinator", "--out", root / "copy")
    assert federation.status(id).state is JobState.RUNNING
    assert (
        "must be a new folder" in covey("backup", root / "coordinator", "--out", root / "copy")[1]
    )
    federation.finished(id)
    federation.kill("coordinator")
    shutil.rmtree(root / "coordinator")
    (root / "copy").rename(root / "coordinator")
    federation.start("coordinator")
    assert federation.ready().finished(id).state.tolist() == 120
    assert any(f"submitted job {id}" in entry.what for entry in federation.audit())
    assert not PrivacyState(root / "coordinator/jobs" / id / "privacy.covey").charge(1)
    assert (root / "coordinator/key.pem").stat().st_mode & 0o077 == 0


def test_a_restored_site_does_not_spend_its_budget_twice(federation):
    root = federation.root
    site = federation.add_site(
        "north", data={"visits": {"file": "v.csv", "budget": {"epsilon": 1.2, "delta": 1e-6}}}
    )
    (site / "v.csv").write_text("age\n" + "".join(f"{i}\n" for i in np.arange(50)))
    (root / "visits.toml").write_text(
        '[data]\nfiles.north = "none"\n[columns]\nage = { range = [0, 99] }\n'
        "[privacy]\nepsilon = 1\ndelta = 1e-6"
    )
    succeeding("approve", site, withdrawn := "a" * 64)
    succeeding("approve", site, approved := "b" * 64)
    shutil.copytree(site / "state", root / "old")
    succeeding("decline", site, withdrawn)
    for name in ("coordinator", "north"):
        federation.start(name)
    succeeding("stats", root / "visits.toml", "--as", federation.ready().admin)
    spent = covey("history", site)[1].splitlines()[0]
    federation.kill("north")
    shutil.rmtree(site / "state")
    shutil.copytree(root / "old", site / "state")
    assert "has spent epsilon 0 of" in covey("history", site)[1]
    federation.start("north")
    until(lambda: "is an older copy" in federation.log("north"))
    assert "has spent epsilon 0.99" in spent
    assert spent in covey("history", site)[1]
    assert (
        "privacy budget is spent"
        in covey("stats", root / "visits.toml", "--as", federation.admin)[1]
    )
    assert "is an older copy" in covey("releases", site)[1]
    with closing(History(site / "state")) as history:
        assert [history.decision(hash) for hash in (withdrawn, approved)] == [False, None]
    # A running site also notices that its record has lost its end, however well that is hidden.
    succeeding("approve", site, approved)
    assert "The record is whole" in succeeding("releases", site)
    with closing(History(site / "state")) as history:
        head = history.record.head()[1].encode()
    with closing(sqlite3.connect(root / "coordinator/coordinator.sqlite")) as database:
        until(lambda: head in database.execute("SELECT bookmark FROM bookmarks").fetchone()[0])
    with closing(sqlite3.connect(site / "state/site.sqlite")) as database:
        database.executescript("DELETE FROM record WHERE number > 2; DELETE FROM sqlite_sequence")
    until(lambda: covey("releases", site)[0] == 1, pause=0.2)
