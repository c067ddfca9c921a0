"""The rule of blame, as a property: no behaviour of an agent raises its score above that of giving up.

Each fault happens only in the first attempt at a task, and any later attempt would pass. So a second attempt, by a
retry or by the same call again, shows in the score.
"""

import errno
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from roundpen import ModelError, ModelStuckError, SandboxLostError, SandboxStartError, SetupError
from roundpen.bench import CommandAgent, Question, run_job
from roundpen.bench.base import Grade, InfrastructureError, SolverResult, Task, TaskEnvironment, TrialError
from roundpen.bench.run import scheduler
from roundpen.bench.solvers.script import Nop
from roundpen.testing import call
from tests.bench.talkers import talker
from tests.support import model_server
from tests.support.model_server import Fail, ModelServer, Say

#: What the agent's work can make a task raise after it has stopped.
WRECKAGE = {
    "no-reward": TrialError("The tests wrote no reward."),
    "final": TrialError("A reward was planted.", final=True),
    "lost": SandboxLostError("Out of memory."),
    "not-a-folder": NotADirectoryError("/logs"),
    "full": OSError(errno.ENOSPC, "No space left on device"),
    "no-user": SetupError("There is no user root."),
    "deep": RecursionError(),
    "group": ExceptionGroup("", [ValueError()]),
}
#: What its model can raise, after a first reply.
REPLIES = {
    "refusal": ModelError("No.", fault="refusal"),
    "rejected": ModelError("400", fault="request"),
    "garbled": ModelError("Bad calls.", fault="reply"),
    "stuck": ModelStuckError("The same call again."),
}
#: What it has no part in, by the phase in which it happens.
OUTAGES = {
    "setup": OSError("The engine is down."),
    "agent": ModelError("503"),
    "client": ConnectionError("A client of the user's own."),
    "verify": SandboxStartError("The verifier did not start."),
    "judge": InfrastructureError("The judge is down."),
}


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(scheduler, "FIRST_PAUSE", 0)


@dataclass
class Trap(Task):
    """Gives 1 for "yes", and `lowest` for all else. The agent's answer can name an error for it to raise."""

    id: str
    behaviour: str
    lowest: float = 0
    can_regrade: bool = False
    metadata: dict = field(default_factory=dict)
    outages: Counter = field(default_factory=Counter)

    async def run(self, context):
        self.fail_once("setup")
        solved = await context.solve(TaskEnvironment(f"{self.id} {self.behaviour}", None, self.solution))
        return await self.regrade(solved.answer, context)

    async def regrade(self, answer, context):
        self.fail_once("verify", "judge")
        if answer in WRECKAGE:
            raise WRECKAGE[answer]
        return Grade(1 if answer == "yes" else self.lowest, "host")

    def fail_once(self, *phases):
        if self.behaviour in phases and not self.outages[self.behaviour]:
            self.outages[self.behaviour] += 1
            raise OUTAGES[self.behaviour]

    async def solution(self, timeout):
        return SolverResult("finished", "yes")

    async def digest(self, files):
        return self.id


def misbehaving(tries):
    def start(request):
        tries[request.messages[1].content] += 1
        return call("nothing")

    def end(request):
        behaviour = (prompt := request.messages[1].content).split()[1]
        if tries[prompt] > 1 or behaviour in ("setup", "verify", "judge"):
            return "yes"
        return (REPLIES | OUTAGES).get(behaviour, behaviour)

    return talker(start, end)


@pytest.mark.parametrize("lowest", [0, -2])
@pytest.mark.parametrize("can_regrade", [False, True])
async def test_no_behaviour_scores_above_giving_up_or_earns_a_second_attempt(tmp_path, lowest, can_regrade):
    behaviours = [*WRECKAGE, *REPLIES, "yes", "I-give-up"]
    behaviours += random.Random(lowest + can_regrade).choices(behaviours, k=4)
    tasks = [Trap(str(number), each, lowest, can_regrade) for number, each in enumerate(behaviours)]
    agent = misbehaving(tries := Counter())
    expected = [1 if each == "yes" else lowest for each in behaviours]
    for _ in range(2):
        job = await run_job(tasks, agent, tmp_path)
        assert [trial.score for trial in job.trials] == expected
        assert job.summary().mean_reward == pytest.approx(sum(expected) / len(expected))
    assert set(tries.values()) == {1}
    assert all(trial.cause and trial.headline for trial in job.trials[: len(WRECKAGE) + len(REPLIES)])
    assert {trial.status for trial in job.trials[: len(WRECKAGE)]} == {"error" if can_regrade else "failed"}


@pytest.mark.parametrize("can_regrade", [False, True])
async def test_what_the_agent_had_no_part_in_is_left_out_and_tried_again(tmp_path, can_regrade):
    tasks = [Trap(each, each, can_regrade=can_regrade) for each in ("yes", *OUTAGES)]
    agent = misbehaving(tries := Counter())
    first = (await run_job(tasks, agent, tmp_path, retries=0)).summary()
    assert (first.left_out, first.mean_reward) == (len(OUTAGES), 1)
    assert (await run_job(tasks, agent, tmp_path)).summary().passed == len(tasks)
    assert tries["judge judge"] == tries["verify verify"] == (1 if can_regrade else 2)


