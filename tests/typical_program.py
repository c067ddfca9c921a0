"""A user's program, for the type checker only."""

from pathlib import Path
from typing import assert_type

from pydantic import BaseModel

from roundpen import (
    Agent,
    AssistantMessage,
    Budget,
    ConsoleView,
    DockerCodeExecToolProvider,
    Event,
    Reply,
    Request,
    RunResult,
    Session,
    Tool,
    ToolContext,
    ToolResult,
    create_client,
    load_run,
    tool,
)
from roundpen.bench import Job, Question, run_job
from roundpen.events import ToolFinished


class Query(BaseModel):
    text: str


class Echo:
    model_slug = "echo"
    context_window = 1000

    async def generate(self, request: Request) -> Reply:
        return Reply(message=AssistantMessage(content=request.messages[-1].content))


class Analyst(Agent):
    pass


@tool
async def size(path: str, context: ToolContext) -> int:
    return len(await context.sandbox.read_file_bytes(path)) if context.sandbox else 0


def look_up(query: Query) -> ToolResult[int]:
    return ToolResult("Found.", len(query.text))


def listen(event: Event) -> None:
    if isinstance(event, ToolFinished):
        print(event.call.name, event.duration + 1)


async def main() -> None:
    search: Tool[Query, int] = Tool("search", "Search.", Query, look_up)
    assert_type(search.validate({"text": "a"}), Query)
    assert_type(look_up(Query(text="a")).metadata, int | None)

    sandbox = DockerCodeExecToolProvider("python:3.12-slim", memory_mb=512, network=["example.org"])
    child = Agent(Echo(), "child", tools=[], finish_tool=[search, size])
    client = create_client("openai/gpt-6.1-sol", temperature=0.2)
    agent = Agent(client, "lead", tools=[sandbox, search, child.to_tool()], budget=Budget(tokens=1e6))
    assert_type(Analyst.from_config("agent.yaml"), Analyst)

    async with agent.session(input_files=[Path("a.csv"), "b.csv"], on_event=listen) as session:
        assert_type(session, Session)
        assert_type(await session.run("Go."), RunResult)
    result = agent.run_sync("Go.", runs_dir="runs", on_event=ConsoleView())
    assert_type(result.files, list[Path])
    assert_type((await load_run("runs/a").replay(input_files="b.csv")).is_identical, bool)
    assert_type(await run_job([Question("q", "2 + 2?", "4")], agent, "job"), Job)

    agent.run_sync("Go.", outputdir="out")  # type: ignore[call-arg]
    agent.session(redaction="all")  # type: ignore[arg-type]
    Agent("openai/gpt-6.1-sol", "lead")  # type: ignore[arg-type]
    load_run("runs/a").export("pdf")  # type: ignore[arg-type]
