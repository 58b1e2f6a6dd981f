"""A job keeps to its rows at a site. The bench reads them for each task, as after a restart."""

import asyncio
import shutil

import numpy as np
import pandas as pd
import pytest
from bench import Bench
from deployment import Deployment, at, covey, until
from studies import question_offer, visits

import covey as cv
from covey.federation.messages import Cause

LEFT = "its rows have changed since the job began"


@pytest.fixture
def federation(tmp_path):
    with Deployment(tmp_path) as deployment:
        yield deployment


def summing():
    def one_round(state, rows):
        return state, {"mean": cv.mean(cv.sequence_sum(rows))}

    return cv.Job(cv.Algorithm(one_round, 0), at("north"), 9)


@pytest.mark.parametrize("kind", ["file", "loader"])
def test_a_site_leaves_a_job_whose_arrays_change_until_they_are_back(federation, kind):
    data = {"file": "rows.npy", "loader": {"loader": "loading.py:rows", "row": "float32"}}[kind]
    bench = Bench(federation, [1, 2, 4], data={"rows": data})
    file = bench.settings.folder / "rows.npy"
    file.with_name("loading.py").write_text(f"import numpy\nrows = lambda: numpy.load('{file}')")

    async def after_a_restart(rows):
        np.save(file, np.float32(rows))
        await bench.restart()
        return await bench.do()

    async def run():
        await bench.offer(summing())
        assert await bench.do() == [7]
        assert await after_a_restart([4, 1, 2]) == [7]
        for rows in ([1, 3, 3], [1, 2, 4, 0], [1, 2], []):
            assert await after_a_restart(rows) is Cause.ROWS_CHANGED
            assert bench.job.verdict() is Cause.ROWS_CHANGED
        assert "To rejoin, put back those of" in covey("review", bench.settings.folder)[1]
        assert await after_a_restart([1, 2, 4]) == [7]
        np.save(file, np.float32([5]))
        await bench.offer(summing())
        assert await bench.do() == [5]

    asyncio.run(run())


def test_rows_that_trade_labels_are_other_rows(federation):
    x, file = np.array([["a", "bc"], ["d", "e"]]), federation.root / "pairs.npz"
    bench = Bench(federation, data={"pairs": str(file)})
    clients = cv.data.at_sites("pairs", (x, np.arange(2)), sites=["north"])
    job = cv.Job(cv.Algorithm(lambda s, r: (s, {"n": cv.sum(cv.broadcast(s))}), 0), clients, 9)

    async def sent(x, y):
        np.savez(file, x=x, y=y)
        return await bench.do(np.array(3, "int32"))

    async def run():
        np.savez(file, x=x, y=[0, 1])
        await bench.offer(job)
        assert await sent(x, [0, 1]) == await sent(x[::-1], [1, 0]) == [3]
        assert await sent(x, [1, 0]) is Cause.ROWS_CHANGED

    asyncio.run(run())


def test_rows_of_which_nothing_has_come_can_still_be_mended(federation):
    async def run():
        bench = Bench(federation, [1, np.nan])
        await bench.offer(summing())
        assert await bench.do() is Cause.UNMET
        np.save(bench.settings.folder / "rows.npy", np.float32([1, 2]))
        assert await bench.do() == [3]

    asyncio.run(run())


def test_a_job_with_no_fingerprint_is_held_to_the_count_in_the_sites_history(federation):
    """As is one that began under covey 0.1."""

    async def run():
        bench = Bench(federation, [1, 2])
        await bench.offer(summing())
        for rows, sent in (([1, 2], [3]), ([1, 2], [3]), ([1, 2, 3], Cause.ROWS_CHANGED)):
            np.save(bench.settings.folder / "rows.npy", np.float32(rows))
            assert await bench.do() == sent
            bench.job.files.fingerprint("train").unlink(missing_ok=True)

    asyncio.run(run())


TABLE = pd.DataFrame({"age": [30, 41, 52, 63], "weight": [60, 70, 80, 90], "note": list("abcd")})


def statistics_of(tmp_path, *columns, lines=""):
    lines += "[columns]\n" + "".join(f"{name} = {{ range = [0, 100] }}\n" for name in columns)
    (path := tmp_path / "visits.toml").write_text(f'[data]\nfiles.north = "-"\n{lines}')
    return question_offer(path)


def test_a_table_is_held_to_the_cells_that_the_question_reads(federation, tmp_path):
    file = tmp_path / "visits.csv"
    bench = Bench(federation, data={"visits": str(file)})
    same = [TABLE, TABLE[::-1], TABLE.assign(note="exported today")[["note", "weight", "age"]]]
    other = [TABLE.assign(weight=[60, 70, 80, 91]), pd.concat([TABLE, TABLE[:1]]), TABLE[1:]]
    outcomes = [*((t, Cause.DONE) for t in same), *((t, Cause.ROWS_CHANGED) for t in other)]

    async def run():
        await bench.ask_question(statistics_of(tmp_path, "age", "weight"))
        for table, cause in [*outcomes, (TABLE, Cause.DONE)]:
            table.to_csv(file, index=False, sep=";")
            await bench.restart()
            assert await bench.roll_call() is cause
        assert "put back those of" in covey("history", bench.settings.folder)[1]

    asyncio.run(run())


def test_under_a_budget_leaving_does_not_tell_which_cells_changed(federation, tmp_path):
    file, budget = tmp_path / "visits.csv", {"epsilon": 9, "delta": 1e-6}
    bench = Bench(federation, data={"visits": {"file": str(file), "budget": budget}})

    async def run():
        for changed in (TABLE.assign(age=[30, 41, 52, 64]), TABLE.assign(weight=1)):
            TABLE.to_csv(file, index=False)
            await bench.ask_question(
                statistics_of(tmp_path, "age", lines="[privacy]\nepsilon = 1\n")
            )
            assert await bench.roll_call() is Cause.DONE
            changed.to_csv(file, index=False)
            assert await bench.roll_call() is Cause.ROWS_CHANGED
            spent = bench.history.spent("visits")
            assert await bench.roll_call() is Cause.ROWS_CHANGED
            assert bench.history.spent("visits") == spent

    asyncio.run(run())


@pytest.mark.slow
def test_the_submitter_is_told_of_a_table_that_changed_during_a_job(federation, tmp_path):
    frame, member = visits().query("hospital == 'north'"), ("--as", federation.admin)
    file = federation.add_site("north", data={"visits": "visits.csv"}) / "visits.csv"
    frame.to_csv(file, index=False)
    (job := tmp_path / "visits.toml").write_text(
        '[data]\nlabel = "outcome"\n[columns]\nage = "number"\noutcome = "category"\n'
        "[train]\nrounds = 100\nlearning_rate = 0.1"
    )
    for name in ("coordinator", "north"):
        federation.start(name)
    until(lambda: "visits" in covey("jobs", "sites", *member)[1], pause=0.5)
    id = covey("jobs", "submit", job, *member)[1].split()[-1]
    until(lambda: federation.status(id).done)
    federation.kill("north")
    shutil.copy(file, kept := tmp_path / "kept.csv")
    frame.assign(age=frame.age * 12).to_csv(file, index=False)
    federation.start("north")
    code, out = covey("jobs", "watch", id, *member)
    assert (code, f"north: data error: {LEFT}" in out) == (1, True)
    until(lambda: f"job {id} is over" in federation.log("north"))
    assert "put back those of" in covey("review", file.parent)[1]
    shutil.copy(kept, file)
    covey("jobs", "resume", id, *member)
    assert len(federation.finished(id).history) == 100
