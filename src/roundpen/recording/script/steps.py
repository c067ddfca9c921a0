"""A run's calls as steps, in the order in which they ran, and each step as statements of plain Python."""

import ast
import io
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from roundpen.core.events import FilesWritten, ToolFinished, UserAction
from roundpen.core.messages import ToolCall
from roundpen.core.text import printable
from roundpen.guest import magics
from roundpen.recording.script.inputs import ScriptInputs
from roundpen.recording.stale.tracker import PROGRAMS, OldContent, OldResults
from roundpen.report.notebook import KERNEL_DIED, OUT_OF_MEMORY, TIMED_OUT, literal
from roundpen.runs.bundle import RunBundle
from roundpen.runs.transcript import Call, Transcript, Turn
from roundpen.session.subagents.tool import Assignment
from roundpen.tools.files import EditFile

WORKSPACE = re.compile(r"(?<![\w.~])(?<!\w/)/workspace(?![\w.-])")
#: A cell's own frame in a traceback: its line, and since Python 3.11 what comes before the marks under that line.
FAILED_FRAME = re.compile(
    r'^  File "<cell \d+>", line (\d+), in <module>$(?:\n    (.*)\n    ( *)[~^]+$)?', re.M
)
SAVED_FIGURES = re.compile(r"^\[Figures? saved: .*", re.MULTILINE)
INSTALL = re.compile(r"(?<![^\s;&(])(?:python[\d.]* -m |uv )?pip3? install\b(?:>&|\\\n|[^;&|)\n])*")
#: Code after which a relative path may not start at the workspace.
CHANGES_FOLDER = re.compile(r"""chdir\((?!["']/workspace/?["']\))|%cd|cwd=""")

#: A line and a column in a cell.
Place = tuple[float, float]
UNKNOWN: Place = math.inf, math.inf
Kind = Literal["python", "shell", "write", "edit", "tool", "start", "end", "setup"]


@dataclass(eq=False)
class Statement:
    """`source` is what the script has, and `node` is the Python that ran, if it was Python.

    `has_failed` marks the one at which its cell stopped. `dependencies` fills in the other fields.
    """

    source: str
    node: ast.stmt | None = None
    has_failed: bool = False
    #: Whether it is an expression at the end of a cell, whose value the kernel shows.
    is_last_value: bool = False
    needs: set["Statement"] = field(default_factory=set, repr=False)
    prints: bool = False
    draws: bool = False

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)


@dataclass(eq=False)
class Step:
    """One call, or one thing that the user or Roundpen did between calls.

    `text` is a command or a path, and `paths` are the files that Roundpen copied. `written` are the files that the
    record says it changed. `figures` are the pictures that the kernel saved for it, by `save_figures`.
    """

    kind: Kind
    statements: list[Statement]
    title: str = ""
    remark: str = ""
    call: Call | None = None
    text: str = ""
    paths: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    figures: tuple[str, ...] = ()
    save_figures: Statement | None = None
    #: The agent whose recorded results of tools the step needs, if it needs any.
    results_of: Transcript | None = None
    #: What the call holds of the recorded data, and so cannot work out again for other data.
    old: OldContent = field(default_factory=OldContent)

    @property
    def output(self) -> str:
        return self.call.output if self.call else ""

    @property
    def has_failed(self) -> bool:
        return bool(self.call and self.call.outcome == "error")


