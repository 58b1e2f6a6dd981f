"""Filters and derived columns, against pandas."""

import numpy as np
import pandas as pd
import pytest

import covey as cv


@pytest.fixture(scope="module")
def frame():
    rng, size = np.random.default_rng(0), 600
    frame = pd.DataFrame({"site": rng.integers(3, size=size), "age": rng.integers(20, 90, size)})
    frame["blood pressure"] = np.where(rng.random(size) < 0.1, np.nan, rng.normal(130, 20, size))
    frame["ward"] = rng.choice(np.array(["A", "B", "it's", None]), size)
    frame["came"] = pd.Timestamp("2023-12-20") + pd.to_timedelta(rng.integers(0, 99, size), "D")
    return frame.assign(left=frame.came + pd.to_timedelta(rng.integers(0, 30, size), "D"))


@pytest.fixture(scope="module")
def study(frame, tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.csv"
    frame.assign(left=frame.left.dt.strftime("%d/%m/%Y")).to_csv(path, index=False)
    return cv.Study(file=path, client="site")


FILTERS = {
    "age >= 40": lambda f: f.age >= 40,
    "40 <= AGE < 60": lambda f: f.age.between(40, 59),
    "age > 80 or age < 30 and ward == 'a'": lambda f: (f.age > 80) | (f.age < 30) & (f.ward == "A"),
    "not `blood pressure` > 140": lambda f: f["blood pressure"] <= 140,
    "blood_pressure > 140 or age > 50": lambda f: (f["blood pressure"] > 140) | (f.age > 50),
    "ward != 'A'": lambda f: f.ward.isin(["B", "it's"]),
    "ward in ['B', \"it's\"]": lambda f: f.ward.isin(["B", "it's"]),
    "ward not in ('B')": lambda f: f.ward.isin(["A", "it's"]),
    "age in [30, 31]": lambda f: f.age.isin([30, 31]),
    "missing(ward)": lambda f: f.ward.isna(),
    "-age ** 2 / 2 + 1 < -1e3": lambda f: -(f.age**2) / 2 + 1 < -1e3,
    "left - came > 7": lambda f: (f.left - f.came).dt.days > 7,
    "came >= '2024-02-29'": lambda f: f.came >= "2024-02-29",
    'ward == "\'; DROP TABLE t; --"': lambda f: f.age < 0,
}


@pytest.mark.parametrize("text", FILTERS)
def test_a_filter_chooses_the_rows_that_pandas_does(study, frame, text):
    assert study.where(text).count() == FILTERS[text](frame).sum()


DERIVED = {
    "log(age) * 2 - sqrt(abs(age - 50))": lambda f: np.log(f.age) * 2 - np.sqrt(abs(f.age - 50)),
    "log(age - 50)": lambda f: np.log(f.age[f.age > 50] - 50),
    "1 / (age - 50)": lambda f: 1 / (f.age[f.age != 50] - 50),
    "blood_pressure > 140": lambda f: (f["blood pressure"].dropna() > 140) * 1,
    "left - came": lambda f: (f.left - f.came).dt.days,
    "2 ** 3 ** 0.5 * age + 1e9": lambda f: 2**3**0.5 * f.age + 1e9,
}


@pytest.mark.parametrize("text", DERIVED)
def test_a_derived_number_is_that_of_pandas(study, frame, text):
    found, expected = study.derive(x=text).stats("x")["columns"]["x"], DERIVED[text](frame)
    assert found["count"] == len(expected)
    assert (found["mean"], found["std"]) == pytest.approx((expected.mean(), expected.std()), 1e-9)


def test_cut_is_that_of_pandas_and_later_expressions_may_use_it(study, frame):
    bands = study.derive(band="cut(age, [30, 50, inf])")
    found, expected = bands.stats("band")["columns"]["band"], pd.cut(frame.age, [30, 50, np.inf])
    assert list(found["categories"].values()) == expected.value_counts(sort=False).tolist()
    assert found["missing"] == expected.isna().sum()
    assert (
        bands.where(f"band == {next(iter(found['categories']))!r}").count()
        == frame.age.between(31, 50).sum()
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("age = 40", "Write `==`"),
        ("age > 40 & age < 50", "Write `and`"),
        ("agee > 40", "no column `agee`. Did you mean `age`?"),
        ("age", "a condition such as"),
        ("ward > 3", "A category takes only"),
        ("age == 'old'", "without quotes"),
        ("site == 1", "names the sites"),
        ("__import__('os').system('true')", "where it needs an operator"),
        ("eval('1') > 0", "there is no function `eval`"),
        ("(" * 500 + "age > 1" + ")" * 500, "nests over 100 deep"),
        (" or ".join(["age > 1"] * 1000), "over 2,000 parts"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_names_the_way_out(study, text, words):
    with pytest.raises(cv.CoveyError) as caught:
        study.where(text)
    assert words in str(caught.value)


def test_a_date_that_could_be_two_is_refused_until_its_order_is_given(tmp_path):
    (path := tmp_path / "a.csv").write_text("day,x\n01/02/2024,1\n03/04/2024,2\n")

    def count(**columns):
        return cv.Study(files={"a": path}, columns=columns).where("day > '2024-01-15'").count()

    with pytest.raises(cv.CoveyError, match="may begin with the day or the month"):
        count()
    assert (count(day={"order": "dmy"}), count(day={"order": "mdy"})) == (2, 1)


def test_a_spreadsheets_count_of_days_is_no_measurement(tmp_path):
    (path := tmp_path / "a.csv").write_text("admission date,x\n45321,1\n45377,2\n")
    study = cv.Study(files={"a": path})
    assert "mean" not in study.stats()["columns"]["admission date"]
    with pytest.raises(cv.CoveyError, match="count days from different years"):
        study.where("admission_date > '2024-01-01'").count()
