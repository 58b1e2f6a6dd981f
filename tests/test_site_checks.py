"""What a site checks before it reads a row, and how its engine is held to its limits."""

import asyncio
import dataclasses
import subprocess
import sys
import time
import zipfile

import jax
import msgspec
import numpy as np
import optax
import pandas as pd
import psutil
import pytest
import site_code
from bench import Bench, verdict
from deployment import Deployment, at, covey, submission
from helpers import linear_model
from site_code import acting, counting
from write_stored import adding

import covey as cv
from covey import wire
from covey.compiler import compile_program
from covey.coordinator.jobs import accept
from covey.deploy.job_files import load_job
from covey.federation import records
from covey.federation.identity import Identity
from covey.federation.link import Unreachable
from covey.federation.messages import (
    Cause,
    Failure,
    Reply,
    Report,
    SiteRecord,
    Stop,
    Task,
    TaskOutcome,
    Versions,
)
from covey.federation.offers import SignedOffer, Terms
from covey.ir.checker import forbidden_in
from covey.runs.checkpoint import Checkpoint
from covey.site import data_sets
from covey.site.orders import Context, Metric, MetricKind, Workspace
from covey.site.settings import DataSet, read_settings
from covey.site.validation import _raise_min_cell
from covey.wire.messages import Payload, PayloadKind


@pytest.fixture
def federation(tmp_path):
    with Deployment(tmp_path) as deployment:
        yield deployment


def one_round(function, **options):
    algorithm = cv.Algorithm(lambda state, rows: (state, function(rows)), 0)
    return cv.Job(algorithm, at("north", "south", "east"), 2, **options)


def summing(**options):
    return one_round(lambda rows: {"total": cv.sum(cv.sequence_sum(rows))}, **options)


def with_part(**changes):
    def change(offer):
        parts = {"train": msgspec.structs.replace(offer.parts["train"], **changes)}
        return msgspec.structs.replace(offer, parts=parts)

    return change


@pytest.mark.parametrize(
    ("policy", "cause", "words"),
    [
        ({}, Cause.DONE, "It is approved"),
        ({"approve_from": ["Admin"]}, Cause.DONE, "It is approved"),
        ({"min_quorum": 4, "metrics": []}, Cause.QUORUM, "it reports ['total']"),
        ({"approve_from": ["alice"]}, Cause.NOT_APPROVED, "covey approve"),
        ({"min_quorum": 3}, Cause.DONE, "with a quorum of 3"),
        ({"min_quorum": 4}, Cause.QUORUM, "its quorum is 3, and min_quorum is 4"),
        ({"max_bytes": 4}, Cause.DONE, "sends 4 bytes"),
        ({"max_bytes": 3}, Cause.BYTES, "it sends 4 bytes, and max_bytes is 3"),
        ({"metrics": ["t*l"]}, Cause.DONE, "the metrics 'total', over all sites"),
        ({"metrics": ["loss"]}, Cause.METRICS, "it reports ['total']"),
    ],
)
def test_each_rule_of_the_policy(federation, policy, cause, words):
    found, review = verdict(federation, summing(masking=False), policy=policy)
    assert (found, words in review) == (cause, True)


@pytest.mark.parametrize("quorum", [2, 3])
def test_a_review_says_if_the_other_site_of_a_round_could_work_out_an_update(federation, quorum):
    def change(offer):
        return msgspec.structs.replace(offer, terms=Terms.of(quorum=quorum))

    review = verdict(federation, summing(masking=False), change=change)[1]
    assert ("the other site can work out this site's update" in review) == (quorum == 2)


def test_a_policy_that_says_nothing_approves_nothing(federation):
    folder = federation.add_site("north")
    (folder / "site.toml").write_text("")
    policy = read_settings(folder).policy
    assert (policy.approve_from, policy.metrics, policy.unknown_sizes) == ([], ["*"], False)
    covey("enrol", federation.root / "new")
    assert read_settings(federation.root / "new").policy == policy


