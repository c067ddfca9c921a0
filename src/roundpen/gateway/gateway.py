"""The gateway of one run: its routes, its budget, and when the run has to stop."""

import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from http import HTTPStatus

import anyio

from roundpen.core.budget import Budget
from roundpen.core.errors import ModelError, SandboxError
from roundpen.core.events import Status
from roundpen.core.usage import Usage
from roundpen.gateway.call import ModelCall
from roundpen.gateway.journal import Journal
from roundpen.gateway.server import Exchange, RefusedError, error_body
from roundpen.gateway.upstream import CHAT, MESSAGES, RESPONSES, Upstream
from roundpen.sandbox.network.ports import Client, serve_port
from roundpen.sandbox.sandbox import Sandbox
from roundpen.session.usage_tracker import UsageTracker

ROUTES = {
    path: dialect
    for dialect in (CHAT, RESPONSES, MESSAGES)
    for path in (dialect.path, dialect.counting_path)
    if path
}
#: More requests than this wait for their turn, unread.
MAX_REQUESTS = 8
#: Seconds that the gateway waits for the calls that are still under way when the agent ends.
LAST_CALLS_WAIT = 10.0
MAX_WARNINGS = 5


class Gateway:
    """Serves one run of an agent.

    Attributes:
        journal: The record of the calls.
        warnings: Reasons to doubt the run's score or its usage.
        stopped: Set once the agent will get no more replies. Either `limit` or `error` then says why.
        limit: The status and the words for the limit at which a call was refused.
        error: A failure in which the agent had no part.
    """

    def __init__(self, upstream: Upstream, journal: Journal, budget: Budget, max_turns: int | None) -> None:
        self.journal, self.warnings, self.stopped = journal, list[str](), anyio.Event()
        self.limit: tuple[Status, str] | None = None
        self.error: ModelError | None = None
        self._upstream, self._max_turns, self._turns = upstream, max_turns, 0
        self._budget, self._tracker = budget, UsageTracker(budget)
        self._requests = anyio.Semaphore(MAX_REQUESTS)
        # What a call uses is known only at its end, so under a budget the next one waits for that.
        self._call_slots = 1 if budget.tokens or budget.cost else MAX_REQUESTS
        self._calls = anyio.Semaphore(self._call_slots)
        self._key, self._needs_key, self._is_closed = f"roundpen-{secrets.token_hex(16)}", False, False
        #: The last call, if the server broke off its reply or it was still being retried at the end.
        self._unanswered: ModelCall | None = None

    @property
    def usage(self) -> Usage:
        return self._tracker.usage

    @asynccontextmanager
    async def serving(self, sandbox: Sandbox) -> AsyncIterator[dict[str, str]]:
        """Serve a sandbox until the block ends. Yields the variables that lead an agent to the gateway."""
        self._needs_key = sandbox.settings.network == "open"  # its loopback may then be the host's
        async with serve_port(sandbox.channel, self._serve) as port:
            url, model = f"http://{port.host}:{port.number}", self._upstream.model_slug
            yield {
                **port.env,
                **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/v1"),
                "ANTHROPIC_BASE_URL": url,
                **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), self._key),
                **dict.fromkeys(("ROUNDPEN_MODEL", "ANTHROPIC_MODEL"), model),
            }
            self._is_closed = True
            with anyio.move_on_after(LAST_CALLS_WAIT):
                for _ in range(self._call_slots):
                    await self._calls.acquire()
        if self._unanswered and not self.stopped.is_set():
            await self._find_blame(self._unanswered)
        if not (self._turns or self.error):
            self._warn("The agent got no reply from the model through the gateway.")

    async def _serve(self, client: Client) -> None:
        exchange = Exchange(client)
        async with anyio.create_task_group() as group:
            group.start_soon(exchange.deliver)
            # These errors mean that the program hung up before it had sent its request.
            with closing(exchange), suppress(SandboxError, OSError):
                await self._handle(exchange)

    async def _handle(self, exchange: Exchange) -> None:
        try:
            await exchange.read_head()
            path = self._route(exchange)
            async with self._requests:
                call = await ModelCall.read(exchange, ROUTES[path], path)
                if call.generates:
                    await self._generate(call, exchange)
                else:
                    self._check_is_open()
                    await self._upstream.forward(call, exchange)
                exchange.close()
                await exchange.delivered.wait()  # an unread reply keeps its place, which bounds memory
        except RefusedError as refusal:
            if not (self.stopped.is_set() or self._is_closed) and exchange.method == "POST":
                self._warn(f"A request was refused. {refusal}")
            exchange.respond(refusal.status, error_body(str(refusal)))

    def _route(self, exchange: Exchange) -> str:
        given = (
            exchange.headers.get("authorization", "").rpartition(" ")[2],
            exchange.headers.get("x-api-key"),
        )
        if self._needs_key and not any(
            secrets.compare_digest((key or "").encode(), self._key.encode()) for key in given
        ):
            raise RefusedError("The key is not the one in $OPENAI_API_KEY.", HTTPStatus.UNAUTHORIZED)
        if exchange.method != "POST" or (path := exchange.path.removeprefix("/v1")) not in ROUTES:
            routes = ", ".join(f"/v1{path}" for path in ROUTES)
            message = (
                f"The gateway has no {exchange.method:.20} {exchange.path:.100}. It takes POST at {routes}."
            )
            raise RefusedError(message, HTTPStatus.NOT_FOUND)
        return path

    async def _generate(self, call: ModelCall, exchange: Exchange) -> None:
        async with self._calls:
            self._take_turn()
            call.started = time.time()
            try:
                failure = await self._upstream.forward(call, exchange)
            except ModelError as error:
                self._fail(error)
                raise RefusedError("The model cannot be reached.", HTTPStatus.BAD_GATEWAY) from None
            except anyio.get_cancelled_exc_class():
                self._unanswered = call if call.failure else self._unanswered
                raise
            finally:
                self._turns -= not (call.reply or call.usage.calls)
                self._record(call)
        if not failure:
            self._unanswered = None
        elif exchange.is_streaming and failure.fault in ("service", "settings"):
            self._unanswered, call.was_broken_off = call, True

    def _take_turn(self) -> None:
        if not self.stopped.is_set() and not self._is_closed:
            if exceeded := self._tracker.exceeded():
                self.limit = "budget_exceeded", exceeded
            elif self._max_turns and self._turns >= self._max_turns:
                self.limit = "max_turns", f"The limit of {self._max_turns} model calls is reached."
            if self.limit:
                self.stopped.set()
        self._check_is_open()
        self._turns += 1

    def _check_is_open(self) -> None:
        if self.limit:
            raise RefusedError(self.limit[1], HTTPStatus.PAYMENT_REQUIRED)
        if self.error or self._is_closed:
            raise RefusedError("The gateway has stopped.", HTTPStatus.SERVICE_UNAVAILABLE)

    def _record(self, call: ModelCall) -> None:
        self._tracker.record(self.journal.agent, call.usage)
        self.journal.add_call(call)
        if call.failure:
            self._warn(f"A call to /v1{call.path} failed: {call.failure}.")
        if call.is_estimated:
            self._warn("The server stated no usage for a call, so tokens and cost include an estimate.")
        if self._budget.cost and call.usage.calls and call.usage.cost is None:
            self._stop_for_unknown_cost(call)

    def _stop_for_unknown_cost(self, call: ModelCall) -> None:
        """An agent can cut a call short before its bill arrives, so only a first, whole reply shows a wrong set-up."""
        if call.reply and self.usage == call.usage:
            message = f"The cost budget cannot be enforced, since the price of {self._upstream.model_slug} is unknown."
            self._fail(ModelError(f"{message} Give the model prices, or limit tokens.", fault="settings"))
        elif not self.stopped.is_set() and not self._is_closed:
            self.limit = "budget_exceeded", "The cost of a call is unknown, so the budget may be used up."
            self.stopped.set()

    async def _find_blame(self, last: ModelCall) -> None:
        """The agent ended without its last reply. Fail if that reply comes whole now, or if the server is down."""
        again = replace(last, usage=Usage(), failure=None)
        self.journal.add_notice("The gateway called the model itself, to see why the last call had failed.")
        try:
            if last.was_broken_off and not await self._upstream.forward(again, None):
                raise ModelError(f"The server broke off the agent's last reply: {last.failure}.")
            await self._upstream.probe(again)
        except ModelError as error:
            self._fail(error)
        finally:
            self._tracker.record(self.journal.agent, again.usage)
            self.journal.add_call(replace(again, reply=None, messages=[]))

    def _fail(self, error: ModelError) -> None:
        self.error = self.error or error
        self.stopped.set()

    def _warn(self, text: str) -> None:
        self.journal.add_notice(text)
        if text not in self.warnings and len(self.warnings) < MAX_WARNINGS:
            self.warnings.append(text)
