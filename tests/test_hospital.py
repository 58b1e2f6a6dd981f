"""Three unlike hospitals approve a study in their consoles, and give the pooled answer."""

import contextlib
import csv
import datetime
import http.client
import io
import os
import shutil
import sqlite3
import subprocess
import sys
from urllib.parse import urlencode, urlsplit

import msgspec
import numpy as np
import pandas as pd
import pyreadstat
import pytest
from browser import FLAGS, program
from clinical import assert_fit, pooled_glm, trial
from deployment import Deployment, covey, until
from playwright.sync_api import sync_playwright
from servers import PASSWORD, inspecting_proxy, postgresql
from studies import succeeding

import covey as cv
from covey.federation.identity import Role

SITES = ["north", "south", "east"]
FRAME = trial(8, (120, 150, 180))[["site", "age", "sex", "bmi", "died"]]
FRAME = FRAME.assign(sex=FRAME.sex.map({"F": "female", "M": "male"}), consent=FRAME.index % 7 > 0)
FRAME["bmi"] = FRAME.bmi.where((FRAME.site != 1) | (FRAME.index % 5 > 0))
POOLED = FRAME[FRAME.consent | (FRAME.site != 2)]
COLUMNS = {"age": "number", "sex": "category", "bmi": {"range": [5, 60]}, "died": "number"}
TITLE = "<script>document.title='taken'</script>=1+1"
# It notes every frame that it sees, and on demand changes one.
SCRIPT = """
import pathlib
here = pathlib.Path(__file__).parent
def websocket_message(flow):
    message = flow.websocket.messages[-1]
    with (here / "seen").open("ab") as seen:
        seen.write(message.content)
    if message.from_client and len(message.content) > 2000 and (here / "tamper").exists():
        (here / "tamper").unlink()
        message.content = message.content[:-1] + bytes([message.content[-1] ^ 1])
"""


def fill(root, url, database, proxy):
    north, south, east = (FRAME[FRAME.site == i] for i in range(3))
    database.execute("CREATE TABLE patients (age int, gender text, bmi numeric, dead boolean)")
    rows = zip(north.age, north.sex, north.bmi, north.died == 1, strict=True)
    database.cursor().executemany("INSERT INTO patients VALUES (%s, %s, %s, %s)", list(rows))
    query = "SELECT age, gender AS sex, bmi, dead AS died FROM patients WHERE gender LIKE '%ale'"
    (root / "north/password").write_text(f"{PASSWORD}\n")
    coded = south.assign(sex=1 + (south.sex == "male"), bmi=south.bmi.fillna(999))
    labels = {"sex": {1: "female", 2: "male"}, "died": {0: "alive", 1: "dead"}}
    pyreadstat.write_sav(
        coded[[*COLUMNS]],
        root / "south/rows.sav",
        variable_value_labels=labels,
        missing_ranges={"bmi": [999]},
    )
    own = {
        "Monate": east.age * 12,
        "Geschlecht": east.sex.map({"female": "W", "male": "M"}),
        "BMI": east.bmi,
    }
    own |= {
        "Tod": east.died.map({0: "nein", 1: "ja"}),
        "Einwilligung": np.where(east.consent, "ja", "nein"),
    }
    pd.DataFrame(own).to_csv(
        root / "east/rows.csv", sep=";", index=False, float_format="%.4f", decimal=","
    )
    columns = {
        "age": {"from": "Monate", "factor": 1 / 12},
        "bmi": "BMI",
        "died": {"from": "Tod", "values": {"ja": 1, "nein": 0}},
    }
    columns["sex"] = {"from": "Geschlecht", "values": {"W": "female", "M": "male"}}
    settings = {
        "north": {"data": {"trial": {"url": url, "query": query, "password_file": "password"}}},
        "south": {"data": {"trial": "rows.sav"}, "notify": ["tee", "-a", str(root / "mail")]},
        "east": {
            "data": {
                "trial": {"file": "rows.csv", "columns": columns, "where": "Einwilligung == 'ja'"}
            },
            **proxy,
        },
    }
    for name, keys in settings.items():
        (root / name / "site.toml").write_bytes(msgspec.toml.encode(keys))


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    root = tmp_path_factory.mktemp("hospitals")
    with Deployment(root) as federation:
        for name in SITES:
            federation.enrol(name)
        federation.alice = federation.enrol("alice", Role.SUBMITTER)
        url, database = federation.enter_context(postgresql())
        proxy = federation.enter_context(
            inspecting_proxy(root / "proxy", root / "authority/certificate.pem", SCRIPT)
        )
        fill(root, url, database, proxy)
        federation.start("coordinator", "--tunnels")
        consoles = {}
        for name in SITES:
            federation.start(name)
            command = [sys.executable, "-m", "covey", "console", root / name, "--port", "0"]
            consoles[name] = federation.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            )
            federation.callback(consoles[name].kill)
        federation.consoles = {
            name: each.stdout.readline().strip() for name, each in consoles.items()
        }
        yield federation.ready()


