import inspect
import re
import subprocess
import sys
import typing
from collections.abc import AsyncIterator
from pathlib import Path

import pydantic
import pytest

import roundpen
from roundpen.agent.config.schema import Section
from roundpen.runs.bundle import KINDS
from tests.support.public_api import parameters_of, public_objects

HERE = Path(__file__).parent
PUBLIC = dict(public_objects())
#: Members that Roundpen's other packages use. They are not part of the API.
UNDOCUMENTED = {
    "attach",
    "check_is_alive",
    "end_processes",
    "once_it_has_inputs",
    "prepare_for_tests",
    "start_over",
    "stop_commands",
    "wait_for_inputs",
    "waiting_for",
    "watched_by",
    "with_bridge",
    "without_waiting",
    "finish_tools",
    "for_code",
    "has_typed_result",
    "check",
    "ready",
    "solve",
}
CALLABLES = {
    name: value
    for name, value in PUBLIC.items()
    if (inspect.isroutine(value) or inspect.isclass(value))
    and value.__module__.startswith("roundpen")
    and name.rpartition(".")[2] not in UNDOCUMENTED
    and ".SandboxConformance." not in name
}
#: Programs are handed these, and do not make them.
NOT_CONSTRUCTED = {
    "roundpen.Run",
    "roundpen.Sandbox",
    "roundpen.Session",
    "roundpen.SyncSession",
    "roundpen.bench.Job",
}


def test_every_released_name_still_takes_its_arguments():
    released = [line.split() for line in (HERE / "version_1/samples/api.txt").read_text().splitlines()]
    assert [name for name, *_ in released if name not in PUBLIC] == []
    lost = {name: set(parameters) - set(parameters_of(PUBLIC[name])) for name, *parameters in released}
    assert {name: parameters for name, parameters in lost.items() if parameters} == {}


def test_naming_the_agent_a_client_and_the_backends_loads_no_sdk():
    names = "Agent, ChatCompletionsClient, LiteLLMClient, DockerCodeExecToolProvider, E2BCodeExecToolProvider"
    code = f"import sys; from roundpen import {names}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert loaded.isdisjoint(
        {"openai", "litellm", "docker", "e2b", "mcp", "opentelemetry", "genai_prices", "rich"}
    )


def test_every_kind_of_event_is_exported():
    assert {getattr(roundpen.events, name) for name in roundpen.events.__all__} == {
        roundpen.Event,
        *KINDS.values(),
    }


def test_the_annotations_of_every_public_callable_can_be_read():
    unreadable = []
    for name, value in CALLABLES.items():
        try:
            for each in (value, value.__init__) if inspect.isclass(value) else (value,):
                typing.get_type_hints(each)
        except NameError as error:
            unreadable.append(f"{name}: {error}")
    assert unreadable == []


def gaps_in_docstring(name, value):
    is_class = inspect.isclass(value)
    if value is roundpen.FinishParams:  # a docstring would enter the tool's schema
        return []
    if not (text := vars(value).get("__doc__") if is_class else inspect.getdoc(value)):
        return ["a docstring"]
    if is_class and issubclass(value, Section):  # the page on configs describes their keys
        return []
    if is_class and issubclass(value, pydantic.BaseModel):
        value.model_rebuild()  # it has no signature until it is first used
    if is_class:  # the arguments may be those of a base class
        text = " ".join(each.__doc__ or "" for each in value.__mro__)
    if name in NOT_CONSTRUCTED or (is_class and issubclass(value, roundpen.Event)):
        return []
    names = {each.rpartition(":")[2] for each in parameters_of(value)} - {"self", "role"}
    gaps = sorted(each for each in names if not re.search(rf"\b{each}:|`{each}`", text))
    returns = not is_class and inspect.signature(value).return_annotation not in (
        None,
        "None",
        AsyncIterator[None],
    )
    return gaps + ["its result"] * (returns and not re.search(r"Returns:|Yields:|^Return |^Yield ", text))


def test_every_public_callable_describes_its_arguments_and_its_result():
    gaps = {name: gaps_in_docstring(name, value) for name, value in CALLABLES.items()}
    assert {name: missing for name, missing in gaps.items() if missing} == {}


@pytest.mark.parametrize("method", [roundpen.Agent.run_sync, roundpen.Agent.session_sync])
def test_a_blocking_method_spells_out_the_options_of_a_session(method):
    session, run_sync = (inspect.signature(each).parameters for each in (roundpen.Agent.session, method))
    assert dict(session) == {name: each for name, each in run_sync.items() if name != "task"}


@pytest.mark.timeout(600)
def test_a_typical_program_passes_a_strict_type_check_and_its_mistakes_do_not():
    """Each mistake has a `type: ignore`, which mypy reports if there is no error under it."""
    command = [sys.executable, "-m", "mypy", "--strict", "tests/typical_program.py"]
    checked = subprocess.run(command, cwd=HERE.parent, capture_output=True, text=True, check=False)
    assert checked.returncode == 0, checked.stdout
