"""What a call of a library's function, or of a method, reads and changes."""

import ast
import re
from dataclasses import dataclass

from roundpen.recording import known_calls as known
from roundpen.recording.script.dependencies.commands import run_command
from roundpen.recording.script.dependencies.state import (
    NOTHING,
    State,
    Value,
    Values,
    items_of,
    of_kind,
    reachable,
)


@dataclass(frozen=True)
class LibraryCall:
    """A call of a library's function or of a method. `path` is the function's dotted name, if it is a library's."""

    node: ast.Call
    name: str
    path: str
    owners: Values
    arguments: Values
    is_used: bool

    @property
    def texts(self) -> list[str]:
        nodes = (each for argument in self.node.args for each in ast.walk(argument))
        return [
            each.value for each in nodes if isinstance(each, ast.Constant) and isinstance(each.value, str)
        ]

    def keyword(self, name: str) -> ast.expr | None:
        return next((each.value for each in self.node.keywords if each.arg == name), None)

    def apply(self, state: State, is_certain: bool) -> Values:
        """Note what it reads and changes, and return what its result may be."""
        if self.name in ("run_line_magic", "run_cell_magic"):
            self._apply_magic(state)
            return NOTHING
        if self._has_keyword("inplace"):
            state.change(self.owners)
        if self._has_keyword("out") or self._has_keyword("file"):
            state.change(self.arguments if self.keyword("out") else of_kind(self.arguments, "file"))
        if known.PRINTS.fullmatch(self.name) or self.path.startswith(("sys.std", "logging.")):
            state.statement.prints = True
            state.statement.draws |= self.name == "display" and bool(state.step.figures)
            return NOTHING
        if ("random" in self.path or known.RANDOM.fullmatch(self.name)) and not (
            self.keyword("random_state") or known.STREAMS.fullmatch(self.name)
        ):
            state.read([state.chance])
            state.change([state.chance])
        figures = self._draw(state)
        if self._writes():
            return self._write(state, is_certain)
        self._read_files(state)
        if not figures:
            self._mutate(state)
        return figures or self._result()

    def _has_keyword(self, name: str) -> bool:
        value = self.keyword(name)
        return value is not None and getattr(value, "value", True) not in (False, None)

    def _apply_magic(self, state: State) -> None:
        name, *_, text = self.texts
        if name == "writefile":
            state.read(files := state.files_in(self.texts[1]))
            state.change(files or [state.any_file])
        elif name == "%cd":
            state.change([state.any_file])
            state.change_folder()
        elif not name.startswith("%"):
            run_command(state, text)

    def _draw(self, state: State) -> Values:
        """The figures that it draws on."""
        if self.path.startswith(known.PLOTTING_LIBRARIES) and known.PLOT_SETTINGS.fullmatch(self.path):
            return NOTHING
        figures = of_kind(self.owners | self.arguments, "figure")
        if known.CONTAINERS.fullmatch(self.name) and not of_kind(self.owners, "figure"):
            return NOTHING
        is_accessor = getattr(getattr(self.node.func, "value", None), "attr", "") == "plot"
        is_plot = (
            self.path.startswith(known.PLOTTING_LIBRARIES) or known.PLOTS.fullmatch(self.name) or is_accessor
        )
        if is_plot and not of_kind(self.owners, "figure"):
            is_blank = self.name in ("savefig", "show") and not state.figure.changed_by
            figures |= {state.last_figure if is_blank else state.figure}
        state.statement.draws |= bool(figures) or self.name == "show"
        state.read(figures)
        state.change(figures if self.name != "savefig" else ())
        return figures

    def _mode(self) -> str:
        """The mode in which it opens or writes a file, if it gives one. One that is computed may be any."""
        is_method = isinstance(self.node.func, ast.Attribute) and not self.path
        given = self.node.args[0 if is_method else 1 :][:1] if self.name in ("open", "ZipFile") else []
        mode = self.keyword("mode") or next(iter(given), None)
        return "" if mode is None else str(getattr(mode, "value", "a"))

    def _writes(self) -> bool:
        if self.name in ("open", "ZipFile"):
            return bool(re.search("[wax+]", self._mode()))
        has_target = self.node.args or any(
            re.search("path|buf|writer|name", each.arg or "") for each in self.node.keywords
        )
        return bool(known.WRITES.fullmatch(self.name) and (has_target or not self.name.startswith("to_")))

    def _write(self, state: State, is_certain: bool) -> Values:
        # An object that writes itself to a path is not changed by that. One that is written to is.
        is_written_to = self.name.startswith("write") or self.name == "open" or not self.arguments
        targets = self.arguments | (self.owners if is_written_to else NOTHING)
        files = of_kind(targets, "file") or frozenset([state.any_file])
        match self.node.args:
            case [ast.Constant(str(path)), *_] if (
                known.REPLACES.fullmatch(self.name) and not self.owners & targets
            ):
                if is_certain and self._mode()[:1] in ("", "w"):
                    state.replace([state.file(path)], path)
                targets = NOTHING
                files = frozenset([state.file(path)])
        if not is_certain and files.isdisjoint(map(state.file, state.step.written)):
            files |= {state.any_file}  # such as a list of bad rows, which other data may have
        state.read(files)
        state.change(files | of_kind(targets, "stream", "object"))
        return files | {Value("stream")}

    def _read_files(self, state: State) -> None:
        files = of_kind(reachable(self.owners | self.arguments), "file")
        changes_files = known.CHANGES_FILES.fullmatch(self.path or self.name) or self.path.startswith("<own>")
        may_read_any = known.LISTS_FILES.fullmatch(self.name) or (
            known.READS.fullmatch(self.name) and not files
        )
        state.read(state.all_files if changes_files or may_read_any else files)
        if changes_files or (self.name in ("rename", "replace") and of_kind(self.owners, "file")):
            state.change([state.any_file])
            state.change_folder()

    def _mutate(self, state: State) -> None:
        name, owners = self.name, self.owners
        if known.FITS.fullmatch(name):
            state.change(of_kind(owners, "object"))
            return
        if known.QUERIES.fullmatch(name) and not (name == "query" and not of_kind(owners, "object")):
            is_reading = name.startswith("read") or known.READING_QUERY.match(" ".join(self.texts))
            changes = not (is_reading and self.is_used)
        elif known.PURE.fullmatch(name) or known.VIEWS.fullmatch(name):
            changes = not self.is_used and name in ("set", "join", "map")  # of settings, threads and pools
        else:
            changes = not self.is_used or bool(known.MUTATORS.fullmatch(name))
        if not changes and not self.path.startswith("<own>"):
            return
        state.change(
            owners | of_kind(self.arguments, "file") if not known.CONTAINERS.fullmatch(name) else owners
        )
        if not owners or name == "shuffle":
            state.change(self.arguments)
        if self.path or not (owners or self.arguments):
            state.change([state.settings])
        if known.CONTAINERS.fullmatch(name):
            for owner in owners:
                owner.parts.update(self.arguments)

    def _result(self) -> Values:
        if self.name == "open" or (
            known.STREAMS.fullmatch(self.name) and not (self.name == "map" and self.owners)
        ):
            return frozenset([Value("stream", parts=set(self.arguments - of_kind(self.arguments, "file")))])
        if known.PURE.fullmatch(self.name) and self.path != "os.path.join":
            return NOTHING
        related = items_of(self.owners | self.arguments)
        return related if known.VIEWS.fullmatch(self.name) else related | {Value("object")}
