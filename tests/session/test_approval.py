import pytest

from roundpen import Agent, tool
from roundpen.testing import ScriptedClient, call
from tests.support.tools import results_of


def recorder():
    ran = []

    @tool
    def note(text: str) -> None:
        ran.append(text)

    return note, ran


async def agree(call):
    return True


@pytest.mark.parametrize(
    ("approve", "told", "runs"),
    [
        (lambda call: True, "Done.", True),
        (agree, "Done.", True),
        (lambda call: False, "refused", False),
        (lambda call: None, "refused", False),
        (lambda call: "Not today.", "it was not run. Not today.", False),
        (lambda call: 1 / 0, "ZeroDivisionError", False),
    ],
)
async def test_a_call_runs_only_if_it_is_allowed(approve, told, runs):
    note, ran = recorder()
    [result] = await results_of([note], call("note", text="a"), approve=approve)
    assert told in result.content
    assert (ran, result.is_error) == (["a"] * runs, not runs)


async def test_a_parent_is_asked_about_its_childs_calls_but_not_about_a_finish():
    note, ran = recorder()
    script = [call("note", text="a"), call("finish", answer="Tried.")]
    child = Agent(ScriptedClient(script), "child", tools=[note], approve=agree)
    asked = []

    def approve(call):
        asked.append(call.name)
        return call.name == "child"

    await results_of([child.to_tool()], call("child", task="Note it."), approve=approve)
    assert (asked, ran) == (["child", "note"], [])
