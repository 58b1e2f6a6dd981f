"""A file as people save it gives the cells of the clean one, or a message that names the cause."""

import csv
import io
import itertools
import re
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

import covey as cv
from covey.tabular.cells import Split
from covey.tabular.files import MAX_ROW
from covey.tabular.inference import guess_columns
from covey.tabular.loading import read_cells
from covey.tabular.methods.folds import draws_of
from covey.tabular.pool import Party, Pool, Rules
from covey.tabular.schema import Column, Notation, Schema
from covey.tabular.selection import Selected, Selection
from covey.tabular.spool import IN_MEMORY, Spool
from covey.tabular.sums import alone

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
    "None": CLEAN.replace("\n,", "\nNone,"),
    "exponents": written(number="{:.6e}".format, delimiter=";"),
    "xlsx": workbook([], [["Visits"], [], HEADER, *ROWS[:2], [], *ROWS[2:]]),
    "xlsx with notes": workbook([["Read me"], ["Doses are in mg."]], [HEADER, *ROWS]),
    "NUL": CLEAN.replace("Süd", "Süd\0"),
    "Parquet": pd.DataFrame(ROWS, columns=HEADER).to_parquet(),
}


@pytest.fixture
def read(tmp_path):
    def read(
        content, columns=COLUMNS, client="site", guarded=False, clip=False, site=None, **notation
    ):
        path = tmp_path / "it's [a] file*.dat"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        schema = Schema(columns, Notation(**notation), clip)
        return read_cells(path, schema, client, guarded=guarded, site=site)

    return read


def matrix(cells):
    return np.column_stack([np.asarray(values) for values in cells.numbers.values()])


def assert_clean(cells):
    owned = cells.by_owner()
    assert list(owned) == ["007", "7", "NA"]
    for own, rows, wards in zip(
        owned.values(), ([0, 2], [1], [3]), ([1, -1], [0], [1]), strict=True
    ):
        np.testing.assert_array_equal(matrix(own), np.array([ROWS[i][:2] for i in rows], float))
        assert own.categories["ward"].among(["a, b", "Süd"]).tolist() == wards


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
        assert matrix(read(content, columns, None, decimal=sign)).tolist() == [[value]]
    assert matrix(read("x,y\n1.234,a\n", columns, None)).tolist() == [[1.234]]
    for content, sign in (("x,y\n1.234,a\n", ","), ("x;y\n1,234;a\n", ".")):
        with pytest.raises(cv.CoveyError, match=r"'1.234' may be a fraction.* must name each site"):
            read(content, columns, None, decimal=sign, site="one of several")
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
        (CLEAN + "Source: the registry,,,\n", "a footnote"),
        (CLEAN.replace("98.0", "none"), "'none' is not a number"),
        (CLEAN.replace("98.0", "98 mmHg"), "unit = 'mmHg'"),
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
    assert matrix(cells).tolist() == [[1.025, 72.5]]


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
    found = matrix(read(content, columns, None, clip=True))
    np.testing.assert_array_equal(found[:, 0], [np.nan, np.nan, 5, 9])


def test_guarded_reading_lets_no_cell_decide_an_error_or_another_cell(read):
    columns = {"x": Column("number", range=(0, 9))}
    content = 'x,y\n"1,234",a\nten,b\n12,c\n"2,5",d\n1.234,e\n'
    found = matrix(read(content, columns, None, guarded=True))
    np.testing.assert_array_equal(found[:, 0], [np.nan, np.nan, 9, 2.5, 1.234])
    content = "x;y\n1,234;a\nten;b\n1.5;c\n1.002;d\n"
    found = matrix(read(content, columns, None, guarded=True, decimal=","))
    np.testing.assert_array_equal(found[:, 0], [1.234, np.nan, 1.5, 9])
    for content in ("x;y\n1;a\n", "x\ty\n1.5\ta\n"):  # whatever the cells, lest some be lost
        with pytest.raises(cv.CoveyError, match="Give the site's data set its sign"):
            read(content, columns, None, guarded=True)


def test_kinds_are_guessed_from_names_and_cells(tmp_path):
    late = [None] * 1500 + ["yes", "no"] * 250
    columns = {"PatientID": range(2000), "paid": range(2000), "late": late, "empty": None}
    columns |= {"zip": ["01234", "98765"] * 1000, "name": [f"n{i}" for i in range(2000)]}
    columns |= {"seen": ["2024-01-05", "5.1.2024", "5 Jan 2024", "1/5/24"] * 500}
    pd.DataFrame(columns).to_csv(tmp_path / "a.csv", index=False)
    guesses = guess_columns([tmp_path / "a.csv"], Notation(), {})
    kinds = ["text", "number", "category", "number", "category", "text", "date"]
    assert [guess.kind for guess in guesses.values()] == kinds
    assert "seems to number the rows" in guesses["paid"].reason


