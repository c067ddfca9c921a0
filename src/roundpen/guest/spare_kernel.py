"""A spare kernel imports a module, such as pandas, before anyone has asked for it. `ahead.py` runs in one.

An import cannot be taken back, and what comes before it may change what it does, as a variable does that sets the
number of threads. So the spare becomes the client's kernel only if the first thing asked of that is this import.
"""

from __future__ import annotations

import math
import os
import re
import time

from .capture import Capture
from .kernel_process import START_TIMEOUT, Kernel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .link import Call
    from .state import Guest

MIN_MEMORY_MB = 1024
MIN_PROCESSES_PER_CORE = 8  # numpy starts a thread for each core
IMPORT_WAIT = 15.0
#: A cell may import these first, as the order makes no difference.
USUAL_IMPORTS = (
    "__future__ collections csv datetime glob io itertools json math os pathlib re sqlite3 statistics sys time "
    "typing warnings zipfile matplotlib numpy scipy seaborn"
)
IMPORT = r"from +([\w.]+) +import [\w ,*]+|import +([\w ,.]+)"


class Spare(Kernel):
    """One that `is_certain` is for a copy of a kernel that has these modules, and serves whatever is asked first."""

    def __init__(self, guest: Guest, modules: list[str], is_certain: bool = False) -> None:
        self._modules, self._is_certain, self._since = modules, is_certain, time.time()
        super().__init__(guest, guest.settings["preload"] if is_certain else [], modules)

    async def can_serve(self, call: Call, request: dict[str, Any]) -> bool:
        """An import that failed or printed anything is left to the cell, which then shows that."""
        if self._is_certain:
            await call.wait(lambda: self.is_free, START_TIMEOUT)
            return self.is_free and not self.child.ended
        if not {*self._modules} <= {*_first_imports(request.get("code", ""))}:
            return False
        await call.wait(lambda: self.is_free, IMPORT_WAIT)
        if not self.is_free or self.child.ended or not self.said["ready"]["imported"]:
            return False
        reply = await self.call(call, "ahead.is_current", IMPORT_WAIT, since=self._since)
        return reply.get("data") is True and not self._start_errors.value()

    @property
    def is_free(self) -> bool:
        return not self.busy and ("ready" in self.said or self.child.ended)

    async def call(self, call: Call, action: str, timeout: float, **arguments: Any) -> dict[str, Any]:
        self.busy = True
        try:
            deadline = time.monotonic() + timeout
            if not await call.wait(lambda: "ready" in self.said or self.child.ended, timeout):
                return {"timed_out": True}
            request = {**arguments, "action": action, "timeout": deadline - time.monotonic()}
            return await self.ask(call, request, [Capture(), Capture()])
        finally:
            self.busy = False


def has_room(limits: dict[str, float]) -> bool:
    processes = MIN_PROCESSES_PER_CORE * (os.cpu_count() or 1)
    return (
        limits.get("memory_mb", math.inf) >= MIN_MEMORY_MB
        and limits.get("max_processes", math.inf) >= processes
    )


def _first_imports(code: str) -> list[str]:
    """The packages that a cell imports before it does anything else, up to the first that is not a usual one."""
    packages = []
    for statement in re.split(r"[;\n]", re.sub(r"#.*", "", code)):
        if match := re.fullmatch(IMPORT, statement.strip()):
            for name in (match[1] or match[2]).split(","):
                packages.append(re.split(r"[. ]", name.strip())[0])
                if packages[-1] not in USUAL_IMPORTS.split():
                    return packages
        elif statement.strip():
            break
    return packages
