"""The disclosure rules: at real sites with the default policy, and on random tables."""

import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from deployment import until
from sklearn.metrics import roc_auc_score
from studies import Hospitals, split, succeeding

import covey as cv
from covey.tabular.disclosure import small_cuts

SITES = ["north", "south", "east", "west"]
NUMBERS = dict.fromkeys(["age", "pressure", "bmi"], "number")


def patients(size=900):
    """Row 0 is the only one with a transplant, with HIV, and of the age 28."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"site": np.arange(size) % 4, "age": rng.integers(30, 80, size)})
    frame["pressure"], frame["bmi"] = rng.normal([130, 26], [15, 4], (size, 2)).round(1).T
    risk = (frame.age - 55) / 8 + rng.logistic(size=size)
    frame["ill"] = (risk > np.where(frame.site == 3, 3, 0)).astype(int)
    frame["transplant"], frame["hiv"] = 0, "no"
    frame.loc[0, ["age", "transplant", "hiv"]] = 28, 1, "yes"
    return frame


FRAME = patients()


@pytest.fixture(scope="module")
def lung(shared):
    frame = pd.read_csv(shared / "data/lung.csv").dropna(subset="inst")
    return frame.assign(site=frame.inst.astype(int) % 4)


@pytest.fixture(scope="module")
def running(tmp_path_factory, lung):
    with Hospitals(tmp_path_factory.mktemp("sites"), SITES, rows=FRAME, lung=lung) as hospitals:
        yield hospitals


@pytest.fixture
def sites(running):
    """The sites, without their memory of earlier tests' results."""
    for name in SITES:
        for path in (running.root / name).glob("state/releases/*"):
            path.unlink()
    return running


def test_a_survival_curve_is_exact_or_suppressed(sites, lung):
    study = sites.study("lung", {"time": "number", "status": "number"})
    dead = lung.status.max()
    wish = {"time": "time", "event": "status", "positive": int(dead), "until": 1020, "every": 30}
    found = study.stats([], survival=wish)["survival"]
    truth = scipy.stats.ecdf(
        scipy.stats.CensoredData.right_censored(lung.time, lung.status != dead)
    ).sf
    shown = {t: x for t, x in zip(found["times"], found["survival"], strict=True) if x is not None}
    assert list(shown.values()) == pytest.approx(truth.evaluate(list(shown)), abs=1e-12)
    assert truth.evaluate(690) == pytest.approx(0.143, abs=1e-3)
    assert len(shown) > 15
    assert found["hidden"] == len(found["times"]) - len(shown) > 0


def test_the_auc_is_that_of_all_held_out_rows_and_no_other_step_leaves(sites, tmp_path):
    study = sites.study("rows", NUMBERS | {"ill": "number"})
    run = study.train("ill", out=tmp_path / "run")
    test = split(FRAME, "site", "ill", NUMBERS, [])[1]
    assert 0 < test[test.site == 3].ill.sum() < 5
    test.to_csv(tmp_path / "test.csv", index=False)
    succeeding("predict", tmp_path / "run", tmp_path / "test.csv", "--out", tmp_path / "p.csv")
    area = roc_auc_score(test.ill, pd.read_csv(tmp_path / "p.csv").probability_1)
    assert run.history[-1]["test_auc"] == pytest.approx(area, abs=2e-4)
    assert (len(run.history) < 10, run.history[-1]["done"], run.by_client) == (True, True, {})
    assert all(line["masked"] and line["clients"] == 4 for line in run.history)
    assert run.state.keys() == {"params", "done"}


def test_a_flag_of_one_row_has_no_mean_and_no_correlation(sites):
    found = sites.study("rows", NUMBERS | {"transplant": "number"}).stats(correlations=True)
    flag, pairs = found["columns"]["transplant"], found["correlations"]
    assert (flag["mean"], flag["std"], set(pairs["transplant"].values())) == (None, None, {None})
    assert pairs["age"]["bmi"] == pytest.approx(FRAME.age.corr(FRAME.bmi), abs=1e-9)
    assert found["columns"]["bmi"]["mean"] == pytest.approx(FRAME.bmi.mean(), abs=1e-9)