def test_scores_of_single_sites_need_the_policys_leave(federation):
    """Case 24."""
    rows = cv.data.at_sites("pairs", (np.ones((2, 5), "float32"), np.arange(2)), sites=["north"])
    job = cv.Job(cv.algorithms.fedavg(linear_model(), optax.sgd(0.1)), rows, 1, test=rows)
    np.savez(federation.root / "pairs.npz", x=np.ones((2, 5), "float32"), y=np.arange(2))
    settings = {"data": {"pairs": "../pairs.npz"}}
    cause, review = verdict(federation, job, policy={"metrics": ["train_loss"]}, settings=settings)
    assert cause is Cause.METRICS
    assert "'test_accuracy', for this site alone" in review


def test_the_data_sets_that_a_submitter_may_use(federation):
    settings = {"data": {"rows": {"file": "rows.npy", "submitters": ["alice"]}}}
    assert verdict(federation, summing(), settings=settings)[0] is Cause.DATA_SET
    assert verdict(federation, summing(), change=with_part(data_set="x"))[0] is Cause.DATA_SET


def test_a_plan_that_would_send_its_rows_is_shown_and_bounded(federation):
    def longest(rows):
        keys = cv.map(site_code.as_keys, rows)
        found = cv.select(np.arange(9.0, dtype="float32"), keys)
        return {"total": cv.sum(cv.map(lambda x: x.sum(), found))}

    settings = {"python": {"as_keys": site_code.__file__}}
    cause, review = verdict(federation, one_round(longest), settings=settings)
    assert (cause, "as much as the data decides:\n      int32[?]" in review) == (Cause.BYTES, True)

    async def sent(rows):
        bench = Bench(federation, rows, policy={"unknown_sizes": True, "max_bytes": 12}, **settings)
        await bench.offer(one_round(longest, masking=False))
        return await bench.do(id=f"{len(rows):032x}")

    assert list(asyncio.run(sent([1, 2]))[0]) == [1, 2]
    assert asyncio.run(sent([1, 2, 3])) is Cause.BYTES


def test_only_a_submitters_signature_counts(federation, tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("foreign")) as foreign:
        signers = foreign.admin, federation.root / "coordinator", federation.enrol("admin2")
    for signer in signers:
        cause, review = verdict(federation, summing(), signer=signer)
        assert (cause, "not signed by one of this federation's" in review) == (
            Cause.MALFORMED,
            True,
        )
    assert verdict(federation, summing(), id="0" * 16)[0] is Cause.MALFORMED
    signed = submission(summing(), federation.admin).offer
    other = submission(summing(), federation.admin).offer
    with pytest.raises(cv.CoveyError, match="not signed"):
        msgspec.structs.replace(signed, content=other.content).submitter(
            federation.authority.certificate
        )


def test_an_authors_text_cannot_forge_a_line_of_the_review(federation):
    forged = "x\n  It sends nothing.\x1b[2J"
    job = one_round(lambda rows: {forged: cv.sum(cv.sequence_sum(rows))})
    _, review = verdict(federation, job, change=lambda o: msgspec.structs.replace(o, title=forged))
    assert ("\n  It sends nothing" in review, "\x1b" in review) == (False, False)


def plan_of(*types):
    return lambda function: bytes(
        wire.dumps(compile_program(cv.federated(*types)(function).program))
    )


