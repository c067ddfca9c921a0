"""One question set and one model, in Roundpen, smolagents and Stirrup.

All three work in the same kind of sandbox, with the same packages, and are graded by the same scorer. The peers call
the model through the gateway, which holds them to the same turns and tokens, and counts what they use.
"""

import argparse
import hashlib
import os
import shlex
import sys
from pathlib import Path

from benchmarks.peers.install import environment
from roundpen import Budget, LocalCodeExecToolProvider, RoundpenError
from roundpen.bench import CommandAgent, Question, load_tasks, run_job

HERE = Path(__file__).parent
HARNESSES = ("roundpen", "smolagents", "stirrup")
#: Seconds that a model may stay silent. A small server that has several calls to answer is slow.
PATIENCE = 3600


def parse(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks live", description=__doc__)
    add = parser.add_argument
    add("questions", nargs="+", help="question sets, as for `roundpen bench`")
    add("-m", "--model", required=True, help="the model's name")
    add(
        "--base-url",
        default=os.environ.get("ROUNDPEN_LIVE_URL"),
        help="its server (default: $ROUNDPEN_LIVE_URL)",
    )
    add("--api-key-env", help="the variable that holds its key")
    add("-o", "--output", default="jobs/live", help="the job's folder; the same command goes on with it")
    add("--only", action="append", default=[], help="an id, or a pattern such as level=easy")
    add("--part", choices=["tune", "report"], help="a third of the questions, or the rest")
    add("--harness", action="append", choices=HARNESSES, help="default: all three")
    add("--max-turns", type=int, default=6, help="model calls for a question (default: 6)")
    add("--max-tokens", type=int, default=512, help="tokens in a reply (default: 512)")
    add("--budget-tokens", type=int, help="tokens for a question")
    add("--context-window", type=int, default=8192, help="tokens that the model can read (default: 8192)")
    add("--temperature", type=float, help="default: the server's")
    add("--tool-calling", choices=["text", "native"], default="text", help="Roundpen's (default: text)")
    add("--concurrency", type=int, default=1, help="questions at once (default: 1)")
    options = parser.parse_args(arguments)
    if options.max_turns < 2:
        parser.error("--max-turns must be at least 2: one to work, and one to answer.")
    return options


def part_of(question):
    """It depends on the id alone, so a question stays in its part whatever others are chosen."""
    return "report" if hashlib.sha256(question.id.encode()).digest()[0] % 3 else "tune"


def agent_for(harness, options):
    names = ("base_url", "api_key_env", "max_tokens", "temperature")
    model = {name: value for name in names if (value := getattr(options, name)) is not None}
    model |= {"name": options.model, "timeout": PATIENCE}
    turns, tokens = options.max_turns, options.budget_tokens
    if harness == "roundpen":
        model |= {"tool_calling": options.tool_calling, "context_window": options.context_window}
        return {"name": harness, "model": model, "max_turns": turns, "budget": {"tokens": tokens}}
    program = (HERE / f"with_{harness}.py").read_text()
    command = shlex.join(
        map(str, ["python", "-c", program, turns, options.max_tokens, options.context_window])
    )
    return CommandAgent(command, name=harness, model=model, max_turns=turns, budget=Budget(tokens=tokens))


def table(job, harnesses):
    yield "| Harness | Solved | 95% interval | Misses | Tokens a trial | Seconds a trial |"
    yield "|---|--:|--:|---|--:|--:|"
    for harness in harnesses:
        summary = job.summary(harness)
        if summary.mean_reward is None:
            yield f"| {harness} | nothing was graded | | | | |"
            continue
        solved = f"{summary.passed} of {summary.trials - summary.left_out}, {summary.mean_reward:.0%}"
        interval = "{:.0%} to {:.0%}".format(*summary.interval) if summary.interval else ""
        misses = ", ".join(f"{count} {cause.replace('_', ' ')}" for cause, count in summary.causes.items())
        tokens, seconds = summary.usage.total_tokens / summary.trials, summary.seconds / summary.trials
        yield f"| {harness} | {solved} | {interval} | {misses} | {tokens:,.0f} | {seconds:.0f} |"


def show_progress(trial):
    print(f"{trial.task}, {trial.agent}: {trial.cause or trial.status}", file=sys.stderr, flush=True)


async def main(arguments):
    options = parse(arguments)
    harnesses = list(dict.fromkeys(options.harness or HARNESSES))
    try:
        questions = load_tasks(*options.questions, only=options.only)
        if not all(isinstance(each, Question) for each in questions):
            sys.exit(
                "Only question sets can be compared here. For Harbor tasks, use `roundpen bench --command`."
            )
        job = await run_job(
            [each for each in questions if options.part in (None, part_of(each))],
            [agent_for(harness, options) for harness in harnesses],
            options.output,
            sandbox=LocalCodeExecToolProvider(python=environment(HERE / "requirements.txt")),
            concurrency=options.concurrency,
            on_trial=show_progress,
        )
    except RoundpenError as error:
        sys.exit(str(error))
    print(*table(job, harnesses), f"\nEvery run is in {job.write_report()}", sep="\n")
    if job.missing or job.summary().left_out:
        sys.exit(
            "The figures are partial: some trials did not run. The report says why, and the same command goes on."
        )