def test_a_large_file_keeps_its_order(read):
    content = "x,y\n" + "".join(f'{i},"line\n{i % 3}"\n' for i in range(400_000))
    cells = read(content, {"x": Column("number")}, "y")
    for first, own in enumerate(cells.by_owner().values()):
        assert (matrix(own)[:, 0] == np.arange(first, 400_000, 3)).all()
    assert len(cells) == 400_000


def test_a_file_that_several_threads_read_keeps_its_order(read):
    content = "x,y\n" + "".join(f"{i},{'text' * 25}\n" for i in range(600_000))
    cells = read(content, {"x": Column("number"), "y": Column("text")}, None)
    assert (matrix(cells)[:, 0] == np.arange(600_000)).all()


X = {"x": Column("number")}
MANY = 1500  # rows, which is more than the sample has


def column(cells, separator="\t", other="a"):
    return written([[cell, other] for cell in cells], ["x", "y"], delimiter=separator)


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    return file.getvalue()


def edited(book, old, new):
    with zipfile.ZipFile(io.BytesIO(book)) as source:
        parts = {name: source.read(name) for name in source.namelist()}
    assert any(re.search(old, part) for part in parts.values())
    with zipfile.ZipFile(file := io.BytesIO(), "w") as target:
        for name, part in parts.items():
            target.writestr(name, re.sub(old, new, part))
    return file.getvalue()


@pytest.fixture
def guess(tmp_path):
    def guess(content, named=(), ignored=()):
        path = tmp_path / "guessed"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return guess_columns([path], Notation(), dict.fromkeys([*named, *ignored], ()), ignored)

    return guess


@pytest.mark.parametrize("decimal", [None, ","])
@pytest.mark.parametrize("kind", ["decimal", "float32", "float64", "xlsx"])
def test_a_typed_number_is_never_read_as_text(read, kind, decimal):
    values, texts = [1.125, 2.718], ["21,5", "22,5"]
    stored = [Decimal(str(x)) for x in values] if kind == "decimal" else values
    content = (
        workbook([["x", "y"], *zip(values, texts, strict=True)])
        if kind == "xlsx"
        else parquet(x=np.array(stored, kind) if "float" in kind else stored, y=texts)
    )
    cells = read(content, X | {"y": Column("number")}, None, decimal=decimal)
    assert matrix(cells).tolist() == [[1.125, 21.5], [2.718, 22.5]]
    assert read(content, {"x": Column("category")}, None).categories["x"].texts == [
        "1.125",
        "2.718",
    ]


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        (column(["1,234", "2,766"]), {"decimal": ",", "site": "one of several"}),
        (column(["1.234", "2.766"]), {"decimal": ".", "site": "one of several"}),
        (column(["1,234"], ","), {"decimal": ",", "site": "one of several"}),
        *((column(["950", "1.050", "12.000"], separator), {}) for separator in "\t,;|"),
        (column(["1.050", "12.000"]), {}),
        (column(["1.050"] * MANY + ["950"], ","), {}),
        (column(["950"] * MANY + ["1.050"], ","), {}),
        (column(["1.5"] * MANY + ["1.234", "1.234,5"], ";"), {}),
        (column(["1.012", "1,02"], ","), {}),
        (column(["1.250"], ",", other="21,5"), {}),
        (column(["1,250"], ";", other="21,5"), {}),
        (workbook([["x", "y"], [1.5, 1], ["1.050", 1]]), {}),
        (parquet(x=["1.050"], y=[1.5]), {}),
    ],
    ids=itertools.count(),
)
def test_a_number_that_could_be_two_is_refused(read, content, settings):
    columns = X | ({"y": Column("number")} if "21,5" in str(content) else {})
    with pytest.raises(cv.CoveyError, match=r"column `x`: '.*' may be a fraction or thousands"):
        read(content, columns, None, **settings)