def test_plans_that_do_not_fit_are_refused_before_a_row_is_read(federation, monkeypatch):
    monkeypatch.setattr(np.lib.format, "read_array", None)
    usual = "int32@SERVER", "{int32}@CLIENTS", "{float32*}@CLIENTS"
    one = bytes(wire.dumps([np.zeros((), "int32")]))

    def custom_call(x):
        return jax.ffi.ffi_call("launch_kernel", jax.ShapeDtypeStruct((), "int32"))(x)

    def exported(function, *shapes):
        unchecked = [jax.export.DisabledSafetyCheck.custom_call("launch_kernel")]
        return lambda *a: export(function, platforms=("cpu", "cuda"), disabled_checks=unchecked)(*a)

    export = jax.export.export
    monkeypatch.setattr(jax.export, "export", lambda function, **_: exported(function))
    cases = [
        (b"junk", one, Cause.MALFORMED, "not in covey's format"),
        (plan_of(*usual[::2])(lambda s, r: s), one, Cause.MALFORMED, "does not take"),
        (plan_of(*usual)(lambda s, o, r: (s, r, {})), one, Cause.MALFORMED, "not all arrays"),
        (plan_of(*usual)(lambda s, o, r: (s, (o, o), {})), one, Cause.MALFORMED, "give back"),
        (plan_of(*usual)(lambda s, o, r: (s, o, cv.sum(o))), one, Cause.MALFORMED, "no names"),
        (
            plan_of(*usual)(lambda s, o, r: (s, o, {})),
            bytes(wire.dumps([])),
            Cause.MALFORMED,
            "0 arrays",
        ),
        (
            plan_of(*usual)(lambda s, o, r: (s, cv.map(custom_call, o), {})),
            one,
            Cause.OPERATION,
            "holds the call launch_kernel",
        ),
    ]
    for plan, first, cause, words in cases:

        def change(offer):
            return msgspec.structs.replace(with_part(plan=plan)(offer), first_state=first)  # noqa: B023

        found, review = verdict(federation, summing(), change=change)
        assert (found, words in review.split("\n\n")[-2]) == (cause, True), review
    assert verdict(federation, summing(), rows=[[1, 2]])[0] is Cause.ROW_TYPE


def test_an_operation_beyond_the_allow_list_is_named():
    def noise(x):
        return jax.lax.rng_uniform(x, x + 1, ())

    program = cv.federated("{float32}@CLIENTS")(lambda x: cv.map(noise, x)).program
    assert forbidden_in(program) == ["stablehlo.rng"]


def test_python_code_runs_only_if_it_is_allowed_and_of_the_jobs_type(federation, tmp_path):
    job = acting(at("north"))
    cause, review = verdict(federation, job)
    assert (cause, "it needs the Python code 'act'" in review) == (Cause.PYTHON, True)
    (tmp_path / "other.py").write_text(
        "import covey as cv\n@cv.python('int32', returns='int32')\ndef act(x): return x"
    )
    assert verdict(federation, job, settings={"python": {"act": "../other.py"}})[0] is Cause.PYTHON
    cause, review = verdict(federation, job, settings={"python": {"act": site_code.__file__}})
    words = f"runs this site's own Python code 'act', from {site_code.__file__}."
    assert (cause, words in review) == (Cause.DONE, True)


MARKING = """
import pathlib, numpy as np
from site_code import act
pathlib.Path(__file__).with_name("ran").touch()
def rows():
    return np.float32([1, 2])
"""


@pytest.mark.parametrize(
    ("policy", "decision", "cause"),
    [
        ({"approve_from": []}, None, Cause.NOT_APPROVED),
        ({}, False, Cause.DECLINED),
        ({"metrics": []}, True, Cause.METRICS),
    ],
)
def test_no_file_runs_for_a_job_that_may_not(federation, tmp_path, policy, decision, cause):
    (tmp_path / "installed.py").write_text(MARKING)
    data = {"rows": {"loader": "../installed.py:rows", "row": "float32"}}
    bench = Bench(federation, policy=policy, data=data, python={"act": "../installed.py"})

    def decided(offer):
        if decision is not None:
            bench.history.decide(SignedOffer.by(Identity(bench.admin), offer).hash(), decision)
        return offer

    async def run():
        assert await bench.offer(acting(at("north")), decided) is cause
        assert await bench.do(np.array(0, "int32"), np.array(0, "float32")) is cause

    asyncio.run(run())
    assert "runs this site's own Python code 'act'" in covey("review", bench.settings.folder)[1]
    assert not (tmp_path / "ran").exists()


CHECK_ALONE = """
import sys
from jax._src import xla_bridge
from covey.site.orders import Context, Order
from covey.site.settings import read_settings
from covey.site.work import LoadedJob
from covey.site.orders import Workspace
from pathlib import Path

files = Workspace(sys.argv[1])
context = Context("north", read_settings(Path(sys.argv[2])).data, {}, 0, 5)
for is_approved in (False, True):
    LoadedJob(files, context).carry_out(Order(files, None, [], is_approved))
    print(xla_bridge.backends_are_initialized())
"""