def test_a_category_of_one_row_is_in_no_model_and_no_count(sites, caplog):
    study = sites.study("rows", NUMBERS | {"ill": "number", "hiv": "category"})
    assert study.train("ill", held_out=0).weights["weights_0"].shape == (3, 1)
    assert "`hiv` is left out of the model, since a category of it has fewer than 5" in caplog.text
    found = study.stats("hiv")["columns"]["hiv"]
    assert set(found["categories"].values()) <= {None}
    assert (found["other"], found["hidden"], "yes" in found["categories"]) == (None, 900, False)


def test_a_model_of_one_row_is_refused(sites):
    columns = {"age": {"categories": [28]}, "bmi": "number"}
    study = sites.study("rows", columns)
    with pytest.raises(cv.CoveyError, match=r"`age`.*fewer than 5 rows"):
        study.train("bmi", kind="linear", l2=0, held_out=0)
    with pytest.raises(cv.CoveyError, match=r"age == '28'.*fewer than 5 rows"):
        study.where("age == '28'").count()


def test_a_question_that_differs_by_one_row_waits_for_that_rows_owner(sites):
    study = sites.study("rows", NUMBERS)
    study.stats()
    first = sites.latest_job()
    with ThreadPoolExecutor() as pool:
        second = pool.submit(study.where("age != 28").stats)
        job = until(lambda: "differ by only a few" in (job := sites.latest_job()).note and job)
        assert not any(name in job.note for name in SITES)
        review = sites.review("north", job.id)
        assert f"the earlier result {first.id}" in review
        assert "No standing approval covers it" in review
        assert not second.done()
        sites.approve(job.id, ["north"])
        assert second.result(60)["rows"] == 899
    asked = "alice asked:\n  stats on age, pressure, bmi, over the rows where age != 28"
    assert f"{job.id}, {asked}" in succeeding("history", sites.root / "south")


def test_after_one_patient_withdraws_a_question_waits_for_every_owner(sites):
    study = sites.study("rows", NUMBERS)
    assert study.count() == 900
    before = (file := next((sites.root / "north").glob("rows.*"))).read_text()
    file.write_text("".join(before.splitlines(keepends=True)[:-1]))
    try:
        with ThreadPoolExecutor() as pool:
            second = pool.submit(study.count)
            job = until(lambda: "differ by only a few" in (job := sites.latest_job()).note and job)
            for name in SITES:
                assert "No standing approval covers it" in sites.review(name, job.id)
            sites.approve(job.id, SITES)
            assert second.result(60) == 899
    finally:
        file.write_text(before)


def test_so_does_a_job_that_takes_one_value_for_missing(sites):
    sites.study("rows", NUMBERS).stats()
    columns = NUMBERS | {"age": {"missing": [28]}}
    path = sites.file(
        "rows",
        data={"label": "age"},
        columns=columns,
        model={"kind": "linear"},
        train={"held_out": 0},
    )
    sites.approve(id := succeeding("jobs", "submit", path, "--as", sites.alice).split()[-1])
    until(lambda: "differ by only a few" in sites.status(id).note)
    assert "could give those rows away" in sites.review("north", id)
    assert sites.status(id).done == 0
    succeeding("jobs", "cancel", id, "--as", sites.alice)


def test_a_review_says_that_the_rules_cannot_hold_under_noise(sites):
    path = sites.file(
        "rows", columns={"age": {"range": [0, 100]}}, privacy={"epsilon": 400}, stats={"bins": 50}
    )
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(
            subprocess.run,
            [sys.executable, "-m", "covey", "stats", path, "--json", "--as", sites.alice],
            capture_output=True,
        )
        job = until(lambda: "not approved" in (job := sites.latest_job()).note and job)
        review = sites.review("north", job.id)
        sites.approve(job.id)
    assert "disclosure rules (min_cell) cannot be enforced" in review
    assert "the noise hides next to nothing" in review
    assert json.loads(asked.result().stdout)["rows"] == pytest.approx(900, abs=3)


def test_a_fit_waits_for_a_lost_site_and_never_goes_on_without_it(sites):
    columns, train = NUMBERS | {"ill": "number"}, {"learning_rate": 0.05, "rounds": 12}
    path = sites.file("rows", data={"label": "ill"}, columns=columns, train=train)
    id = succeeding("jobs", "submit", path, "--as", sites.alice, "--deadline", 3).split()[-1]
    sites.approve(id)
    until(lambda: sites.status(id).done)
    sites.kill("west")
    stalled = until(lambda: "west" in (status := sites.status(id)).note and status)
    sites.start("west")
    history = sites.finished(id).history
    assert stalled.done < 12
    assert [line["clients"] for line in history] == [4] * 12


