"""Real sites and a real coordinator."""

import re
import shutil
import threading

import numpy as np
import psutil
import pytest
import safetensors.numpy
import site_code
from deployment import Deployment, at, covey, is_alive, until
from helpers import assert_close, without_times
from puppets import Proxy
from site_code import acting, counting

import covey as cv
from covey import wire
from covey.federation.identity import Role
from covey.federation.messages import JobState

ROWS = {"north": [1], "south": [1, 1], "east": [1, 2]}
IDLE = 0.7


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("sites")) as deployment:
        deployment.proxy = deployment.enter_context(Proxy(deployment.port, idle=IDLE))
        deployment.start("coordinator")
        for name, rows in ROWS.items():
            options = {"proxy": deployment.proxy.url} if name == "east" else {}
            policy = {"metrics": ["mean", "seen", "own", "spread"]}
            deployment.add_site(name, rows, policy, python={"act": site_code.__file__}, **options)
            deployment.start(name)
        yield deployment.ready()


def simulated(make, *args, **options):
    return cv.simulate(
        make(cv.data.from_clients({n: np.float32(r) for n, r in ROWS.items()}), *args, **options)
    )


def test_a_submitters_whole_way_with_the_owners_approval(federation, tmp_path):
    alice, north = federation.enrol("alice", Role.SUBMITTER), federation.root / "north"
    (tmp_path / "job.py").write_text(
        "import numpy as np, covey as cv\nfrom site_code import counting\n"
        "job = counting(cv.data.at_sites('rows', like=np.zeros(2, 'float32')), rounds=3)\n"
    )
    until(lambda: covey("jobs", "sites", "--as", alice)[1].count(" rows\n") == 3)
    code, out = covey(
        "jobs", "submit", tmp_path / "job.py", "--as", alice, "--leave-out", "spread", "--quorum", 2
    )
    assert (code, "3 sites (east, north, south), with a quorum of 2" in out) == (0, True)
    id, hash = out.split()[-1], re.search("[0-9a-f]{64}", out)[0]

    review = until(lambda: "covey approve" in (text := covey("review", north)[1]) and text)
    for words in (hash, "from alice", "sends 24 bytes", "2 of int32[3]", "metrics 'seen', 'own',"):
        assert words in review
    until(lambda: "east, north, south: its owner has not approved" in federation.status(id).note)
    assert id not in covey("history", north, "--last", 1000)[1]
    assert (
        covey("approve", north, id)[0] == covey("approve", federation.root / "south", hash)[0] == 0
    )
    assert covey("decline", federation.root / "east", id)[0] == 0

    code, out = covey("jobs", "watch", id, "--as", alice)
    assert (code, "round 3/3" in out) == (0, True)
    assert "left out east: its owner has declined the job" in out
    assert covey("jobs", "download", id, "--as", alice, "--out", tmp_path / "run")[0] == 0
    assert "is not empty" in covey("jobs", "download", id, "--as", alice, "--out", tmp_path)[1]
    run = cv.open_run(tmp_path / "run")
    assert (list(run.state), "spread" in run.history[0]) == ([3, 3, 0], False)
    assert list(safetensors.numpy.load_file(tmp_path / "run/model.safetensors")["weights"]) == [
        3,
        3,
        0,
    ]
    assert (
        len(re.findall(rf"{id} .* rows +1 +(4|24) bytes +success", covey("history", north)[1])) == 6
    )

    until(lambda: id not in covey("review", north)[1])
    (kept,) = (north / "state" / "jobs" / id).glob("*.kept")
    assert wire.load(kept).values == [3]


def test_the_same_way_from_python_calls_back_on_the_callers_thread(federation, tmp_path):
    connection, seen = cv.connect(federation.admin), []
    until(lambda: connection.sites().data_sets.to_dict() == {name: ["rows"] for name in ROWS})
    job = connection.submit(counting(at(*ROWS), 3), title="Counting", leave_out="spread")

    with pytest.raises(cv.CoveyError, match="is not empty"):
        job.wait(federation.root, on_round=seen.append)
    run = job.wait(tmp_path / "run", on_round=lambda x: seen.append((x, threading.get_ident())))
    assert seen == [(line, threading.get_ident()) for line in run.history]
    assert (list(run.weights), "spread" in run.history[0]) == ([3, 3, 3], False)
    assert (tmp_path / "run/report.html").exists()
    assert repr(job.status()) == f"Job {job.id} is finished, after 3 of 3 rounds"
    listed = connection.jobs().loc[job.id]
    assert (listed.title, listed.state, listed.done) == ("Counting", "finished", 3)
    assert list(connection.job(job.id.upper()).wait().weights) == [3, 3, 3]


