"""Tables in statistical programs' files and in databases, and a site's mapping of their columns."""

import datetime as dt
import sqlite3
import sys
from contextlib import closing

import msgspec
import numpy as np
import pandas as pd
import pyreadstat
import pytest
from deployment import Deployment, covey
from sas_files import write_catalog, write_table
from servers import PASSWORD, postgresql

import covey as cv
from covey.site.settings import read_settings
from covey.site.tables import file_of, own_cells
from covey.tabular.schema import Column, Schema

NUMBER, CATEGORY, DATE = Column("number"), Column("category"), Column("date")
ROWS = pd.DataFrame(
    {"dose": [1.234, 2.5, np.nan, 4], "sex": [1, 2, 2, 1], "ward": ["A", "", "B", "A"]}
)
ROWS["seen"] = [dt.date(1970, 1, day) for day in (2, 3, 4, 5)]
LABELS = {"sex": {1: "female", 2: "male"}}


def read(folder, entry, **columns):
    (folder / "site.toml").write_bytes(msgspec.toml.encode({"data": {"rows": entry}}))
    data_set = read_settings(folder).data["rows"]
    with file_of(data_set) as path:
        cells = own_cells(data_set, path, Schema(columns), "north")
    found = {
        name: [x if x == x else None for x in xs.tolist()] for name, xs in cells.numbers.items()
    }
    return found | {n: [[*x.texts, None][i] for i in x.codes] for n, x in cells.categories.items()}


@pytest.mark.parametrize("kind", ["sav", "zsav", "dta", "old dta", "xport"])
def test_a_statistical_file_has_its_labels_dates_and_missing_values(tmp_path, kind):
    path = tmp_path / "export"
    if kind.endswith("sav"):
        marks = {"missing_ranges": {"dose": [{"lo": 900, "hi": 999}]}, "compress": kind == "zsav"}
        pyreadstat.write_sav(ROWS.fillna(950), path, variable_value_labels=LABELS, **marks)
    elif kind == "dta":
        marked = ROWS.assign(dose=[1.234, 2.5, "a", 4.0])
        pyreadstat.write_dta(
            marked, path, variable_value_labels=LABELS, missing_user_values={"dose": ["a"]}
        )
    elif kind == "old dta":
        dated = ROWS.assign(seen=pd.to_datetime(ROWS.seen))
        dated.to_stata(
            path, write_index=False, convert_dates={"seen": "td"}, value_labels=LABELS, version=114
        )
    else:
        pyreadstat.write_xport(ROWS, path)
    sexes = ["1", "2", "2", "1"] if kind == "xport" else ["female", "male", "male", "female"]
    expected = {
        "dose": [1.234, 2.5, None, 4],
        "sex": sexes,
        "ward": ["A", None, "B", "A"],
        "seen": [1, 2, 3, 4],
    }
    assert read(tmp_path, "export", dose=NUMBER, sex=CATEGORY, ward=CATEGORY, seen=DATE) == expected
    assert read(tmp_path, "export", sex=NUMBER) == {"sex": [1, 2, 2, 1]}
    found = cv.Study(files={"north": path}).stats()["columns"]
    assert found["dose"]["mean"] == pytest.approx(ROWS.dose.mean())
    assert kind == "xport" or found["sex"]["categories"] == {"female": 2, "male": 2}
    path.write_bytes(path.read_bytes()[:150])
    with pytest.raises(cv.CoveyError, match="export: it cannot be read"):
        read(tmp_path, "export", dose=NUMBER)


@pytest.mark.parametrize("catalog", ["rows", "formats"])
def test_a_sas_table_has_the_labels_of_the_catalogue_beside_it(tmp_path, catalog):
    columns = {"dose": [1.234, None, "a", 4.0], "sex": [1.0, 2.0, 2.0, 1.0]}
    columns |= {"ward": ["A", "", "B", "A"], "seen": [3654.0, 3655.0, 3656.0, 3657.0]}
    formats = {"sex": "SEXF", "ward": "$WARDF", "seen": "DATE"}
    write_table(tmp_path / "rows.sas7bdat", columns, formats)
    kinds = {"dose": NUMBER, "sex": CATEGORY, "ward": CATEGORY, "seen": DATE}
    expected = {"dose": [1.234, None, None, 4], "seen": [1, 2, 3, 4]}
    plain = {"sex": ["1", "2", "2", "1"], "ward": ["A", None, "B", "A"]}
    assert read(tmp_path, "rows.sas7bdat", **kinds) == expected | plain
    labels = {"SEXF": {1.0: "female", 2.0: "male"}, "$WARDF": {"A": "acute"}}
    write_catalog(path := tmp_path / f"{catalog}.sas7bcat", labels)
    expected |= {"sex": ["female", "male", "male", "female"], "ward": ["acute", None, "B", "acute"]}
    assert read(tmp_path, "rows.sas7bdat", **kinds) == expected
    assert read(tmp_path, "rows.sas7bdat", sex=NUMBER) == {"sex": [1, 2, 2, 1]}
    path.write_text("damaged")
    with pytest.raises(cv.CoveyError, match=f"{catalog}.sas7bcat cannot be read"):
        read(tmp_path, "rows.sas7bdat", sex=CATEGORY)


