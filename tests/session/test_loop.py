import pytest
from pydantic import BaseModel

from roundpen import Budget, FinishParams, ModelError, Tool, ToolError, Usage, tool
from tests.support.agents import play
from tests.support.model_server import Fail, Say, call, usage


@tool
def ping():
    return "pong"


class Verdict(BaseModel):
    score: int


def judge(verdict):
    if verdict.score > 10:
        raise ToolError("The score is out of 10.")


SUBMIT = Tool("submit", "Give the verdict.", Verdict, judge)


async def test_plain_text_is_the_final_answer():
    finish_params, history, metadata = (await play(["Forty-two."])).result
    assert finish_params == FinishParams(answer="Forty-two.")
    assert [message.role for message in history[0]] == ["system", "user", "assistant"]
    assert metadata == {"token_usage": Usage(input_tokens=80, output_tokens=20, calls=1)}


@pytest.mark.parametrize(
    ("reply", "objection"),
    [(Say(""), "empty"), (Say(" \n"), "empty"), (Say("The answer is 4", finish_reason="length"), "cut off")],
)
async def test_an_empty_or_cut_off_reply_is_not_the_answer(reply, objection):
    played = await play([reply, "42"])
    assert played.result.answer == "42"
    assert objection in played.last_words(1)


async def test_a_filtered_reply_ends_the_run_with_the_reason():
    result = (await play([Say("", finish_reason="content_filter")])).result
    assert (result.status, "content filter" in result.error) == ("error", True)


async def test_a_custom_finish_tool_gives_a_typed_result_and_can_refuse_one():
    script = ["It is good.", call("submit", score="high"), call("submit", score=11), call("submit", score=9)]
    played = await play(script, finish_tool=SUBMIT)
    assert (played.result.finish_params, played.result.answer) == (Verdict(score=9), '{"score":9}')
    assert "call `submit`" in played.last_words(1)
    assert "score: Input should be a valid integer" in played.last_words(2)
    assert played.last_words(3) == "The score is out of 10."


async def test_the_model_is_told_its_limit_and_warned_as_it_nears():
    played = await play([], default=call("ping"), tools=[ping], max_turns=10, system_prompt="Speak French.")
    assert (played.result.status, played.result.finish_params, len(played.requests)) == (
        "max_turns",
        None,
        10,
    )
    assert "at most 10 turns" in played.system_prompt
    assert "Speak French." in played.system_prompt
    assert played.last_words(7) == "pong"
    assert "2 turns left" in played.last_words(8)
    assert "last turn" in played.last_words(9)


async def test_a_model_error_is_a_status():
    result = (await play([call("ping"), Fail(401, "Bad key.")], tools=[ping])).result
    assert (result.status, result.usage.calls) == ("error", 1)
    assert isinstance(result.exception, ModelError)
    assert "Bad key." in result.error


async def test_usage_adds_up():
    details = {
        "prompt_tokens_details": {"cached_tokens": 900},
        "completion_tokens_details": {"reasoning_tokens": 5},
    }
    script = [Say(calls=[call("ping")], usage=usage(1000, 10, **details)), Say("ok", usage=None)]
    result = (await play(script, tools=[ping])).result
    assert result.usage == Usage(
        input_tokens=1000, cached_tokens=900, output_tokens=10, reasoning_tokens=5, calls=2
    )


async def test_reasoning_goes_back_unchanged_and_stays_out_of_the_answer():
    signed = {"reasoning_content": "hmm", "reasoning_details": [{"type": "encrypted", "data": "AbC=="}]}
    played = await play([Say(calls=[call("ping")], extra=signed), "<think>so</think>Done."], tools=[ping])
    assert signed.items() <= played.requests[1]["messages"][2].items()
    assert played.result.answer == "Done."


async def test_in_text_mode_a_fenced_block_is_the_call_and_a_guess_is_questioned_once(tmp_path):
    (tmp_path / "n.txt").write_text("21")
    script = ["It is 7.", "```python\nint(open('n.txt').read()) * 2\n```", "It is 42."]
    played = await play(
        script, out=tmp_path / "out", inputs=tmp_path / "n.txt", client={"tool_calling": "text"}
    )
    assert "tools" not in played.requests[0]
    assert "run no code" in played.last_words(1)
    assert (played.results, played.result.answer) == (["42"], "It is 42.")


@pytest.mark.parametrize(
    ("code", "claim", "limits", "answer"),
    [
        ("n = 21 * 2", "It is 7.", {}, "Second thoughts: 8."),
        ("n = 21 * 2", "It is 7.", {"max_turns": 2}, "It is 7."),
        ("n = 21 * 2", "It is 7.", {"budget": Budget(tokens=200)}, "It is 7."),
        ("n = 21 * 2", "1. Saved q-3.txt.", {}, "1. Saved q-3.txt."),
        ("print(21 * 2)", "It is 42.", {}, "It is 42."),
    ],
)
async def test_in_text_mode_a_number_that_was_never_printed_is_questioned_once(
    tmp_path, code, claim, limits, answer
):
    (tmp_path / "n.txt").write_text("21")
    played = await play(
        [f"```python\n{code}\n```", claim, "Second thoughts: 8."],
        out=tmp_path / "out",
        inputs=tmp_path / "n.txt",
        client={"tool_calling": "text"},
        **limits,
    )
    assert played.result.answer == answer
    assert ("printed nothing" in played.last_words(-1)) == (answer != claim)


@pytest.mark.parametrize(
    ("reply", "results"), [("import math\nprint(math.floor(2.5))", ["2"]), ("import duty", [])]
)
async def test_in_text_mode_a_whole_program_needs_no_fence(tmp_path, reply, results):
    assert (await play([reply, "ok"], out=tmp_path, client={"tool_calling": "text"})).results == results


async def test_a_retry_is_logged_without_the_servers_words_which_may_quote_the_prompt(caplog):
    caplog.set_level("INFO", "roundpen")
    await play([Fail(503, "Cannot answer: the secret."), "ok"])
    assert "(HTTP 503). Trying again" in caplog.text
    assert "secret" not in caplog.text
