"""An agent's real tools, for a replay that has been told that it may make the calls which are not on record."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from roundpen.core.errors import SetupError
from roundpen.recording.base import Recorder, keys_of
from roundpen.runs.transcript import Transcript
from roundpen.sandbox.sandbox import Sandbox
from roundpen.session.cell_calls import CellCalls
from roundpen.session.opening import open_tools
from roundpen.session.settings import MAX_CHILDREN, AgentSettings, SessionOptions
from roundpen.session.state import AgentState, RunState, SharedState
from roundpen.session.subagents.tool import SubAgent
from roundpen.session.usage_tracker import UsageTracker


class LiveCalls:
    """The calls get the approval and the budget of `root`. They are not recorded, since a replay writes no record."""

    def __init__(self, root: AgentSettings) -> None:
        if not isinstance(root, AgentSettings):
            raise SetupError(f"call_tools must be the Agent whose tools may be called. It is {root!r}.")
        self._root = root
        self._shared = SharedState(Recorder(SessionOptions()), [], MAX_CHILDREN)
        self._shared.hooks.redactor.add_keys(keys_of(root))
        self._states: dict[str, AgentState] = {}

    @asynccontextmanager
    async def for_cell(
        self, agent: Transcript, cell_id: str, sandbox: Sandbox
    ) -> AsyncIterator[CellCalls | None]:
        """Open the tools of a recorded agent for one of its cells."""
        state = self._state_of(agent.path)
        state.sandbox = sandbox
        for child in agent.children.values():  # a new sub-agent takes no recorded one's name and folder
            name, _, number = child.name.rpartition("-")
            state.delegations[name] = max(state.delegations[name], int(number) if number.isdecimal() else 0)
        async with AsyncExitStack() as stack:
            await open_tools(state, stack)
            yield CellCalls(state, cell_id) if state.stubs else None

    def _state_of(self, path: str) -> AgentState:
        if path not in self._states:
            above, _, label = path.rpartition("/")
            parent = self._state_of(above) if above else None
            agent = _sub_agent(parent.agent, label.rpartition("-")[0]) if parent else self._root
            tracker = UsageTracker(agent.budget, parent.run.tracker if parent else None)
            self._states[path] = AgentState(agent, path, self._shared, parent, RunState(tracker))
        return self._states[path]


def _sub_agent(parent: AgentSettings, name: str) -> AgentSettings:
    for tool in parent.tools or ():
        if isinstance(tool, SubAgent) and tool.name == name:
            return tool.agent
    raise SetupError(f"The run had a sub-agent {name!r}, and {parent.name} has none of that name.")
