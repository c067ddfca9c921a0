from pathlib import Path

import pytest

from roundpen import load_run
from roundpen.recording.stale.copied import OldFigures
from roundpen.recording.stale.names import OldNames
from roundpen.recording.stale.tracker import Dependencies
from roundpen.session.inputs.profile import DETAILS, _table_lines
from roundpen.session.inputs.profiling import TableProfile
from roundpen.session.inputs.read_back import entries_in, tables_in
from roundpen.testing import call
from tests.support.runs import TASK, agent_of, python, shell

TABLE = "\n".join(f"{n} {n * 5 + 5} {n * 50 + 100}" for n in range(3, 30))


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def copied(made, then, now="", given=""):
    figures = OldFigures(given)
    figures.add(then, now)
    return figures.copied_into(python(made) if isinstance(made, str) else made)


@pytest.mark.parametrize(
    ("made", "then", "figure"),
    [
        ("limit = 41.5", f"41.5234\n{TABLE}", "41.5"),
        ("plt.axhline(y=-41.52)", "mean -41.5234", "41.52"),
        ("plt.title('Total: $1,234.50')", "1234.5", "1234.50"),
        ("plt.title(f'{name} grew 41.5%')", "0.41523", "0.415"),
        ("share = x / 1_234", "1234 rows", "1234"),
        ("values = [12,345.6]", "345.6", "345.6"),
        ("title = 'r = 0.42'", "0.4213", "0.42"),
        ("total = 1500", TABLE, "1500"),
        ("total = 42", "total 42", "42"),
        ("groups = 7", "7", "7"),
        ("!ls\nlimit = 41.5", "41.5", "41.5"),
        (shell("awk '$2 > 41.5' data"), "41.5", "41.5"),
        (call("write_file", path="go.py", content="LIMIT = 41.5"), "41.5", "41.5"),
    ],
)
def test_a_figure_from_an_earlier_output_is_found_in_a_call(made, then, figure):
    assert len(found := copied(made, then)) == 1
    assert figure in (found[0], str(float(found[0]) / 100))


@pytest.mark.parametrize(
    ("code", "then"),
    [
        ("x = y  # it was 41.5", "41.5"),
        ("print(f'{x:10.2f}')", "10.2"),
        ("plt.figure(figsize=(12, 6), dpi=150); df.head(12); rows[:12]", "12 6 150"),
        ("df[df.age > 30].amount / 200 + 5", TABLE),
        ("share = part / total * 100", "100"),
        ("p < 0.05", "0.048"),
        ("x = 41.7", "41.5"),
    ],
)
def test_a_constant_that_an_output_has_by_chance_is_not_a_copy(code, then):
    assert copied(code, then) == []


def test_a_figure_that_the_new_output_or_the_task_has_too_is_not_old():
    assert copied("x * 1.075 + 41.5", "1.075 41.5", now="1.075 97.3") == ["41.5"]
    assert copied("x > 257", "257", given="Orders over 257.") == []


@pytest.mark.parametrize(
    ("made", "then", "now", "names"),
    [
        ("df[df.region == 'North']", "'North'", "'South'", ["North"]),
        ("df.query('kind == \"refund\"')", "Most: refund", "Most: sale", ["refund"]),
        ("plt.title('Sales in New York')", "New York", "Boston", ["New", "York"]),
        ("totals['North'], totals['West']", "region\nNorth 9\nWest 5", "region\nWest 8\nNorth 7", ["North"]),
        ("df[df.day >= '2026-05-01']", f"2026-05-01T10:00\n{'a ' * 99}", "2026-06-01", ["2026-05-01"]),
        (shell("grep North may.csv"), "North", "South", ["North"]),
        ("df[df.region == 'North']", "North", None, ["North"]),
        ("df['amount']", "['region', 'amount']", None, []),
        ("df[df.kind == 'Sale']", "['Sale', 'Refund']", "['Refund', 'Sale']", []),
        ("df[df.kind == 'Sale']", f"Sale {'a ' * 99}", "Refund", []),
        ("print('it is not so')  # North", "not North", "South", []),
        ("df[df.region == 'East']", "East", "South", []),
    ],
)
def test_a_name_or_a_date_is_a_copy_if_an_output_now_has_another_in_its_place(made, then, now, names):
    old = OldNames("Compare it with the east.")
    old.add(then, now) if now else old.add_unrepeated(then, "")
    assert old.copied_into(python(made) if isinstance(made, str) else made) == names


