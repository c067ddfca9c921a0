import pytest
from pydantic import BaseModel

from roundpen import Agent, SetupError, Tool, ToolError
from roundpen.bench import Question, run_job
from roundpen.testing import ScriptedClient, call

WAYS = pytest.mark.parametrize("say", [str, lambda text: call("finish", answer=text)], ids=["text", "finish"])


def agent_of(replies, check, **options):
    return Agent(ScriptedClient(replies), "analyst", tools=[], check_answer=check, **options)


def wants_euros(answer):
    return None if answer.endswith("EUR") else "Give the amount in EUR."


async def raises_for_euros(answer):
    if message := wants_euros(answer):
        raise ToolError(message)


@WAYS
@pytest.mark.parametrize("check", [wants_euros, raises_for_euros])
def test_the_message_goes_back_to_the_model(say, check):
    agent = agent_of([say("12"), say("12 EUR")], check)
    result = agent.run_sync("Total?")
    assert (result.status, result.answer, result.usage.calls) == ("finished", "12 EUR", 2)
    assert "Give the amount in EUR." in agent.client.requests[-1].messages[-1].content


@WAYS
@pytest.mark.parametrize(("max_turns", "calls"), [(30, 4), (2, 2), (1, 1)])
def test_an_answer_that_never_passes_is_an_error_and_is_kept(say, max_turns, calls):
    result = agent_of([say(str(n)) for n in range(1, 9)], wants_euros, max_turns=max_turns).run_sync("Total?")
    assert (result.status, result.answer, result.usage.calls) == ("error", str(calls), calls)
    assert result.error == "The answer did not pass its check: Give the amount in EUR."


@WAYS
@pytest.mark.parametrize("check", [wants_euros, None])
def test_a_resume_asks_the_model_again_and_never_takes_the_refused_answer(tmp_path, say, check):
    replies = [say("12"), say("12 EUR")]
    refused = agent_of(replies, wants_euros, max_turns=1).run_sync("Total?", runs_dir=tmp_path)
    result = agent_of(replies, check).run_sync(resume=refused.run_dir)
    assert (result.status, result.answer) == ("finished", "12 EUR")


@pytest.mark.parametrize("check", [lambda _: "No.", float])
def test_the_agents_own_finish_tool_never_gets_an_answer_that_has_not_passed(check):
    submitted = []
    submit = Tool("submit", "Send it.", Total, submitted.append)
    result = agent_of([call("submit", amount=1)], check, finish_tool=submit, max_turns=1).run_sync("Total?")
    assert (result.status, result.answer, submitted) == ("error", '{"amount":1.0}', [])


def test_each_task_has_its_own_tries():
    with agent_of(["1", "2", "3", "4 EUR"] * 2, wants_euros).session_sync() as session:
        assert [session.run(task).status for task in ("Total?", "Again?")] == ["finished", "finished"]


@WAYS
@pytest.mark.parametrize(
    ("check", "said"),
    [
        (float, "ValueError"),
        (str.isdigit, "returned False"),
        (str.isalpha, "returned True"),
        (lambda _: "", "''"),
    ],
)
def test_a_broken_check_ends_the_run_and_the_model_is_not_told(say, check, said):
    result = agent_of([say("twelve")], check).run_sync("Total?")
    assert (result.status, result.answer, result.usage.calls) == ("error", "twelve", 1)
    assert result.error.startswith("check_answer failed.")
    assert said in result.error


class Total(BaseModel):
    amount: float


def test_with_an_output_type_it_gets_the_value_and_a_refused_one_is_no_output():
    replies = [call("finish", output={"amount": amount}) for amount in (-1, 5)]

    def run(**options):
        agent = agent_of(
            replies, lambda total: None if total.amount > 0 else "No.", output_type=Total, **options
        )
        return agent.run_sync("Total?")

    assert run().output == Total(amount=5)
    assert run(max_turns=1).output is None


def test_it_is_a_checked_setting_that_a_config_can_be_given():
    agent = Agent.from_config({}, client=ScriptedClient([]), check_answer=wants_euros)
    assert agent.check_answer is wants_euros
    with pytest.raises(SetupError, match="check_answer"):
        agent_of([], "wants_euros")


async def test_in_a_benchmark_it_sees_only_the_answer_and_a_wrong_one_gets_no_second_try(tmp_path):
    seen = []
    job = await run_job(Question("q", "Total?", "7 EUR"), agent_of(["5 EUR", "7 EUR"], seen.append), tmp_path)
    assert (seen, job.trials[0].status) == (["5 EUR"], "failed")