def test_a_job_is_cancelled_and_resumed_from_python(federation):
    job = cv.connect(federation.admin).submit(counting(at(*ROWS), 10**6))

    def failing(line):
        raise KeyError("lr")

    with pytest.raises(KeyError, match="lr"):
        job.wait(on_round=failing)
    assert job.status().state == "running"
    run = job.wait(on_round=lambda line: line["round"] == 2)
    assert (job.status().state, job.status().done) == ("cancelled", len(run.history))
    with pytest.raises(cv.CoveyError, match="the job was cancelled after"):
        job.wait()

    assert job.resume().state == "running"
    until(lambda: job.status().done > len(run.history))
    done = job.cancel().done
    assert list(job.download().weights) == [done] * 3


def test_an_installed_file_first_runs_when_its_job_is_approved(federation, tmp_path):
    (tmp_path / "installed.py").write_text(
        "import pathlib\nfrom site_code import act\npathlib.Path(__file__).with_name('ran').touch()"
    )
    shutil.copy(site_code.__file__, tmp_path)
    python = {"act": str(tmp_path / "installed.py")}
    west = federation.add_site(
        "west",
        data={"other": "rows.npy"},
        rows=[5],
        policy={"approve_from": []},
        python=python,
        engine={"sandbox": False},  # in which the file could leave no trace, whenever it ran
    )
    federation.start("west")
    id = federation.submit(
        acting(cv.data.at_sites("other", np.zeros(2, "float32"), sites=["west"]))
    )
    until(lambda: "covey approve" in covey("review", west)[1])
    assert "`act` is to come from" in covey("preflight", west)[1]
    assert not (tmp_path / "ran").exists()
    covey("approve", west, id)
    assert (federation.finished(id).history[0]["mean"], (tmp_path / "ran").exists()) == (5, True)
    federation.kill("west")


def test_two_jobs_at_once_agree_with_simulation(federation):
    ids = [federation.submit(counting(at(*ROWS), 6, cohort=2, seed=seed)) for seed in (1, 2)]
    for seed, id in enumerate(ids, 1):
        history = without_times(federation.finished(id).history)
        assert_close(history, without_times(simulated(counting, 6, cohort=2, seed=seed).history))


@pytest.mark.slow
def test_a_counter_outlasts_restarts_of_its_site_and_the_coordinator(federation):
    """Cases 16, 19 and 23."""
    cohort = {1: ["north", "south"], 2: ["south"], 3: ["east"], 4: ["north"]}.get
    job = counting(at(*ROWS), 4, cohort=cohort)
    until(lambda: "east is connected" in federation.log("east"))
    federation.kill("east")  # so that round 3 has to wait
    id = federation.submit(job, deadline=4)
    until(lambda: federation.status(id).done == 2, pause=0.1)
    for name in ("north", "coordinator"):
        federation.kill(name)
    for name in ("coordinator", "north", "east"):
        federation.start(name)
    history = federation.finished(id).history
    assert history[3]["own"] == [2, 0, 0]
    assert without_times(history) == without_times(simulated(counting, 4, cohort=cohort).history)


def test_a_round_that_is_rejected_advances_no_state(federation):
    def one_round(state, count, rows):
        total = cv.sum(count + 1)
        cv.require(cv.sum(cv.sequence_sum(rows)) < 3, "not with both")
        return state, count + 1, {"own": total}

    cohort = {1: ["north"], 2: ["north", "south"], 3: ["north"]}.get
    job = cv.Job(cv.Algorithm(one_round, 0, client_state=0), at(*ROWS), 3, cohort=cohort)
    history = federation.finished(federation.submit(job)).history
    assert [record["own"] for record in history] == [1, None, 2]


def test_a_site_may_compute_for_longer_than_a_proxy_waits(federation):
    """Case 18."""
    before = federation.proxy.dropped_idle
    run = federation.finished(
        federation.submit(acting(at("east"), site_code.SLEEP, 3 * IDLE + 0.5))
    )
    assert (run.history[0]["mean"], run.history[0]["clients"]) == (3, 1)
    assert federation.proxy.dropped_idle >= before + 2


