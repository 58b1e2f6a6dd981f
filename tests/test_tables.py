"""A file as people save it gives the cells of the clean one, or a message that names the cause."""

import csv
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest

import covey as cv
from covey.tables.drafts import guess_columns
from covey.tables.loading import read_cells
from covey.tables.schema import Column, Notation, Schema

HEADER = ["blood pressure", "dose", "ward", "site"]
ROWS = [
    [120.5, 1500.25, "Süd", "007"],
    [None, -0.5, "a, b", "7"],
    [98.0, 2.125, None, "007"],
    [131.25, 1234567.0, "Süd", "NA"],
]
COLUMNS = {"blood pressure": Column("number"), "dose": Column("number"), "ward": Column("category")}


def written(rows=ROWS, header=HEADER, missing="", number=str, **dialect):
    def cell(value):
        return missing if value is None else number(value) if isinstance(value, float) else value

    writer = csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect)
    writer.writerows([header] * bool(header) + [list(map(cell, row)) for row in rows])
    return text.getvalue()


def with_comma(value):
    return str(value).replace(".", ",")


def workbook(*sheets):
    book = openpyxl.Workbook()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"Sheet {number}")
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


CLEAN, GERMAN = written(), written(number=with_comma, delimiter=";")
FORMS = {
    "clean": CLEAN,
    "tabs": written(delimiter="\t"),
    "bars": written(delimiter="|"),
    "decimal commas": GERMAN,
    "decimal commas and tabs": written(number=with_comma, delimiter="\t"),
    "quoted decimal commas": written(number=with_comma),
    "thousands": written(number="{:,}".format),
    "thousands with points": written(
        number=lambda x: f"{x:,}".translate(str.maketrans(",.", ".,")), delimiter=";"
    ),
    "thousands with spaces": written(number=lambda x: f"{x:,}".replace(",", "\u00a0")),
    "a true minus": CLEAN.replace("-", "\u2212"),
    "all quoted": written(quoting=csv.QUOTE_ALL),
    "spaces": written(number=" {} ".format),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": written(delimiter="\t").encode("utf-16"),
    "Windows": written(lineterminator="\r\n").encode("cp1252"),
    "mixed ends of lines": CLEAN.replace("\n", "\r\n", 2),
    "no last end of line": CLEAN.rstrip(),
    "title": "Visits, 2024\n\n" + CLEAN,
    "title with commas": "Visits, by ward, 2024\n" + GERMAN,
    "padded title": "Visits, by ward, 2024;;;\n;;;\n" + GERMAN,
    "title with quotes": '"Heart" study, "B" arm\n' + CLEAN,
    "title as wide as the table": "Date:;01.02.2024;by AB;\n" + GERMAN,
    "Excel's hint": "sep=;\n" + GERMAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n  \n , , , \n,\n"),
    "separators at the ends": CLEAN.replace("\n", ",\n"),
    "reordered": written([row[::-1] for row in ROWS], HEADER[::-1]),
    "other names": written(header=[" Blood\nPressure", "DOSE ", "Ward", "si_te"]),
    "an index": written([[i, *row] for i, row in enumerate(ROWS)], ["", *HEADER]),
    "spellings": CLEAN.replace("Süd", " \uff33ÜD.", 1),
    "?": written(missing="?"),
    "NA": written(missing="NA"),
    "xlsx": workbook([], [["Visits"], [], HEADER, *ROWS[:2], [], *ROWS[2:]]),
    "Parquet": pd.DataFrame(ROWS, columns=HEADER).to_parquet(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, columns=COLUMNS, client="site", guarded=False, clip=False, **notation):
        path = tmp_path / "it's [a] file*.dat"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        schema = Schema(columns, Notation(**notation), clip)
        return read_cells(path, schema, client, guarded=guarded)

    return read


def assert_clean(cells):
    np.testing.assert_array_equal(cells.numbers, np.array([row[:2] for row in ROWS], float))
    assert cells.categories["ward"].among(["a, b", "Süd"]).tolist() == [1, 0, -1, 1]
    owned = {name: rows.tolist() for name, rows in cells.by_owner().items()}
    assert owned == {"007": [0, 2], "7": [1], "NA": [3]}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_cells(read, form, tmp_path):
    assert_clean(read(FORMS[form]))
    guesses = guess_columns(list(tmp_path.iterdir()), Notation(), {})
    assert sorted(guess.kind for guess in guesses.values()) == ["category"] * 2 + ["number"] * 2


@pytest.mark.parametrize(
    "content",
    [
        written(header=None),
        "Visits\n\n" + written(header=None, number=with_comma, delimiter=";"),
        FORMS["reordered"],
    ],
    ids=["plain", "under a title", "which has them after all"],
)
def test_the_job_names_the_columns_of_a_file_that_does_not(read, content):
    assert_clean(read(content, header=HEADER))


def test_what_is_ambiguous_is_asked_for(read):
    columns = {"x": Column("number")}
    for content, sign, value in (
        ('x,y\n"1,234",a\n', ",", 1.234),
        ('x,y\n"1,234",a\n', ".", 1234),
        ("x;y\n1.234;a\n", ",", 1234),
    ):
        with pytest.raises(cv.CoveyError, match=r"row 2, column `x`: '1.234' may be a fraction"):
            read(content, columns, None)
        assert read(content, columns, None, decimal=sign).numbers.tolist() == [[value]]
    assert read("x,y\n1.234,a\n", columns, None).numbers.tolist() == [[1.234]]
    for content, sign in (("x,y\n1.234,a\n", ","), ("x;y\n1,234;a\n", ".")):
        with pytest.raises(cv.CoveyError, match=r"'1.234' may be a fraction.* for one site"):
            read(content, columns, None, decimal=sign)
    assert_clean(read(workbook([["notes"]], [HEADER, *ROWS])))
    two = workbook([HEADER], [HEADER, *ROWS])
    with pytest.raises(cv.CoveyError, match="its sheets are Sheet 0, Sheet 1"):
        read(two)
    assert_clean(read(two, sheet="sheet 1"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\n" + CLEAN.replace("98.0", "9B"), "row 6, column `blood pressure`: '9B' is not"),
        (CLEAN.replace("98.0", "inf"), "row 4, column `blood pressure`: 'inf' is not a number"),
        (workbook([HEADER, [], ["#DIV/0!", 1, "a", "b"]]), "row 3, column `blood pressure`"),
        (FORMS["Parquet"][:-9], "dat: "),
        (CLEAN + "449.75,9,Total:,\n", "seems to be a total"),
        (CLEAN + "1,9,Total (n=4),\n", "seems to be a total"),
        (written([*ROWS * 3, [3 * 349.75, None, None, None]]), "seems to be a total"),
        (CLEAN.replace("98.0", "9_8"), "'9_8' is not a number"),
        ("blood pressure;dose;ward;site\n1,012;1.5;a;b", "'1,012' may be a fraction"),
        (CLEAN + "Total,4\n", "row 6 has 2 cells, and the header has 4"),
        (CLEAN.replace('"a, b"', "a, b"), "row 3 has 5 cells"),
        (CLEAN.replace('"a, b"', '"a, b'), "quote"),
        (CLEAN.replace("dose", "doses"), "no column `dose`. Did you mean `doses`"),
        (CLEAN.replace("ward", "dose"), "columns 2 and 3 are both called `dose`"),
        ("1,2,3\n4,5,6\n", "If it has no header"),
        ("\n , \n", "it is empty"),
        ("", "it is empty"),
        (bytes(range(256)), "not a CSV"),
        (b"PK\3\4 and no more", "not a whole xlsx"),
        (",".join(map("c{}".format, range(5000))), "over 4,096 columns"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_row_and_column(read, content, message):
    with pytest.raises(cv.CoveyError, match=r"file\*\.dat") as caught:
        read(content)
    assert message in str(caught.value)


def test_a_last_row_may_be_large_or_begin_like_a_total(read):
    assert len(read(written([*ROWS * 3, [1049.0, 1.0, "Total knee", "7"]]))) == 13
    assert len(read(written([*ROWS, [349.75, 1.0, "a", "7"]]))) == 5


def test_a_workbooks_own_numbers_need_no_decimal_sign(read):
    columns = dict.fromkeys("xy", Column("number"))
    cells = read(workbook([["x", "y"], [1.025, "72,5"]]), columns, None, decimal=",")
    assert cells.numbers.tolist() == [[1.025, 72.5]]


def test_categories_are_their_own_spellings(read):
    texts = ["<65", "≥65", "1,000", "2,000", "1", "2,0000"]
    content = written([[text, 1] for text in texts], ["x", "y"])
    coded = read(content, {"x": Column("category")}, None).categories["x"]
    assert coded.among(texts).tolist() == [0, 1, 2, 3, 4, 5]
    assert [coded.texts[code] for code in coded.among(coded.texts)] == texts
    assert (
        read("x,y\n<65,1\n≥65,2\n", {"x": Column("category")}, None).categories["x"].texts
        == texts[:2]
    )


def test_marks_and_ranges(read):
    columns = {"x": Column("number", range=(1, 9), missing=["0", "it's lost"])}
    content = "x,y\n0.0,a\nIt's lost,b\n5,c\n12,d\n"
    with pytest.raises(cv.CoveyError, match=r"row 5, column `x`: '12' is outside the range"):
        read(content, columns, None)
    found = read(content, columns, None, clip=True).numbers
    np.testing.assert_array_equal(found[:, 0], [np.nan, np.nan, 5, 9])


def test_guarded_reading_lets_no_cell_decide_an_error_or_another_cell(read):
    columns = {"x": Column("number", range=(0, 9))}
    found = read("x;y\n1,234;a\nten;b\n12;c\n2,5;d\n", columns, None, guarded=True).numbers
    np.testing.assert_array_equal(found[:, 0], [np.nan, np.nan, 9, 2.5])


def test_kinds_are_guessed_from_names_and_cells(tmp_path):
    late = [None] * 1500 + ["yes", "no"] * 250
    columns = {"PatientID": range(2000), "paid": range(2000), "late": late, "empty": None}
    columns |= {"zip": ["01234", "98765"] * 1000, "name": [f"n{i}" for i in range(2000)]}
    columns |= {"seen": ["2024-01-05", "5.1.2024", "5 Jan 2024", "1/5/24"] * 500}
    pd.DataFrame(columns).to_csv(tmp_path / "a.csv", index=False)
    guesses = guess_columns([tmp_path / "a.csv"], Notation(), {})
    kinds = ["text", "number", "category", "number", "category", "text", "text"]
    assert [guess.kind for guess in guesses.values()] == kinds
    assert "seems to number the rows" in guesses["paid"].reason
    pd.DataFrame({"oxygen": [f"{85 + i % 15}%" for i in range(99)]}).to_csv(tmp_path / "a.csv")
    assert "'85%'" in guess_columns([tmp_path / "a.csv"], Notation(), {})["oxygen"].reason


def test_a_large_file_keeps_its_order(read):
    content = "x,y\n" + "".join(f'{i},"line\n{i % 3}"\n' for i in range(400_000))
    cells = read(content, {"x": Column("number")}, "y")
    assert (cells.numbers[:, 0] == np.arange(400_000)).all()
    assert cells.by_owner()["line 2"][:2].tolist() == [2, 5]


def test_a_file_that_several_threads_read_keeps_its_order(read):
    content = "x,y\n" + "".join(f"{i},{'text' * 25}\n" for i in range(600_000))
    cells = read(content, {"x": Column("number"), "y": Column("text")}, None)
    assert (cells.numbers[:, 0] == np.arange(600_000)).all()
