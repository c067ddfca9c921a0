"""From the ways in which a job's agents can be given, to solvers with names of their own."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from roundpen.agent.agent import Agent
from roundpen.agent.config import AgentConfig, ConfigSource, load_config
from roundpen.bench.solvers.agent import ConfigSolver, ObjectSolver
from roundpen.bench.solvers.script import Nop, Oracle, Solver
from roundpen.clients.registry import EXAMPLE_MODEL
from roundpen.core.errors import SetupError

AgentSource = Agent | Solver | ConfigSource


def load_solvers(agents: AgentSource | Iterable[AgentSource]) -> list[Solver]:
    is_one = isinstance(agents, str | os.PathLike | Mapping | AgentConfig) or not isinstance(agents, Iterable)
    solvers = [_player(each) for each in ([agents] if is_one else agents)]  # type: ignore[union-attr, arg-type]
    if not solvers:
        raise SetupError("A job needs an agent.")
    if twice := [name for name, count in Counter(solver.name for solver in solvers).items() if count > 1]:
        raise SetupError(f"Two agents are named {twice[0]!r}. Give each a name of its own.")
    return solvers


def _player(agent: AgentSource) -> Solver:
    if isinstance(agent, Solver):
        return agent
    if isinstance(agent, Agent):
        return ObjectSolver(agent.name, agent)
    if agent in ("oracle", "nop"):
        return Oracle() if agent == "oracle" else Nop()
    if isinstance(agent, str) and not Path(agent).suffix:
        raise SetupError(f"There is no agent {agent!r}. Use oracle, nop or the path of a config.")
    config = load_config(agent)
    if not config.model.name:
        raise SetupError(
            f"{config.source or 'The config'} names no model. Give one, such as {EXAMPLE_MODEL}."
        )
    return ConfigSolver(name_of(config), config)


def name_of(config: AgentConfig) -> str:
    """Its own name, or else its file's, or else its model's."""
    if "name" in config.model_fields_set:
        return config.name
    return Path(config.source).stem if config.source else config.model.name or config.name
