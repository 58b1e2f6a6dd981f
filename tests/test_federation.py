"""Identities, and what the coordinator refuses."""

import asyncio
import contextlib
import json
import re
import shutil
import ssl
import stat
import subprocess
import time

import pytest
from deployment import Deployment, at, covey, submission, until
from prometheus_client.parser import text_string_to_metric_families
from puppets import Proxy, Puppet
from site_code import counting

import covey as cv
from covey import wire
from covey.coordinator.server import _Server
from covey.coordinator.store import Store
from covey.federation import authority
from covey.federation.identity import Identity, Role
from covey.federation.messages import MAX_REQUEST, Versions
from covey.site import preflight

JOB, TASK = "0" * 16, "0" * 32
PEOPLE, WATCHERS = {"submitter", "admin"}, {"monitor", "admin"}
ROUTES = {
    "GET /hello": {"site", *PEOPLE, *WATCHERS},
    "GET /health": WATCHERS,
    "GET /metrics": WATCHERS,
    "GET /sites": PEOPLE,
    "GET /audit": {"admin"},
    "PUT /revoked": {"admin"},
    "PUT /certificates": {"admin"},
    "POST /check-in": {"site"},
    "PUT /bookmark": {"site"},
    "GET /offers/{job}": {"site"},
    "GET /tasks/{task}/download": {"site"},
    "GET /tasks/{task}/upload": {"site"},
    "PUT /tasks/{task}/upload": {"site"},
    "POST /tasks/{task}/failure": {"site"},
    "POST /jobs": PEOPLE,
    "GET /jobs": PEOPLE,
    "GET /jobs/{job}": PEOPLE,
    "POST /jobs/{job}/cancel": PEOPLE,
    "POST /jobs/{job}/resume": PEOPLE,
    "GET /jobs/{job}/files/{name}": PEOPLE,
    "GET /view": PEOPLE,
    "GET /view/{job}": PEOPLE,
}


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("federation")) as deployment:
        # The coordinator runs with the authority's key out of its reach.
        key = deployment.root / "authority" / "key.pem"
        hidden = key.rename(tmp_path_factory.mktemp("safe") / "key.pem")
        deployment.start("coordinator", "--rate", 50)
        deployment.ready()
        hidden.rename(key)
        yield deployment


def requests():
    for route in ROUTES:
        yield route, *route.format(job=JOB, task=TASK, name="run.json").split()


def test_the_table_of_routes_is_whole(federation, tmp_path):
    async def routes():
        with contextlib.closing(Store(tmp_path)) as store:
            return _Server(Identity(federation.root / "coordinator"), store, 1, {}, False).routes

    assert {f"{method} {path}" for method, path, *_ in asyncio.run(routes())} == set(ROUTES)


@pytest.mark.parametrize("role", ["site", "submitter", "admin", "monitor"])
def test_each_route_answers_its_roles_alone(federation, role):
    member = Puppet(federation, federation.enrol(f"a {role}", Role(role)))
    for route, method, path in requests():
        status, body = member.request(method, path, b"")
        assert (status == 403) == (role not in ROUTES[route]), (route, body)
        assert status < 500


def test_no_route_answers_a_missing_foreign_expired_or_coordinators_certificate(
    federation, tmp_path
):
    with Deployment(tmp_path) as foreign:
        expired = federation.enrol("lapsed", Role.ADMIN, days=-1)
    for folder in (None, foreign.admin, expired, federation.root / "coordinator"):
        tls = ssl.create_default_context(cafile=federation.root / "authority" / "certificate.pem")
        if folder:
            tls.load_cert_chain(folder / "certificate.pem", folder / "key.pem")
        for _, method, path in requests():
            with pytest.raises((ssl.SSLError, ConnectionError)):
                Puppet(federation, None, tls).request(method, path)