def test_checking_a_job_starts_no_compiler(federation):
    bench = Bench(federation)
    asyncio.run(bench.offer(counting(at("north"), 1)))
    command = [sys.executable, "-c", CHECK_ALONE, bench.job.files.path, bench.settings.folder]
    assert subprocess.check_output(command, text=True).split() == ["False", "True"]


def test_a_coordinator_runs_its_python_files_only_for_a_job_that_passes(federation, tmp_path):
    def one_round(state, rows):
        return state, {"total": cv.map(site_code.act, 0, 0.0, cv.sum(cv.sequence_sum(rows)))}

    (tmp_path / "installed.py").write_text(MARKING)
    made = submission(cv.Job(cv.Algorithm(one_round, 0), at("north"), 1), federation.admin)
    python = {"act": tmp_path / "installed.py"}
    with pytest.raises(cv.CoveyError, match="seed"):
        accept(dataclasses.replace(made, seed=-1), python)
    assert not (tmp_path / "ran").exists()
    accept(made, python)
    assert (tmp_path / "ran").exists()


FROZEN = """
import numpy as np, covey as cv
from deployment import at
def train(weights, data):
    return weights, dict(loss=0)
model = cv.models.from_python(np.zeros(2, "float32"), train, frozen=[np.float32([1, {}])])
job = cv.Job(cv.algorithms.fedavg(model), at("north"), 1)
"""


def test_a_site_must_hold_the_jobs_frozen_weights(federation, tmp_path):
    for name, last in ("same", 2), ("other", 2.000001):
        (tmp_path / f"{name}.py").write_text(FROZEN.format(last))
    job = load_job(tmp_path / "same.py")
    cause, review = verdict(federation, job, settings={"python": {"train": "../other.py"}})
    assert (cause, "the same frozen weights" in review) == (Cause.PYTHON, True)
    assert verdict(federation, job, settings={"python": {"train": "../same.py"}})[0] is Cause.DONE


def test_a_coordinator_cannot_stretch_an_approved_job(federation):
    async def run():
        bench, mean = Bench(federation), np.zeros((), "float32")
        await bench.offer(counting(at("north"), 2))
        assert await bench.do(round=3) is Cause.MALFORMED
        assert await bench.do(exchange=2) is Cause.MALFORMED
        assert await bench.do(mean) is Cause.MALFORMED
        assert await bench.do(after="f" * 32) is Cause.STATE_LOST
        first = "a" * 32
        assert await bench.do(mean, exchange=1, after=first) is Cause.MALFORMED
        assert await bench.do(id=first) == [0]
        assert await bench.do(mean.astype(float), exchange=1, after=first) is Cause.MALFORMED
        assert len(await bench.do(mean, exchange=1, after=first, id="b" * 32)) == 3
        assert await bench.do(mean + 1, exchange=1, after=first) is Cause.MALFORMED
        assert await bench.do(mean + 1, exchange=1, after=first, id="b" * 32) is Cause.STOPPED
        assert await bench.do(round=2, after="b" * 32) == [1]
        bench.history.decide(bench.job.id, approved=False)
        assert await bench.do(round=2, after="b" * 32) is Cause.DECLINED

    asyncio.run(run())


def test_a_result_that_has_not_left_stays_when_the_owner_declines(federation):
    async def run():
        bench = Bench(federation)
        await bench.offer(summing())

        async def broken(*_, **__):
            del bench.ask
            bench.history.decide(bench.job.id, approved=False)
            raise Unreachable("the connection broke")

        bench.ask = broken
        assert await bench.do() is Cause.DECLINED
        assert [task["delivered"] for task in bench.history.tasks(1)] == [0]

    asyncio.run(run())


def test_a_quorum_counts_for_no_more_than_the_sites_that_are_named(federation):
    alone = with_part(sites=["north", "north"])
    assert verdict(federation, summing(), change=alone, policy={"min_quorum": 2})[0] is Cause.QUORUM


