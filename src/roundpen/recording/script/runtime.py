"""What an exported script has in place of the sandbox. Roundpen never imports this file.

A script gets a copy of each function, class and method that it uses, so they need only the standard library of
Python 3.8.
"""

from __future__ import annotations

import argparse
import ast
import asyncio
import atexit
import builtins
import contextlib
import copy
import gc
import importlib
import io
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile
import typing

from roundpen.guest.figures import Figures
from roundpen.guest.libraries import _widen_pandas


class Workspace:
    """A temporary folder for the steps to work in, with a copy of each input under the name that they use.

    `inputs` has the default path for each such name. `stored` has more, whose paths start at this script's folder.
    """

    def __init__(self, inputs: dict[str, str], stored: dict[str, str] | None = None) -> None:
        script, self.start = pathlib.Path(__file__).resolve(), os.getcwd()
        self.sources = {name: pathlib.Path(path) for name, path in inputs.items()}
        self.sources.update({name: script.parent / path for name, path in (stored or {}).items()})
        self.output_dir = self.read_arguments(len(inputs))
        self.protected = {script, *self.sources.values(), *(pathlib.Path(name).resolve() for name in inputs)}

        self.scratch = pathlib.Path(tempfile.mkdtemp()).resolve()
        atexit.register(shutil.rmtree, self.scratch, ignore_errors=True)
        self.folder = self.scratch / "workspace"
        self.folder.mkdir()
        self.unchanged: dict[str, tuple[int, int]] = {}
        os.chdir(self.folder)
        os.environ["MPLBACKEND"] = "agg"
        os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        sys.argv, sys.path = [""], [*(each for each in sys.path if each != str(script.parent)), ""]

    def read_arguments(self, required: int) -> pathlib.Path:
        parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
        parser.add_argument("inputs", nargs="*", type=pathlib.Path, metavar="INPUT")
        parser.add_argument("-o", "--output-dir", type=pathlib.Path, default=".", metavar="DIR")
        arguments = parser.parse_intermixed_args()
        given, names = arguments.inputs, [path.name for path in self.sources.values()]
        if len(given) not in (0, required, len(names)):
            parser.error(f"give one path for each input, or none. The inputs are {names}")
        # A path with the name of an input stands for that input, and the others are taken in order.
        named = {path.name: path for path in given if path.name in names[: len(given)]}
        others = [path for path in given if named.get(path.name) is not path]
        for name, default in [*self.sources.items()][: len(given)]:
            self.sources[name] = named.pop(default.name, None) or others.pop(0)
        for name, path in self.sources.items():
            if not path.exists():
                parser.error(f"there is no {path}. The inputs are {names}")
            if path.is_file() and path.suffix.lower() != pathlib.Path(name).suffix.lower():
                parser.error(f"{path} is not the same kind of file as {name}")
            print(f"Reading {path}" + f" as {name}" * (path.name != name), file=sys.stderr)
            self.sources[name] = path.resolve()
        return pathlib.Path(arguments.output_dir).resolve()

    def add(self, *names: str) -> None:
        """Copy these inputs in."""
        for name in names:
            self.copy(self.sources[name], self.folder / name)
        self.unchanged.update(item for item in self.files().items() if item[0].split("/")[0] in names)

    def files(self) -> dict[str, tuple[int, int]]:
        paths = (path for path in self.folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
        found = {path.relative_to(self.folder).as_posix(): path.stat() for path in paths}
        return {name: (status.st_size, status.st_mtime_ns) for name, status in found.items()}

    def copy(self, source: pathlib.Path, target: pathlib.Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, target, dirs_exist_ok=True)
        else:
            target.unlink(missing_ok=True)
            shutil.copy2(source, target)

    def keep(self, *paths: str) -> None:
        """Save these outputs as they are now, whatever later steps do to them."""
        for path in paths:
            name = pathlib.Path(path).name if path.startswith("/") else path
            if (self.folder / path).exists():
                self.copy(self.folder / path, self.scratch / "outputs" / name)

    def save_outputs(self, expected: list[str], intermediate: typing.Sequence[str] = ()) -> None:
        """Copy what the steps made to the output folder. New data may give more files, or fewer, than expected."""
        made = {name for name, state in self.files().items() if state != self.unchanged.get(name)}
        ready = self.scratch / "outputs"
        self.keep(*(name for name in {*made, *expected} - {*intermediate} if not (ready / name).exists()))
        names = [path.relative_to(ready) for path in sorted(ready.rglob("*")) if path.is_file()]
        targets = [(self.output_dir / name).resolve() for name in names]
        if {path for path in self.protected if path.exists()} & {p for t in targets for p in (t, *t.parents)}:
            self.output_dir = pathlib.Path(tempfile.mkdtemp(prefix="output-", dir=self.start))
            print("An output would have changed an input, so they go to a new folder.", file=sys.stderr)
        for name in names:
            self.copy(ready / name, self.output_dir / name)
            print(f"Saved {self.output_dir / name}", file=sys.stderr)
        if missing := [name for name in expected if not (ready / name).exists()]:
            print(f"Not made this time: {', '.join(missing)}", file=sys.stderr)

    def resolve(self, text: str) -> str:
        """The steps were written for a folder named /workspace."""
        return re.sub(r"(?<![\w.~])(?<!\w/)/workspace(?![\w.-])", lambda _: str(self.folder), text)

    def shell(self, command: str, may_fail: bool = False) -> None:
        """Run a command in bash. The directory and the exports carry over to the next."""
        state = self.scratch / "shell-state"
        save = 'export -p > "$0"; printf "cd %q" "$PWD" >> "$0"'
        script = f'. "$0" 2>/dev/null; trap \'{save}\' EXIT; eval "shift; $1"'
        sys.stdout.flush()
        arguments = ["bash", "-c", script, str(state), self.resolve(command)]
        status = subprocess.call(arguments, cwd=self.folder, stdin=subprocess.DEVNULL)
        if status and not may_fail:
            sys.exit(f"This command failed, with exit code {status}:\n{command}")

    def write_file(self, path: str, content: str) -> None:
        file = self.folder / os.path.expanduser(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode())

    def edit_file(self, path: str, old: str, new: str) -> None:
        file = self.folder / os.path.expanduser(path)
        data = file.read_bytes()
        if b"\r\n" in data and "\r" not in old + new:
            old, new = old.replace("\n", "\r\n"), new.replace("\n", "\r\n")
        if data.count(old.encode()) != 1:
            sys.exit(f"The text to replace is in {path} {data.count(old.encode())} times.")
        file.write_bytes(data.replace(old.encode(), new.encode()))

    def unresolve(self, *paths: str) -> None:
        """Put /workspace back in outputs that name this temporary folder."""
        for file in (self.folder / path for path in paths):
            file.write_bytes(file.read_bytes().replace(bytes(self.folder), b"/workspace"))

    def load(self, name: str) -> typing.Any:
        """The value of a variable that was passed to the run."""
        if name.endswith(".parquet"):
            return importlib.import_module("pandas").read_parquet(self.sources[name])
        return importlib.import_module("pickle").loads(self.sources[name].read_bytes())

    def load_recorded_tools(self) -> None:
        """Define `tools` and `recorded_calls`, whose code is in the comments at the end of this file."""
        text = pathlib.Path(self.start, __file__).read_text(encoding="utf-8")
        _, *lines = text.rstrip().rpartition("\n\n")[2].split("\n")
        exec("\n".join(line[3:] for line in lines), {})

    def flush_files(self) -> None:
        """Write out the files that a step has left open."""
        for each in gc.get_objects():
            if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                with contextlib.suppress(ValueError):  # it is closed
                    each.flush()

    def close_figures(self) -> None:
        """As in a notebook, the next step starts with no figure open."""
        if "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close("all")

    @contextlib.contextmanager
    def may_fail(self) -> typing.Iterator[None]:
        """For code that failed in the run too, after it had done something that later steps need."""
        try:
            yield
        except (Exception, SystemExit) as error:
            print(f"Going on after {error!r}", file=sys.stderr)

    @contextlib.contextmanager
    def until_exit(self) -> typing.Iterator[None]:
        """An exit without an error ends only this step."""
        try:
            yield
        except SystemExit as error:
            if error.code:
                raise

    def run_async(self, code: str) -> None:
        """Run a statement that has `await` in it. All of them share one event loop."""
        self.loop: asyncio.AbstractEventLoop = getattr(self, "loop", None) or asyncio.new_event_loop()
        self.loop.run_until_complete(
            eval(compile(code, "<step>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), globals())
        )

    def start_sub_agent(self, sandbox: str, inputs: typing.Sequence[str] = ()) -> None:
        """Give the next steps their own variables and, unless the sandbox is "shared", their own files."""
        aside, state = pathlib.Path(tempfile.mkdtemp(dir=self.scratch)), self.scratch / "shell-state"
        parent = {"sandbox": sandbox, "aside": aside, "directory": os.getcwd(), "variables": dict(globals())}
        self.parents: list[dict[str, typing.Any]] = [*getattr(self, "parents", []), parent]
        state.touch()
        shutil.copy(state, aside)
        if sandbox == "fork":
            copies: dict[
                int, object
            ] = {}  # one record for all, so that variables which share an object still do
            for name, value in [*globals().items()]:
                if value is not self and not name.startswith("__"):
                    with contextlib.suppress(Exception):  # modules and the like are shared
                        globals()[name] = copy.deepcopy(value, copies)
        else:
            state.unlink()
        if sandbox != "shared":
            theirs = self.folder.rename(aside / "workspace")
            self.folder.mkdir()
            for pattern in ["."] if sandbox == "fork" else inputs:
                for path in self.matches(theirs, pattern):
                    self.copy(path, self.folder / (path.name if path != theirs else ""))
        os.chdir(parent["directory"] if sandbox == "fork" else self.folder)  # type: ignore[arg-type]
        parent["files"] = self.files()

    def end_sub_agent(self, folder: str = "", named: typing.Sequence[str] = ()) -> None:
        """Go back to the parent. It gets the named files, or else all new ones, in `folder`."""
        parent = self.parents.pop()
        if parent["sandbox"] != "shared":
            new = [name for name, state in self.files().items() if state != parent["files"].get(name)]
            ours = self.folder.rename(parent["aside"] / "sub-agent")
            (parent["aside"] / "workspace").rename(self.folder)
            for pattern in named or new:
                for path in self.matches(ours, pattern):
                    self.copy(path, self.folder / folder / path.relative_to(ours))
        shutil.copy(parent["aside"] / "shell-state", self.scratch)
        globals().update(parent["variables"])
        os.chdir(parent["directory"])

    def matches(self, folder: pathlib.Path, pattern: str) -> list[pathlib.Path]:
        pattern = re.sub(r"^/workspace(/|$)", "", pattern)
        if (folder / pattern).exists():
            return [folder / pattern]
        return [] if pattern.startswith("/") else sorted(folder.glob(pattern))


class OpenFigures:
    """Saves pyplot's figures as figures/figure-N.png, at each show() and collect(), unless a step has saved them."""

    def __init__(self, folder: pathlib.Path) -> None:
        self.folder, self.number = folder / "figures", 0
        self.pyplot: typing.Any = importlib.import_module("matplotlib.pyplot")
        save = self.pyplot.Figure.savefig

        def savefig(figure: typing.Any, fname: object, **options: object) -> None:
            save(figure, fname, **options)
            figure.stale = not str(fname).endswith(".png")

        self.pyplot.Figure.savefig = savefig
        vars(self.pyplot)["show"] = lambda *_, **__: self.collect()

    def collect(self) -> None:
        for figure in [self.pyplot.figure(number) for number in self.pyplot.get_fignums()]:
            self.pyplot.close(figure)
            if figure.stale and len(figure.get_children()) > 1:
                self.number += 1
                while (path := self.folder / f"figure-{self.number}.png").exists():
                    self.number += 1
                self.folder.mkdir(exist_ok=True)
                figure.savefig(path, bbox_inches="tight")


def show_as_in_the_run(folder: pathlib.Path, libraries: list[str]) -> Figures:
    """Set up pictures and tables just as the run had them."""
    figures = Figures(str(folder))
    hooks = {**figures.hooks(), "pandas": _widen_pandas}
    for name, patch in hooks.items():
        if name.split(".")[0] in libraries:
            patch(importlib.import_module(name))
    vars(builtins)["display"] = lambda *values, **_: figures.display(*(v for v in values if v is not None))
    return figures


def display(*values: object, **options: object) -> None:
    """Show values, as a notebook does."""
    for value in values:
        if value is not None:
            print(value)


def fix_the_order_of_sets() -> None:
    """Python orders a set of strings anew each time that it starts, unless it is given a seed."""
    if os.environ.get("PYTHONHASHSEED") != "0":
        sys.exit(subprocess.call([sys.executable, *sys.argv], env={**os.environ, "PYTHONHASHSEED": "0"}))
