"""The text of a script: its header, its docstring, the chosen statements, and the helpers that they use."""

import ast
import builtins
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import groupby

from roundpen.core.text import printable
from roundpen.recording import known_calls as known
from roundpen.recording.script.selection import Selection
from roundpen.recording.script.steps import Statement, Step, Steps
from roundpen.recording.script.trial import Requirements
from roundpen.recording.stale.effects import called, parse
from roundpen.report.recorded_tools import RecordedTools

WIDTH = 100
MAX_REMARK = 200
#: The files that helpers are copied from. Those of the guest are the kernel's own code.
HELPER_FILES = ("guest/magics.py", "guest/libraries.py", "guest/figures.py", "recording/script/runtime.py")
FUTURE = "from __future__ import annotations"
HELPERS_FOLLOW = "# The analysis ends here. The rest reads the arguments, and stands in for the sandbox."
STEPS_FOLLOW = (
    '# These helpers read the arguments, and stand in for the sandbox. The analysis is under "The steps".'
)
RUN_MAIN = 'if __name__ == "__main__":\n    main()'
APPENDIX = "\n\n# The rest is what load_recorded_tools runs: the tools' results, and the code to read them."
#: Code that does something else inside a function, since it binds, looks up or pickles by a module's names.
NEEDS_GLOBALS = re.compile(
    r"^\s*(class|global) |import \*|(?<![\w.])(exec|eval|globals)\("
    r"|\b(run_async|start_sub_agent|pickle|joblib|multiprocessing|concurrent)\b",
    re.MULTILINE,
)
EXITS = re.compile(r"\b(exit|quit)\(|SystemExit")


def header(requirements: Requirements, paragraphs: Sequence[str]) -> str:
    """The inline metadata of PEP 723, and the docstring. A paragraph that starts with a space is not wrapped."""
    packages = [f'    "{name}",' for name in requirements.packages]
    table = [f'requires-python = ">={requirements.python}"']
    table += ["dependencies = [", *packages, "]"] if packages else ["dependencies = []"]
    wrapped = (each if each.startswith(" ") else "\n".join(_wrap(each)) for each in paragraphs)
    text = printable("\n\n".join(wrapped)).replace("\\", "\\\\").replace('"""', r"\"\"\"")
    text = re.sub(r'^(?=#)|\A(?=")', " ", text, flags=re.MULTILINE)
    return "".join(f"# {line}\n" for line in ("/// script", *table, "///")) + f'"""{text}\n"""\n\n'


def program(steps: Steps, selection: Selection, arguments: Sequence[str], outputs: Sequence[str]) -> str:
    """All of a script below its docstring. `arguments` are those of its `Workspace`, as code."""
    name, kept = steps.name, [step for step in steps.all if selection.of(step)]
    nodes = [
        node for step in kept for each in selection.of(step) if each.node for node in ast.walk(each.node)
    ]
    opening = [f"{name} = Workspace({', '.join(arguments)})"]
    if any(map(_makes_a_set, nodes)):
        opening.insert(0, "fix_the_order_of_sets()")
    if selection.is_exact:
        opening.append(f"{name}.figures = show_as_in_the_run({name}.folder, {_libraries(kept, selection)})")
    elif any(step.save_figures in selection.statements for step in kept) or any(map(_calls_show, nodes)):
        opening.append(f"{name}.figures = OpenFigures({name}.folder)")
    if any(step.results_of for step in kept):
        opening.append(f"{name}.load_recorded_tools()")
    recorded = RecordedTools(steps.bundle)
    intermediate = {path for step in kept for path in (*step.written, *step.figures)} - {*outputs}
    lists = [_list(outputs), *([f"intermediate={_list(sorted(intermediate))}"] if intermediate else [])]
    body = "\n".join(
        [*opening, *_Body(name, selection, kept, recorded), "", f"{name}.save_outputs({', '.join(lists)})"]
    )

    own = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    used = {*re.findall(rf"\b{name}(\.\w+)", body), *re.findall(r"\w+", "\n".join(opening))}
    used |= {*re.findall(r"\b(display|run_line_magic|run_cell_magic)\(", body)} - own
    futures = {FUTURE, *(ast.unparse(node) for node in nodes if _is_future(node))}
    imports, helpers = _helpers({each for each in used if not (selection.is_exact and each == "display")})
    if _fits_in_a_function(body):
        blocks = [f"def main():\n{_indent(body)}", f"{HELPERS_FOLLOW}\n\n\n{helpers}", RUN_MAIN]
    else:
        blocks = [f"{STEPS_FOLLOW}\n\n\n{helpers}", f"# The steps\n\n{body}"]
    parts = [*sorted(futures), "", "\n\n\n".join([imports, *blocks])]
    if tools := recorded.source():
        parts += [APPENDIX, *(f"#| {line}".rstrip() for line in tools.split("\n"))]
    return "\n".join(parts) + "\n"