def propose(hospitals, columns=COLUMNS, title=TITLE):
    study = {
        "title": title,
        "purpose": "To learn.",
        "until": datetime.date(2099, 1, 1),
        "methods": ["glm"],
        "sites": SITES,
    }
    keys = {"study": study, "data": {"name": "trial"}, "columns": columns}
    (path := hospitals.root / "study.toml").write_bytes(msgspec.toml.encode(keys))
    return succeeding("study", "propose", path, "--as", hospitals.alice).split()[-1]


def fetched(address, path="", form=None, **headers):
    parts = urlsplit(address)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc)) as connection:
        headers |= {"Content-Type": "application/x-www-form-urlencoded"} if form else {}
        connection.request(
            "POST" if form else "GET", parts.path + path, form and urlencode(form), headers
        )
        response = connection.getresponse()
        return response.status, response.read().decode("utf-8-sig")


def tab_to(page, words):
    """Moves the focus by keyboard alone, to the link, field or button that has these words."""
    name = "(x => (x.labels?.[0] ?? x).matches('body') ? '' : (x.labels?.[0] ?? x).innerText)"
    for _ in range(40):
        page.keyboard.press("Tab")
        if words in page.evaluate(f"{name}(document.activeElement)"):
            return
    pytest.fail(f"the keyboard does not reach {words}")


def press(page, words):
    tab_to(page, words)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def decide(page, decision, reason):
    tab_to(page, "Your name")
    page.keyboard.type("Dr Weiß\n")  # where Enter must decide nothing
    tab_to(page, "Reason")
    page.keyboard.type(reason)
    press(page, decision)


