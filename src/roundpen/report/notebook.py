"""A run as a Jupyter notebook, with the recorded outputs, that does the same work when it is run."""

import ast
import base64
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from itertools import zip_longest
from typing import Any

from roundpen.core.events import Outcome, ToolFinished, UserAction
from roundpen.core.messages import ToolCall
from roundpen.core.text import printable
from roundpen.report.recorded_tools import RecordedTools
from roundpen.runs.bundle import RunBundle
from roundpen.runs.manifest import Manifest
from roundpen.runs.transcript import Call, TaskRun, Transcript

INPUTS_NAMED = 20
ALTERED = "an API key was taken out of its record"
TIMED_OUT = re.compile(r"^\[Timed out: the timeout was ([\d.]+) s", re.MULTILINE)
KERNEL_DIED = re.compile(r"^The Python kernel .*, and is restarted\.", re.MULTILINE)
OUT_OF_MEMORY = re.compile(r"^\[Out of memory: ", re.MULTILINE)
EXITS = re.compile(r"\b(exit|quit)\(|SystemExit")
NEEDS_SETUP = re.compile(rf"^%%|agent_tools\.|/workspace|{EXITS.pattern}")
#: What a notebook's viewer might fetch or obey: HTML, pictures and links.
ACTIVE_MARKDOWN = re.compile(r"<[^\s\d=]|!\[|\][(:]")
SETUP_MAGIC = """\
# The next cell stands in for the sandbox: it defines %%shell, %%stop_after and agent_tools, and shows figures.
get_ipython().register_magic_function(lambda line, cell: exec(cell, {}), "cell", "setup")"""

Json = dict[str, Any]


@dataclass(frozen=True)
class Code:
    source: str
    call: Call | None = None
    may_fail: bool = False
    is_hidden: bool = False


#: Text is Markdown.
Cell = str | Code


def build_notebook(bundle: RunBundle, root: Transcript) -> Json:
    manifest, recorded = bundle.manifest, RecordedTools(bundle)
    body = list(_agent_cells(root, recorded, depth=0))
    needs_setup = any(
        NEEDS_SETUP.search(cell.source) or (cell.call and cell.call.images)
        for cell in body
        if isinstance(cell, Code)
    )
    cells = [_introduction(manifest), *(_setup(recorded) if needs_setup else ()), *body]
    return {
        "nbformat": 4,
        "nbformat_minor": 5,
        "metadata": {
            "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
            "language_info": {"name": "python"},
            "roundpen": {"run_id": manifest.run_id, "status": manifest.status},
        },
        "cells": [{"id": f"cell-{number}", **_as_json(cell)} for number, cell in enumerate(cells, 1)],
    }


def _introduction(manifest: Manifest) -> str:
    names = list(
        dict.fromkeys(
            file.path.partition("/")[0] for file in (*manifest.inputs, *manifest.empty_input_folders)
        )
    )
    inputs = ", ".join(map(_inline, names[:INPUTS_NAMED])) + " and more" * (len(names) > INPUTS_NAMED)
    where = f"a folder with copies of {inputs}" if inputs else "an empty folder"
    return (
        f"# Run {_inline(manifest.run_id)}\n\n"
        f"The code below was written by {_inline(manifest.model)}, and the outputs are those of the run. "
        f"**Here it has no sandbox**, so read it first. Then run it in {where}."
    )


def _setup(recorded: RecordedTools) -> list[Cell]:
    """Figures are caught by the sandbox's own code, so that they end up in the same files."""
    package = files("roundpen")
    parts = [package / "guest" / "figures.py", package / "report" / "templates" / "setup.ipy"]
    source = "\n\n".join(part.read_text(encoding="utf-8") for part in parts)
    sources = filter(None, [source, recorded.source()])
    return [Code(SETUP_MAGIC), *(Code(f"%%setup\n{each}", is_hidden=True) for each in sources)]