def test_a_certificate_that_expires_ends_its_open_connection(federation):
    member = Puppet(federation, federation.enrol("brief", days=3 / 86400))
    with member.connect() as connection:

        def refusal():
            connection.request("GET", "/v1/hello")
            response = connection.getresponse()
            return (response.read(), None)[response.status == 200]

        assert refusal() is None
        assert b"the certificate of brief expired" in until(refusal, pause=0.2)


def test_a_revoked_site_is_cut_off_and_ends(federation):
    folder = federation.add_site("gone")
    federation.start("gone")
    until(lambda: "gone" in covey("jobs", "sites", "--as", federation.admin)[1])
    older = b""
    for name in ("other", "gone"):
        with contextlib.suppress(FileNotFoundError):
            older = federation.authority.revocation_list.read_bytes()
        if name == "other":
            federation.enrol(name)
        assert covey("federation", "revoke", federation.root, name)[0] == 0
    assert federation.processes["gone"].wait(30) == 1
    assert "the certificate of gone is revoked" in federation.log("gone")
    assert {Puppet(federation, folder).request(m, p, b"")[0] for _, m, p in requests()} == {403}
    assert "gone" not in covey("jobs", "sites", "--as", federation.admin)[1]
    assert re.search(r"gone +site +\S+ +revoked", covey("federation", "list", federation.root)[1])
    assert "or is revoked" in covey("federation", "renew", federation.root, "gone")[1]
    assert Puppet(federation, federation.admin).request("PUT", "/revoked", older)[0] == 400
    stored = (federation.root / "coordinator" / "revoked.pem").read_bytes()
    assert stored == federation.authority.revocation_list.read_bytes()


def test_a_foreign_revocation_list_is_refused(federation, tmp_path):
    with Deployment(tmp_path) as foreign:
        with pytest.raises(cv.CoveyError, match="is the only admin"):
            foreign.authority.revoke("admin")
        foreign.authority.revoke(foreign.enrol("other").name)
    pem = foreign.authority.revocation_list.read_bytes()
    status, body = Puppet(federation, federation.admin).request("PUT", "/revoked", pem)
    assert (status, b"not one that this federation signed" in body) == (400, True)


def test_oversized_malformed_and_too_frequent_requests_are_refused(federation):
    site = Puppet(federation, federation.enrol("noisy"))
    admin = Puppet(federation, federation.admin)
    assert site.request("POST", "/check-in", None, {"Content-Length": MAX_REQUEST + 1})[0] == 413
    assert admin.request("POST", "/jobs", None, {"Content-Length": 2**34 + 1})[0] == 413
    assert site.request("POST", "/check-in", iter([b"chunk"]))[0] == 411
    plan = bytes(wire.dumps(cv.federated(lambda: cv.value(1, cv.SERVER)).program))
    assert b"not expected here" in site.request("POST", "/check-in", plan)[1]
    for body in (b"", b"\x80\x04.", bytes(wire.dumps([1])), Versions("a", "b")):
        assert site.request("POST", "/check-in", body)[0] == 400
        assert admin.request("POST", "/jobs", body)[0] == 400
    with site.connect() as connection:

        def status():
            connection.request("GET", "/v1/hello")
            with connection.getresponse() as response:
                response.read()
                return response.status

        until(lambda: status() == 429, pause=0)
        assert admin.request("GET", "/hello")[0] == 200
        time.sleep(0.1)
        assert status() == 200
    refusals = [entry.what for entry in federation.audit() if entry.who == "noisy"]
    assert sorted(refusals) == [f"was refused with {code}" for code in (400, 411, 413, 429)]