@pytest.mark.parametrize(
    ("first", "second", "depends"),
    [
        ("limit = 5", "print(limit)", True),
        ("limit = 5", "limit = 6; print(limit)", False),
        ("limit = 5", "limit += 1", True),
        ("limit = 5", "[limit for limit in rows]; (lambda limit: limit)(1)", False),
        ("limit = 5", "over_limit()", True),
        ("df['big'] = 5", "df.sum()", True),
        ("df.dropna(inplace=True)", "df.sum()", True),
        ("rows.append(5)", "len(rows)", True),
        ("for i, row in enumerate(rows): row['big'] = 5", "len(rows)", True),
        ("sheet = book.active; sheet['A1'] = 5", "book.save('a.xlsx')", True),
        ("flag(df, 5)", "df.sum()", True),
        ("print(df.set_index(5), df); big = df[df.a > 5]; big['x'] = 1", "df.sum()", False),
        ("df.to_csv('big.csv')", "pd.read_csv(path)", True),
        ("df.to_csv('big.csv')", "other.to_csv('big.csv', mode='a')", True),
        ("df[df.a > 5].to_csv('big.csv'); df.plot.bar()", "df.sum()", False),
        ("df.to_csv('out/big.csv')", "pd.read_csv('./out/big.csv')", True),
        ("df.to_csv('big data.csv')", shell("wc 'big data.csv'"), True),
        ("df.to_csv('big.csv')", shell("zip all.zip *.csv"), True),
        ("df.to_csv('big.csv')", "other.to_csv('big.csv'); print('*' * 9)", False),
        ("plt.title('5')", "plt.plot(x)", False),
        ("with open('a', 'w') as f: f.write('5')", "with open('b') as f: f.read()", False),
        (shell("export LIMIT=5"), shell("echo ${LIMIT}"), True),
    ],
)
def test_a_call_depends_on_the_variables_and_files_that_an_earlier_one_wrote(first, second, depends):
    written = Dependencies()
    earlier = "import matplotlib.pyplot as plt\ndef over_limit(): limit\npath = 'big.csv'"
    written.note_run(written.effects_of(python(earlier)))
    effects = written.effects_of(python(first) if isinstance(first, str) else first)
    written.add(effects, effects.saves)
    later = written.effects_of(python(second) if isinstance(second, str) else second)
    assert written.are_used_by(later) == depends


@pytest.mark.parametrize("detail", DETAILS[:5])
@pytest.mark.parametrize(("path", "part"), [("a.csv", ""), ("my (1).xlsx", "it's: May")])
def test_the_columns_in_a_prompt_are_read_back(detail, path, part):
    names = ["a", "unit price", "x:y", "Note", "it's, here", "größe", *(f"c{n}" for n in range(20))]
    columns = [(name, "int" if n % 2 else "text", "1 to 5" * (n % 3)) for n, name in enumerate(names)]
    unused = {"unread": [], "is_estimate": False, "sampled_rows": None, "notes": ["3 duplicate row(s)"]}
    table = TableProfile(
        paths=[path], names=[path], part=part, rows=1200, width=26, columns=columns, line="df = f()", **unused
    )
    message = "\n".join(["Hello.", "<inputs>", *_table_lines(table, table, {path: 9}, *detail), "</inputs>"])
    [read] = tables_in(entries_in(message)).values()
    assert read == ({name: kind for name, kind, _ in columns}, "df = f()")