def _agent_cells(agent: Transcript, recorded: RecordedTools, depth: int) -> Iterator[Cell]:
    heading = "#" * min(2 + depth, 6)
    actions = [each.action for each in agent.actions]
    yield from _action_cells(
        agent, recorded, actions[: agent.runs[0].position.actions if agent.runs else None]
    )
    for run, following in zip_longest(agent.runs, agent.runs[1:]):
        owner = f" of {_inline(agent.name)}" if depth else ""
        yield f"{heading} Task{owner}\n\n{_prose(run.start.task)}"
        for turn in run.turns:
            if turn.replied and turn.calls:
                if text := turn.replied.reply.message.content.strip():
                    yield _prose(text)
                for call in turn.calls:
                    if call.request.name not in agent.finish_tools:
                        yield from _call_cells(agent, call, recorded, depth)
        yield f"{heading} Answer{owner}\n\n{_ending(run)}"
        yield from _action_cells(
            agent, recorded, actions[run.position.actions : following.position.actions if following else None]
        )


def _action_cells(
    agent: Transcript, recorded: RecordedTools, actions: Iterable[UserAction]
) -> Iterator[Cell]:
    for action in actions:
        if action.kind == "variables":
            yield f"The user passed in these variables, so define them here: {', '.join(map(_inline, action.names))}."
        elif action.code is not None and action.result:
            request = ToolCall(name="python", arguments={"code": action.code})
            outcome: Outcome = "error" if action.result.is_error else "ok"
            end = ToolFinished(agent="", call=request, result=action.result, outcome=outcome, duration=0)
            yield "The user ran this cell:"
            cell_calls = agent.user_cells.get(action.result.call_id, [])
            yield from _call_cells(
                agent,
                Call(request, end=end, is_altered=action.is_altered, cell_calls=cell_calls),
                recorded,
                0,
            )


def _ending(run: TaskRun) -> str:
    if run.end and run.end.answer:
        return _prose(run.end.answer)
    error = f"\n\n{_fenced(run.end.error)}" if run.end and run.end.error else ""
    return f"There is none. The run's status is `{run.status}`.{error}"


def _call_cells(agent: Transcript, call: Call, recorded: RecordedTools, depth: int) -> Iterator[Cell]:
    name, path = call.request.name, call.text("path")
    from_record = recorded.line_for(agent, call, "agent_tools.workspace.folder")
    if call.child:
        yield from _sub_agent_cells(call, call.child, recorded, depth + 1)
    elif name == "python" and (code := call.text("code")) is not None:
        yield _code_cell(call, code, "python", from_record)
    elif name == "shell" and (command := call.text("command")) is not None:
        yield _code_cell(call, command, "bash")
    elif call.outcome != "ok" or name in ("read_file", "view_image"):
        return
    elif name in ("write_file", "edit_file") and call.is_altered:
        yield f"*The call of {name} for {_inline(path or '')} is not run here: {ALTERED}.*"
    elif name == "write_file" and path and (content := call.text("content")) is not None:
        yield Code(f"agent_tools.write_file({path!r}, {literal(content)})")
    elif name == "edit_file" and path:
        old, new = (literal(_replacement(call, side)) for side in ("old", "new"))
        yield Code(f"agent_tools.edit_file(\n    {path!r},\n    old={old},\n    new={new},\n)")
    else:
        yield f"The agent called {_inline(name)}, which a notebook cannot do again. It got:\n\n{_fenced(call.output)}"
        if from_record:
            yield Code(f"{from_record}  # the files that it saved")


def _code_cell(call: Call, code: str, language: str, first_line: str = "") -> Cell:
    """A cell that failed is run too, since later ones may use what it did before it failed."""
    if reason := _why_not_to_run(call, code, language):
        return f"*Not run here: {reason}.*\n\n{_fenced(code, language)}"
    failed = call.outcome == "error"
    seconds = limit[1] if failed and (limit := TIMED_OUT.search(call.output)) else ""
    if language == "bash":
        return Code(f"%%shell {seconds}".rstrip() + f"\n{code}", call, may_fail=failed)
    magic = f"%%stop_after {seconds}\n" if seconds else ""
    return Code(
        magic + (first_line and f"{first_line}\n") + code, call, may_fail=failed or bool(EXITS.search(code))
    )