def test_a_submitter_has_only_its_own_jobs_and_signature(federation):
    alice, bob = (federation.enrol(name, Role.SUBMITTER) for name in ("alice", "bob"))
    job = counting(at("nobody"), 1)
    id = federation.submit(job, alice)
    assert id in covey("jobs", "list", "--as", alice)[1]
    assert id in covey("jobs", "list", "--as", federation.admin)[1]
    assert id not in covey("jobs", "list", "--as", bob)[1]
    assert "bob has no such job" in covey("jobs", "cancel", id, "--as", bob)[1]
    status, body = Puppet(federation, bob).request(
        "POST", "/jobs", wire.dumps(submission(job, alice))
    )
    assert (status, b"signed by another member" in body) == (400, True)
    site = federation.enrol("outsider")
    assert Puppet(federation, site).request("GET", f"/offers/{id}")[0] == 410
    assert "has the role site" in covey("jobs", "list", "--as", site)[1]
    assert Puppet(federation, alice).request("GET", f"/jobs/{id}/files/..%2F..%2Fkey.pem")[0] == 404
    assert "is cancelled, after 0 rounds" in covey("jobs", "cancel", id, "--as", alice)[1]
    entries = map(json.loads, covey("jobs", "audit", "--as", federation.admin)[1].splitlines())
    assert [e["what"] for e in entries if e["who"] == "alice" and id in e["what"]] == [
        f"submitted job {id}",
        f"cancelled job {id}",
    ]


def test_health_and_prometheus(federation):
    monitor = Puppet(federation, federation.enrol("prometheus", Role.MONITOR))
    Puppet(federation, federation.enrol("seen")).check_in(0)
    assert monitor.request("GET", "/health") == (200, b"ok\n")
    assert monitor.request("GET", "/sites")[0] == 403
    families = text_string_to_metric_families(monitor.request("GET", "/metrics")[1].decode())
    values = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    assert values["covey_refusals_total", "403"] >= 1
    assert values["covey_sites_connected",] >= 1
    assert values["covey_rounds_total",] == 0


def checks(site):
    code, out = covey("preflight", site)
    failed = [line for line in out.splitlines() if line.startswith("FAILED")]
    assert code == bool(failed)
    return "\n".join(failed) if failed else out


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_preflight_passes_by_either_name(federation, host):
    site = federation.add_site(f"by {host}", range(12), coordinator=f"{host}:{federation.port}")
    out = checks(site)
    assert [line.split()[:2] for line in out.splitlines()] == [
        ["ok", name]
        for name in ("certificate", "network", "clock", "versions", "sandbox", "memory", "data")
    ]
    assert "12 rows of <arr_0=float32>" in out


def test_each_fault_of_tls_has_its_message_and_ends_the_site(federation, tmp_path):
    with Deployment(tmp_path) as foreign, Proxy(federation.port) as proxy:
        stranger = foreign.add_site("stranger", coordinator=f"localhost:{federation.port}")
        assert "is not from this federation" in checks(stranger)
        foreign.start("stranger")
        assert foreign.processes["stranger"].wait(60) == 1
        assert "is not from this federation" in foreign.log("stranger")

        url = proxy.url.replace("//", "//user:hunter2@")
        misled = federation.add_site("misled", coordinator="wrong.invalid:1", proxy=url)
        assert re.search(
            r"wrong.invalid:1 through the proxy .* is for another name", checks(misled)
        )
        assert "hunter2" not in checks(misled)
        assert re.match(r"(?s)CONNECT wrong.invalid:1 .*Basic dXNlcjpodW50ZXIy", proxy.requests[0])
        assert "nothing answers at" in checks(foreign.add_site("early"))

    federation.enrol("late", days=-1)
    assert "the certificate of late expired" in checks(late := federation.add_site("late"))
    assert "the certificate of late expired" in covey("site", late)[1]
    assert covey("federation", "renew", federation.root, "late", "--out", late)[0] == 0
    assert "accepts this site" in checks(late)


def test_a_coordinators_expired_certificate_is_named(tmp_path):
    with Deployment(tmp_path) as federation:
        site, folder = federation.add_site("north"), tmp_path / "coordinator"
        federation.authority.hand_out(
            federation.authority.renew("coordinator", -1), folder / "certificate.pem"
        )
        assert "the certificate of coordinator expired" in covey("server", folder)[1]
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(folder / "certificate.pem", folder / "key.pem")

        async def served():
            async with await asyncio.start_server(None, "127.0.0.1", federation.port, ssl=tls):
                return await asyncio.to_thread(checks, site)

        assert "has expired. Check this machine's clock" in asyncio.run(served())