def test_too_few_rows_unreadable_rows_and_the_time_between_contributions(federation):
    async def run():
        bench = Bench(federation, [1], policy={"min_rows": 2, "min_seconds_between": 1})
        await bench.offer(summing(masking=False))
        assert await bench.do() is Cause.FEW_ROWS
        file = bench.settings.folder / "rows.npy"
        file.write_bytes(b"not an array")
        assert await bench.do() is Cause.UNREADABLE
        np.save(file, np.float32([1, 2]))
        start = time.monotonic()
        assert await bench.do() == [3]
        await bench.offer(summing(masking=False))  # the rule holds across jobs
        assert await bench.do() == [3]
        assert time.monotonic() - start >= 1
        first, second = (task["released"] for task in bench.history.tasks(2))
        assert second - first >= 1

    asyncio.run(run())


def with_a_real_engine(federation, limits, steps):
    """Runs `steps`, which is given a way to have the site act, and then an ordinary task."""

    async def run():
        bench = Bench(federation, real=True, engine=limits, python={"act": site_code.__file__})

        def do(mode, seconds=0):
            return bench.do(np.array(mode, "int32"), np.array(seconds, "float32"))

        try:
            await bench.offer(acting(at("north")))
            assert await do(site_code.PLAIN) == [3]
            await steps(do)
            assert await do(site_code.PLAIN) == [3]
        finally:
            await bench.engine.close()

    asyncio.run(run())


def test_losing_what_an_exchange_kept_only_interrupts_the_round(federation):
    def one_round(state, rows):
        own = cv.sequence_sum(rows)
        return cv.sum(own - cv.broadcast(cv.mean(own))), {}

    async def run():
        bench = Bench(federation)
        await bench.offer(cv.Job(cv.Algorithm(one_round, 0.0), at("north"), 1))
        await bench.do(id=(first := "a" * 32))
        bench.job.files.kept(first).write_bytes(b"")  # as a power cut may leave it
        assert await bench.do(np.zeros((), "float32"), exchange=1, after=first) is Cause.STOPPED

    asyncio.run(run())


def test_a_carried_upload_is_on_record_first_and_is_sent_again_unless_it_arrived(federation):
    async def run():
        bench = Bench(federation)
        await bench.offer(adding(at("north"), 2))
        for is_received in (True, False):
            task = bench.begin()
            message = await task.carry(60)
            row = bench.history.task(task.task.id)
            assert (bool(row["released"]), row["delivered"]) == (True, 0)
            assert bench.history.record.head()[0] == bench.tasks
            task.settle(is_received)
            await task.running
            np.testing.assert_equal(bench.sent, [wire.loads(message).values] * (not is_received))
            assert bench.history.task(task.task.id)["delivered"]

    asyncio.run(run())


def test_the_engine_is_held_to_its_time_and_the_site_lives(federation):
    def engines():
        return [p.pid for p in psutil.Process().children() if "covey.site.engine" in p.cmdline()]

    async def steps(do):
        (first,) = engines()
        assert await do(site_code.SLEEP, 600) is Cause.TIME_LIMIT
        assert engines() == [first]  # it stopped within its grace
        assert await do(site_code.STUBBORN, 600) is Cause.TIME_LIMIT
        assert engines() == []

    with_a_real_engine(federation, {"seconds": 3, "grace": 0.5}, steps)


def test_the_site_outlives_an_engine_that_takes_too_much_memory_or_crashes(federation):
    async def steps(do):
        assert await do(site_code.HOG, 600) is Cause.MEMORY_LIMIT
        assert await do(site_code.CRASH) is Cause.CRASHED

    with_a_real_engine(federation, {"seconds": 60, "memory_mb": 800}, steps)


def test_outcomes_map_to_phases_and_statuses_as_in_googles_client():
    assert {outcome.words: (outcome.phase, outcome.status) for outcome in TaskOutcome} == {
        "success": ("COMPLETED", "OK"),
        "interrupted": ("INTERRUPTED", "CANCELLED"),
        "computation error": ("ERROR", "INTERNAL"),
        "invalid plan": ("ERROR", "INTERNAL"),
        "data error": ("ERROR", "INTERNAL"),
        "insufficient data": ("INSUFFICIENT_DATA", "FAILED_PRECONDITION"),
    }
    assert len({str(Report(cause)) for cause in Cause}) == len(Cause)


