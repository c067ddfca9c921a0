"""Tools and sub-agents that a cell calls through `tools`."""

import datetime
import decimal
import io
import threading
from dataclasses import dataclass

import anyio
import pytest
from pydantic import BaseModel
from rich.console import Console

from roundpen import (
    Agent,
    Budget,
    ConsoleView,
    Image,
    SetupError,
    Tool,
    ToolContext,
    ToolError,
    ToolResult,
    tool,
)
from roundpen.testing import ScriptedClient, call
from roundpen.tools.stubs import returned_by
from tests.support.runs import agent_of, python, results_of

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:This session has no output_dir")]


class Quote(BaseModel):
    product: str
    day: datetime.date


@tool
def price(product: str, count: int = 1) -> float:
    """The price in euros."""
    if product == "unicorn":
        raise ToolError("Not in stock.")
    return 2.5 * count


@tool(parallel=True)
async def echo(value: object = None, seconds: float = 0):
    await anyio.sleep(seconds)
    return value


@tool
def quote(product: str) -> Quote:
    return Quote(product=product, day=datetime.date(2024, 5, 1))


@tool
async def peek(context: ToolContext) -> str:
    return (await context.sandbox.run_python("1")).value


@tool
def secret() -> str:
    raise AssertionError("This tool is never offered.")


ODD = {
    "text": ToolResult("shown", value=[1]),
    "picture": ToolResult(Image(data=b"png")),
    "object": threading.Lock(),
    "generator": (number for number in range(3)),
}
SCHEMA = {"type": "object", "properties": {"from": {"type": "string"}}, "required": ["from"]}
TOOLS = [price, echo, quote, peek, secret, Tool("odd-one", "", SCHEMA, lambda given: ODD[given["from"]])]


@dataclass
class Cells:
    """Runs cells in one session, as its model."""

    session: object = None
    line: object = None

    async def __call__(self, code, **options):
        self.line = call("python", code=code, **options)
        return results_of(await self.session.run("Go."))[-1]


@pytest.fixture(scope="module")
async def cell():
    cells = Cells()
    names = [each.name for each in TOOLS if each is not secret]
    agent = agent_of(*[lambda _: cells.line, "Done."] * 100, tools=TOOLS, call_from_code=names)
    async with agent.session() as cells.session:
        yield cells


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("tools.price(product='hay'), tools.price('hay', 4)", "(2.5, 10.0)"),
        ("import tools as t; from tools import price; price is t.price", "True"),
        ("v = [None, b'\\0', {1: (2,)}, {3}, float('inf'), 10**30, '\\ud800']; tools.echo(v) == v", "True"),
        ("len(tools.echo('x' * 5_000_000))", "5000000"),
        ("q = tools.quote('hay'); q.day, q['product']", "(datetime.date(2024, 5, 1), 'hay')"),
        (
            "tools.map(tools.odd_one, ['text', {'from': 'picture'}, {'from_': 'generator'}])",
            "[[1], b'png', [0, 1, 2]]",
        ),
        (
            "tools.map(tools.price, ['hay', 'unicorn', {'product': 'oats', 'count': 2}])",
            "[2.5, Error('Not in stock.'), 5.0]\n[Calls that failed in tools.map, as their items say: 1 of price.]",
        ),
        (
            "tools.map(tools.echo, [{'value': 1, 'seconds': 0.05}, {'value': 2}]), tools.map(tools.echo, [])",
            "([1, 2], [])",
        ),
        (
            "from concurrent.futures import ThreadPoolExecutor\n"
            "list(ThreadPoolExecutor(100).map(tools.echo, range(300))) == list(range(300))",
            "True",
        ),
        (
            "import multiprocessing\nwith multiprocessing.get_context('fork').Pool(2) as pool:\n"
            "    print(pool.map(tools.echo, range(4)))",
            "[0, 1, 2, 3]",
        ),
    ],
)
async def test_code_gets_the_tools_own_value(cell, code, shown):
    assert await cell(code) == shown


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("tools.price('unicorn')", "Not in stock."),
        ("tools.prise('hay')", "Did you mean price? The tools are: price, echo, quote, peek, odd_one."),
        ("tools.price('hay', cont=2)", "Did you mean count? Its parameters are: product, count."),
        ("tools.odd_one(form='text')", "Did you mean from_?"),
        ("tools.price()", "product: Field required"),
        ("tools.price('hay', 1, 2)", "Too many arguments for tools.price(product: str, count: int = 1)"),
        ("tools.echo(print)", "is not data"),
        ("tools.echo('x' * 34_000_000)", "over 32 MiB of text and numbers"),
        ("tools.odd_one('object')", "odd-one ran, but its result cannot be passed to code"),
        ("tools.peek()", "The Python kernel is busy with the cell that made this call"),
        ("tools.map(len, ['hay'])", "takes one of the tools first"),
        ("tools.map(tools.price, 'hay')", "takes a list"),
        *[
            (f"from roundpen_guest.bridge import stubs; stubs.{name}()", f"There is no tool '{name}'")
            for name in ("secret", "finish", "python", "shell")
        ],
    ],
)
async def test_a_failure_raises_an_error_that_says_what_exists(cell, code, message):
    assert message in await cell(f"try:\n    {code}\nexcept tools.Error as error:\n    print(error)")


