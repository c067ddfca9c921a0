"""However a table was saved, its load line gives the clean table's values, or the profile names the doubt."""

import gzip
import io
import json
import sqlite3
import tarfile
import zipfile
from contextlib import closing
from datetime import datetime
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from roundpen.session.inputs import profile

# The load lines leave their files for the garbage collector to close, as a line typed by hand would.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)

CLEAN = {
    "city": ["Köln", "Oslo", "Bern"],
    "day": [datetime(2024, 1, 31), datetime(2024, 2, 3), datetime(2024, 3, 4)],
    "amount": [1234.5, -7.25, 20.0],
    "zip": ["01234", "90210", "00501"],
}


def csv(days=("2024-01-31", "2024-02-03", "2024-03-04"), amounts=("1234.5", "-7.25", "20"), sep=","):
    rows = [CLEAN, *zip(CLEAN["city"], days, amounts, CLEAN["zip"], strict=True)]
    return "".join(sep.join(row) + "\n" for row in rows)


SAVED = {
    "clean": csv(),
    "cp1252": csv().encode("cp1252"),
    "utf16": csv(sep="\t").encode("utf-16"),
    "bom_crlf": csv().replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": csv().replace("\n", "\r"),
    "spaces": csv(sep=", ").replace("city", "city ").replace("Oslo", "Oslo "),
    "title": 'Sales,,,\n"Two\nlines"\n\nExported,2024-05-01\n\n' + csv(),
    "units_row": csv().replace("zip\n", "zip\n,,EUR,\n"),
    "no_units_row": csv().replace("zip\n", "zip\n,,-,-\n"),
    "totals": csv() + "Total,,1247.25,\n\nSource: our own books\n",
    "unlabelled_totals": csv() + ",,1247.25,\n",
    "empty_rows": csv().replace("Oslo", ",,,\n\nOslo") + ",,,\n",
    "last_separator": csv().replace("\n", ",\n"),
    "last_separator_in_data": csv().replace("\n", ",\n").replace("zip,", "zip"),
    "german": csv(("31.01.2024", "03.02.2024", "04.03.2024"), ("1.234,5", "-7,25", "20"), ";"),
    "day_first": csv(("31/01/2024", "03/02/2024", "04/03/2024")),
    "month_first": csv(("1/31/24", "2/3/24", "3/4/24")),
    "month_names": csv(("31 Jan 2024", "3 Feb 2024", "4 Mar 2024")),
    "serial_dates": csv(("45322", "45325", "45355")),
    "accounting": csv(amounts=('"$1,234.50"', "($7.25)", "$20.00")),
    "units": csv(amounts=("1\xa0234.5 kg", "\u22127.25 kg", "20 kg")),
    "text_formulas": csv().replace("01234", '="01234"').replace("00501", '"=""00501"""'),
    "full_width": csv(amounts=("\uff11234\uff0e5", "-7.25", "20")),
}


@pytest.fixture(autouse=True)
def room_for_every_table(monkeypatch):
    monkeypatch.setattr(profile, "MAX_TOKENS", 20_000)


@pytest.mark.parametrize("mode", ["values", "schema"])
@pytest.mark.parametrize("names", [list(SAVED)[n::7] for n in range(7)], ids="-".join)
async def test_a_csv_file_loads_to_the_clean_values(describe, names, mode):
    for name in names:  # one at a time, since files that load alike are described together
        described = await describe({"t.csv": SAVED[name]}, mode)
        assert described.load("t.csv") == CLEAN, described.text


