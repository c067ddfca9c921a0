"""When checkpoints are taken: while the model thinks, and before any of its calls can change the sandbox."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio

from roundpen.agent.state import State
from roundpen.core.errors import SandboxError, describe
from roundpen.core.events import Event, ModelReplied, Notice, TurnFinished
from roundpen.core.tasks import in_background
from roundpen.runs.allowance import Allowance
from roundpen.runs.keeper import Keeper


class Checkpointer:
    """For one agent. One that is skipped or fails loses nothing: a resume runs the calls since the last again.

    `turns` counts the agent's replies in the session, and `is_mid_turn` says that the last is not dealt with.
    """

    def __init__(self, state: State, keeper: Keeper) -> None:
        self.keeper = keeper
        self.turns, self.is_mid_turn = 0, False
        #: A sub-agent has handed its work over, and that is not to be done twice.
        self.is_urgent = False
        self._state, self._allowance = state, Allowance()
        self._taken: anyio.Event | None = None

    def take_in(self, event: Event) -> None:
        if isinstance(event, ModelReplied) and event.purpose == "turn":
            self.turns, self.is_mid_turn = self.turns + 1, True
        elif isinstance(event, TurnFinished):
            self.is_mid_turn = False

    @asynccontextmanager
    async def during_turn(self) -> AsyncIterator[None]:
        assert self._state.sandbox
        while untold := self._state.sandbox.seat.untold:  # saving the variables may have cost the kernel
            self._state.tell_model(str(untold.pop(0)))
        if self._state.run.unfinished or not self._is_due:
            yield
            return
        self._taken = anyio.Event()
        async with in_background(partial(self._take, self.turns)):
            yield
            await self.wait()

    async def wait(self) -> None:
        if self._taken and not self._taken.is_set():
            with self._allowance.waiting():
                await self._taken.wait()

    async def at_stop(self) -> None:
        """A run that stopped short is likely to be resumed."""
        if self._is_due and not self.is_mid_turn:
            await self._take(self.turns)

    @property
    def _is_due(self) -> bool:
        return self.turns > self.keeper.last.turns and (self.is_urgent or self._allowance.has_room)

    async def _take(self, turns: int) -> None:
        self.is_urgent = False
        try:
            with suppress(SandboxError):  # the next call will find it gone, and say so
                await self.keeper.take(turns)
        except Exception as error:
            if self._state.run.first_time("checkpoint"):
                self._state.emit(
                    Notice, text=f"A checkpoint was not saved: {describe(error)}. The run goes on."
                )
        finally:
            if self._taken:
                self._taken.set()
