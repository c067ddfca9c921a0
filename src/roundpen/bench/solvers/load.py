"""Turns the `agents` of `run_job` into solvers, each with a name of its own."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from roundpen.agent.agent import Agent
from roundpen.agent.config import AgentConfig, ConfigSource, load_config
from roundpen.bench.base import Solver
from roundpen.bench.solvers.agent import ConfigSolver, ObjectSolver
from roundpen.bench.solvers.script import Nop, Oracle
from roundpen.clients.registry import EXAMPLE_MODEL
from roundpen.core.errors import SetupError

AgentSource = Agent | Solver | ConfigSource
#: The solvers that can be given by name, as in `--agent oracle`.
BY_NAME: dict[str, type[Solver]] = {Oracle.name: Oracle, Nop.name: Nop}


def load_solvers(agents: AgentSource | Iterable[AgentSource]) -> list[Solver]:
    is_one = isinstance(agents, str | os.PathLike | Mapping | AgentConfig) or not isinstance(agents, Iterable)
    solvers = [_load(each) for each in ([agents] if is_one else agents)]  # type: ignore[union-attr, arg-type]
    if not solvers:
        raise SetupError("A job needs an agent.")
    if twice := [name for name, count in Counter(solver.name for solver in solvers).items() if count > 1]:
        raise SetupError(f"Two agents are named {twice[0]!r}. Give each a name of its own.")
    return solvers


def _load(agent: AgentSource) -> Solver:
    if isinstance(agent, Solver):
        return agent
    if isinstance(agent, Agent):
        return ObjectSolver(agent.name, agent)
    if isinstance(agent, str) and agent in BY_NAME:
        return BY_NAME[agent]()
    if isinstance(agent, str) and not Path(agent).suffix:
        raise SetupError(f"There is no agent {agent!r}. Use {', '.join(BY_NAME)} or the path of a config.")
    config = load_config(agent)
    if not config.model.name:
        raise SetupError(
            f"{config.source or 'The config'} names no model. Give one, such as {EXAMPLE_MODEL}."
        )
    return ConfigSolver(name_of(config), config)


def name_of(config: AgentConfig) -> str:
    """Return the name that a config gives its agent, or else the name of its file, or else that of its model."""
    if "name" in config.model_fields_set:
        return config.name
    return Path(config.source).stem if config.source else config.model.name or config.name