@pytest.mark.parametrize(
    ("content", "settings", "first"),
    [
        (column(["1.012", "1.005"], ","), {}, 1.012),
        (column(["1.012", "1.005"], other="72.5"), {}, 1.012),
        (column(["1.012", "1", "0.998"]), {}, 1.012),
        (column(["1,012"] * MANY + ["1,5"]), {}, 1.012),
        (column(["1,012"] * MANY + ["1,012.5"]), {}, 1012),
        (column(["1.050", "950", "1.050.000"], ","), {}, 1050),
        (column(["1.050", "950"]), {"decimal": ","}, 1050),
        (column(["1,016"], ";"), {"decimal": ",", "site": "one of several"}, 1.016),
        (column(["1,016"]), {"decimal": {"north": ","}, "site": "north"}, 1.016),
        (column(["1.016", "1.5"]), {"decimal": ","}, 1.016),
    ],
    ids=itertools.count(),
)
def test_its_column_or_its_site_says_what_a_number_is(read, content, settings, first):
    columns = X | ({"y": Column("number")} if "72.5" in content else {})
    assert matrix(read(content, columns, None, **settings))[0, 0] == first


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
def test_the_first_accent_may_come_late(read, encoding):
    rows = 2 * MAX_ROW // 100
    content = "x,y\n" + f"1,{'a' * 97}\n" * rows + "2,Süd\n" * rows * 20
    coded = read(content.encode(encoding), {"y": Column("category")}, None).categories["y"]
    assert (coded.texts[0], coded.counts().tolist()) == ("Süd", [20 * rows, rows])


@pytest.mark.parametrize("before", [1, MANY])
@pytest.mark.parametrize("line", ["a", "a,", "a" * 99 + "\n"], ids=["cell", "cells", "lines"])
@pytest.mark.parametrize("size", [1.1, 4])
def test_a_huge_row_is_refused_by_its_size(read, before, line, size):
    huge = line * int(size * MAX_ROW / len(line))
    content = "x,y\n" + "1,a\n" * before + (f'2,"{huge}"\n' if "\n" in line else f"2,{huge}\n")
    with pytest.raises(cv.CoveyError, match="has over 2,000,000 bytes"):
        read(content, X, None)


def test_a_late_row_of_very_many_cells_is_refused(read):
    with pytest.raises(cv.CoveyError, match="over 4,096 columns"):
        read("x,y\n" + "1,a\n" * MANY + "a," * 300_000, X, None)


def test_notes_whose_lines_look_like_rows_are_one_cell_each(read):
    notes = ["a", '"' + "7,b\n8,c\n" * 20 + '"', '"say ""hi"",\n5,""x""\n"']
    chosen = np.random.default_rng(0).choice(notes, 200_000)
    content = "x,y\n" + "".join(f"{i},{note}\n" for i, note in enumerate(chosen))
    np.testing.assert_array_equal(read(content, X, None).numbers["x"], np.arange(200_000))


@pytest.mark.parametrize("room", [2**24, 2**18], ids=["in memory", "mostly on disk"])
def test_a_large_file_keeps_each_row_with_its_site(tmp_path, monkeypatch, room):
    monkeypatch.setattr("covey.tabular.loading._LARGE", 0)
    monkeypatch.setattr("covey.tabular.loading._BLOCK_CELLS", 2**13)
    monkeypatch.setattr("covey.tabular.spool.IN_MEMORY", room)
    x = np.arange(50_000)
    lines = (f"{i % 3},{i},{'1 000' if i == 40_000 else -i}\n" for i in x)
    (path := tmp_path / "rows.csv").write_text("site,x,y\n" + "".join(lines))
    cells = read_cells(path, Schema(dict.fromkeys("xy", Column("number"))), "site")
    for site, own in cells.by_owner().items():
        rows = x[int(site) :: 3]
        np.testing.assert_array_equal(own.numbers["x"], rows)
        np.testing.assert_array_equal(own.numbers["y"], np.where(rows == 40_000, 1000, -rows))