async def test_a_doubt_is_named(describe):
    described = await describe(
        {
            "dates.csv": "a,n\n01/02/2024,1\n03/04/2024,2\n",
            "settled.csv": "b,c\n01/02/2024,31/01/2024\n03/04/2024,01/01/2024\n",
            "numbers.csv": "d;e\nx;1.234\ny;12.500\n",
            "units.csv": "f,g\nx,1 kg\ny,500 g\n",
            "case.csv": "h,n\nNorth,1\nNORTH,2\n",
            "subtotals.csv": "i,n\nx,1\nSubtotal,1\ny,2\n",
            "codes.csv": "invoice,l\n" + "".join(f"{n},x\n" for n in range(1, 99)) + "C7,y\n",
            "stacked.csv": "m;n\n01/02/24;1,5\n01/03/24;2,5\n\nName;Town\nA;B\n",
            "ragged.csv": "j,k\nx,1\ny,2,5\nz,3\n",
        }
    )
    assert "AMBIGUOUS: day or month could be first, and the month is taken" in described.entry("dates.csv")
    assert described.load("settled.csv")["b"] == [datetime(2024, 2, 1), datetime(2024, 4, 3)]
    assert "AMBIGUOUS: '.' could mark decimals or thousands" in described.entry("numbers.csv")
    assert described.load("units.csv")["g"] == ["1 kg", "500 g"]
    assert "differ only in letter case" in described.entry("case.csv")
    assert "may be totals or subtotals" in described.entry("subtotals.csv")
    assert described.load("codes.csv")["invoice"][-1] == "C7"
    assert "there may be several tables here" in described.entry("stacked.csv")
    assert "No load line for ragged.csv: some rows have more fields" in described.text


@pytest.mark.parametrize("mode", ["values", "schema"])
async def test_markers_and_codes_are_missing_and_real_values_are_not(describe, mode):
    rows = "country,pain,t,u\nNA,None,-999,n/a\nDE,Mild,3.5,?\nFR,Mild,4,7\nUS,Bad,5,8\n"
    assert (await describe({"t.csv": rows}, mode)).load("t.csv") == {
        "country": ["NA", "DE", "FR", "US"],
        "pain": ["None", "Mild", "Mild", "Bad"],
        "t": [None, 3.5, 4, 5],
        "u": [None, None, 7, 8],
    }


async def test_data_is_not_taken_for_a_header_or_a_total_nor_a_header_for_data(describe):
    described = await describe(
        {
            "bare.csv": "Ann,1\nBob,2\nCy,3\n",
            "years.csv": "land,2020,2021\nA,1,2\nB,3,4\n",
            "firms.csv": "firm,n\nShell,1\nBP,2\nTotal SA,9\n",
            "two.csv": ",2023,,2024,\nland,Q1,Q2,Q1,Q2\nA,1,2,3,4\nB,5,6,7,8\n",
            "comments.csv": "# made by me, today\nx,y,y\n1,2,3\n4,5,6\n",
            "one.csv": "v\n1,5\n2,25\n3\n",
            "aligned.csv": "p   q\n1   2\n30  4.5\n",
            "short.csv": "who,n,m\nAnn,1,2\nBob,3,4\nCy Young,,\n",
        }
    )
    assert described.load("bare.csv") == {0: ["Ann", "Bob", "Cy"], 1: [1, 2, 3]}
    assert described.load("years.csv") == {"land": ["A", "B"], "2020": [1, 3], "2021": [2, 4]}
    assert described.load("firms.csv")["n"] == [1, 2, 9]
    assert described.load("two.csv")["2024 Q2"] == [4, 8]
    assert described.load("comments.csv")["x"] == [1, 4]
    assert described.load("one.csv") == {"v": [1.5, 2.25, 3]}
    assert described.load("aligned.csv") == {"p": [1, 30], "q": [2, 4.5]}
    assert described.load("short.csv")["who"] == ["Ann", "Bob", "Cy Young"]


async def test_a_trap_is_found_in_the_last_column_of_a_wide_table(describe):
    rows = [[f"c{n}" for n in range(151)], ["1.5"] * 150 + ["007"], ["2"] * 150 + ["12"]]
    loaded = (await describe({"t.csv": "\n".join(map(",".join, rows))})).load("t.csv")
    assert (loaded["c149"], loaded["c150"]) == ([1.5, 2], ["007", "12"])