def _fits_in_a_function(code: str) -> bool:
    """Whether code does the same with local variables. In a function it can come first, above its helpers."""
    if not (tree := parse(code)):
        return False
    nodes = list(ast.walk(tree))
    bound = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    bound |= {each.name for each in nodes if isinstance(each, ast.FunctionDef | ast.alias)}
    loaded = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)}
    # A query such as "amount > @limit" finds no variable of an enclosing function.
    scopes = (
        each
        for each in nodes
        if isinstance(each, ast.FunctionDef | ast.Lambda) or hasattr(each, "generators")
    )
    calls = (called(each) for scope in scopes for each in ast.walk(scope) if isinstance(each, ast.Call))
    hides_a_builtin = bound & loaded & {*vars(builtins), "display"}
    return not (NEEDS_GLOBALS.search(code) or hides_a_builtin or any(map(known.EVALUATES.fullmatch, calls)))


class _Body:
    """The lines of the steps, with what the kernel did between them."""

    def __init__(
        self, name: str, selection: Selection, steps: Sequence[Step], recorded: RecordedTools
    ) -> None:
        self._recorded = recorded
        self._name, self._selection, self._steps = name, selection, steps
        self._figure_number = 0
        self._has_open_files = False
        self._defines_an_exit = False

    def __iter__(self) -> Iterator[str]:
        imports: list[str] = []
        for index, step in enumerate(self._steps):
            only_imports = all(each.is_import for each in self._selection.of(step))
            if only_imports and not step.results_of and step is not self._steps[-1]:
                imports.append(self._code(step))  # they go with the next step, which has a use for them
                continue
            if step.title or step.kind == "start":
                yield from ("", *_heading(step))
            yield from filter(None, dict.fromkeys(imports))
            imports.clear()
            if step.results_of and step.call:
                yield self._recorded.line_for(step.results_of, step.call, f"{self._name}.folder")
            saves_figures = step.save_figures in self._selection.statements
            if saves_figures:
                yield from self._number_figures(step)
            if code := self._code(step):
                yield code
            if step.kind != "python":
                continue
            if self._has_open_files:
                yield f"{self._name}.flush_files()"
            if saves_figures or (self._selection.is_exact and self._draws(step)):
                yield f"{self._name}.figures.collect()"
            elif self._draws(step) and any(map(self._draws, self._steps[index + 1 :])):
                yield f"{self._name}.close_figures()"

    def _draws(self, step: Step) -> bool:
        return any(each.draws for each in self._selection.of(step))

    def _number_figures(self, step: Step) -> Iterator[str]:
        """Figures keep their names, although steps that drew others are left out."""
        numbers = [int(re.findall(r"\d+", path)[0]) for path in step.figures]
        if self._figure_number != numbers[0] - 1:
            yield f"{self._name}.figures.number = {numbers[0] - 1}"
        self._figure_number = numbers[-1]

    def _code(self, step: Step) -> str:
        statements = [each for each in self._selection.of(step) if not _is_future(each.node)]
        parts = []
        for has_failed, group in groupby(statements, lambda each: each.has_failed):
            code = "\n".join(map(self._statement, group))
            parts.append(self._within("may_fail", code) if has_failed else code)
        code = "\n".join(parts).strip("\n")
        if step.kind != "python" or not code:
            return code
        self._has_open_files |= any(_opens_a_file(each.node) for each in statements)
        exits = [each.node for each in statements if EXITS.search(each.source) and not each.has_failed]
        self._defines_an_exit |= any(isinstance(node, ast.FunctionDef | ast.ClassDef) for node in exits)
        return self._within("until_exit", code) if exits or self._defines_an_exit else code

    def _within(self, manager: str, code: str) -> str:
        return f"with {self._name}.{manager}():\n" + _indent(code.strip("\n"))

    def _statement(self, statement: Statement) -> str:
        is_shown = statement in self._selection.printed or (self._selection.is_exact and statement.draws)
        if not (statement.is_last_value and is_shown):
            return statement.source
        expression = ast.parse(statement.source).body[0]
        assert isinstance(expression, ast.Expr)
        if re.match(
            rf"(print|display|plt\.show|run_\w+_magic|{self._name}\.run_async)\(",
            code := ast.unparse(expression),
        ):
            return statement.source
        return f"display({code})"