def test_an_engine_in_its_sandbox_reads_the_catalogue(tmp_path):
    with Deployment(tmp_path) as federation:
        site = federation.add_site("north", data={"rows": "rows.sas7bdat"})
        write_table(site / "rows.sas7bdat", {"sex": [1.0, 2.0] * 10}, {"sex": "SEXF"})
        write_catalog(site / "formats.sas7bcat", {"SEXF": {1.0: "female", 2.0: "male"}})
        (job := tmp_path / "rows.toml").write_text(
            'data.files.north = "x"\ncolumns.sex = "category"'
        )
        for name in ("coordinator", "north"):
            federation.start(name)
        assert "female: 10, male: 10" in covey("stats", job, "--as", federation.ready().admin)[1]


def test_a_missing_extra_names_its_command(tmp_path, monkeypatch):
    pyreadstat.write_sav(ROWS, tmp_path / "rows.sav")
    for entry, name in (
        ("rows.sav", "pyreadstat"),
        ({"url": "sqlite://", "query": "SELECT 1"}, "sqlalchemy"),
    ):
        monkeypatch.setitem(sys.modules, name, None)
        with pytest.raises(cv.CoveyError, match=f"pip install {name}"):
            read(tmp_path, entry, dose=NUMBER)


def test_postgresql_is_only_read_and_its_password_is_never_shown(tmp_path, monkeypatch):
    with postgresql() as (url, database):
        database.execute(
            "CREATE TABLE t AS SELECT i, NULLIF(i % 20000, 0) / 8.0 AS x "
            "FROM generate_series(1, 20000) i"
        )
        entry = {"url": url, "password_env": "EHR_PASSWORD"}
        query = "SELECT CASE WHEN i > 17000 THEN x END x, DATE '1970-01-01' + i AS day FROM t"
        with pytest.raises(cv.CoveyError, match="EHR_PASSWORD, which is not set"):
            read(tmp_path, entry | {"query": query})
        monkeypatch.setenv("EHR_PASSWORD", PASSWORD)
        found = read(tmp_path, entry | {"query": query}, x=NUMBER, day=DATE)
        assert found == {
            "x": [None] * 17000 + [i / 8 for i in range(17001, 20000)] + [None],
            "day": [*range(1, 20001)],
        }
        database.execute(
            "CREATE FUNCTION purge() RETURNS int AS 'DELETE FROM t; SELECT 1' LANGUAGE sql"
        )
        for query, words in (
            ("SELECT purge()", "read-only"),
            ("DELETE FROM t", "database says"),
            ("SELECT i, i FROM t", "one name"),
        ):
            with pytest.raises(cv.CoveyError, match=words):
                read(tmp_path, entry | {"query": query})
        assert database.execute("SELECT count(*) FROM t").fetchone() == (20000,)
        monkeypatch.setenv("EHR_PASSWORD", "wrong-secret")
        with pytest.raises(cv.CoveyError, match="authentication failed") as caught:
            read(tmp_path, entry | {"query": "SELECT 1"})
        assert "wrong-secret" not in str(caught.value)


def test_so_is_sqlite(tmp_path):
    with closing(sqlite3.connect(tmp_path / "ehr.db")) as database:
        database.executescript("CREATE TABLE t (x); INSERT INTO t VALUES (1), (2.5)")
    entry = {"url": "sqlite:///ehr.db"}
    with pytest.raises(cv.CoveyError, match="readonly"):
        read(tmp_path, entry | {"query": "DELETE FROM t RETURNING x"})
    assert read(tmp_path, entry | {"query": "SELECT x FROM t"}, x=NUMBER) == {"x": [1, 2.5]}


TABLE = """Export of 1 May
Gewicht (lb);Temp;Sex;Consent;Signed;Left
220,5;98,6;m;Yes;2020-03-01;
999;212;F;yes;2021-03-01;
100;32;u;YES;2021-03-01;
150;50;M;no;2021-03-01;
150;50;M;;2021-03-01;
150;50;M;yes;2021-03-01;2022-01-01
150;50;M;yes;2019-03-01;
"""
SEX = {"values": {"M": "male", "F": "female"}, "missing": ["U"]}
MAPPED = {
    "file": "rows.csv",
    "where": "consent == 'yes' and signed >= '2020-01-01' and missing(left)",
    "columns": {
        "weight": {"from": "Gewicht (lb)", "factor": 0.5, "missing": [999]},
        "celsius": {"from": "temp", "factor": 5 / 9, "offset": -160 / 9},
        "fahrenheit": "Temp",
        "sex": SEX,
        "male": {"from": "sex", "values": {"M": 1, "F": 0, "U": ""}},
    },
}


