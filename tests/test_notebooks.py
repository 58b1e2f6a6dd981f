"""What a notebook and a terminal show of a job and its run."""

import contextlib
import os
import pty
import re
import sys

import numpy as np
import pytest
from bs4 import BeautifulSoup
from jupyter_client.manager import run_kernel

import covey as cv

NAME = "<b>loss</b>"
JOB = f"""
import numpy as np
import covey as cv

def one_round(state, rows):
    loss = cv.map(lambda step: abs(step - 1), state)
    return state + 1, {{"train_loss": loss, {NAME!r}: cv.sum(cv.sequence_sum(rows))}}

clients = cv.data.iid(np.ones(6, "float32"), 3)
job = cv.Job(cv.Algorithm(one_round, 0.0), clients, rounds=4, settings={{"note": {NAME!r}}})
"""


@pytest.fixture(scope="module")
def job():
    exec(JOB, names := {})
    return names["job"]


def soup(value):
    return BeautifulSoup(value._repr_html_(), "html.parser")


def rows_in(page):
    return [[cell.text.strip() for cell in row.select("th, td")] for row in page.select("tr")]


def test_a_run_shows_its_last_and_its_best_round_beside_each_curve(job):
    page = soup(cv.simulate(job))
    assert rows_in(page) == [
        ["", "round 4", "best round, 2", "by round"],
        ["train_loss", "2", "0", "1 to 2"],
        [NAME, "6", "6", "6 to 6"],
    ]
    heights = [int(point.split(",")[1]) for point in page.polyline["points"].split()]
    assert list(np.argsort(heights, kind="stable")) == [3, 0, 2, 1]  # for 1, 0, 1 and 2
    assert "The clients sent 48 bytes." in page.p.text


def test_a_job_shows_its_settings_and_its_plan(job):
    page, plan = soup(job), cv.explain(job)
    assert (page.p.text, rows_in(page)[-1]) == ("Job of 4 rounds with 3 clients", ["note", NAME])
    lines = [line.strip() for line in plan.splitlines()]
    assert [line.text for line in page.select("details div")] == lines
    assert [line.text for line in soup(plan).select("div")] == lines


def test_an_epsilon_is_never_shown_below_its_value():
    run = cv.Run([{"round": 1, "left_out": 0, "epsilon": 1.00001}], (), (), {}, {}, {})
    assert ("epsilon 1.001" in repr(run), rows_in(soup(run))[1][1]) == (True, "1.001")


def test_a_kernel_shows_one_bar_that_ends_at_the_last_round(tmp_path):
    def outputs(code):
        messages = []
        reply = kernel.execute_interactive(code, output_hook=messages.append, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
        kinds = "display_data", "update_display_data", "stream", "execute_result"
        return [(x["msg_type"], x["content"]) for x in messages if x["msg_type"] in kinds]

    with run_kernel(cwd=tmp_path) as kernel:
        (first, start), *_, (last, end) = outputs(JOB + "run = cv.simulate(job)")
        assert (first, last) == ("display_data", "update_display_data")
        assert start["transient"] == end["transient"]
        bar = BeautifulSoup(end["data"]["text/html"], "html.parser")
        assert (bar.progress["value"], bar.progress["max"]) == ("4", "4")
        assert bar.text.strip() == f"round 4 of 4: train_loss 2  {NAME} 6"
        assert outputs("run = cv.simulate(job, progress=False)") == []
        ((_, plan),) = outputs("cv.explain(job)")
        assert "(In[1]:6)" in plan["data"]["text/plain"]
        assert "\nExchange 1\n" in plan["data"]["text/plain"]
        for _ in range(2):  # the first figure must leave the kernel able to show others
            ((_, figure),) = outputs("cv.data.iid((np.ones(4), np.arange(4) % 2), 2).plot();")
            assert "image/png" in figure["data"]


def test_only_a_terminal_gets_a_bar_unless_lines_are_asked_for(job, capsys):
    cv.simulate(job)
    assert capsys.readouterr() == ("", "")
    cv.simulate(job, progress=True)
    assert capsys.readouterr().out.splitlines()[1] == f"round 2/4  train_loss 0  {NAME} 6"

    screen, terminal = pty.openpty()
    with open(terminal, "w") as out, contextlib.redirect_stdout(out):
        cv.simulate(job)
        assert sys.stdout is out
    with open(screen, "rb", buffering=0) as shown:
        assert re.search(r"4/4.*train_loss 2", os.read(shown.fileno(), 10**5).decode())
