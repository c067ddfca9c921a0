"""An agent for work that is a state machine: no tools, and one model call for each step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Literal, Self, TypeVar, cast, overload
from warnings import warn

import anyio

import roundpen
from roundpen.clients.extractors import extract_json, extract_text
from roundpen.clients.replies import judge
from roundpen.core.budget import Budget
from roundpen.core.client import ClientAdapter, LLMClient, Reply, Request, ResponseFormat
from roundpen.core.errors import ModelError, RoundpenWarning, SetupError, describe
from roundpen.core.messages import Message, SystemMessage, UserMessage
from roundpen.core.text import clip
from roundpen.core.usage import Usage
from roundpen.core.validation import StrPath
from roundpen.session.usage_tracker import UsageTracker

State = TypeVar("State")
StepStatus = Literal["finished", "max_steps", "invalid_step", "budget_exceeded", "error"]


@dataclass(kw_only=True)
class StepTrace(Sequence[State]):
    """The states that one `execute` went through, the initial one first. `steps[i]` led from `trace[i]`.

    `rejected` has the reason for each reply that was not applied, and `usage` counts those calls too.
    """

    states: list[State]
    steps: list[Any] = field(default_factory=list)
    rejected: list[str] = field(default_factory=list)
    status: StepStatus = "finished"
    error: str | None = None
    usage: Usage = field(default_factory=Usage)

    @overload
    def __getitem__(self, index: int) -> State: ...
    @overload
    def __getitem__(self, index: slice) -> list[State]: ...
    def __getitem__(self, index: int | slice) -> State | list[State]:
        return self.states[index]

    def __len__(self) -> int:
        return len(self.states)


class StepAgent(ABC, Generic[State]):
    """A subclass describes a state machine, and the model chooses each step from the current state alone.

    `client` is a client, or a config as for `Agent.from_config`. After an invalid step the model is told why
    and asked again, `max_retries` times in a row at most. Any number of executions can run at once.
    """

    #: Set this to have the model answer in JSON, and each step parsed from that.
    response_format: ResponseFormat | None = None

    def __init__(
        self,
        client: "LLMClient | StrPath | Mapping[str, Any] | roundpen.AgentConfig",
        *,
        system_prompt: str | None = None,
        max_steps: int | None = None,
        max_retries: int = 3,
        budget: Budget | None = None,
    ) -> None:
        if not hasattr(client, "generate"):
            from roundpen.agent.config import build_client, load_config

            config = load_config(client, system_prompt=system_prompt, budget=budget)
            client, system_prompt = build_client(config), config.system_prompt
            max_steps = config.max_turns if max_steps is None else max_steps
            budget = Budget(**config.budget.given())
        self.client, self.system_prompt, self.budget = cast(LLMClient, client), system_prompt, budget
        self.max_steps, self.max_retries = 30 if max_steps is None else max_steps, max_retries
        for name, least in (("max_steps", 1), ("max_retries", 0)):
            if type(value := getattr(self, name)) is not int or value < least:
                raise SetupError(f"{name} must be a whole number, {least} or more. It is {value!r}.")

    @classmethod
    def from_config(
        cls, source: "StrPath | Mapping[str, Any] | roundpen.AgentConfig", /, **overrides: Any
    ) -> Self:
        """`overrides` are keys of the config, `max_steps` and `max_retries`."""
        from roundpen.agent.config import load_config

        own = {name: overrides.pop(name) for name in ("max_steps", "max_retries") if name in overrides}
        return cls(load_config(source, **overrides), **own)

    @abstractmethod
    def create_initial_state(self, *args: Any, **kwargs: Any) -> State:
        """The first state, from the arguments of `execute`. States have to survive `copy.deepcopy`."""

    @abstractmethod
    def generate_step_prompt(self, state: State) -> str:
        """All that the model needs to choose the next step. It sees no earlier ones."""

    @abstractmethod
    def update_state(self, state: State, step: Any) -> State:
        """The state after a valid step. `state` is a copy, which may be changed and returned."""

    @abstractmethod
    def is_solved(self, state: State) -> bool: ...

    def get_system_prompt(self) -> str | None:
        return self.system_prompt

    def parse_response(self, reply: Reply) -> Any:
        """The step in a reply. A `ValueError`, such as an extractor's, makes it invalid."""
        if self.response_format is None:
            return extract_text(reply)
        return extract_json(reply, None if self.response_format == "json" else self.response_format)

    def validate_step_result(self, state: State, step: Any) -> bool | str:
        """True allows the step. A string or a `ValueError` is the reason for refusing it."""
        return True

    async def execute(self, *args: Any, **kwargs: Any) -> StepTrace[State]:
        """Take steps until the state is solved or a limit is reached. The trace's `status` says which."""
        trace = StepTrace(states=[self.create_initial_state(*args, **kwargs)])
        tracker = UsageTracker(self.budget)
        async with ClientAdapter(self.client).connected():
            with tracker.clock_running() as seconds, anyio.move_on_after(seconds) as clock:
                try:
                    trace.status, trace.error = await self._solve(trace, tracker)
                except ModelError as error:
                    trace.status, trace.error = "error", describe(error)
        if clock.cancelled_caught:
            trace.status, trace.error = "budget_exceeded", tracker.exceeded()
        trace.usage = tracker.usage
        return trace

    def execute_sync(self, *args: Any, **kwargs: Any) -> StepTrace[State]:
        """`execute` on an event loop of its own, so it works anywhere."""
        with anyio.from_thread.start_blocking_portal() as portal:
            return portal.call(partial(self.execute, *args, **kwargs))

    async def _solve(self, trace: StepTrace[State], tracker: UsageTracker) -> tuple[StepStatus, str | None]:
        corrections: list[tuple[Message, Message]] = []
        while not self.is_solved(state := trace[-1]):
            if len(trace.steps) >= self.max_steps:
                return "max_steps", f"It is not solved after {self.max_steps} steps."
            if len(corrections) > self.max_retries:
                return "invalid_step", f"No valid step in {len(corrections)} tries. {trace.rejected[-1]}"
            if reason := tracker.exceeded():
                return "budget_exceeded", reason
            reply = await self._ask(state, corrections, tracker)
            try:
                step = self._valid_step(state, reply)
            except ValueError as error:
                trace.rejected.append(clip(str(error), 2000))
                corrections.append(_correction(reply, trace.rejected[-1]))
                continue
            if (following := self.update_state(deepcopy(state), step)) is None:
                raise TypeError("update_state returned None. Return the new state.")
            trace.states.append(following)
            trace.steps.append(step)
            corrections.clear()
        return "finished", None

    async def _ask(
        self, state: State, corrections: list[tuple[Message, Message]], tracker: UsageTracker
    ) -> Reply:
        system = self.get_system_prompt()
        messages: list[Message] = [SystemMessage(content=system)] if system else []
        messages.append(UserMessage(content=self.generate_step_prompt(state)))
        messages += [message for pair in corrections for message in pair]
        request = Request(messages, response_format=self.response_format)
        reply = judge(await ClientAdapter(self.client).generate(request))
        tracker.record(type(self).__name__, reply.usage)
        if unmetered_limit := tracker.unmetered_limit(reply.usage):
            warn(
                f"For {self.client.model_slug}, the budget's {unmetered_limit}.",
                RoundpenWarning,
                stacklevel=1,
            )
        return reply

    def _valid_step(self, state: State, reply: Reply) -> Any:
        if not reply.is_complete:
            raise ValueError("The reply was cut off.")
        step = self.parse_response(reply)
        verdict = self.validate_step_result(deepcopy(state), step)
        if isinstance(verdict, str) or not verdict:
            raise ValueError(verdict or "That step is not valid in this state.")
        return step


def _correction(reply: Reply, reason: str) -> tuple[Message, Message]:
    """Providers reject a history with an empty message in it, or with calls that have no results."""
    said = {"content": reply.message.content.strip() or "(no reply)", "tool_calls": ()}
    return reply.message.model_copy(update=said), UserMessage(
        content=f"{reason}\nNothing changed. Try again."
    )