def test_a_default_job_runs_at_three_default_sites(sites):
    files = dict.fromkeys(SITES[:3], "none here")
    path = sites.file("rows", data={"label": "ill", "files": files}, columns=NUMBERS)
    id = succeeding("jobs", "submit", path, "--as", sites.alice).split()[-1]
    assert "totals over at least 3 sites" in sites.review("north", id)
    sites.approve(id, SITES[:3])
    assert sites.finished(id).history[-1]["masked"] is True


def at_hand(folder, frame, **keys):
    frame.to_csv(folder / "rows.csv", index=False)
    return cv.Study(file=folder / "rows.csv", client="site", min_cell=5, **keys)


@pytest.mark.parametrize(
    "bent",
    [
        "abs(age - 29)",
        "abs(29 - age)",
        "abs(30 - age)",
        "sqrt((age - 29) ** 2)",
        "((age - 29) * (age - 29) + 0.001) ** 0.5",
        "exp(log((29 - age) ** 2) / 2)",
        "sqrt(age * (age - 58) + 841)",
    ],
)
def test_a_number_that_bends_at_one_row_has_no_mean(tmp_path, bent):
    """Each is a straight line in all rows but the first, whose pressure would follow."""
    found = at_hand(tmp_path, FRAME).derive(x=f"{bent} * pressure").stats("x")["columns"]["x"]
    assert (found["count"], found["mean"]) == (900, None)


def test_one_that_bends_among_many_rows_or_nowhere_has_its_mean(tmp_path):
    frame = FRAME.assign(bmi=FRAME.bmi.mask(FRAME.index < 2))
    texts = ["abs(age - 50)", "abs(pressure - 130)", "sqrt(bmi * age / 60)", "log(age + 1)"]
    for text in [*texts, "log(age / (100 - age))", "(age - 29) ** 2", "0.99 ** age"]:
        found = at_hand(tmp_path, frame).derive(x=text).stats("x")["columns"]["x"]
        assert found["mean"] == pytest.approx(frame.eval(text).mean(), 1e-12), text


@pytest.mark.parametrize(
    ("cells", "categories", "hidden"),
    [
        ({"N": 14, "Y": 5, "C": 1}, {"N": None, "Y": None}, 20),
        ({"N": 14, "Y": 9, "C": 1}, {"N": 14, "Y": None}, 10),
        ({"Y": 5, "C": 1}, {}, 6),
    ],
)
def test_a_name_tells_of_five_rows_and_still_no_small_count_follows(
    tmp_path, cells, categories, hidden
):
    frame = pd.DataFrame({"sign": np.repeat(list(cells), list(cells.values()))})
    study = at_hand(tmp_path, frame.assign(site=frame.index % 3), columns={"sign": "category"})
    found = study.stats("sign")["columns"]["sign"]
    assert (found["categories"], found["hidden"]) == (categories, hidden)


def test_a_misspelt_value_gets_the_same_note_as_a_rare_one(tmp_path, caplog):
    for value in ("yes", "yse", "no"):
        at_hand(tmp_path, FRAME).where(f"hiv != '{value}' or age > 0").count()
    notes = [line.split("note: ")[1] for line in caplog.messages if "spelling" in line]
    assert [note.split(". ")[0] for note in notes] == [
        f"fewer than 5 rows, or none, have hiv == '{value}'" for value in ("yes", "yse")
    ]


def test_small_cuts_are_found_exactly_where_a_search_of_all_cuts_finds_one():
    rng = np.random.default_rng(0)
    for _ in range(300):
        joint = rng.choice([0, 0, 0, 1, 2, 3, 9], rng.integers(2, 5, 2))
        joint[0, 0] = 0
        sides = (itertools.product([0], *[[0, 1]] * (size - 1)) for size in joint.shape)
        cuts = {joint[np.not_equal.outer(a, b)].sum() for a, b in itertools.product(*sides)}
        assert bool(small_cuts(joint, 5)) == bool(cuts & {1, 2, 3, 4})