async def test_every_sheet_of_a_workbook_loads(describe):
    book = openpyxl.Workbook()
    book.active.title = "Empty"
    sheet = book.create_sheet("Q1 sales")
    rows = [list(row) for row in zip(*CLEAN.values(), strict=True)]
    rows[0][2] = "1.234,5"  # among numbers, whose points must stay
    for row in (["Sales"], [], list(CLEAN), rows[0], [], *rows[1:], ["Total", None, 1247.25]):
        sheet.append([None, *row])
    for row in (["n"], ["1"], ["2"]):
        (book["Text"] if "Text" in book else book.create_sheet("Text")).append(row)
    book.save("b.xlsx")
    described = await describe()
    assert described.load("b.xlsx['Q1 sales']") == CLEAN
    assert described.load("b.xlsx['Text']") == {"n": [1, 2]}
    assert "'n': numbers are stored as text" in described.entry("b.xlsx['Text']")


@pytest.mark.parametrize("mode", ["values", "schema"])
async def test_other_formats_and_archives_load(describe, mode):
    frame = pd.DataFrame(CLEAN)
    records = json.loads(frame.to_json(orient="records", date_format="iso"))
    frame.to_parquet("t.parquet")
    with closing(sqlite3.connect("t.db")) as database:
        database.execute("PRAGMA journal_mode=WAL")
        frame.to_sql('a "b"', database, index=False)
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.writestr("in/a.csv", SAVED["german"])
        archive.write("t.db")
    with tarfile.open("t.tar.gz", "w:gz") as archive:
        entry = tarfile.TarInfo("b.tsv")
        entry.size = len(SAVED["utf16"])
        archive.addfile(entry, io.BytesIO(SAVED["utf16"]))
    files = {
        "t.json": json.dumps({"meta": {"page": 1}, "data": records}, indent=2),
        "t.jsonl": "\n".join(map(json.dumps, records)),
        "t.csv.gz": gzip.compress(SAVED["totals"].encode()),
        "t.txt": csv(sep="|"),
    }
    described = await describe(files, mode)
    for name in (
        "t.json[",
        *list(files)[1:],
        "t.parquet",
        "t.db",
        "t.zip/in/a.csv",
        "t.zip/t.db",
        "t.tar.gz/b",
    ):
        assert described.load(name) == CLEAN, name


async def test_parquet_loads_with_duckdb_alone(describe, tmp_path):
    pd.DataFrame(CLEAN).to_parquet("t.parquet")
    (hide := tmp_path / "hide").mkdir()
    (hide / "sitecustomize.py").write_text("import sys; sys.modules['pyarrow'] = None")
    described = await describe(mounts=[hide], env={"PYTHONPATH": "/mnt/hide"})
    assert "duckdb.read_parquet" in described.text
    assert described.load("t.parquet") == CLEAN


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "json", "jsonl", "parquet", "db"])
async def test_a_large_table_is_sampled_and_its_line_loads_all_of_it(describe, suffix):
    count = {"xlsx": 8000}.get(suffix, 60_000)
    values = {"code": [f"0{n}" for n in range(count)], "name": [f"item {n}" for n in range(count)]}
    values["n"] = list(range(count))
    frame, path = pd.DataFrame(values), Path(f"t.{suffix}")
    with_total = pd.concat([frame, pd.DataFrame({"code": ["Total"], "n": [sum(values["n"])]})])
    with closing(sqlite3.connect(path if suffix == "db" else ":memory:")) as database:
        {
            "csv": lambda: with_total.to_csv(path, index=False),
            "xlsx": lambda: with_total.to_excel(path, index=False),
            "json": lambda: frame.to_json(path, orient="records"),
            "jsonl": lambda: frame.to_json(path, orient="records", lines=True),
            "parquet": lambda: frame.to_parquet(path),
            "db": lambda: frame.to_sql("t", database, index=False),
        }[suffix]()
    described = await describe()
    assert "Only a sample of" in described.entry(path.name)
    rows = described.entry(path.name).partition(" rows")[0].split()[-1]
    assert int(rows.replace(",", "")) == pytest.approx(count, rel=0.1)
    assert described.load(path.name) == values


