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
    """The result of `StepAgent.execute`: the sequence of states that it went through, the initial one first.

    However the execution ended, the states that it reached are here.

    Attributes:
        states: The states. Indexing the trace or iterating over it gives the same.
        steps: The steps that were applied. `steps[i]` led from `states[i]` to `states[i + 1]`.
        rejected: The reason for each reply that was not a valid step.
        status: "finished", "max_steps", "invalid_step", "budget_exceeded", or "error" if a model call failed.
            More values may be added.
        error: Why the execution did not finish, or None if it did.
        usage: The calls, tokens and cost, including those of invalid steps.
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
    """An agent for work that is a state machine and needs no tools. Subclass it to give the states and rules.

    The model chooses each step from the current state alone, so the prompt does not grow with the number of steps.
    Any number of executions can run at once. Your methods run on the event loop, so keep them quick.

    A step is invalid if the reply is incomplete, if `validate_step_result` refuses it, or if parsing or validation
    raises `ValueError`, as the extractors do. It is never applied: the model is told why and asked again.

    Args:
        client: The model, as `create_client` returns it, or a config as for `from_config`.
        system_prompt: Instructions that are sent with every step.
        max_steps: The most steps in one execution. The default is 30, or a config's `max_turns`.
        max_retries: How often the model is asked again for one step.
        budget: Limits on the tokens, cost and time of each execution.

    Raises:
        SetupError: A limit or the config is wrong.

    Example:
        ```python
        from roundpen import StepAgent, create_client, extract_fields


        class Countdown(StepAgent[int]):
            def create_initial_state(self, stones):
                return stones

            def generate_step_prompt(self, state):
                return f"{state} stones are left. Reply 'take N', with N from 1 to 3."

            def parse_response(self, reply):
                return extract_fields(reply, {"n": r"take ([0-9]+)"}, types={"n": int})["n"]

            def validate_step_result(self, state, step):
                return 1 <= step <= min(3, state) or f"You cannot take {step}."

            def update_state(self, state, step):
                return state - step

            def is_solved(self, state):
                return state == 0


        trace = Countdown(create_client("openai/gpt-6.1-sol")).execute_sync(7)
        print(trace.status, trace.states)
        ```
    """

    #: Set this to "json", a JSON schema or a pydantic model to have the model give each step as JSON.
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
        """Make a step agent from a config.

        The config's `model`, `system_prompt` and `budget` apply, and `max_turns` is the limit on steps. Its other
        keys are not used.

        Args:
            source: A YAML, JSON or TOML file, a mapping or an `AgentConfig`.
            **overrides: Keys of the config, which win over its own. Also `max_steps` and `max_retries`.

        Returns:
            An instance of this class.

        Raises:
            SetupError: The config cannot be read, or is wrong.
        """
        from roundpen.agent.config import load_config

        own = {name: overrides.pop(name) for name in ("max_steps", "max_retries") if name in overrides}
        return cls(load_config(source, **overrides), **own)

    @abstractmethod
    def create_initial_state(self, *args: Any, **kwargs: Any) -> State:
        """Create the first state of an execution.

        Args:
            *args: The positional arguments of `execute`.
            **kwargs: Its keyword arguments.

        Returns:
            The state, which can be any value that `copy.deepcopy` can copy.
        """

    @abstractmethod
    def generate_step_prompt(self, state: State) -> str:
        """Write the prompt that asks the model for the next step.

        Args:
            state: The current state.

        Returns:
            All that the model needs to choose the step. It sees no earlier prompts or steps.
        """

    @abstractmethod
    def update_state(self, state: State, step: Any) -> State:
        """Apply a valid step to a state.

        Args:
            state: A deep copy of the current state, which you may change and return.
            step: The step, as `parse_response` returned it.

        Returns:
            The next state, which must not be None.
        """

    @abstractmethod
    def is_solved(self, state: State) -> bool:
        """Decide whether the work is done. This is asked of every state, including the first.

        Args:
            state: The current state.

        Returns:
            True to end the execution with the status "finished".
        """

    def get_system_prompt(self) -> str | None:
        """Give the system prompt for the next model call.

        Returns:
            The prompt, or None to send none. The default is the `system_prompt` setting.
        """
        return self.system_prompt

    def parse_response(self, reply: Reply) -> Any:
        """Read the step from the model's reply.

        Args:
            reply: A complete reply.

        Returns:
            The step. The default is the reply's text, or its JSON if there is a `response_format`.

        Raises:
            ValueError: The reply holds no valid step. The model is shown the message and asked again.
        """
        if self.response_format is None:
            return extract_text(reply)
        return extract_json(reply, None if self.response_format == "json" else self.response_format)

    def validate_step_result(self, state: State, step: Any) -> bool | str:
        """Check a step before it is applied. By default every step is allowed.

        Args:
            state: A deep copy of the current state.
            step: The step, as `parse_response` returned it.

        Returns:
            True to allow the step. False refuses it, and so does a string, which the model gets as the reason.

        Raises:
            ValueError: Raise this as another way to refuse the step, with its message as the reason.
        """
        return True

    async def execute(self, *args: Any, **kwargs: Any) -> StepTrace[State]:
        """Take steps until the state is solved, a limit is reached or a model call fails.

        An exception from one of your methods comes out of this one, unless it only marks a step as invalid.

        Args:
            *args: Positional arguments for `create_initial_state`.
            **kwargs: Keyword arguments for it.

        Returns:
            The trace of states and steps. Its `status` says how the execution ended.

        Raises:
            SetupError: The client cannot be set up.
            TypeError: `update_state` returned None.
        """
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
        """Run `execute` and wait for it. It has its own event loop, so it works in a script and in a notebook.

        Args:
            *args: Positional arguments for `create_initial_state`.
            **kwargs: Keyword arguments for it.

        Returns:
            The trace of states and steps. Its `status` says how the execution ended.

        Raises:
            SetupError: The client cannot be set up.
            TypeError: `update_state` returned None.
        """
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
        if reply.finish_reason == "length":
            raise ValueError("The reply was cut off.")
        if not reply.is_complete:
            raise ValueError(
                f"The provider ended the reply early ({reply.finish_detail or reply.finish_reason})."
            )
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