def test_on_new_data_cells_with_a_copied_figure_are_stale_with_all_that_comes_of_them():
    Path("may").write_text("40.5\n42.6\n")
    Path("june").write_text("90\n9\n")
    child = agent_of(shell("echo $((4155 + $(wc -l < may))) > sum"), "Done.", name="child")
    recorded = agent_of(
        python("values = list(map(float, open('may'))); sum(values) / 2, sum(values) * 50"),
        python("mean = 41.55; open('direct', 'w').write(str(values[0] - mean))"),
        python("open('by-variable', 'w').write(str(values[1] - mean)); open('redone', 'w').write('x' * 3)"),
        shell("tac by-variable > by-file"),
        python("open('fresh', 'w').write(str(max(values))); open('redone', 'w').write(str(values))"),
        call("write_file", path="count.py", content="print(open('may').read())"),
        shell("python3 count.py > by-program"),
        python(
            "print(f'Of {len(values)}, three times the mean is 124.65', file=open('derived', 'w'), flush=True)"
        ),
        python("print(f'Over the last 30 days: {max(values)}', file=open('label', 'w'), flush=True)"),
        call("child", task="Add.", input_files=["may"]),
        python("note = 'Sales rose all month.'; ['South', 'North'][values[1] > values[0]]"),
        python("open('words', 'w').write(note)"),
        python("open('by-name', 'w').write(str({'North': values[1]}))"),
        python("mean * 7"),
        python("open('second-hand', 'w').write(str(values[0] / 290.85))"),
        [call("write_file", path=name, content="trend: rising") for name in ("findings.yaml", "rules.yaml")],
        shell("test -e rules.yaml"),
        "The mean is 41.55.",
        tools=[child.to_tool()],
    ).run_sync(TASK, input_files="may", runs_dir="runs")
    run = load_run(recorded.run_dir)
    result = run.replay_sync(input_files="june")
    assert result.outputs == {
        **dict.fromkeys(
            ["direct", "by-variable", "by-file", "child-1/sum", "by-name", "second-hand"], "stale"
        ),
        **dict.fromkeys(["derived", "words", "findings.yaml"], "typed"),
        **dict.fromkeys(["fresh", "redone", "by-program", "label"], "different"),
        **dict.fromkeys(["count.py", "rules.yaml"], "identical"),
    }
    assert [(call.agent, call.turn) for call in result.stale_calls] == [
        *(("lead", turn) for turn in (2, 3, 4)),
        ("lead/child-1", 1),
        *(("lead", turn) for turn in (13, 14, 15)),
    ]
    assert (result.is_answer_stale, result.input_changes) == (True, ["may has changed."])
    same = run.replay_sync(input_files="may")
    assert (same.is_identical, same.is_answer_stale, same.input_changes) == (True, False, [])


@pytest.mark.parametrize(("profile_inputs", "new"), [("values", "may.csv"), ("none", "june.csv")])
def test_the_new_columns_are_compared_with_those_on_record_or_else_with_the_old_file(profile_inputs, new):
    Path("may.csv").write_text("region,amount,units\nNorth,1.5,3\nSouth,2.5,4\n")
    agent = agent_of(shell("true"), "Done.", profile_inputs=profile_inputs)
    recorded = agent.run_sync(TASK, input_files="may.csv", runs_dir="runs")
    Path(new).write_text("region;net revenue;units\nNorth;1.5;few\nSouth;2.5;many\n")
    [change] = load_run(recorded.run_dir).replay_sync(input_files=new).input_changes
    assert change.startswith(
        "may.csv has changed. Columns that are gone: 'amount' (float). New columns: 'net revenue' (float). "
        "Other types: 'units' was int and is text. It now loads with: "
    )
    assert "sep=';'" in change


def test_files_that_a_new_folder_lacks_or_adds_are_named():
    for path in ("old/data/same", "old/data/may", "new/data/same", "new/data/june"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).touch()
    recorded = agent_of(shell("true"), "Done.").run_sync(TASK, input_files="old/data", runs_dir="runs")
    changes = load_run(recorded.run_dir).replay_sync(input_files="new/data").input_changes
    assert changes == ["data/june is a new file.", "data/may is gone."]
