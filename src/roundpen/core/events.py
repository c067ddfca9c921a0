"""What happens in a session, as it happens. New kinds of event, and new fields, may be added."""

import time
from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field

from roundpen.core.claims import Claim
from roundpen.core.client import Reply, ToolSpec
from roundpen.core.messages import Message, Text, ToolCall, ToolMessage
from roundpen.core.record import Record
from roundpen.core.usage import Usage

Status = Literal["finished", "max_turns", "budget_exceeded", "cancelled", "error"]
Outcome = Literal["ok", "error", "invalid", "refused", "interrupted"]
Purpose = Literal["turn", "summary"]


class Event(Record):
    """The base of all events. `roundpen.events` has each kind.

    Attributes:
        type: The kind of event, such as "tool_finished".
        agent: The agent's place in the tree of agents, such as "lead/plotter-1".
        time: When it happened, as a Unix time.
    """

    type: str
    agent: str
    time: float = Field(default_factory=time.time)


Listener = Callable[[Event], object]


class Stub(Record):
    """A tool as a function of `tools` in a kernel. Each parameter is a name, a type, and any default, as Python."""

    name: Text
    doc: Text
    parameters: tuple[tuple[Text, Text, Text | None], ...]
    returns: Text
    is_fork: bool = False


class AgentStarted(Event):
    """An agent's sandbox and tools are ready.

    `finish_tools` names those of `tools` that end a run. In a record that names none, it is the last tool.
    A sub-agent was started by its parent's call `call_id`, and `handoff` is "own", "shared" or "fork".
    `instructions` is the agent's `system_prompt`, or None in a record that does not say. `command` is set for
    another project's agent, whose model calls went through the gateway. Its tools are its own, and not Roundpen's.
    `stubs` are the tools that its code can call.
    """

    type: Literal["agent_started"] = "agent_started"
    model: str
    tools: tuple[ToolSpec, ...]
    sandbox: dict[str, str] | None
    inputs: tuple[Text, ...]
    call_id: str | None = None
    handoff: str | None = None
    backend: str | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    instructions: Text | None = None
    finish_tools: tuple[str, ...] = ()
    command: Text | None = None
    stubs: tuple[Stub, ...] = ()


class AgentResumed(Event):
    """In place of `AgentStarted`, for an agent that goes on from its record in a new sandbox.

    Once a resume has changed the agent's `instructions`, `system_message` replaces the conversation's first.
    """

    type: Literal["agent_resumed"] = "agent_resumed"
    model: str
    sandbox: dict[str, str] | None
    call_id: str | None = None
    instructions: Text | None = None
    system_message: Text | None = None
    stubs: tuple[Stub, ...] = ()


class RunStarted(Event):
    """An agent has been given a task. With `resumed`, it goes on with one that was interrupted."""

    type: Literal["run_started"] = "run_started"
    task: Text
    max_turns: int
    resumed: bool = False


class UserAction(Record):
    """What the user did to the sandbox between two turns.

    They passed in the "variables" `names`, which the record holds under `sha256`, or added the "files" `names`,
    or ran their own "code", which gave `result` and the outputs `names` on the host.
    """

    kind: Literal["variables", "files", "code"]
    names: tuple[Text, ...] = ()
    sha256: str | None = None
    code: Text | None = None
    result: ToolMessage | None = None
    #: Whether an API key was removed from the recorded `code`.
    is_altered: bool = False


class MessageAdded(Event):
    """A message joined the conversation, other than a model's reply or a tool's result.

    If the message tells the model of something that the user did, `action` says what. `is_sent` marks a message
    from `Session.send`.
    """

    type: Literal["message_added"] = "message_added"
    message: Message
    is_task: bool = False
    action: UserAction | None = None
    is_sent: bool = False


class TurnStarted(Event):
    """A turn begins: one model call and the tool calls that it asks for. A run's turns count from 1."""

    type: Literal["turn_started"] = "turn_started"
    turn: int


class ModelStarted(Event):
    """The model is being called, for a "turn" or for a "summary" of older turns."""

    type: Literal["model_started"] = "model_started"
    purpose: Purpose