async def test_help_and_the_prompt_show_signatures(cell):
    assert "price(product: str, count: int = 1) -> float\n    The price in euros." in await cell(
        "help(tools.price)"
    )
    prompt = cell.session.messages[0].content
    assert "tools.quote(product: str) -> {'product': str, 'day': date}\n" in prompt
    assert "secret" not in prompt
    assert "tools" not in await cell.session.list_variables()


async def test_a_failed_cell_says_which_calls_had_finished(cell):
    shown = await cell("tools.price('hay'); tools.price('oats'); tools.price('unicorn')")
    assert shown.endswith(
        "tools.Error: Not in stock.\n[These calls of tools had finished, and are not undone: 2 of price.]"
    )


async def test_waiting_is_not_the_cells_time_but_computing_meanwhile_is(cell):
    assert await cell("tools.echo(7, seconds=1)", timeout=0.5) == "7"
    spin = (
        "import threading\nthreading.Thread(target=tools.map, args=(tools.echo, [{'seconds': 600}])).start()"
    )
    assert "Timed out" in await cell(f"{spin}\nwhile True: pass", timeout=0.2)
    assert "Timed out" in await cell("while True: tools.echo()", timeout=0.2)


async def test_an_interrupted_call_does_not_disturb_the_next(cell):
    code = """
import signal
signal.signal(signal.SIGALRM, signal.default_int_handler); signal.setitimer(signal.ITIMER_REAL, 0.05)
try:
    tools.echo('first', seconds=600)
except KeyboardInterrupt:
    print(tools.echo('second'))
"""
    assert await cell(code) == "second"


async def test_a_call_outside_a_cell_of_the_agent_is_an_error(cell):
    await cell("pass")
    assert (
        "only while one of the agent's cells runs"
        in (await cell.session.sandbox.run_python("tools.echo()")).error
    )
    assert (await cell.session.run_cell("tools.echo(3)")).text == "3"


async def test_calls_get_approval_the_budget_events_and_one_line():
    asked, events, screen = [], [], io.StringIO()
    view = ConsoleView(Console(file=screen, width=200))

    def approve(each):
        asked.append(each)
        return each.arguments.get("value") != b"no" or "Not that."

    code = "r = tools.map(tools.echo, [b'no']) + tools.map(tools.echo, range(5)); print(r[0])"
    agent = agent_of(
        python(code), "Done.", tools=[echo], call_from_code=True, approve=approve, budget=Budget(tool_calls=4)
    )
    async with agent.session(on_event=lambda event: (events.append(event), view(event))) as session:
        result = await session.run("Go.")

    assert result.status == "budget_exceeded"
    assert results_of(result)[0].startswith("The user refused this call, so it was not run. Not that.")
    cell, *nested = [each for each in events if each.type == "tool_started"]
    assert len(asked) == 7
    assert [each.parent_call_id for each in nested] == [cell.call.id] * 6
    assert nested[0].call.arguments == {"value": "<bytes of length 2>"}
    outcomes = [each.outcome for each in events if each.type == "tool_finished" and each.parent_call_id]
    assert sorted(outcomes) == ["ok"] * 3 + ["refused"] * 3
    assert "  6 calls from code (echo 6), 3 failed\n  ok in" in screen.getvalue()
    assert screen.getvalue().count("ok in") == 1


async def test_only_parallel_tools_run_at_once():
    running, most = [], {}

    def counting(name, parallel):
        async def run():
            running.append(name)
            most[parallel] = max(most.get(parallel, 0), len(running))
            await anyio.sleep(0.01)
            running.pop()

        return Tool(name, "", None, run, parallel=parallel)

    code = """
from concurrent.futures import ThreadPoolExecutor
list(ThreadPoolExecutor().map(lambda each: tools.map(each, [{}] * 3), [tools.first, tools.second]))
tools.map(tools.third, [{}] * 100);
"""
    tools = [counting("first", False), counting("second", False), counting("third", True)]
    async with agent_of(python(code), "Done.", tools=tools, call_from_code=True).session() as session:
        await session.run("Go.")
    assert most == {False: 1, True: 64}