def _why_not_to_run(call: Call, code: str, language: str) -> str | None:
    if call.outcome in ("refused", "invalid"):
        return f"the call was {call.outcome}, so it never ran"
    if call.outcome not in ("ok", "error"):
        return "the run stopped before this call ended"
    if call.is_altered:
        return ALTERED
    if not code.strip():
        return "it is empty"
    if call.outcome == "error" and (KERNEL_DIED.search(call.output) or OUT_OF_MEMORY.search(call.output)):
        return "it crashed, or ran out of memory"
    if language == "python" and call.outcome == "error" and not _is_python(code):
        return "it is not valid Python"  # but IPython might run it, as it would "!rm x"
    return None


def _sub_agent_cells(call: Call, child: Transcript, recorded: RecordedTools, depth: int) -> Iterator[Cell]:
    if child.start.sandbox is None:
        yield from _agent_cells(child, recorded, depth)
        return
    mode, end = child.start.handoff or "own", child.runs[-1].end if child.runs else None
    given = _paths(call.request.arguments.get("input_files"))
    inputs = f", inputs={given!r}" if mode == "own" and given else ""
    yield Code(f"agent_tools.start_sub_agent({mode!r}{inputs})")
    yield from _agent_cells(child, recorded, depth)
    outputs = f"outputs={list(end.files)!r}" if mode != "shared" and end and end.files else ""
    yield Code(f"agent_tools.end_sub_agent({outputs})")


def _paths(argument: object) -> list[object]:
    """Models write a list of paths as null, as one path, or as the list's JSON."""
    if isinstance(argument, str):
        with suppress(ValueError, RecursionError):
            if isinstance(decoded := json.loads(argument), list):
                return decoded
        return [argument] if argument else []
    return argument if isinstance(argument, list) else []


def _replacement(call: Call, side: str) -> str:
    """Models also write `old_string`, `old_str` and `old_text`."""
    return next((call.text(name) or "" for name in call.request.arguments if name.startswith(side)), "")


def _is_python(code: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def literal(text: str) -> str:
    """A Python string, over several lines where the text allows."""
    is_plain = printable(text) == text and not re.search(r"'''|>>>|['\\]\Z", text)
    return f"r'''{text}'''" if "\n" in text and is_plain else repr(text)


def _prose(text: str) -> str:
    return _fenced(text) if ACTIVE_MARKDOWN.search(text) else printable(text)


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def _inline(text: str) -> str:
    return "`" + " ".join(printable(text).replace("`", "'").split()) + "`"


def _as_json(cell: Cell) -> Json:
    if isinstance(cell, str):
        return {"cell_type": "markdown", "metadata": {}, "source": cell.splitlines(keepends=True)}
    metadata: Json = {"tags": ["raises-exception"]} if cell.may_fail else {}
    return {
        "cell_type": "code",
        "metadata": metadata | ({"jupyter": {"source_hidden": True}} if cell.is_hidden else {}),
        "source": cell.source.splitlines(keepends=True),
        "execution_count": None,
        "outputs": list(_outputs(cell.call)) if cell.call else [],
    }


def _outputs(call: Call) -> Iterator[Json]:
    if call.output != "(no output)":
        lines = f"{printable(call.output)}\n".splitlines(keepends=True)
        yield {"output_type": "stream", "name": "stdout" if call.outcome == "ok" else "stderr", "text": lines}
    for image in call.images:
        if image.media_type in ("image/png", "image/jpeg"):
            data = {image.media_type: base64.b64encode(image.data).decode()}
            yield {"output_type": "display_data", "metadata": {}, "data": data}