class TextStreamed(Event):
    """A piece of the reply that is on its way."""

    type: Literal["text_streamed"] = "text_streamed"
    text: Text


class ModelReplied(Event):
    """The model has replied. Unless it is a summary, the reply's message joins the conversation.

    In a journal, `altered_calls` has the ids of the calls from whose arguments an API key was removed.
    """

    type: Literal["model_replied"] = "model_replied"
    purpose: Purpose
    reply: Reply
    altered_calls: tuple[str, ...] | None = None


class ToolStarted(Event):
    """A call is about to be checked and run. A `ToolFinished` follows, whether it runs or not.

    If code made the call, `parent_call_id` is the id of its cell's call, and `fingerprint` is a hash of its name
    and arguments. In `call`, long arguments are then shortened, and a table or an array is only described.
    """

    type: Literal["tool_started"] = "tool_started"
    call: ToolCall
    parent_call_id: str | None = None
    fingerprint: str | None = None


class ToolFinished(Event):
    """The call `call` has ended, after `duration` seconds.

    `outcome` is "ok", "error" if the tool failed, "invalid" or "refused" if it was not run, or "interrupted".
    A turn's results join the conversation in the order of its calls, whichever finished first. If the result was too
    long for the model, `uncut` is all of its text. A journal does not hold that.

    A call from code has a `parent_call_id`. Its `result` is only a summary, and joins no conversation.
    `stored_value` and `stored_files` are for the record, which keeps what the call gave the sandbox.
    Its tool may also have looked into the sandbox (`read_sandbox`), or changed it by itself (`used_sandbox`).
    """

    type: Literal["tool_finished"] = "tool_finished"
    call: ToolCall
    result: ToolMessage
    outcome: Outcome
    duration: float
    parent_call_id: str | None = None
    stored_value: str | None = None
    stored_files: str | None = None
    read_sandbox: bool = False
    used_sandbox: bool = False
    uncut: Text | None = Field(default=None, exclude=True, repr=False)


class FilesWritten(Event):
    """A call created or changed these files of the workspace. Only a recorded session looks."""

    type: Literal["files_written"] = "files_written"
    turn: int
    tool: Text
    call_id: str
    paths: tuple[Text, ...]


class CallRedone(Event):
    """A resumed session ran a finished call again, because no checkpoint held its effects."""

    type: Literal["call_redone"] = "call_redone"
    call: ToolCall
    outcome: Outcome
    duration: float


class NetworkRefused(Event):
    """The sandbox tried to reach a host that its allow-list does not let it."""

    type: Literal["network_refused"] = "network_refused"
    host: Text
    port: int
    reason: Text


class ContextCompacted(Event):
    """The conversation is now `messages`. Without a summary, long results were only shortened."""

    type: Literal["context_compacted"] = "context_compacted"
    messages: tuple[Message, ...]
    summarised: bool


class TurnFinished(Event):
    """The turn's reply has been dealt with."""

    type: Literal["turn_finished"] = "turn_finished"
    turn: int


class TaskUndone(Event):
    """The agent's last task was taken back, with all that followed it. Only a record has this event."""

    type: Literal["task_undone"] = "task_undone"
    task: Text


class RunBranched(Event):
    """The events so far were copied from the first `turn` turns of the run `parent`, without their usage.

    Only a record has this event.
    """

    type: Literal["run_branched"] = "run_branched"
    parent: Text
    turn: int


class Notice(Event):
    """Something that the user should know."""

    type: Literal["notice"] = "notice"
    text: Text


class RunFinished(Event):
    """A run has ended. `usage` includes the agent's sub-agents. `named` are the outputs as the model named them.

    `claims` are as in `RunResult`, or None in a record that does not have them.
    """

    type: Literal["run_finished"] = "run_finished"
    status: Status
    answer: Text | None
    error: Text | None
    files: tuple[Text, ...]
    named: tuple[Text, ...] = ()
    omitted: dict[Text, Text] = Field(default_factory=dict)
    usage: Usage
    claims: tuple[Claim, ...] | None = None