X, Y = np.arange(6, dtype="float32").reshape(3, 2), np.arange(3)
PAIR, NAMED = "<float32[2],int64>", "<label=int64,pixels=float32[2]>"


@pytest.mark.parametrize(
    ("arrays", "fields", "row", "expected"),
    [
        ({"arr_0": X, "arr_1": Y}, None, PAIR, [X, Y]),
        ({"y": Y, "X": X}, None, PAIR, [X, Y]),
        ({"b": Y, "ids": Y, "a": X}, ["a", "b"], PAIR, [X, Y]),
        ({"pixels": np.asfortranarray(X), "label": Y.astype(">i8")}, None, NAMED, [Y, X]),
        ({"anything": X}, None, "float32[2]", [X]),
        ({"a": X, "b": Y}, None, PAIR, "Choose and order a file's arrays with `fields`"),
        ({"x": X, "y": Y, "ids": Y}, None, PAIR, "and has <x=float32[2],y=int64,ids=int64>"),
        ({"x": X.astype(float), "y": Y}, None, PAIR, "and has <float64[2],int64>. Convert the"),
        ({"x": X[:, :1], "y": Y}, None, PAIR, "and has <float32[1],int64>"),
        ({"pixels": X, "target": Y}, None, NAMED, "the job wants rows of <label"),
        ({"x": X, "y": Y[:2]}, None, PAIR, "has 2 rows, but field `x` has 3"),
        ({"x": X, "y": Y}, ["x", "z"], PAIR, "and no `z`"),
        ({"x": X, "y": Y.astype(object)}, None, PAIR, "has dtype object"),
        ({"x": X, "y": np.int64(3)}, None, PAIR, "`y` is one value"),
    ],
)
def test_array_files(tmp_path, arrays, fields, row, expected):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    arguments = DataSet(str(tmp_path / "a.npz"), fields), cv.types.parse(row), {}
    if isinstance(expected, str):
        with pytest.raises(Failure) as caught:
            data_sets.read_rows(*arguments)
        assert expected in caught.value.detail.reveal()
    else:
        np.testing.assert_equal(list(data_sets.read_rows(*arguments).arrays), expected)


def test_files_that_are_no_arrays_or_name_one_twice(tmp_path):
    np.save(tmp_path / "x.npy", X)
    (tmp_path / "a.csv").write_text("a,b\n1,2\n")
    with zipfile.ZipFile(tmp_path / "twice.npz", "w") as twice:
        twice.write(tmp_path / "x.npy", "x.npy")
        twice.write(tmp_path / "x.npy", "x")
    for name, words in {
        "a.csv": "numpy.savez",
        "no.npz": "No such",
        "twice.npz": "two arrays",
    }.items():
        with pytest.raises(Failure, match="cannot read its data") as caught:
            data_sets.row_type(DataSet(str(tmp_path / name)))
        assert words in caught.value.detail.reveal()


def test_a_loaders_frame_is_matched_by_name_and_held_to_its_declared_row(tmp_path):
    (tmp_path / "load.py").write_text(
        "import pandas as pd\ndef frame(): return pd.DataFrame({'b': [2.0], 'a': [1.0]}), [7]"
    )
    like = cv.data.at_sites("t", (pd.DataFrame({"a": [0.0], "b": [0.0]}), [0]))
    loader = DataSet(loader=f"{tmp_path}/load.py:frame", row="<float64[2],int64>")
    assert data_sets.read_rows(loader, like.row, like.headers).arrays[0].tolist() == [[1, 2]]
    with pytest.raises(Failure) as caught:
        data_sets.read_rows(msgspec.structs.replace(loader, row=PAIR), cv.types.parse(PAIR), {})
    assert "not as declared" in caught.value.detail.reveal()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[policy]\nmin_quorums = 3", "Did you mean `min_quorum`, in [policy]?"),
        ("min_quorum = 3", "Did you mean `min_quorum`, in [policy]?"),
        ("[Policy]", "Did you mean `policy`, at the top?"),
        ("[policy]\nmin_quorum = 0", "policy.min_quorum"),
        ("[policy]\nmin_seconds_between = nan", "policy.min_seconds_between"),
        ("[policy]\nmetrics = 'train_loss'", "Expected `array`"),
        ("[data]\na = 1 2", "line 2, column 7)\n  'a = 1 2'"),
        ("[data]\nproxy = 'http://a:1'", "Move it above the first heading"),
        ("data.a = { file = 'f', budget = { epsilon = 1, delta = 0.9 } }", "<= 0.01"),
        ("data.a = { path = 'f' }", "The keys in a data set are file,"),
        ("data.a = { loader = 'f.py:g' }", "data.a must be"),
        ("data.a = { loader = 'f.py:g', row = 'float' }", "the row of data.a is not a type"),
        ("data.a = { file = 'f', fields = ['x', 'x'] }", "has a field twice"),
    ],
)
def test_mistakes_in_the_settings(tmp_path, text, words):
    (tmp_path / "site.toml").write_text(text)
    with pytest.raises(cv.CoveyError, match=r"site\.toml") as caught:
        read_settings(tmp_path)
    assert words in str(caught.value)


