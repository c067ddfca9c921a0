"""`Agent`, the object that a program starts from. What runs it is imported with its first session."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

import anyio

import roundpen
from roundpen.core.modes import Redaction
from roundpen.core.validation import StrPath
from roundpen.session.settings import MAX_CHILDREN, MAX_DEPTH, AgentSettings, OnEvent, SessionOptions


@dataclass(frozen=True, eq=False)
class Agent(AgentSettings):
    """A model and its tools. It holds only settings, so any number of its sessions can run at once.

    Args:
        client: The model, as `create_client` returns it.
        name: The agent's name in events and records: at most 64 letters, digits, "_" and "-".
        tools: Tools, sub-agents, tool providers and at most one sandbox. The default is an isolated local
            sandbox, and `[]` is no tools at all.
        system_prompt: Your instructions. The model is also told its turn limit, its sandbox and its inputs.
        max_turns: The most model calls in one run. The model is warned as they run low.
        finish_tool: A tool whose parameters are the typed result, or a list of such tools, any of which ends
            the run. Its function may raise `ToolError` to send the model back to work, and a field `paths`
            names outputs. The default is `finish(answer, paths)`.
        output_type: The type of the result, such as a pydantic model, `list[int]` or `pandas.DataFrame`. The
            model gives the value or names a variable that holds it, and `RunResult.output` is that value, validated.
        budget: Limits on tokens, cost, time and tool calls.
        approve: A function that gets each call before it runs, including those of sub-agents. It returns True
            to allow the call, or a string with the reason for refusing it.
        context_summarization_cutoff: The share of the context window past which older turns are summarised.
        run_sync_in_thread: Whether sync tools run in a thread.
        text_only_tool_responses: Whether a tool's images go in a user message after its result, as most
            providers require. The built-in clients send them that way in any case.
        redaction: What its sessions leave out of their records, unless they are told otherwise. The strictest
            mode among an agent and its sub-agents holds for all of them.
        profile_inputs: What the prompt says about the input files. "values" profiles each table, "schema" does so
            without any value from the files, and "none" gives only names and sizes. A stricter mode also holds
            for its sub-agents.
        call_from_code: Let the agent's Python call its tools and sub-agents, as `tools.name(...)`. True offers all
            but the sandbox's own and the finish tool, and a list offers those that it names.
        check_claims: What to do about a figure in the answer that has no source. "mark" only notes it in
            `RunResult.claims`. "ask" first asks the model, once in a task, to compute it.
        check_answer: A function, sync or async, that gets the answer: its text, or with `output_type` its value. It
            returns None to accept it, or a message that sends the model back to work, up to three times in a task.
            If the last answer does not pass, or the function raises, the run's status is "error".

    Raises:
        SetupError: A setting is wrong.

    Example:
        ```python
        from roundpen import Agent, create_client

        agent = Agent(create_client("openai/gpt-6.1-sol"), "analyst")
        result = agent.run_sync("Which region grew fastest?", input_files="sales.csv", output_dir="out")
        print(result.answer)
        ```
    """

    @classmethod
    def from_config(
        cls, source: "StrPath | Mapping[str, Any] | roundpen.AgentConfig", /, **overrides: Any
    ) -> Self:
        """Make the agent that a config describes.

        Args:
            source: A YAML, JSON or TOML file, a mapping or an `AgentConfig`.
            **overrides: Keys of the config, which win over its own. Also what no file can hold: `client`,
                `approve`, `ask`, `check_answer`, `finish_tool`, and objects for `sandbox` and `tools`.

        Returns:
            The agent, with its client, sandbox, tools and sub-agents.

        Raises:
            SetupError: The config cannot be read, or is wrong. The message names the place.
        """
        from roundpen.agent.config import agent_from_config

        return agent_from_config(cls, source, overrides)

    def session(
        self,
        *,
        input_files: StrPath | Iterable[StrPath] | None = None,
        variables: Mapping[str, Any] | None = None,
        output_dir: StrPath | None = None,
        runs_dir: StrPath | None = None,
        resume: StrPath | None = None,
        at_turn: int | None = None,
        redaction: Redaction | None = None,
        trace_redaction: Redaction = "metadata_only",
        checkpoints: bool = True,
        on_event: OnEvent | None = None,
        max_depth: int = MAX_DEPTH,
        max_children: int = MAX_CHILDREN,
    ) -> "roundpen.Session":
        """Make a session: one conversation with a sandbox of its own. Use it with `async with`.

        Args:
            input_files: Files, folders and globs to copy into the sandbox.
            variables: Python variables to define in the agent's kernel, such as DataFrames. They are copied as
                data (see `Session.get`), and are stored with a recorded run.
            output_dir: The folder that gets each run's outputs.
            runs_dir: Save the run's record in a new folder under this one.
            resume: The folder of an earlier run's record, to go on with that run and add to its record.
            at_turn: With `resume`, leave that run as it is and start a new one from its state after this many
                turns, counted through all its tasks. The new record goes in `runs_dir`, or else beside the old one.
            redaction: "metadata_only" or "strict" keeps prompts and results out of the record. The default is
                the agent's mode, or else "none".
            trace_redaction: The same for OpenTelemetry spans, which get the stricter of the two modes.
            checkpoints: Whether a recorded run saves its files and variables after each turn.
            on_event: A function, sync or async, that gets each event. `ConsoleView()` is one. If it raises, you
                get one `RoundpenWarning` and the run goes on.
            max_depth: How deep sub-agents may be nested.
            max_children: How many sub-agents may be alive at each depth. Others wait.

        Returns:
            The session, not yet open.

        Raises:
            SetupError: An option is wrong, or the run to resume cannot be resumed by this agent.

        Example:
            ```python
            async with agent.session(input_files="sales.csv", output_dir="out") as session:
                await session.run("Which region grew fastest?")
                result = await session.run("Chart that by month.")
            print(result.files)
            ```
        """
        from roundpen.agent.sessions import build_session

        options = SessionOptions(**_options_in(locals()))
        return build_session(self, options)

    def session_sync(
        self,
        *,
        input_files: StrPath | Iterable[StrPath] | None = None,
        variables: Mapping[str, Any] | None = None,
        output_dir: StrPath | None = None,
        runs_dir: StrPath | None = None,
        resume: StrPath | None = None,
        at_turn: int | None = None,
        redaction: Redaction | None = None,
        trace_redaction: Redaction = "metadata_only",
        checkpoints: bool = True,
        on_event: OnEvent | None = None,
        max_depth: int = MAX_DEPTH,
        max_children: int = MAX_CHILDREN,
    ) -> "roundpen.SyncSession":
        """Open a session that needs no `await`. Use it in a `with` block, or call its `close()` later.

        Args:
            input_files: As for `session`.
            variables: As for `session`.
            output_dir: As for `session`.
            runs_dir: As for `session`.
            resume: As for `session`.
            at_turn: As for `session`.
            redaction: As for `session`.
            trace_redaction: As for `session`.
            checkpoints: As for `session`.
            on_event: As for `session`.
            max_depth: As for `session`.
            max_children: As for `session`.

        Returns:
            The session, with its sandbox started.

        Raises:
            SetupError: An option or an input is wrong, or the sandbox did not start.

        Example:
            ```python
            with agent.session_sync(variables={"rates": {"CHF": 1.07}}, output_dir="out") as session:
                session.run("Convert 100 CHF.")
                print(session.get("rates"))  # {'CHF': 1.07}
            ```
        """
        from roundpen.agent.sync import SyncSession

        return SyncSession(self.session(**_options_in(locals())))

    def run_sync(
        self,
        task: str | Sequence["roundpen.Message | Mapping[str, Any]"] | None = None,
        *,
        input_files: StrPath | Iterable[StrPath] | None = None,
        variables: Mapping[str, Any] | None = None,
        output_dir: StrPath | None = None,
        runs_dir: StrPath | None = None,
        resume: StrPath | None = None,
        at_turn: int | None = None,
        redaction: Redaction | None = None,
        trace_redaction: Redaction = "metadata_only",
        checkpoints: bool = True,
        on_event: OnEvent | None = None,
        max_depth: int = MAX_DEPTH,
        max_children: int = MAX_CHILDREN,
    ) -> "roundpen.RunResult":
        """Open a session, run one task and close the session. It works in a script and in Jupyter.

        Args:
            task: What to do, as text or as messages. Leave it out to go on with a resumed run's last task.
            input_files: As for `session`.
            variables: As for `session`.
            output_dir: As for `session`.
            runs_dir: As for `session`.
            resume: As for `session`.
            at_turn: As for `session`.
            redaction: As for `session`.
            trace_redaction: As for `session`.
            checkpoints: As for `session`.
            on_event: As for `session`.
            max_depth: As for `session`.
            max_children: As for `session`.

        Returns:
            The result. A run that fails or reaches a limit is a result too, so check its `status`.

        Raises:
            SetupError: An option or an input is wrong, or the sandbox did not start.
        """
        session = self.session(**_options_in(locals()))

        async def run() -> "roundpen.RunResult":
            async with session:
                return await session.run(task)

        with anyio.from_thread.start_blocking_portal() as portal:
            return portal.call(run)

    def to_tool(
        self,
        *,
        description: str | None = None,
        system_prompt: str | None = None,
        sandbox: Literal["own", "shared", "fork"] = "own",
        name: str | None = None,
    ) -> "roundpen.Tool":
        """Make this agent a sub-agent: a tool that another agent can hand a task to.

        Args:
            description: What the other agent's model is told that it is for.
            system_prompt: Instructions in place of its own.
            sandbox: With "own" it gets a fresh sandbox and the files that its caller names. With "shared" it works
                on the caller's files. With "fork" it gets a copy of the caller's files and Python variables.
            name: The tool's name. The default is the agent's.

        Returns:
            The tool. Each call's metadata is the sub-agent's `RunResult`.

        Raises:
            SetupError: An argument is wrong.
        """
        from roundpen.session.subagents.tool import SubAgent

        agent = self if system_prompt is None else replace(self, system_prompt=system_prompt)
        return SubAgent.of(agent, name or self.name, description, sandbox)


def _options_in(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {each.name: arguments[each.name] for each in fields(SessionOptions)}