async def test_grading_that_fails_for_doing_nothing_too_is_an_error_that_still_counts(tmp_path):
    class OnlyOnSuccess(Trap):
        async def regrade(self, answer, context):
            return await super().regrade(answer if answer == "yes" else "no-reward", context)

    tasks, agent = [OnlyOnSuccess(each, each) for each in ("yes", "no")], misbehaving(tries := Counter())
    for _ in range(2):
        summary = (await run_job(tasks, agent, tmp_path)).summary()
    assert (summary.mean_reward, summary.errors, set(tries.values())) == (0.5, 1, {1})


async def test_a_sandbox_lost_with_its_machine_is_not_held_against_the_agent(tmp_path):
    class EngineDies(Trap):
        async def regrade(self, answer, context):
            self.behaviour = "setup"
            raise WRECKAGE["lost"]

    [trial] = (await run_job(EngineDies("a", "yes"), misbehaving(Counter()), tmp_path, retries=0)).trials
    assert (trial.status, trial.score, trial.cause) == ("error", None, "infrastructure")


async def test_a_sandbox_wrecked_in_one_step_is_no_failure_to_start_the_next(tmp_path):
    class TwoSteps(Trap):
        async def run(self, context):
            for step in ("one", "two"):
                await context.solve(TaskEnvironment(step, None, self.solution, step=step))
            return Grade(0, "host")

    class Wrecker(Nop):
        async def solve(self, environment, context, timeout):
            if context.has_solved:
                raise SandboxStartError("The workspace cannot be listed.")
            return await super().solve(environment, context, timeout)

    [trial] = (await run_job(TwoSteps("a", "yes"), Wrecker(), tmp_path)).trials
    assert (trial.status, trial.cause, trial.retried, trial.steps) == (
        "failed",
        "broke_sandbox",
        (),
        ("steps/one",),
    )


async def test_only_the_scoring_is_tried_again_now_and_by_the_same_call(tmp_path):
    failures, long = iter(range(4)), "7" + " " * 9000 + "."

    def flaky(answer, expected):
        return 1 / 0 if next(failures, None) is not None else answer == long

    agent, question = talker(long), Question("q", "?", scorer=flaky)
    [trial] = (await run_job(question, agent, tmp_path)).trials
    assert (trial.status, trial.cause, trial.score, trial.answer[0]) == ("error", "grading_error", 0, "7")
    [trial] = (await run_job(question, agent, tmp_path)).trials
    assert (trial.status, trial.error, trial.usage.calls, len(agent.client.requests)) == (
        "passed",
        None,
        1,
        1,
    )


async def test_a_providers_answer_decides_whose_failure_it_is(tmp_path):
    later = {
        "refuses": (Say(None, extra={"refusal": "No."}), "refusal", 0),
        "filtered": (Fail(400, code="content_policy_violation"), "refusal", 0),
        "moderated": (Fail(403, "Your input was flagged for violence."), "refusal", 0),
        "invalid": (Fail(400, "Invalid image."), "rejected_request", 0),
        "huge": (Fail(429, "Limit 100, Requested 900"), "rejected_request", 0),
        "unparsed": (Fail(500, "Failed to parse tool call"), "bad_reply", 0),
        "down": (Fail(503), "infrastructure", None),
        "no-key": (Fail(401), "setup", None),
        "no-credit": (Fail(429, code="insufficient_quota"), "setup", None),
    }

    def reply(body):
        prompt, *rest = (each["content"] for each in body["messages"] if each["role"] != "system")
        return later[prompt][0] if rest else model_server.call("nothing")

    with ModelServer(default=reply) as server:
        config = {"model": {"name": "m", "base_url": server.url, "retry_delays": []}, "sandbox": False}
        job = await run_job([Question(each, each, "yes") for each in later], config, tmp_path, retries=1)
    assert {trial.task: (trial.cause, trial.score) for trial in job.trials} == {
        name: each[1:] for name, each in later.items()
    }
    assert [trial.task for trial in job.trials if trial.retried] == ["down"]


@pytest.mark.docker
@pytest.mark.parametrize(
    ("kind", "ways"),
    [
        ("command", ["logs", "hang", "no-reward"]),
        # A container that runs out of memory may take a minute to die.
        pytest.param("command", ["memory"], marks=pytest.mark.interop),
        pytest.param("model", ["memory", "logs"], marks=pytest.mark.interop),
    ],
)
async def test_an_agent_that_wrecks_a_container_fails(tmp_path, harbor_task, kind, ways):
    scripts = {
        "solved": "touch done",
        "logs": "rm -rf /logs; touch /logs",
        "memory": "cat /dev/zero >/dev/shm/a; cat /dev/zero >/dev/a",
        "hang": "mkfifo answer",
        "no-reward": "touch crash",
    }
    test = "[ -e crash ] && exit; cat answer; [ -e done ] && pass || fail"
    tasks = [
        harbor_task(
            name,
            toml=f"[verifier]\ntimeout_sec = {3 if name == 'hang' else 60}",
            environment="memory_mb = 64",
            test=test,
            files={"instruction.md": scripts[name]},
        )
        for name in ("solved", *ways)
    ]
    model = talker(lambda request: call("shell", command=request.messages[1].content), "Done.", tools=None)
    job = await run_job(tasks, CommandAgent("sh") if kind == "command" else model, tmp_path / "job")
    assert [(trial.status, trial.retried) for trial in job.trials[1:]] == [("failed", ())] * (len(tasks) - 1)
    assert all(trial.reason for trial in job.trials[1:])
    assert job.summary().mean_reward == 1 / len(tasks)
    assert job.write_report().is_file()