async def test_months_are_not_read_as_decimals(describe):
    described = await describe(
        {"t.csv": "a;b;c;d\n01.2024;10.2020;2024.01;1,5\n10.2020;11.2020;2024.10;2,5\n"}
    )
    assert described.load("t.csv") == {
        "a": ["01.2024", "10.2020"],
        "b": ["10.2020", "11.2020"],
        "c": ["2024.01", "2024.10"],
        "d": [1.5, 2.5],
    }
    assert "'a', 'b', 'c': AMBIGUOUS: these could be months" in described.text


async def test_a_large_integer_that_becomes_a_float_is_named(describe):
    rows = [{"gaps": 2**53 + 1, "full": 2**53 + 1}, {"gaps": None, "full": 1}]
    described = await describe({"t.jsonl": "\n".join(map(json.dumps, rows))})
    assert "Note: 'gaps': CHECK: numbers above 2**53" in described.text
    assert described.load("t.jsonl")["full"] == [2**53 + 1, 1]


async def test_a_doubt_about_the_rows_is_named(describe):
    large = "2024-01-01,7\n" * 30_000
    described = await describe(
        {
            "quote.csv": 'p,size,c\na,5" nail,1\nb,"big, red,2\nc,small,3\nd,7",4\ne,x,5\n',
            "names.csv": "name\nSmith, John\nDoe, Jane\nLi, Wu\n",
            "total.csv": f"day,amount\n{large},210000\n",
            "no_total.csv": f"day,n\n{large}",
            "sound.csv": 'Sales\nwho,text,n\nAnn,"two\nlines",1\nBob,x,2\n',
        }
    )
    assert "a stray quote may have joined rows" in described.entry("quote.csv")
    assert "one column whose values hold commas, read the file with sep='\\t'" in described.entry("names.csv")
    assert "the last row may be a total, and is still in the table ('210000')" in described.entry("total.csv")
    for name in ("no_total.csv", "sound.csv"):
        assert [word for word in ("CHECK", "AMBIGUOUS") if word in described.entry(name)] == []


@pytest.mark.parametrize("count", [4, 4000])
async def test_what_a_sheet_shows_and_pandas_does_not_read_is_named(describe, count):
    book = openpyxl.Workbook()
    sheet, sound = book.active, book.create_sheet("Sound")
    sheet.append(["region", "zip", "n", "double"])
    for row in range(2, count + 2):
        sheet.append(["N", 1234, row, f"=C{row}*2"])
        sheet.cell(row, 2).number_format = "00000"
    sheet.merge_cells("A2:A3")
    for row in (["Title"], [], ["a", "b"], ["x", 1.5], ["y", 2.5]):
        sound.append(row)
    sound.merge_cells("A1:B2")
    sound["B4"].number_format = "0.00"
    book.save("b.xlsx")
    described = await describe()
    entry = described.entry("b.xlsx['Sheet']")
    assert "CHECK: cells are merged downwards ('A2:A3')" in entry
    assert "CHECK: formulas seem not to be calculated ('D2', 'D3', 'D4', ...)" in entry
    assert "CHECK: the sheet's column(s) 'B' show leading zeros" in entry
    assert "CHECK" not in described.entry("b.xlsx['Sound']")


async def test_formulas_that_all_store_zero_are_named_and_calculated_ones_are_not(describe):
    with pd.ExcelWriter("b.xlsx", engine="xlsxwriter") as writer:
        for name, results in {"Zeros": (0, 0), "Calculated": (0, 2)}.items():
            pd.DataFrame({"n": [0, 1], "double": None}).to_excel(writer, sheet_name=name, index=False)
            for row, result in enumerate(results, 2):
                writer.sheets[name].write_formula(f"B{row}", f"=A{row}*2", None, result)
    described = await describe()
    assert "formulas seem not to be calculated ('B2', 'B3')" in described.entry("b.xlsx['Zeros']")
    assert "CHECK" not in described.entry("b.xlsx['Calculated']")