class Steps:
    """The steps of a run. `name` is what the script calls its `Workspace`, which no cell may use for its own ends.

    `installs` are the run's pip commands, for which the script has its header. `notes` say what it leaves out.
    """

    def __init__(self, bundle: RunBundle, root: Transcript, inputs: ScriptInputs) -> None:
        self.bundle, self._root, self._inputs = bundle, root, inputs
        cells = [call.text("code") for agent in root.walk() for call in agent.calls]
        code = "\n".join(filter(None, [*cells, *(each.action.code for each in root.actions)]))
        self.name = "workspace"
        while re.search(rf"(?<!/)\b{self.name}\b", code):
            self.name += "_"
        self._changes_folder = bool(CHANGES_FOLDER.search(code))
        self._written: dict[tuple[str, int, str], tuple[str, ...]] = defaultdict(tuple)
        for event in bundle.events():
            if isinstance(event, FilesWritten):
                self._written[event.agent, event.turn, event.call_id] += event.paths
        self.installs: list[str] = []
        self.notes: list[str] = []
        self._resolved: set[str] = set()
        self._seen = OldResults(bundle, root)
        self.all = list(self._of_root())

    def _of_root(self) -> Iterator[Step]:
        root = self._root
        for number, turn in enumerate([None, *root.turns]):
            if turn:
                yield from self._of_turn(root, turn)
                yield from self._keep_outputs(turn)
            if names := self._inputs.added_after(number):
                yield self._helper("setup", "add", *map(repr, names))
            for action in (each.action for each in root.actions if each.after_turns == number):
                yield from self._of_action(action)
        if typed := sorted(self._resolved & {file.path for file in self.bundle.manifest.outputs}):
            yield self._helper("setup", "unresolve", *map(repr, typed), paths=tuple(typed))

    def _keep_outputs(self, turn: Turn) -> Iterator[Step]:
        """A later task may rename or change the outputs of this one. Others were never in the workspace."""
        if turn.end is None:
            return
        paths = [path for path in turn.end.named if path.startswith("/") and not WORKSPACE.match(path)]
        if turn is not self._root.turns[-1]:
            outputs = self.bundle.manifest.outputs
            paths += [
                file.path for file in outputs if file.run == turn.task and file.path not in self._resolved
            ]
        if paths:
            yield self._helper("setup", "keep", *map(repr, paths), paths=tuple(paths))

    def _of_action(self, action: UserAction) -> Iterator[Step]:
        if action.kind == "variables":
            code = self._inputs.definitions(action, self.name)
            yield Step("python", list(self._statements(code, None)), "Variables that were passed in")
        elif action.code is not None and action.result:
            request = ToolCall(name="python", arguments={"code": action.code})
            end = ToolFinished(
                agent="",
                call=request,
                result=action.result,
                outcome="error" if action.result.is_error else "ok",
                duration=0,
            )
            calls = self._root.user_cells.get(action.result.call_id, [])
            if step := self._of_call(
                self._root, Call(request, end=end, is_altered=action.is_altered, cell_calls=calls)
            ):
                step.title = "A cell of the user's"
                yield step

    def _of_turn(self, agent: Transcript, turn: Turn) -> Iterator[Step]:
        title = f"Turn {turn.number}"
        if agent is not self._root:
            title += f" of {agent.name}"
        elif len(agent.runs) > 1:
            title += f" of task {turn.task}"
        for call in turn.calls_that_ran:
            if call.child:
                yield from self._of_sub_agent(call, call.child)
                self._seen.add_unrepeated(call.request, call.output)
            elif call.request.name not in agent.finish_tools and (step := self._of_call(agent, call)):
                step.title, step.remark = title, turn.reply.message.content
                step.written = self._written[agent.path, turn.number, call.request.id]
                yield step

    def _of_sub_agent(self, call: Call, child: Transcript) -> Iterator[Step]:
        if child.start.sandbox is None:
            return
        mode, end = child.start.handoff or "own", child.end
        given = Assignment.model_validate(call.request.arguments).input_files if mode == "own" else []
        arguments = [repr(mode), *([repr(list(given))] if given else [])]
        yield self._helper("start", "start_sub_agent", *arguments, text=mode, paths=tuple(given))
        for turn in child.turns:
            yield from self._of_turn(child, turn)
        arguments = []
        if mode != "shared":
            folder = end.files[0].partition("/")[0] if end and end.files else child.name
            named = [*end.named, *(path.partition("/")[2] for path in end.files)] if end and end.named else []
            arguments = [repr(folder), *([repr(list(dict.fromkeys(named)))] if named else [])]
        yield self._helper("end", "end_sub_agent", *arguments)

    def _of_call(self, agent: Transcript, call: Call) -> Step | None:
        name, step = call.request.name, None
        if name in ("read_file", "view_image"):
            pass
        elif call.is_altered:
            self._note(f"A call of {name} is left out, because an API key was taken out of its record.")
        elif (
            any(each.search(call.output) for each in (KERNEL_DIED, OUT_OF_MEMORY)) and call.outcome == "error"
        ):
            pass
        elif name == "python":
            step = self._of_cell(call)
            uses_tools = call.cell_calls or re.search(r"\btools\b", call.text("code") or "")
            step.results_of = agent if agent.stubs and uses_tools else None
        elif name == "shell":
            step = self._of_command(call)
        elif name in ("write_file", "edit_file"):
            step = self._of_file_tool(call) if call.outcome == "ok" else None
        elif call.end and call.end.stored_files:
            step = Step("tool", [Statement("")], results_of=agent)
        else:
            self._note(f"The script does not call {name} again. What the model took from it stays as it was.")
        if step:
            step.call, step.old = call, self._seen.held_by(call.request)
        self._seen.add_unrepeated(call.request, call.output)
        return step

    def _of_cell(self, call: Call) -> Step:
        failure = _place_of_failure(call.output) if call.outcome == "error" else None
        statements = list(self._statements(call.text("code") or "", failure))
        if failure and TIMED_OUT.search(call.output):  # it would never end
            statements = [each for each in statements if not each.has_failed]
        figures = re.findall(r"figures/figure-\d+\.\w+", " ".join(SAVED_FIGURES.findall(call.output)))
        save = Statement(f"{self.name}.figures.collect()") if figures else None
        return Step("python", statements, figures=tuple(figures), save_figures=save)

    def _of_command(self, call: Call) -> Step | None:
        if call.outcome == "error" and TIMED_OUT.search(call.output):
            return None
        command = self._without_installs(call.text("command") or "")
        options = ["may_fail=True"] if call.outcome == "error" else []
        return self._helper("shell", "shell", _literal(command), *options, text=command)

    def _of_file_tool(self, call: Call) -> Step:
        path = call.text("path") or ""
        name = path.removeprefix("/workspace/")
        kind: Kind = "write" if call.request.name == "write_file" else "edit"
        edit = EditFile.model_validate(call.request.arguments) if kind == "edit" else None
        arguments = []
        for text in (edit.old, edit.new) if edit else (call.text("content") or "",):
            if name.lower().endswith(PROGRAMS) and WORKSPACE.search(text):
                self._resolved.add(name)
                arguments.append(f"{self.name}.resolve({_literal(text)})")
            else:
                arguments.append(_literal(text))
        return self._helper(kind, call.request.name, repr(name), *arguments, text=name)

    def _helper(
        self, kind: Kind, method: str, *arguments: str, text: str = "", paths: tuple[str, ...] = ()
    ) -> Step:
        return Step(
            kind, [Statement(f"{self.name}.{method}({', '.join(arguments)})")], text=text, paths=paths
        )

    def _statements(self, code: str, failure: Place | None) -> Iterator[Statement]:
        """The statements of a cell that ran. If it is not known where it failed, any of them may have."""
        lines = io.StringIO(code, newline=None).readlines()
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = magics.parse(lines, "<cell>")
                compile(tree, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        except (SyntaxError, ValueError, IndexError, RecursionError, MemoryError):
            if failure is None:  # the sandbox had a newer Python than this one
                yield Statement(f"exec({_literal(code)})", ast.parse("exec(code)").body[0])
            return
        ran = [node for node in tree.body if _start_of(node) <= (failure or UNKNOWN)]
        for index, node in enumerate(ran):
            above = (ran[index - 1].end_lineno or 0) if index else 0
            below = tree.body[index + 1].lineno if index + 1 < len(tree.body) else len(lines) + 1
            has_own_lines = above < node.lineno and (node.end_lineno or 0) < below
            source = "".join(lines[above : node.end_lineno]).rstrip() if has_own_lines else ast.unparse(node)
            if isinstance(node, ast.Import) and node.names[1:] and not (failure and node is ran[-1]):
                # Each may be needed without the others.
                imports = (ast.Import([alias]) for alias in node.names)
                yield from (Statement(ast.unparse(each), each) for each in imports)
                continue
            yield Statement(
                self._as_plain_python(node, source),
                node,
                has_failed=failure == UNKNOWN or (failure is not None and node is ran[-1]),
                is_last_value=node is tree.body[-1] and isinstance(node, ast.Expr) and source[-1] != ";",
            )

    def _as_plain_python(self, node: ast.stmt, source: str) -> str:
        """The source stays as the model wrote it, with its comments, unless it needs the sandbox or is not plain."""
        if self._replace_magics(node) or not _is_plain(source):
            source = ast.unparse(node)
        if WORKSPACE.search(source):
            relative = re.sub(r"""(?<=["'])/workspace(?:/(?=\w)|(?![\w.-]))""", _relative, source)
            if self._changes_folder or WORKSPACE.search(relative):
                relative = ast.unparse(_ResolvePaths(self.name).visit(ast.parse(source)))
            source = relative
        if not _is_plain(source):  # in a docstring, which is written out as it is
            source = f"exec({source!r})"
        return (
            f"{self.name}.run_async({_literal(source.strip())})"
            if re.search("await|async", source) and _awaits(node)
            else source
        )

    def _replace_magics(self, node: ast.stmt) -> bool:
        """Have them call the script's own copy of the kernel's functions."""
        found = False
        for each in ast.walk(node):
            match each:
                case ast.Call(
                    func=ast.Attribute(ast.Call(args=[ast.Constant(magics.__name__)]), function),
                    args=[ast.Starred(texts)],
                ):
                    name, *rest = ast.literal_eval(texts)
                    if name == "%pip":
                        name, rest = "!", [f"pip {rest[0]}"]
                    if name != "writefile":
                        rest = list(map(self._without_installs, rest))
                    each.func, each.args = (
                        ast.Name(function, ast.Load()),
                        list(map(ast.Constant, [name, *rest])),
                    )
                    found = True
        return found

    def _without_installs(self, command: str) -> str:
        self.installs += INSTALL.findall(command)
        return INSTALL.sub("true ", command)

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class _ResolvePaths(ast.NodeTransformer):
    def __init__(self, name: str) -> None:
        self._resolve = ast.Attribute(ast.Name(name), "resolve")

    def visit_Constant(self, node: ast.Constant | ast.JoinedStr) -> ast.expr:
        texts = (each.value for each in ast.walk(node) if isinstance(each, ast.Constant))
        has_path = any(isinstance(text, str) and WORKSPACE.search(text) for text in texts)
        return ast.Call(self._resolve, [node], []) if has_path else node

    visit_JoinedStr = visit_Constant


def _literal(text: str) -> str:
    return literal(text) if _is_plain(text) else repr(text)


def _is_plain(source: str) -> bool:
    """Whether a terminal only shows it, and no reader of a script's header could take it for one."""
    return printable(source) == source and not re.search(r"^# ///", source, re.MULTILINE)


def _relative(path: re.Match[str]) -> str:
    return "" if path[0].endswith("/") else "."


def _place_of_failure(output: str) -> Place:
    if not (frames := FAILED_FRAME.findall(output)):
        return UNKNOWN
    line, text, before_marks = frames[-1]
    return int(line), len(text[: len(before_marks)].encode()) if text else math.inf


def _start_of(node: ast.stmt) -> Place:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))), node.col_offset


def _awaits(node: ast.AST) -> bool:
    if isinstance(node, ast.AsyncFunctionDef):
        return False
    is_async = isinstance(node, ast.Await | ast.AsyncFor | ast.AsyncWith) or getattr(node, "is_async", False)
    return is_async or any(map(_awaits, ast.iter_child_nodes(node)))
