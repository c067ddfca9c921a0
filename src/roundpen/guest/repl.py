"""The Python kernel: a process that runs cells in one namespace. Requests and replies are lines of JSON."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ast
import builtins
import io
import json
import linecache
import os
import signal
import stat
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from .figures import Figures
from .imports import notice_user_site
from .libraries import adapt_libraries
from .processes import JOB_OOM_SCORE, set_mark, set_oom_score
from .settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO

MAX_TEXT = 1024 * 1024
CO_COROUTINE = 0x80  # as in `inspect`, which is slow to import
#: /proc/self/fd is held open, since finding it for each cell is slow on some of Docker's file systems.
DESCRIPTORS_FD = 8
OWN_DESCRIPTORS = {"0", "1", "2", "3", "4", "8", "9"}
# Worth a mention to a model, under the names that it would import.
NOTABLE = (
    "pandas numpy scipy matplotlib seaborn plotly sklearn statsmodels polars duckdb pyarrow openpyxl xlrd "
    "PIL sympy torch requests bs4 docx pypdf pdfplumber reportlab xlsxwriter pytest"
)


class Repl:
    def __init__(self, workspace: str) -> None:
        # A real __main__, so that pickle and multiprocessing find what cells define.
        self._main = sys.modules["__main__"] = ModuleType("__main__")
        self.namespace = vars(self._main)
        self.namespace["__builtins__"] = builtins
        self.workspace = workspace
        self.figures = Figures(workspace)
        self.imports = adapt_libraries(workspace, self.figures)
        self._event_loop: Any = None
        self.settings = Settings(workspace, self.figures, self.imports)
        self.cells = 0
        self._interruptible = False
        self.warnings: list[str] = []

    def preload(self, modules: list[str]) -> None:
        for name in modules:
            try:
                import_module(name)
            except Exception as error:
                self.warnings.append(f"Could not preload {name}: {error}")

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        set_mark(request["mark"])
        # Again each time, as a cell may have changed it. `signal.signal` takes a tenth of an empty cell's time.
        _signal.signal(signal.SIGINT, self._on_interrupt)
        reply: dict[str, Any] = {}
        # Figures are saved after an error too.
        steps = [self.run, self._end_cell] if request["action"] == "run" else [self._call]
        for step in steps:
            try:
                self._interruptible = True
                reply.update(step(request))
                self._interruptible = False
            except BaseException as error:
                self._interruptible = False
                if not (isinstance(error, SystemExit) and not error.code):
                    reply.setdefault("error", _shorten(_format(error, self.workspace)))
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        variables = [name for name in list(self.namespace) if isinstance(name, str) and name[:1] != "_"]
        return {**reply, "variables": variables[-200:]}

    def run(self, request: dict[str, Any]) -> dict[str, Any]:
        while self.warnings:
            print(self.warnings.pop(), file=sys.stderr)
        notice_user_site()
        if "stubs" in request:
            import_module(".bridge", __package__).offer(request["stubs"], self, request["copies"])
        self.cells += 1
        # Python shows a warning once for each line number, and every cell has a line 1.
        self.namespace.pop("__warningregistry__", None)
        code, filename = request["code"], f"<cell {self.cells}>"
        lines = io.StringIO(code, newline=None).readlines()
        linecache.cache[filename] = (len(code), None, lines, filename)
        tree = _parse(lines, filename)
        last = tree.body[-1] if tree.body else None
        if not isinstance(last, ast.Expr) or _ends_in_semicolon(last, lines):
            self._evaluate(tree, filename, "exec")
            return {}
        tree.body.pop()
        self._evaluate(tree, filename, "exec")
        value = self._evaluate(ast.Expression(last.value), filename, "eval")
        return {} if value is None else {"value": _shorten(self.figures.show(value))}

    def _evaluate(self, tree: ast.Module | ast.Expression, filename: str, mode: str) -> Any:
        code = compile(tree, filename, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        result = eval(code, self.namespace)
        return self._await(result) if code.co_flags & CO_COROUTINE else result

    def _await(self, coroutine: Any) -> Any:
        """Cells that use `await` share one event loop, so a client that one of them opens works in the next."""
        import asyncio

        if self._event_loop is None or self._event_loop.is_closed():
            self._event_loop = asyncio.new_event_loop()
        task = self._event_loop.create_task(coroutine)
        try:
            return self._event_loop.run_until_complete(task)
        finally:
            task.cancel()  # or a cell that was interrupted would go on during a later one

    def _call(self, request: dict[str, Any]) -> dict[str, Any]:
        """Any other action is "module.function" of the guest, which is imported on first use."""
        module, _, function = request["action"].partition(".")
        return {"data": getattr(import_module(f".{module}", __package__), function)(self, request)}

    def _end_cell(self, request: dict[str, Any]) -> dict[str, Any]:
        if _is_writing_a_file():  # the shell and the file tools should see what was written to it
            import_module(".loose_files", __package__).flush_plain_files()
        self.imports.report_stale_modules()
        return {"figures": self.figures.collect()}

    def _on_interrupt(self, *_: object) -> None:
        if self._interruptible:
            raise KeyboardInterrupt


def main(bundle: dict[str, Any], requests: BinaryIO) -> None:
    set_oom_score(JOB_OOM_SCORE)
    signal.signal(signal.SIGURG, _reap)
    os.set_inheritable(requests.fileno(), False)
    os.set_inheritable(4, False)  # for calls of tools
    os.set_inheritable(9, False)
    with suppress(OSError):
        os.dup2(folder := os.open("/proc/self/fd", os.O_RDONLY), DESCRIPTORS_FD, inheritable=False)
        os.close(folder)
    pid, replies = os.getpid(), open(9, "wb")  # noqa: SIM115

    def say(word: str, content: dict[str, Any]) -> None:
        if os.getpid() != pid:  # a cell forked, and its child ran off the end
            os._exit(0)
        replies.write(json.dumps([word, content]).encode() + b"\n")
        replies.flush()

    settings = json.loads(requests.readline())
    # The fixed hash seed is for this process alone. Cells, and what they start, get the sandbox's own variables.
    os.environ.pop("PYTHONHASHSEED", None)
    for name, value in settings["python_variables"].items():
        os.environ.setdefault(name, value)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    packages = [name for name in NOTABLE.split() if find_spec(name)]
    say(
        "started", {"python": sys.version.split()[0], "packages": packages, "distributions": _distributions()}
    )
    os.makedirs(settings["workspace"], exist_ok=True)
    os.chdir(settings["workspace"])
    sys.argv = [""]
    sys.path.append("")  # last, so that the workspace's modules can be imported but hide no others
    repl = Repl(settings["workspace"])
    repl.preload(settings["preload"])
    ahead = settings["ahead"] and import_module(".ahead", __package__)
    say("ready", {"imported": ahead and ahead.import_installed(settings["ahead"], repl.workspace)})
    for line in requests:
        say("done", repl.answer(json.loads(line)))
    os._exit(0)


def _distributions() -> list[str]:
    """Listing the folders spares every kernel the import of `importlib.metadata`."""
    found = []
    for folder in sys.path:
        with suppress(OSError):
            found += [name for name in os.listdir(folder) if name.endswith(".dist-info")]
    return found


def _parse(lines: list[str], filename: str) -> ast.Module:
    with suppress(SyntaxError):
        return ast.parse("".join(lines), filename)
    from . import magics

    return magics.parse(lines, filename)


def _ends_in_semicolon(statement: ast.stmt, lines: list[str]) -> bool:
    """In a notebook, a semicolon after the last expression hides its value."""
    line = lines[(statement.end_lineno or 1) - 1]
    return line.encode()[statement.end_col_offset :].lstrip().startswith(b";")


def _reap(*_: object) -> None:
    """The guest asks for this when a limit has ended children of ours, which would stay in the process table."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _is_writing_a_file() -> bool:
    """This is quick, while a flush searches all objects. SQLite's files do not count, as a commit writes them."""
    try:
        if os.fstat(DESCRIPTORS_FD).st_size == len(OWN_DESCRIPTORS):  # Linux counts them there since 6.2
            return False
        numbers = {*os.listdir("/proc/self/fd")} - OWN_DESCRIPTORS
    except OSError:
        return False
    for link in (f"/proc/self/fd/{number}" for number in numbers):
        try:  # the link's own mode says how the file was opened
            mode = os.lstat(link).st_mode
            if mode & stat.S_IWUSR and os.path.isfile(link):
                is_database = mode & stat.S_IRUSR and (
                    os.readlink(link).endswith(("-wal", "-shm", "-journal"))
                    or os.pread(int(os.path.basename(link)), 15, 0) == b"SQLite format 3"
                )
                if not is_database:
                    return True
        except OSError:  # the listing's own descriptor is closed by now
            pass
    return False


def _format(error: BaseException, workspace: str) -> str:
    """A traceback of the agent's own frames and the innermost one. A library's insides would only cost tokens."""
    import traceback

    report = link = traceback.TracebackException.from_exception(error)
    seen = set()
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        own = [frame for frame in link.stack if frame.filename.startswith(("<cell", workspace))]
        innermost = link.stack[-1:] if own and link.stack[-1].filename.startswith("/") else []
        link.stack[:] = own + [frame for frame in innermost if frame not in own]
        link = link.__cause__ or link.__context__  # type: ignore[assignment]
    return "".join(report.format()).rstrip()


def _shorten(text: str) -> str:
    if len(text) <= MAX_TEXT:
        return text
    half = MAX_TEXT // 2
    return f"{text[:half]}\n[... {len(text) - MAX_TEXT:,} characters left out ...]\n{text[-half:]}"
