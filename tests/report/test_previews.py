import datetime
import io
import shutil

import openpyxl
import pytest

from roundpen.report import tables
from roundpen.report.markup import Pictures
from roundpen.report.previews import MAX_PREVIEWS, TABLE_BYTES, Previews
from roundpen.runs.bundle import RunBundle

CLEAN = "city,price\nZürich,12.5\nMálaga €,7\n"


@pytest.fixture
def preview(analysis, tmp_path):
    bundle = RunBundle.open(shutil.copytree(analysis, tmp_path / "copy"))

    def preview(name, content, copies=()):
        for each in (name, *copies):
            (bundle.path / "artifacts" / each).write_bytes(content)
        found = Previews.of_bundle(bundle, Pictures()).of([name, *copies])
        return found if copies else found.get(name)

    return preview


def workbook(rows):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(file)
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").encode(),
        CLEAN.replace(",", " | ").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", ",,\r\n,,,\r\n").encode(),
        f"sep=,\n{CLEAN}".encode(),
        f"Prices in May\n\n{CLEAN}".encode(),
        '"city", "price"\n"Zürich", "12.5"\n"Málaga €", "7"'.encode(),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(preview, content):
    (table,) = preview("prices.CSV", content).tables
    assert [table.header, *table.rows] == [["city", "price"], ["Zürich", "12.5"], ["Málaga €", "7"]]
    assert table.numeric == [False, True]
    assert not table.is_cut


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("a;b\n1,5;2,5\n3,5;4\n", [["1,5", "2,5"], ["3,5", "4"]]),
        ('a,b\n"x;\ny",2\n', [["x;\ny", "2"]]),
        ("name\nAda L\nBo\n", [["Ada L"], ["Bo"]]),
        ("name\nAda\nBo; Cy\nDi\nEd\n", [["Ada"], ["Bo; Cy"], ["Di"], ["Ed"]]),
        ("a,b\n1\n1,2,3\n", [["1", "", ""], ["1", "2", "3"]]),
        (",total\nNorth,150\n", [["North", "150"]]),
        ("a,\n1,2\n", [["1", "2"]]),
    ],
)
def test_awkward_rows_keep_their_cells(text, rows):
    assert tables.read_delimited(text)[0].rows == rows


def test_a_large_table_is_cut_in_every_direction(preview):
    row = ",".join(["é" * 200] * 50) + "\n"
    (table,) = preview("wide.csv", row.encode() * (2 * TABLE_BYTES // len(row))).tables
    assert table.header == ["é" * tables.MAX_CELL + "…"] * tables.MAX_COLUMNS
    assert table.is_cut
    (table,) = preview("long.csv", b"a,b\n" * 1000).tables
    assert (len(table.rows), table.is_cut) == (tables.MAX_ROWS, True)


def test_a_workbook_is_previewed_unless_it_unpacks_too_large(preview, monkeypatch):
    content = workbook([["Prices"], [], ["day", "price"], [datetime.date(2026, 5, 1), 0.1 + 0.2]])
    (table,) = preview("prices.xlsx", content).tables
    assert (table.title, table.header, table.rows) == (
        "Sheet · Prices",
        ["day", "price"],
        [["2026-05-01", "0.3"]],
    )
    monkeypatch.setattr(tables, "MAX_UNZIPPED", 1000)
    assert preview("prices.xlsx", content) is None


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.xlsx", b"PK no"), ("a.csv", b""), ("a.md", b""), ("a.png", b""), ("a.bin", b"x")],
)
def test_a_damaged_empty_or_unknown_file_has_no_preview(preview, name, content):
    assert preview(name, content) is None


def test_only_so_many_outputs_are_previewed(preview):
    assert len(preview("a.txt", b"x", copies=[f"{n}.txt" for n in range(60)])) == MAX_PREVIEWS