def _libraries(steps: Sequence[Step], selection: Selection) -> list[str]:
    """Those of the libraries that the kernel adapts which the statements use."""
    statements = [each for step in steps for each in selection.of(step)]
    words = {*re.findall(r"\w+", " ".join(each.source for each in statements if each.is_import))}
    words.update(["matplotlib"] if any(each.draws for each in statements) and "plotly" not in words else [])
    return sorted(words & {"matplotlib", "pandas", "PIL", "plotly"})


def _heading(step: Step) -> list[str]:
    remark = " ".join(step.remark.strip().partition("\n\n")[0].split())
    remark = remark if len(remark) <= MAX_REMARK else remark[:MAX_REMARK].rpartition(" ")[0] + " ..."
    text = f"{step.title}: {remark}" if remark else step.title
    return [f"## {line}" if line.startswith("///") else f"# {line}" for line in _wrap(text)]


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(
        printable(" ".join(text.split())), WIDTH, break_on_hyphens=False, break_long_words=False
    )


def _list(names: Sequence[str]) -> str:
    one_line = repr(list(names))
    return one_line if len(one_line) <= WIDTH - 30 else "[\n" + "".join(f"    {n!r},\n" for n in names) + "]"


def _indent(code: str) -> str:
    """Indent each line but those that go on with a string."""
    nodes = ast.walk(parse(code) or ast.Pass())
    strings = (node for node in nodes if isinstance(node, ast.Constant | ast.JoinedStr))
    inside = {number for node in strings for number in range(node.lineno + 1, (node.end_lineno or 0) + 1)}
    lines = enumerate(code.split("\n"), 1)
    return "\n".join(line if number in inside or not line else f"    {line}" for number, line in lines)


def _is_future(node: ast.AST | None) -> bool:
    return isinstance(node, ast.ImportFrom) and node.module == "__future__"


def _calls_show(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in ("plt.show", "pyplot.show")


def _makes_a_set(node: ast.AST) -> bool:
    return isinstance(node, ast.Set | ast.SetComp) or getattr(node, "id", "") in ("set", "frozenset", "hash")


def _opens_a_file(statement: ast.stmt | None) -> bool:
    """Whether it leaves a file open for writing, in a variable."""
    assignments = (node for node in ast.walk(statement or ast.Pass()) if isinstance(node, ast.Assign))
    return any(re.search(r"\bopen\(.*'([wax]|r\+)[bt+]*'", ast.unparse(node.value)) for node in assignments)


@dataclass(frozen=True)
class _Definition:
    """An import, a constant, a function, a class or a `.method` of `Workspace`, with the names that it uses."""

    name: str
    source: str
    uses: frozenset[str]


def _helpers(used: Collection[str]) -> tuple[str, str]:
    """The imports and the other definitions of these names, and of all that they use."""
    definitions, names, size = _definitions(), set(used), 0
    while size != (size := len(names)):
        names.update(*(each.uses for each in definitions if each.name in names))
    sources = list(dict.fromkeys(each.source for each in definitions if each.name in names))
    imports = sorted((each for each in sources if each.startswith(("import ", "from "))), key=_import_order)
    others = (("\n\n" if each[0] == " " else "\n\n\n") + each for each in sources if each not in imports)
    return "\n".join(imports), "".join(others).lstrip()


def _import_order(line: str) -> tuple[bool, str]:
    return line.startswith("from"), line


@cache
def _definitions() -> list[_Definition]:
    found = []
    for path in HELPER_FILES:
        lines = files("roundpen").joinpath(path).read_text(encoding="utf-8").split("\n")
        for node in ast.parse("\n".join(lines)).body:
            match node:
                case ast.ClassDef("Workspace", body=[_, first, *methods]):
                    found.append(_definition("Workspace", node, first, lines))
                    found += [_definition(f".{each.name}", each, each, lines) for each in methods]  # type: ignore[attr-defined]
                case ast.FunctionDef("display") if path.startswith("guest/"):
                    pass
                case ast.ClassDef(name) | ast.FunctionDef(name) | ast.Assign([ast.Name(name)]):
                    found.append(_definition(name, node, node, lines))
                case ast.Import([alias]) | ast.ImportFrom("contextlib", [alias]):
                    found.append(_Definition(alias.name, ast.unparse(node), frozenset()))
    return found


def _definition(name: str, start: ast.stmt, end: ast.stmt, lines: Sequence[str]) -> _Definition:
    """The source from `start` to the end of `end`, which is the part that uses other names."""
    first = min(each.lineno for each in (start, *getattr(start, "decorator_list", ())))
    source = re.sub(r"  # (type: ignore|noqa).*", "", "\n".join(lines[first - 1 : end.end_lineno]))
    uses = {
        node.id for node in ast.walk(end) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
    }
    return _Definition(name, source, frozenset({*uses, *re.findall(r"\bself(\.\w+)\(", ast.unparse(end))}))