def test_the_environments_proxy_is_used(federation, monkeypatch):
    site = federation.add_site("proxied", coordinator="elsewhere.invalid:443")
    with Proxy(federation.port) as proxy:
        monkeypatch.setenv("https_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert f"through the proxy {proxy.url}" in checks(site)
        assert proxy.requests[0].startswith("CONNECT elsewhere.invalid:443")


def test_preflight_finds_a_wrong_clock_version_and_data(federation, monkeypatch):
    site = federation.add_site("odd", range(3), {"min_rows": 4}, python={"train": "absent.py"})
    monkeypatch.setattr(preflight, "time", type("Clock", (), {"time": lambda: time.time() - 600}))
    monkeypatch.setattr(Versions, "here", lambda: Versions("0.1.0", "0.4.1"))
    clock, versions, data, python = checks(site).splitlines()
    assert re.search(r"(599|600|601) s behind the coordinator's. Set it right", clock)
    assert "JAX 0.4.1 here" in versions
    assert "3 rows of <arr_0=float32>, fewer than min_rows, 4" in data
    assert "absent.py, which is missing" in python


def test_a_refused_signing_issues_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    covey("federation", "create", "fed")
    covey("enrol", "alice", "--no-site")
    sign = "federation", "sign", "fed", "alice/request.pem"
    assert "'alice' is no site. Give --role" in covey(*sign)[1]
    assert "another member's" in covey(*sign, "--role", "submitter", "--out", "fed/admin")[1]
    assert "alice" not in covey("federation", "list", "fed")[1]
    assert "for the submitter alice" in covey(*sign, "--role", "submitter")[1]


def test_setting_up_by_hand(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert covey("federation", "create", "fed", "--host", "covey.example.org")[0] == 0
    assert covey("enrol", "north", "--name", "St. Mary's, Zürich")[0] == 0
    assert "has no certificate.pem yet" in checks("north")
    shutil.copy("north/request.pem", "mailed.pem")
    assert covey("federation", "sign", "fed", "mailed.pem", "--out", "north")[0] == 0
    member = Identity(tmp_path / "north").member
    assert (member.name, member.role) == ("St. Mary's, Zürich", "site")
    assert member.address == "https://covey.example.org:8443"
    verify = (
        "openssl verify -x509_strict -CAfile fed/authority/certificate.pem north/certificate.pem"
    )
    for purpose, code in (("sslclient", 0), ("sslserver", 2)):
        command = verify.replace("verify", f"verify -purpose {purpose}").split()
        assert subprocess.run(command, capture_output=True).returncode == code
    keys = [
        path for path in tmp_path.rglob("*") if path.is_file() and b"PRIVATE" in path.read_bytes()
    ]
    assert {path.parent.name for path in keys} == {"authority", "coordinator", "admin", "north"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in keys} == {0o600}

    assert "holds a federation already" in covey("federation", "create", "fed")[1]
    assert "has a key already" in covey("enrol", "north")[1]
    assert "is not a host" in covey("federation", "create", "f", "--host", "https://a:1")[1]
    assert "cannot be a member's name" in covey("enrol", "x", "--name", "a\nb")[1]
    assert "is not a request" in covey("federation", "sign", "fed", "north/site.toml")[1]
    covey("enrol", "double", "--name", "st. mary's, zürich")
    assert "is enrolled already" in covey("federation", "sign", "fed", "double/request.pem")[1]
    assert "another member's" in covey("federation", "renew", "fed", "admin", "--out", "north")[1]
    shutil.copy("north/certificate.pem", "double")
    assert "was not made for the key beside it" in checks("double")


def test_renewing_the_coordinator_keeps_what_is_not_given(tmp_path):
    issuer = authority.create(tmp_path, ["a.example", "10.0.0.1"], 9000)
    assert issuer.renew("coordinator", 1, port=9999).address == "https://a.example:9999"
    assert issuer.renew("coordinator", 1, ["b.example"]).address == "https://b.example:9999"
