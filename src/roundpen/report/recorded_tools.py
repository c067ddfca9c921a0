"""Python source that stands in for `tools` in an exported notebook or script, and answers from the record."""

import base64
import json
import zlib
from importlib.resources import files
from typing import Any

from roundpen.runs.bundle import RunBundle
from roundpen.runs.stored_values import load_files, load_value
from roundpen.runs.transcript import Call, Transcript

#: The kernel's own code, so that the functions and their values are as they were. Each needs those before it.
MODULES = ("wire", "tables", "values", "bridge")


class RecordedTools:
    """Collects the results that an export needs. Put `line_for` before each call's code, and `source` before all."""

    def __init__(self, bundle: RunBundle) -> None:
        self._bundle = bundle
        self._steps: list[dict[str, Any]] = []
        self._stubs: dict[str, list[dict[str, Any]]] = {}

    def line_for(self, agent: Transcript, call: Call, folder: str = "") -> str:
        """The statement that a call needs from the record, or "".

        It gives a cell its `tools`, or writes the files that another tool gave the sandbox. `folder` is an
        expression for the workspace, if that is not the folder in which the export starts.
        """
        code, written = call.text("code") or "", self._files_of(call)
        uses_tools = agent.stubs and call.request.name == "python" and (call.cell_calls or "tools" in code)
        if not (uses_tools or written):
            return ""
        self._stubs[agent.path] = [stub.model_dump() | {"is_fork": False} for stub in agent.stubs]
        calls = [self._result_of(each) for each in call.cell_calls]
        self._steps.append({"agent": agent.path, "calls": calls, "files": written})
        return f"recorded_calls({len(self._steps)}{f', {folder}' * bool(folder)})"

    def source(self) -> str:
        """Code that needs only the standard library and defines the builtin `recorded_calls`, or "" if none is used."""
        if not self._steps:
            return ""
        package = files("roundpen")
        modules = "".join(
            f"    {name!r}: r'''{(package / 'guest' / f'{name}.py').read_text(encoding='utf-8')}''',\n"
            for name in MODULES
        )
        record = _as_text(zlib.compress(json.dumps({"stubs": self._stubs, "steps": self._steps}).encode()))
        template = (package / "report" / "templates" / "recorded_tools.py.txt").read_text(encoding="utf-8")
        return f"{template}\n\nMODULES = {{\n{modules}}}\nRECORD = {record!r}\ninstall(MODULES, RECORD)\n"

    def _result_of(self, call: Call) -> dict[str, Any]:
        result = {"fingerprint": call.start and call.start.fingerprint, "files": self._files_of(call)}
        if (value := load_value(self._bundle, call.end.stored_value if call.end else None)) is not None:
            return result | {"value": _as_text(value)}
        lost = f"The result of this call of {call.request.name} is not on record."
        return result | {"error": call.output if call.end and call.outcome != "ok" else lost}

    def _files_of(self, call: Call) -> dict[str, str]:
        stored = load_files(self._bundle, call.end.stored_files) if call.end else None
        return {path: _as_text(content) for path, content in (stored or {}).items()}


def _as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()