async def test_cancelling_ends_the_calls_and_the_children():
    events, started = [], anyio.Event()

    async def think(_):
        started.set()
        await anyio.sleep_forever()

    child = Agent(ScriptedClient([think]), "child", tools=[])
    agent = agent_of(
        python("tools.map(tools.child, 'a b c'.split())"), tools=[child.to_tool()], call_from_code=True
    )
    async with (
        agent.session(on_event=events.append, max_children=1) as session,
        anyio.create_task_group() as group,
    ):
        group.start_soon(session.run, "Go.")
        await started.wait()
        session.cancel()
    assert [(each.agent, each.status) for each in events if each.type == "run_finished"] == [
        ("lead/child-1", "cancelled"),
        ("lead", "cancelled"),
    ]
    assert [each.outcome for each in events if each.type == "tool_finished"] == ["interrupted"] * 4


async def test_sub_agents_take_variables_and_give_typed_values():
    class Total(BaseModel):
        total: int

    adder = agent_of(
        python("result = {'total': sum(rows)}; open('rows.txt', 'w').write(str(rows))"),
        call("finish", variable="result"),
        name="adder",
        output_type=Total,
    )
    fork = agent_of(
        python("print(base, lookup('hay'))"),
        lambda request: request.messages[-1].content,
        name="fork",
        tools=[price],
        call_from_code=True,
    )
    idler = agent_of(python("1"), name="idler", max_turns=1)
    code = """
found = tools.map(tools.adder, [{'task': 'Add.', 'variables': {'rows': rows}} for rows in ([1, 2], [5])])
print([(each.status, each.output.total, open(each.files[0]).read()) for each in found])
base, lookup = 40, tools.price
print(tools.fork('Look.').answer, tools.idler('Wait.').status)
"""
    tools = [price, adder.to_tool(), fork.to_tool(sandbox="fork"), idler.to_tool(sandbox="shared")]
    async with agent_of(python(code), "Done.", tools=tools, call_from_code=True).session() as session:
        result = await session.run("Go.")
    assert results_of(result) == ["[('finished', 3, '[1, 2]'), ('finished', 5, '[5]')]\n40 2.5 max_turns"]
    assert sorted(each.output.total for each in result.metadata["adder"]) == [3, 5]
    assert "did not survive" not in fork.client.requests[0].messages[0].content


async def test_tables_and_arrays_cross_both_ways():
    pandas, pyarrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")

    @tool
    def doubled(table: pandas.DataFrame) -> pandas.DataFrame:
        return table * 2

    @tool
    def ids():
        return pyarrow.table({"id": [2**60 + 1, None]})

    code = """
import pandas as pd
table = tools.doubled(pd.DataFrame({'a': [1, 2]}))
print(table.a.tolist(), tools.ids().id.tolist(), repr(tools.echo(table.a[0])), tools.echo(table.a.to_numpy()))
"""
    agent = agent_of(python(code), "Done.", tools=[doubled, ids, echo], call_from_code=True)
    async with agent.session() as session:
        assert results_of(await session.run("Go.")) == [f"[2, 4] [{2**60 + 1}, <NA>] 2 [2 4]"]
        assert "tools.doubled(table: DataFrame) -> DataFrame" in session.messages[0].content


async def test_without_the_setting_there_is_no_tools():
    agent = agent_of(python("tools"), python("tools = 3"), python("tools"), "Done.", tools=[price])
    async with agent.session() as session:
        first, _, last = results_of(await session.run("Go."))
        assert "NameError" in first
        assert (last, await session.list_variables()) == ("3", {"tools": "int"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"call_from_code": "price"}, "call_from_code must be True, or a list of tools' names"),
        ({"call_from_code": ["prise"]}, "Did you mean price"),
        ({"call_from_code": ["finish"]}, "not a tool that code can call"),
    ],
)
def test_a_wrong_setting_is_refused(settings, message):
    with pytest.raises(SetupError, match=message):
        agent_of("Done.", tools=[price], **settings).run_sync("Go.")


@pytest.mark.parametrize(
    ("returns", "shown"),
    [
        (dict[int, decimal.Decimal], "dict[int, Decimal]"),
        (tuple[int, datetime.timedelta], "tuple[int, timedelta]"),
        (float | None, "float | None"),
        (list[Quote], "list[{'product': str, 'day': date}]"),
        (Image, "bytes"),
    ],
)
def test_a_signature_has_the_types_that_code_gets(returns, shown):
    assert returned_by(returns) == shown