def test_many_tables_share_the_memory_for_two_and_give_it_back():
    def in_memory():
        kept = [Spool().keep(np.empty(IN_MEMORY // 3, np.uint8)) for _ in range(7)]
        return sum(isinstance(each, np.ndarray) for each in kept)

    assert 4 < in_memory() == in_memory() < 7


def test_a_long_note_and_stray_quotes_are_no_huge_row(read):
    assert len(read(column(["1"] * 3, ",", other="word " * 50_000), X, None)) == 3
    assert len(read("x,y\n1,5'10\"\n" + f"2,{'a' * 97}\n" * 50_000, X, None)) == 50_001


@pytest.mark.parametrize("texts", ["AA Aa aa", "AaBb AABB aabb", "K k", "mM mm", "A/A A/a"])
def test_codes_that_differ_in_case_are_refused_until_they_are_listed(read, texts):
    texts = sorted(texts.split())
    content = column(texts * 10)
    with pytest.raises(cv.CoveyError, match=f"`x` has {', '.join(texts)}, where letter case"):
        read(content, {"x": Column("category")}, None)
    apart = read(content, {"x": Column("category", texts)}, None).categories["x"]
    assert apart.among(texts).tolist() == list(range(len(texts))) * 10
    assert (apart.among(texts[1:2]) == 0).sum() == 10
    merged = read(content, {"x": Column("category", texts[:1])}, None).categories["x"]
    assert merged.counts().tolist() == [10 * len(texts)]


@pytest.mark.parametrize("texts", ["Male male MALE", "M m", "No NO no", "II ii", "HbA1c HBA1C"])
def test_words_that_differ_in_case_merge(read, texts):
    coded = read(column(texts.split() * 10), {"x": Column("category")}, None).categories["x"]
    assert len(coded.texts) == 1


def test_a_workbook_that_lacks_values_which_it_shows_is_refused(read, guess):
    unsaved = workbook([["x", "y"], [1, "=A2*2"], [2, "=A3*2"]])
    both, zeros = X | {"y": Column("number")}, edited(unsaved, rb"<v ?/>|<v></v>", b"<v>0</v>")
    for content in (unsaved, zeros):
        with pytest.raises(cv.CoveyError, match="the formula in cell B3 has no saved value"):
            read(content, both, None)
        with pytest.raises(cv.CoveyError, match="has no saved value"):
            guess(content)
    assert len(read(unsaved, X, None)) == 2
    assert "x" in guess(unsaved, ignored=["y"])
    computed = edited(zeros, b'fullCalcOnLoad="1"', b"")
    assert matrix(read(computed, both, None)).tolist() == [[1, 0], [2, 0]]
    blank = edited(unsaved, rb'(<c r="B[23]")', rb'\1 t="str"')  # as ="" is saved
    assert np.isnan(matrix(read(blank, both, None))[:, 1]).all()
    merged = b'</sheetData><mergeCells><mergeCell ref="B2:B3"/></mergeCells>'
    with pytest.raises(cv.CoveyError, match="the cells B2:B3 are merged"):
        read(edited(workbook([["x", "y"], [1, 5], [2]]), b"</sheetData>", merged), both, None)


ANSWERS = [["Yes", 41, "f"], ["No", 35, "m"], ["Yes", 50, "m"]] * 6


@pytest.mark.parametrize("form", [lambda rows: written(rows, None), workbook], ids=["CSV", "xlsx"])
@pytest.mark.parametrize(
    "extra",
    [
        [["Response"] * 3],
        [["", "years", ""]],
        [["Do you smoke?", "Your age?", "Your sex?"], ["QID1", "QID2", "QID3"]],
    ],
    ids=["survey", "units", "two rows"],
)
@pytest.mark.parametrize(
    "columns", [{"smokes": "category"}, {"smokes": "category", "age": "number"}], ids=len
)
def test_rows_that_continue_the_header_are_refused_until_they_are_named(read, form, extra, columns):
    columns, header = (
        {name: Column(kind) for name, kind in columns.items()},
        ["smokes", "age", "sex"],
    )
    content, cells = form([header, *extra, *ANSWERS]), [row[1] for row in extra]
    with pytest.raises(cv.CoveyError, match=r"row 2 seems to continue the header.* subheader = "):
        read(content, columns, None)
    for each in (content, form([header, *ANSWERS])):
        smokes = read(each, columns, None, subheader=[*cells, "Yes"]).categories["smokes"]
        assert smokes.among(["No", "Yes"]).tolist() == [1, 0, 1] * 6


def test_a_subheader_is_told_from_an_unusual_first_row(read):
    columns = {"smokes": Column("category"), "age": Column("number", missing=["Response", "lost"])}
    words = "Yes,f\nNo,m\nYes,m\n" * 6
    with pytest.raises(cv.CoveyError, match="continue the header"):
        read("smokes,age\nResponse,Response\nYes,41\nNo,35\nYes,50\n", columns, None)
    assert len(read("smokes,age\n,lost\nYes,41\nNo,35\n", columns, None)) == 3
    assert len(read("smokes,age\nOnce,41\n" + "No,35\n" * 99, columns, None)) == 100
    smokes = {"smokes": Column("category")}
    assert len(read("smokes,sex\nOnce,f\n" + words, smokes, None)) == 19
    with pytest.raises(cv.CoveyError, match="continue the header"):
        read("smokes,sex\nResponse,Response\n" + words, smokes, None)
    with pytest.raises(cv.CoveyError, match="its header comes again"):
        read(f"smokes,sex\n{words}" * 2, smokes, None)
    assert len(read("smokes,sex\n" + "smokes,f\nnever,m\n" * 3, smokes, None)) == 6


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("x,,y,\n1,5,a,7\n2,6,b,8\n", "column 2, column 4"),
        ("x,y,,\n" + "a,b,c,d\na,b,c,e\n" * 3, "column 3, column 4"),
        (",x\n1.5,1\n2.5,2\n", "column 1"),
        (",x\nf,1\nm,2\nf,3\n", "column 1"),
        ("x,y,\n" + "1,a,\n" * MANY + "1,a,late\n", "column 3"),
        (workbook([["x", "y"], [1, 2, 3]]), "column 3"),
    ],
    ids=itertools.count(),
)
def test_a_filled_column_with_no_name_is_refused_until_the_job_names_it(guess, content, names):
    with pytest.raises(cv.CoveyError, match=f"no name for the values in {names}\\."):
        guess(content)
    assert guess(content, ["x", *names.split(", ")]).keys() >= set(names.split(", "))


@pytest.mark.parametrize("names", [["1", "2", "9"], ["Ann", "Bo", "Cy"], [*"0123401234"]], ids=len)
def test_the_names_of_rows_are_passed_over(guess, names):
    assert list(guess(written([[name, 1.5] for name in names], ["", "x"]))) == ["x"]


def test_columns_whose_names_differ_only_in_case_are_not_taken_for_one(guess):
    with pytest.raises(cv.CoveyError, match="columns 1 and 2 are both called `t`"):
        guess("T,t\n1,5\n2,6\n")


def test_a_header_that_is_a_row_of_words_is_refused(guess):
    with pytest.raises(cv.CoveyError, match="row 1 has values where a header has a name"):
        guess("Yes,f\nNo,m\nYes,m\nNo,f\n")


@pytest.mark.parametrize(
    ("form", "unit"),
    [("{} kg", "kg"), ("{}kg/m²", "kg/m²"), ("{}%", "%"), ("${}", "$"), ("{} °C", "°C")],
)
@pytest.mark.parametrize("rows", [3, 50])
def test_numbers_with_one_unit_are_numbers(read, guess, form, unit, rows):
    values = [60.5 + i for i in range(rows)]
    content = column(map(form.format, values))
    assert (guess(content)["x"].kind, guess(content)["x"].unit) == ("number", unit)
    columns = {"x": Column("number", unit=unit)}
    assert matrix(read(content, columns, None))[:, 0].tolist() == values
    with pytest.raises(cv.CoveyError, match=r"'150 lb' is not in the column's unit"):
        read(content + "150 lb\ta\n", columns, None)


def test_no_unit_is_guessed_for_numbers_that_lack_it(read, guess):
    months = [f"{n}m" for n in range(1, 24)]
    found = guess(column([*months, "2", "3"]))["x"]
    assert (found.kind, found.reason[:32]) == ("text", "has '2' beside numbers in 'm', a")
    assert guess(column([*months, "0"]))["x"].unit == "m"
    days = read(column(["1 day", "2 days"]), {"x": Column("number", unit="days")}, None)
    assert matrix(days)[:, 0].tolist() == [1, 2]


@pytest.mark.parametrize("row", ["1. Do you smoke?,2. Your age", "per day,10^9/L"])
def test_a_subheader_may_begin_with_a_digit(read, row):
    with pytest.raises(cv.CoveyError, match="continue the header"):
        read(f"x,y\n{row}\n" + "Yes,41\nNo,35\n" * 9, {"x": Column("category")}, None)


@pytest.mark.parametrize(
    "end", ["Median,30\nSD,11.7\n", f",{287 / 21}\n", "a,1\n" * 19 + ",7.65\n"]
)
def test_rows_of_summaries_are_no_patients(read, end):
    content = "x,y\n" + "".join(f"a,{n}\n" for n in [*range(20), 97])
    assert len(read(content + ",13.61234\n", {"y": Column("number")}, None)) == 22
    with pytest.raises(cv.CoveyError, match="a total, a mean or a footnote"):
        read(content + end, {"y": Column("number")}, None)


def test_a_bare_number_is_in_its_columns_unit_but_is_no_percentage(read):
    assert matrix(read(column(["70"]), {"x": Column("number", unit="kg")}, None))[0, 0] == 70
    for content in (column(["0.91"]), workbook([["x"], [0.91]])):
        with pytest.raises(cv.CoveyError, match=r"'0\.91' is not in the column's unit"):
            read(content, {"x": Column("number", unit="%")}, None)


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        *((n, range(5551230000, 5551239999, 97), "text") for n in ("phone", "Home phone", "SSN")),
        ("Patient No.", range(0, 90, 3), "text"),
        ("MRN_no", range(0, 90, 3), "text"),
        ("tumour_cell_num", range(40_000, 49_000, 97), "number"),
        ("USUBJID", range(0, 90, 3), "text"),
        ("X", range(1, 50), "text"),
        ("serial", range(2**53, 2**53 + 30), "text"),
        ("zip", [10115, 80331] * 20, "category"),
        ("dose", ["10 mg", "20 mg"] * 20, "category"),
        ("phone", [0, 1] * 20, "number"),
        ("minutes on phone", range(0, 300, 7), "number"),
        ("seconds", range(1_700_000_000, 1_700_000_300, 7), "number"),
        ("lactate", ["not done"] * 50 + [i / 8 for i in range(20)], "number"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_digits_that_measure_nothing_are_no_numbers(guess, name, cells, kind):
    assert guess(written([[cell, "a"] for cell in cells], [name, "y"]))[name].kind == kind


@pytest.mark.parametrize("form", [column, lambda x: parquet(x=x)], ids=["CSV", "Parquet"])
def test_whole_numbers_keep_their_differences_or_are_refused(read, form):
    found = matrix(read(form([2**53 - 3, 2**53 - 1]), X, None))
    assert np.diff(found[:, 0]) == 2
    with pytest.raises(cv.CoveyError, match="'9007199254740993' has more digits than a number"):
        read(form([2**53 + 1, 2**53 + 3]), X, None)
    days = [1_700_000_000 * 10**9 + 1 + day * 86_400 * 10**9 for day in range(2)]
    assert np.diff(matrix(read(form(days), X, None))[:, 0]) == pytest.approx(86_400e9, rel=1e-11)


def held_out(read, frame, seed=0, **options):
    columns = {n: Column("category" if n == "ward" else "number") for n in frame if n != "id"}
    cells = read(frame.to_csv(index=False, **options), columns, None)
    rows = Selected.of(cells, Selection(Schema(columns), [*columns]))
    split, pool = Split(0.2, seed, "rows"), Pool(rows, Rules(), Party("north"), "", "")
    return split.held_out(alone(draws_of(pool, split, cells.has("y"))), cells.has("y"))


def test_a_rows_part_in_the_split_does_not_depend_on_other_rows(read):
    rng, rows = np.random.default_rng(0), 20_000
    frame = pd.DataFrame({"x": rng.random(rows).round(12), "y": rng.integers(0, 2, rows)})
    frame["ward"] = rng.choice(["eye", "ear", ""], rows)
    held = held_out(read, frame)
    assert held.mean() == pytest.approx(0.2, abs=0.01)
    some = frame.sample(frac=0.9, random_state=0)
    other = some.assign(ward=some.ward.str.upper(), id=range(len(some))).iloc[:, ::-1]
    assert (held_out(read, other, sep=";", decimal=",") == held[some.index]).all()
    assert (held & held_out(read, frame, seed=1)).mean() == pytest.approx(0.04, abs=0.01)


def test_equal_rows_are_shared_between_the_parts(read):
    frame = pd.DataFrame({"x": [0, 1] * 4000, "y": [0, 0, 1, 1] * 2000})
    held = held_out(read, frame)
    counts = frame[held].value_counts().sort_index()
    assert counts.tolist() == pytest.approx([400] * 4, abs=60)
    assert (held_out(read, pd.concat([frame, frame[:100]]))[:8000] == held).all()
    assert frame[::-1][held_out(read, frame[::-1])].value_counts().sort_index().equals(counts)


@pytest.mark.parametrize(
    ("encoding", "words"),
    [("cp1251", ["муж", "жен"]), ("gbk", ["男性", "女性"]), ("cp1253", ["άνδρας", "γυναίκα"])],
)
def test_another_alphabets_code_page_is_refused_and_not_misread(read, encoding, words):
    content = "x,ward\n" + "".join(f"{i},{words[i % 2]}\n" for i in range(20))
    with pytest.raises(cv.CoveyError, match="UTF-8"):
        read(content.encode(encoding), {"ward": Column("category")}, None)