# Every kind of row that a random table could have. An analyst can work out only sums over kinds.
LEVELS = {"g": ["a", "b", "c", None], "h": ["u", "v", None], "age": range(6), "x": [1.0, np.nan]}
KINDS = pd.DataFrame(itertools.product(*LEVELS.values()), columns=list(LEVELS))
FILTERS = {
    **{f"age >= {n}": lambda f, n=n: f.age >= n for n in range(6)},
    **{f"age != {n}": lambda f, n=n: f.age != n for n in range(6)},
    **{f"g != '{g}'": lambda f, g=g: f.g.notna() & (f.g != g) for g in "abc"},
    "g == 'a' or age < 5": lambda f: (f.g == "a") | (f.age < 5),
    "h == 'u' and age > 0": lambda f: (f.h == "u") & (f.age > 0),
    "not missing(x)": lambda f: f.x.notna(),
}


def shown_in(found, chosen):
    """For each number that is shown: the rows that it counts or sums, as a function of a table."""
    counts, sums = [(found["rows"], chosen)], []
    for name, column in found["columns"].items():
        counts.append((column["missing"], lambda f, c=name: chosen(f) & f[c].isna()))
        counts.append((column["count"], lambda f, c=name: chosen(f) & f[c].notna()))
        cells = column.get("categories", {})
        counts += [(n, lambda f, c=name, v=v: chosen(f) & (f[c] == v)) for v, n in cells.items()]
        if cells:
            gone = [v for v, n in cells.items() if n is None]
            is_gone = column["missing"] is None
            counts.append(
                (
                    column["hidden"],
                    lambda f, c=name, g=gone, m=is_gone: (
                        chosen(f) & (f[c].isin(g) | f[c].isna() & m)
                    ),
                )
            )
    if found["columns"]["x"]["mean"] is not None:
        sums.append((found["columns"]["x"]["mean"], lambda f: chosen(f) & f.x.notna()))
    return [(n, rows) for n, rows in counts if n is not None], sums


def sets_from(known):
    """The sets of kinds whose total follows from at most three of the known ones."""
    signed = np.concatenate([known, -known, np.zeros((1, known.shape[1]), known.dtype)])
    pairs = np.unique((signed[:, None] + signed).reshape(-1, known.shape[1]), axis=0)
    found = [(pairs + third)[np.isin(pairs + third, [0, 1]).all(1)] for third in signed]
    return np.unique(np.concatenate(found), axis=0)


@pytest.mark.parametrize("sites_with_rows", [2, 4])
def test_two_questions_are_exact_and_tell_of_no_few_rows(tmp_path, sites_with_rows):
    answered, suppressed, refusals = 0, 0, []
    for seed in range(30, 70):
        rng = np.random.default_rng(seed)
        chances = np.ones(len(KINDS))
        for name, levels in LEVELS.items():
            each = rng.choice([0.004, 0.03, 1, 1], len(levels))
            each[0] = 1
            chances *= each[pd.factorize(KINDS[name], use_na_sentinel=False)[0]]
        sizes = rng.multinomial(rng.integers(40, 500), chances / chances.sum())
        frame = KINDS.loc[KINDS.index.repeat(sizes)].reset_index(drop=True)
        frame["x"] *= rng.normal(50, 10, len(frame))
        frame["site"] = rng.integers(sites_with_rows, size=len(frame))
        frame.to_csv(path := tmp_path / f"{seed}.csv", index=False)
        columns = {"g": {"categories": [*"abc"]}, "h": {"categories": [*"uv"]}, "x": "number"}
        study = cv.Study(file=path, client="site", columns=columns, min_cell=5)
        counts, sums = [], []
        for text in rng.choice(
            ["age >= 0", *FILTERS], 2, p=[0.3, *[0.7 / len(FILTERS)] * len(FILTERS)]
        ):
            try:
                found = study.where(str(text)).stats(list(columns))
            except cv.CoveyError as error:
                refusals.append(str(error))
                continue
            new = shown_in(found, FILTERS[text])
            counts, sums, answered = counts + new[0], sums + new[1], answered + 1
            suppressed += any(column["hidden"] for column in found["columns"].values())
        assert [n for n, _ in counts] == [rows(frame).sum() for _, rows in counts], seed
        assert [x for x, _ in sums] == pytest.approx(
            [frame.x[rows(frame)].mean() for _, rows in sums], 1e-12
        )
        for shown in filter(None, (counts, sums)):
            totals = (
                sets_from(np.unique([rows(KINDS) for _, rows in shown], axis=0).astype(np.int8))
                @ sizes
            )
            assert not ((totals > 0) & (totals < 5)).any(), seed
    assert (answered > 50, suppressed > 15, len(refusals) > 1) == (True, True, True)
    assert all("fewer than 5" in words for words in refusals)