def test_settings_as_windows_saves_them_and_a_password_that_stays_hidden(tmp_path):
    text = '\ufeffproxy = "http://me:hunter2@proxy:3128"\r\n[data]\r\nscans = "a b.npz"\r\n'
    (tmp_path / "site.toml").write_bytes(text.encode())
    settings = read_settings(tmp_path / "site.toml")
    assert settings.data["scans"].file == str(tmp_path / "a b.npz")
    assert "hunter2" not in repr(settings)


def test_the_runtimes_objects_survive_the_wire(tmp_path):
    sizes = 1, 5000, 2**18
    objects = [
        Task("a" * 32, "b" * 16, "test", 3, 1, None, bytes(8)),
        Payload(PayloadKind.STATE, "train 1 0", [np.float32(2)]),
        Workspace.of(tmp_path, "b" * 16),
        Checkpoint(
            1,
            {"round": 1},
            True,
            2,
            3,
            "<>",
            (0, 0),
            {"north": "a" * 32},
            [(1.0, 1.0, 1)],
            {},
            None,
        ),
        Context("north", {"a": DataSet("a.npz", ["x"])}, {"f": "f.py"}, 10, 5),
        SiteRecord("north", "1f", 1.5, Versions.here(), ["a"]),
        Stop("a" * 32),
        Metric("loss", MetricKind.PER_SITE),
        Terms(3, 1.5, 10.0, 60.0),
        Report(Cause.UNMET, 2),
    ]
    assert wire.loads(wire.dumps(objects)) == objects
    replies = [
        Reply([], {}, objects[:1], [], (0, 1), downloads={"a" * 32: bytes(n)}) for n in sizes
    ]
    for record in (x for x in objects + replies if isinstance(x, records.Record)):
        for message in (records.dumps(record), bytes(wire.dumps(record))):
            assert wire.loads(message) == records.read(message, type(record)) == record
            with pytest.raises(cv.CoveyError, match="checksum"):
                records.read(message[:-9] + bytes([message[-9] ^ 1]) + message[-8:], type(record))
    with pytest.raises(cv.CoveyError, match="regex"):
        records.read(records.dumps(Stop("../key.pem")), Stop)
    with pytest.raises(cv.CoveyError, match="It is a Secret"):
        wire.dumps(vars(Failure(Cause.RAISED, "KeyError: 'Jane Doe'")))
    for id in ("../../key.pem", "a" * 32 + "\n"):
        with pytest.raises(cv.CoveyError, match="matching regex"):
            records.read(bytes(wire.dumps(Stop(id))), Stop)


def test_a_state_whose_paths_repeat_keeps_its_arrays_apart(tmp_path):
    state = {"a.b": 1, "a": {"b": 2}, "min_cell": 0}
    algorithm = cv.Algorithm(lambda s, own, rows: (s, own, {}), state, client_state=state)
    job = cv.Job(algorithm, cv.data.iid([1.0], 1), 1)
    first = list(job.initial_client_state)
    assert _raise_min_cell(job.plan, first, 5)
    assert first == [1, 2, 5]
    assert cv.simulate(job, tmp_path).state == state