def test_a_round_closes_at_its_deadline_when_a_site_is_killed(federation):
    """Case 17. The site's engine ends with it."""
    federation.finished(federation.submit(acting(at("north", "south"))))  # so that both are warm
    id = federation.submit(acting(at("north", "south"), site_code.SLEEP, 1), quorum=1, deadline=5)
    until(lambda: re.search(rf"{id} .* running", covey("history", federation.root / "south")[1]))
    (engine,) = psutil.Process(federation.processes["south"].pid).children()
    federation.kill("south")
    try:
        (record,) = federation.finished(id).history
    finally:
        federation.start("south")
    assert (record["mean"], record["reasons"]) == (1, {"it did not answer in time": ["south"]})
    assert 5 <= record["seconds"] < 15
    assert not is_alive(engine)
    until(
        lambda: re.search(rf"{id} .* interrupted", covey("history", federation.root / "south")[1])
    )


def test_a_traceback_stays_at_the_site(federation):
    """Case 21."""
    id = federation.submit(acting(at(*ROWS), site_code.RAISE_AT_TWO), quorum=2)
    (record,) = federation.finished(id).history
    safe = "computation error: its code raised an exception, which is in the site's history"
    assert (record["mean"], record["reasons"]) == (2, {safe: ["south"]})
    assert "KeyError: 'age'" in covey("history", federation.root / "south")[1]

    id = federation.submit(acting(at(*ROWS), site_code.RAISE))
    code, out = covey("jobs", "watch", id, "--as", federation.admin)
    assert (code, f"east, north, south: {safe}" in out) == (1, True)
    assert "ERROR INTERNAL computation error" in str(federation.audit())
    for path in (
        federation.root / "coordinator.log",
        *(federation.root / "coordinator").rglob("*"),
    ):
        assert not path.is_file() or b"KeyError" not in path.read_bytes()


def test_a_site_names_the_requirement_that_it_fails(federation):
    status = federation.end_of(federation.submit(acting(at("north"), site_code.NAN)))
    assert status.state is JobState.FAILED
    assert re.search(
        r"north: site_code.py:\d+: it gave cv.mean a value that is not fin", status.note
    )


def test_a_job_beyond_the_policy_fails_at_once_whatever_is_approved(federation):
    def one_round(state, rows):
        return state, {"secret": cv.max(cv.sequence_sum(rows))}

    status = federation.end_of(
        federation.submit(cv.Job(cv.Algorithm(one_round, 0), at("north"), 1))
    )
    assert status.state is JobState.FAILED
    assert "north: the job reports a metric that its policy keeps in" in status.note
    assert status.id not in covey("history", federation.root / "north", "--last", 1000)[1]


def test_cancelling_interrupts_the_engine_and_spares_it(federation):
    north = federation.root / "north"
    id = federation.submit(acting(at("north"), site_code.SLEEP, 600))
    printed = federation.log("north").count("this must not reach the pipe")
    until(lambda: federation.log("north").count("this must not reach the pipe") > printed)
    engines = psutil.Process(federation.processes["north"].pid).children()
    assert "is cancelled" in covey("jobs", "cancel", id, "--as", federation.admin)[1]
    until(lambda: re.search(rf"{id} .* interrupted: it was stopped", covey("history", north)[1]))
    assert federation.finished(federation.submit(acting(at("north")))).history[0]["mean"] == 1
    assert psutil.Process(federation.processes["north"].pid).children() == engines


def test_one_process_to_a_folder_and_no_jax_in_a_sites_own(federation):
    until(lambda: "north is connected" in federation.log("north"))
    assert "another process is already running" in covey("site", federation.root / "north")[1]
    assert (
        "another process is already running" in covey("server", federation.root / "coordinator")[1]
    )
    site = psutil.Process(federation.processes["north"].pid)
    assert not [part for part in site.memory_maps() if "jax" in part.path]
    assert psutil.CONN_LISTEN not in [c.status for c in site.net_connections()]


@pytest.mark.parametrize("size", [600 * 10**6, int(2.1 * 2**30)])
@pytest.mark.slow
def test_a_large_tensor_arrives_exactly_through_broken_connections(federation, size):
    """Case 15."""
    tensor = np.arange(size // 8)
    echo = cv.Algorithm(lambda state, rows: (cv.max(cv.broadcast(state) + 1), {}), tensor)
    proxy, start = federation.proxy, federation.proxy.bytes
    proxy.cuts = [start + int(share * size) for share in (0.5, 1.5)]
    id = federation.submit(cv.Job(echo, at("east"), 1))
    until(lambda: federation.status(id).done, seconds=600, pause=1)
    assert np.array_equal(federation.finished(id).state, tensor + 1)
    assert proxy.cuts == []
    assert 2 * size < proxy.bytes - start < 2.2 * size  # so neither began again from the start
    for folder in (federation.run_folder(id), federation.root / "coordinator" / "jobs" / id):
        shutil.rmtree(folder)
