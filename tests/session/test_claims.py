"""Sources in real sessions. tests/runs/test_claims.py has the rules of the search."""

import json
from pathlib import Path

import pytest

from roundpen import Agent, LocalCodeExecToolProvider, SetupError, load_run, tool
from roundpen.runs import evidence, recorded_claims
from roundpen.testing import ScriptedClient, call

pytestmark = pytest.mark.anyio

OLD_RUNS = Path(__file__).parents[1] / "version_1/samples/runs"
FILLER = "nothing here\n" * 2000


@tool
def measure() -> str:
    """Give the mean."""
    return "mean 41.5372"


@tool
def dump() -> str:
    """Give a long log."""
    return f"{FILLER}deep 8675.309\n{FILLER}"


def agent_of(*script, tools=(measure, dump), **settings):
    return Agent(ScriptedClient(script), "analyst", tools=tools, **settings)


def sources(result):
    return {str(claim): claim.source and str(claim.source) for claim in result.claims}


async def run(agent, task="Go.", **options):
    async with agent.session(**options) as session:
        return await session.run(task)


async def test_echoes_in_a_real_sandbox_are_no_source(tmp_path):
    (tmp_path / "t.csv").write_text("price\n18.25\n20.75\n")
    agent = agent_of(
        call("python", code="print(83 / 2)\nx = 11.11"),
        call("python", code="print(x, 22.22, f'{0.3333:.1%}', 41.5)"),
        call("shell", command="echo 44.44"),
        call("python", code="y = nothing * 5500"),
        call("write_file", path="notes.md", content="The mean is 41.5, and growth is 66.66%.\n"),
        call("read_file", path="notes.md"),
        call("python", code="open('made.txt', 'w').write(f'The ratio is {7 / 9:.4f}')"),
        call("finish", answer="41.5, 11.11, 22.22, 33.3%, 44.44, 5,500, 66.66%, 18.25 and 7.25%"),
        tools=None,
    )
    result = await run(agent, "Tax is 7.25%.", input_files=tmp_path / "t.csv", runs_dir=tmp_path / "runs")
    assert sources(result) == {
        "41.5": "turn 1, python",
        **dict.fromkeys(["11.11", "22.22", "33.3%", "44.44", "5,500", "66.66%", "66.66% (notes.md)"]),
        "18.25": "an input's profile",
        "7.25%": "the task",
        "41.5 (notes.md)": "turn 1, python",
    }
    assert load_run(result.run_dir).claims == result.claims


async def test_a_sub_agents_output_is_a_source_but_its_words_and_its_task_are_not():
    child = Agent(ScriptedClient([call("dump"), "8675.3, 97.3 and 55.5"]), "helper", tools=[dump])
    parent = agent_of(call("helper", task="Is it 55.5?"), "8,675.31, 97.3 and 55.5", tools=[child.to_tool()])
    assert sources(await run(parent)) == {"8,675.31": "helper-1, turn 1, dump", "97.3": None, "55.5": None}


async def test_later_tasks_have_the_sources_of_earlier_ones_but_not_their_answers():
    async with agent_of(call("measure"), "97.3", "41.5, 97.3 and 6.75").session() as session:
        await session.run("First.")
        session.send("The rate is 6.75.")
        result = await session.run("Second.")
    assert sources(result) == {"41.5": "turn 1, measure", "97.3": None, "6.75": "the task"}


async def test_a_resume_has_the_uncut_results_and_repeats_the_claims(tmp_path):
    agent = agent_of(call("dump"), "Done.", "It is 8675.3.")
    first = await run(agent, runs_dir=tmp_path)
    assert "8675" not in (first.run_dir / "events.jsonl").read_text()
    second = await run(agent, "And?", resume=first.run_dir)
    (claim,) = second.claims
    assert (claim.source.line, claim.source.line_number, claim.source.task) == ("deep 8675.309", None, 1)
    assert (await run(agent, "And?", resume=first.run_dir)).claims == [claim]


async def test_an_undone_task_is_no_source(tmp_path):
    first = await run(agent_of(call("measure"), "41.5"), runs_dir=tmp_path)
    load_run(first.run_dir).undo()
    assert sources(await run(agent_of("41.5"), "Again.", resume=first.run_dir)) == {"41.5": None}