def test_they_approve_by_keyboard_and_give_the_pooled_answer(hospitals):
    id, root = propose(hospitals), hospitals.root
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program(), args=FLAGS[1:]).new_page()
        for name, address in hospitals.consoles.items():
            until(
                lambda address=address: "It waits for your decision" in fetched(address)[1],
                pause=0.1,
            )
            page.goto(address)
            assert "It is connected to" in page.inner_text("main")
            press(page, TITLE)
            press(page, "Preview")
            assert "taken" not in page.title().replace(TITLE, "")
            assert f"it reads {(POOLED.site == SITES.index(name)).sum()} rows" in page.inner_text(
                "main"
            )
            page.screenshot(path=root / f"{name}.png", full_page=True)
            decide(page, "Approve", "=Ethics vote 12")
            assert page.inner_text("[role=status]") == "It is approved, and may run."
        study, formula = cv.Study.connect(hospitals.alice, id, wait=60), "died ~ age + sex + bmi"
        (root / "proxy/tamper").touch()
        assert_fit(study.glm(formula, "binomial"), pooled_glm(formula, POOLED, "binomial"))
        decide(page, "Withdraw", "It has ended.")
        with pytest.raises(cv.CoveyError, match="east: its owner has declined"):
            study.count()
        press(page, "Record")
        tab_to(page, "Words to search")
        with page.expect_navigation():
            page.keyboard.type("logistic ALICE\n")
        assert page.locator("h3").count() == 1
        page.screenshot(path=root / "record.png", full_page=True)
        press(page, "Data sets")
        assert "W is female, M is male" in page.inner_text("main")
        page.screenshot(path=root / "data.png", full_page=True)

    # The proxy carried it all, could read none of it, and its change only broke a connection.
    seen = (root / "proxy/seen").read_bytes()
    assert (len(seen) > 100_000, b"/v1/" in seen, b"trial" in seen) == (True, False, False)
    assert not (root / "proxy/tamper").exists()
    assert "in a tunnel through the proxy" in hospitals.log("east")
    assert f"Its id is {id}, and its title {TITLE!r}." in (root / "mail").read_text()
    until(lambda: not list(root.glob("north/state/snapshots/*/*")))

    approval, release, withdrawal = csv.DictReader(io.StringIO(fetched(address, "record.csv")[1]))
    assert (approval["who"], approval["reason"], withdrawal["event"]) == (
        "Dr Weiß",
        "'=Ethics vote 12",
        "declined",
    )
    assert [release[key] for key in ("study", "who", "rows", "masked")] == [
        f"{TITLE} ({id})",
        "alice",
        str((POOLED.site == 2).sum()),
        "yes",
    ]
    assert "logistic regression of died on age, sex, bmi" in release["left"]

    for sql, fault in {
        "UPDATE record SET entry = replace(entry, 'alice', 'bob')": "Entry 2 of the record was",
        "DELETE FROM record WHERE number = 3": "Entry 3 was removed",
        "DELETE FROM record WHERE number > 5": "Entries 6 to",
        "SELECT 1": "The record is whole",
    }.items():
        shutil.copytree(
            root / "east",
            root / "copy",
            dirs_exist_ok=True,
            ignore=shutil.ignore_patterns("*.sqlite*", "jobs"),
        )
        with (
            contextlib.closing(sqlite3.connect(root / "east/state/site.sqlite")) as old,
            contextlib.closing(sqlite3.connect(root / "copy/state/site.sqlite")) as new,
        ):
            old.backup(new)
            new.executescript(sql)
        code, out = covey("releases", root / "copy")
        assert (code, fault in out) == ("whole" not in fault, True)


def test_another_page_cannot_read_or_decide(hospitals):
    id, address = propose(hospitals, title="Second"), hospitals.consoles["north"]
    until(lambda: "It waits" in fetched(address, f"jobs/{id}")[1])
    seen = fetched(address, f"jobs/{id}")[1].partition('name="seen" value="')[2][:32]
    form, origin = (
        {"name": "A", "reason": "B", "decision": "approve", "seen": seen},
        address.rsplit("/", 2)[0],
    )
    assert [
        fetched(f"{origin}/")[0],
        fetched(f"{origin}/guess/", f"jobs/{id}", form, Origin=origin)[0],
        fetched(address, Host="rebound.example")[0],
        fetched(address, f"jobs/{id}", form, Origin="http://127.0.0.1:1")[0],
        fetched(address, f"jobs/{id}", form)[0],
        fetched(address, f"jobs/{id}", form | {"reason": " "}, Origin=origin)[0],
        fetched(address, f"jobs/{id}", form | {"seen": "an older review"}, Origin=origin)[0],
    ] == [404, 404, 421, 403, 403, 400, 400]
    assert "It waits" in fetched(address, f"jobs/{id}")[1]
    assert fetched(address, f"jobs/{id}", form, Origin=origin)[0] == 303
    assert os.stat(hospitals.root / "north/state/console.secret").st_mode & 0o077 == 0
    succeeding("jobs", "cancel", id, "--as", hospitals.alice)


def test_what_does_not_fit_is_named_to_the_owner_and_not_to_the_analyst(hospitals):
    id = propose(hospitals, COLUMNS | {"age": {"range": [0, 50]}, "smoker": "category"}, "Third")
    note = until(lambda: "cannot serve" in (note := hospitals.status(id).note) and note)
    assert ("east: it cannot serve one of the columns" in note, "Monate" in note) == (True, False)
    page = fetched(hospitals.consoles["east"], f"jobs/{id}?preview")[1]
    code, out = covey(
        "preflight", hospitals.root / "east", "--study", hospitals.root / "study.toml"
    )
    for text in (page, out):
        assert "fail on `smoker`: `smoker` is not among" in text
        assert "range is 0 to 50. Check its `factor`" in text
    assert (code, "ok     sandbox" in out, "in a tunnel" in out) == (1, True, True)
    succeeding("jobs", "cancel", id, "--as", hospitals.alice)