def test_names_codes_units_and_consent(tmp_path):
    (tmp_path / "rows.csv").write_text(TABLE)
    found = read(
        tmp_path,
        MAPPED,
        **dict.fromkeys(["Weight", "celsius", "fahrenheit", "male"], NUMBER),
        sex=CATEGORY,
    )
    assert found.pop("celsius") == pytest.approx([37, 100, 0])
    assert found == {
        "Weight": [110.25, None, 50],
        "fahrenheit": [98.6, 212, 32],
        "male": [1, 0, None],
        "sex": ["male", "female", None],
    }


@pytest.mark.parametrize("budget", [{}, {"budget": {"epsilon": 1, "delta": 1e-6}}])
def test_in_doubt_a_filter_keeps_no_row(tmp_path, budget):
    (tmp_path / "rows.csv").write_text(
        "age,left,out\n1,,no\n2,NA,no\n3,?,no\n4,N/A,Y\nerror,2020,Y\n"
    )
    rows = pd.DataFrame({"age": [1, 2, 3], "left": [np.nan, 9, 2020]})
    pyreadstat.write_sav(rows, tmp_path / "rows.sav", missing_ranges={"left": [9]})

    def ages(file, where):
        return read(tmp_path, {"file": file, "where": where} | budget, age=NUMBER)["age"]

    assert (ages("rows.csv", "missing(left)"), ages("rows.sav", "missing(left)")) == ([1, 2], [1])
    assert ages("rows.csv", "out != 'y'") == [1, 2, 3]
    for where, words in (
        ("out != 'yes'", "no row has out == 'yes'"),
        ("missing(out) or out == 0", "not a number"),
    ):
        with pytest.raises(cv.CoveyError, match=words):
            ages("rows.csv", where)


def test_a_filter_reads_dates_in_the_order_of_the_mapping(tmp_path):
    (tmp_path / "rows.csv").write_text("age,day\n1,03/04/2024\n2,04/03/2024\n")
    for order, ages in (("dmy", [1]), ("mdy", [2])):
        entry = {"file": "rows.csv", "where": "day >= '2024-04-01'"}
        entry["columns"] = {"age": "age", "admitted": {"from": "day", "order": order}}
        assert read(tmp_path, entry, age=NUMBER) == {"age": ages}


def test_a_filter_keeps_the_right_rows_of_a_large_file(tmp_path):
    rows = pd.DataFrame(
        {"number": np.arange(700_000), "consent": np.random.default_rng(0).integers(0, 2, 700_000)}
    )
    rows.to_csv(tmp_path / "rows.csv", index=False)
    rows.to_parquet(tmp_path / "rows.parquet", row_group_size=50_000)
    for file in ("rows.csv", "rows.parquet"):
        found = read(tmp_path, {"file": file, "where": "consent == 1"}, number=NUMBER)["number"]
        assert found == rows.number[rows.consent == 1].tolist()


@pytest.mark.parametrize(
    ("change", "columns", "words"),
    [
        ({}, {"consent": CATEGORY}, "`consent` is not among the data set's `columns`"),
        ({}, {"sex": NUMBER}, "is a number in the study, and its `values` have 'male'"),
        ({}, {"weight": CATEGORY}, "cannot have a `factor`"),
        ({}, {"celsius": Column("number", range=(30, 45))}, "would be 100, and the study's range"),
        ({"columns": {"sex": {"values": SEX["values"]}}}, {"sex": CATEGORY}, "`sex` has 'u'. List"),
        ({"columns": {"sex": SEX | {"factor": 2}}}, {}, "either `values`, or a `factor`"),
        ({"columns": {"sex": {"form": "x"}}}, {}, "Did you mean `from`"),
        ({"where": "consnt == 'yes'"}, {}, "no column `consnt`"),
        ({"where": "consent = 'yes'"}, {}, "site.toml: the `where` of data.rows.*Write `==`"),
        (
            {"file": None, "url": "postgresql://a:secret@db/x", "query": "q"},
            {},
            "password in its `url`",
        ),
        ({"query": "q"}, {}, "both a `url` and a `query`"),
    ],
)
def test_what_does_not_fit_is_named(tmp_path, change, columns, words):
    (tmp_path / "rows.csv").write_text(TABLE)
    with pytest.raises(cv.CoveyError, match=words):
        read(tmp_path, {key: x for key, x in (MAPPED | change).items() if x}, **columns)
