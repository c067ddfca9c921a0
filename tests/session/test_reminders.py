import pytest

from roundpen import Agent
from tests.support.agents import play
from tests.support.model_server import ModelServer, Say

TEXT = {"tool_calling": "text"}
TASK = "Multiply. Reply as `product: N`."


def cell(code):
    return f"```python\n{code}\n```"


def mentions(request, text):
    return [index for index, message in enumerate(request["messages"]) if text in message["content"]]


async def test_in_text_mode_the_task_follows_the_latest_results_only_and_costs_no_turn(tmp_path):
    played = await play([cell("6"), cell("6 * 7"), "product: 42"], out=tmp_path, task=TASK, client=TEXT)
    assert [mentions(request, TASK) for request in played.requests] == [[1], [1, 3], [1, 5]]
    assert played.last_words(2).startswith("Output:\n42\n")
    assert sum(TASK in message.content for message in played.result.history[0]) == 1


@pytest.mark.parametrize("code", ["1 / 0", "quiet = 1"])
async def test_a_model_that_has_no_result_is_not_invited_to_answer(tmp_path, code):
    played = await play([cell(code), "No."], out=tmp_path, task=TASK, client=TEXT)
    assert mentions(played.requests[1], TASK) == [1]


async def test_with_native_calls_the_conversation_only_grows(tmp_path):
    written = '<tool_call>{"name": "python", "arguments": {"code": "6 * 7"}}</tool_call>'
    played = await play([written, "product: 42"], out=tmp_path, task=TASK)
    assert played.last_words(1) == "42"


async def test_what_the_user_sent_since_is_repeated_with_the_task_also_after_a_resume(tmp_path):
    with ModelServer([cell("1"), cell("2"), "Done.", cell("3"), "Done."]) as server:
        agent = Agent(server.client(**TEXT), "lead")
        async with agent.session(runs_dir=tmp_path, output_dir=tmp_path / "out") as session:
            await session.step(TASK)
            session.send("No, reply in JSON.")
            await session.step()
        async with agent.session(resume=session.run_dir, output_dir=tmp_path / "out") as session:
            await session.run()
            await session.run("Now add.")
    assert server.requests[2]["messages"][-1]["content"].endswith(f"{TASK}\n\nNo, reply in JSON.]")
    assert server.requests[4]["messages"][-1]["content"].endswith("The task was: Now add.]")


async def test_a_block_that_was_left_open_is_named_as_such(tmp_path):
    played = await play(["```python\nprint(1)", "No."], out=tmp_path, client=TEXT)
    assert "no closing ```" in played.results[0]


async def test_a_guess_that_runs_into_the_length_limit_is_sent_to_the_data(tmp_path):
    (tmp_path / "n.txt").write_text("21")
    script = [Say("1, 2, 3, 4", finish_reason="length"), cell("21"), "21"]
    played = await play(script, out=tmp_path / "out", inputs=tmp_path / "n.txt", client=TEXT)
    assert "cut off at the length limit. You have run no code" in played.last_words(1)