async def test_long_results_are_kept_within_a_limit_and_the_user_is_told(tmp_path, monkeypatch):
    for module in (evidence, recorded_claims):
        monkeypatch.setattr(module, "MAX_UNCUT", 3 * len(FILLER))
    other = tool(lambda: FILLER * 2, name="other", description="Give another log.")
    agent, seen = agent_of(call("dump"), call("other"), "8675.3", tools=[dump, other]), []
    result = await run(agent, runs_dir=tmp_path, on_event=seen.append)
    assert sources(result) == {"8675.3": None}
    assert ["oldest of the long results" in each.text for each in seen if each.type == "notice"] == [True]
    assert [path.read_text() for path in (result.run_dir / "uncut").iterdir()] == [FILLER * 2]


@pytest.mark.parametrize("mode", ["metadata_only", "strict"])
async def test_a_redacted_record_has_no_claims_and_no_uncut_results(tmp_path, mode):
    result = await run(agent_of(call("dump"), "8675.309"), runs_dir=tmp_path, redaction=mode)
    assert sources(result) == {"8675.309": "turn 1, dump"}
    assert load_run(result.run_dir).claims == []
    assert not any(b"8675.309" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


async def test_no_part_of_a_key_is_stored_with_a_source(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", key := "sk-" + "zq" * 30)
    log = tool(lambda: f"{FILLER}{key}{'x' * 170} 41.5\n{FILLER}", name="log", description="Give a log.")
    result = await run(agent_of(call("log"), "41.5", tools=[log]), runs_dir=tmp_path)
    assert "[key]" in result.claims[0].source.line
    assert not any(b"zqzq" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


async def test_claims_are_worked_out_for_a_record_that_has_none(tmp_path):
    result = await run(agent_of(call("measure"), "41.5, 97.3"), runs_dir=tmp_path)
    journal = result.run_dir / "events.jsonl"
    *lines, end = journal.read_text().splitlines()
    end = {name: value for name, value in json.loads(end).items() if name != "claims"}
    journal.write_text("\n".join([*lines, json.dumps(end), ""]))
    assert sources(load_run(result.run_dir)) == {"41.5": "turn 1, measure", "97.3": None}
    # In this run of the first release, code wrote the total to a file and never printed it.
    assert sources(load_run(OLD_RUNS / "finished")) == {"10": None}


async def test_a_result_that_is_a_variable_has_its_finish_call_as_source(tmp_path):
    script = call("python", code="out = {'mean': 83 / 2, 'guess': 97.3}"), call("finish", variable="out")
    result = await run(agent_of(*script, tools=None, output_type=dict[str, float]), output_dir=tmp_path)
    assert sources(result) == {"41.5": "turn 2, finish", "97.3": None}


async def test_ask_sends_the_model_back_once():
    agent = agent_of("41.5, 97.3", call("measure"), call("finish", answer="41.5, 97.3"), check_claims="ask")
    result = await run(agent)
    assert "41.5, 97.3" in agent.client.requests[1].messages[-1].content
    assert (result.status, sources(result)) == ("finished", {"41.5": "turn 2, measure", "97.3": None})


@pytest.mark.parametrize(
    "settings",
    [{}, {"check_claims": "ask", "max_turns": 2}, {"check_claims": "ask", "tools": []}],
    ids=["by default", "with no turns for it", "with no tools"],
)
async def test_the_model_is_not_asked(settings):
    result = await run(agent_of("97.3", **settings))
    assert (result.status, result.usage.calls, sources(result)) == ("finished", 1, {"97.3": None})


def test_check_claims_is_a_checked_setting_and_a_config_key():
    assert Agent.from_config({"check_claims": "ask"}, client=ScriptedClient([])).check_claims == "ask"
    with pytest.raises(SetupError, match="check_claims"):
        agent_of(check_claims="block")


async def test_a_call_from_code_neither_types_its_arguments_nor_shows_its_result(tmp_path):
    @tool
    def note(value: float) -> str:
        """Note a value."""
        return "unseen 55.55"

    child = Agent(ScriptedClient(["97.3"]), "helper", tools=[])
    code = "tools.note(value=83 / 2)\nprint(83 / 2, tools.helper(task='Guess.').answer)"
    tools = [LocalCodeExecToolProvider(), note, child.to_tool()]
    agent = agent_of(call("python", code=code), "41.5, 55.55, 97.3", tools=tools, call_from_code=True)
    result = await run(agent, output_dir=tmp_path)
    assert result.history[0][-2].content == "41.5 97.3"
    assert sources(result) == {"41.5": "turn 1, python", "55.55": None, "97.3": None}


async def test_a_branch_has_the_sources_up_to_its_turn(tmp_path):
    first = await run(agent_of(call("dump"), call("measure"), "Done."), runs_dir=tmp_path)
    result = await run(agent_of("unused", "8675.3, 41.5"), "Again.", resume=first.run_dir, at_turn=1)
    assert sources(result) == {"8675.3": "turn 1, dump", "41.5": None}
