"""What a statement of Python binds, reads and changes."""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from roundpen.recording import known_calls as known
from roundpen.recording.script.dependencies.calls import LibraryCall
from roundpen.recording.script.dependencies.state import (
    NOTHING,
    Function,
    State,
    Value,
    Values,
    Variable,
    items_of,
    of_kind,
    reachable,
    union,
)
from roundpen.tools.code import SILENT_CELL

#: Calls of the run's own functions are followed this deep.
MAX_DEPTH = 8


class Interpreter:
    """Goes through one statement of Python as if it ran, on `Value`s."""

    def __init__(self, state: State) -> None:
        self._state, self._statement = state, state.statement
        #: The globals that this statement has surely bound by now, and then the locals of each call under way.
        self._scopes: list[dict[str, Values]] = [{}]
        self._declared_global: set[str] = set()
        self._is_certain = True
        self._can_stop = False
        self._results: dict[tuple[Function, Values], set[Value]] = {}
        self._returned: set[Value] = set()

    def interpret(self, node: ast.stmt) -> None:
        self._execute(node)
        # A check that passed today may fail on other data, so whatever uses that data needs it.
        if self._can_stop:
            self._state.change(self._state.sources[self._statement])

    def _execute(self, node: ast.AST) -> None:
        match node:
            case ast.Expr(value):
                self._expression_statement(node, value)
            case ast.Assign(targets, value):
                values = self._evaluate(value) or frozenset([Value()])
                for target in targets:
                    self._assign(target, values)
            case ast.AnnAssign(target, annotation, value):
                self._evaluate(annotation)
                if value:
                    self._assign(target, self._evaluate(value))
            case ast.AugAssign(target, _, value):
                values = self._evaluate(target)
                self._store(values, self._evaluate(value))
                self._assign(target, values)
            case ast.Delete(targets):
                for target in targets:
                    self._assign(target, self._evaluate(target))
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                self._bind(name, self._define(node))
            case ast.Return(value):
                self._returned.update(self._evaluate(value))
            case ast.Global(names):
                self._declared_global.update(names)
            case ast.For() | ast.AsyncFor():
                items = items_of(self._evaluate(node.iter))
                with self._branch():
                    self._assign(node.target, items)
                    self._execute_all(node.body + node.orelse)
            case ast.withitem(context, target):
                values = self._evaluate(context)
                if target:
                    self._assign(target, values)
            case ast.With(items, body) | ast.AsyncWith(items, body):
                self._execute_all([*items, *body])
            case ast.expr():
                self._evaluate(node)
            case _:  # if, while, try, match, assert and raise
                for _, content in ast.iter_fields(node):
                    with self._branch():
                        self._execute_all(content if isinstance(content, list) else [content])
        self._can_stop |= isinstance(node, ast.Assert | ast.Raise)

    def _execute_all(self, nodes: Iterable[object]) -> None:
        for node in nodes:
            if isinstance(node, ast.AST):
                self._execute(node)

    def _expression_statement(self, node: ast.AST, value: ast.expr) -> None:
        statement, step = self._statement, self._state.step
        is_shown = statement.is_last_value and node is statement.node
        # If nothing else in the cell printed, its output is this value, so the call did not return None.
        has_value = is_shown and not (
            any(each.prints for each in step.statements)
            or re.search(rf"{SILENT_CELL}|Warning|^\[Fig", step.output)
        )
        call = value.value if isinstance(value, ast.Await) else value
        values = self._call(call, is_used=has_value) if isinstance(call, ast.Call) else self._evaluate(value)
        if is_shown:
            statement.prints = True
            statement.draws |= bool(step.figures) and any(each.kind != "data" for each in values)

    @contextmanager
    def _branch(self) -> Iterator[None]:
        """Code that may not run. What it binds does not replace what was bound before."""
        before, was_certain, self._is_certain = dict(self._scopes[0]), self._is_certain, False
        yield
        self._scopes[0] = {name: values | self._scopes[0][name] for name, values in before.items()}
        self._is_certain = was_certain

    def _load(self, name: str) -> Values:
        values = next((scope[name] for scope in reversed(self._scopes) if name in scope), None)
        if values is None:
            variable = self._state.variables.get(name, Variable())
            self._statement.needs.update(variable.bound_by)
            values, sources = variable.values, self._state.sources
            sources[self._statement].update(
                of_kind(values, "data", "object"), *map(sources.__getitem__, variable.bound_by)
            )
        self._state.read(values)
        self._state.change(of_kind(values, "stream"))
        return values

    def _bind(self, name: str, values: Values, *, adds: bool = False) -> None:
        values = values or frozenset([Value()])
        if len(self._scopes) > 1 and name not in self._declared_global:
            self._scopes[-1][name] = values | self._scopes[-1].get(name, NOTHING)
            return
        self._scopes[0][name] = values
        if not self._statement.has_failed:
            variables = self._state.variables
            old = variables.get(name, Variable()) if adds or not self._is_certain else Variable()
            variables[name] = Variable(old.values | values, old.bound_by | {self._statement})

    def _assign(self, target: ast.expr, values: Values) -> None:
        match target:
            case ast.Name(name):
                self._bind(name, values)
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._assign(part, items_of(values))
            case ast.Starred(inner):
                self._assign(inner, values)
            case ast.Attribute(owner) | ast.Subscript(owner):
                self._evaluate(getattr(target, "slice", None))
                self._store(self._evaluate(owner), values)

    def _store(self, owners: Values, values: Values) -> None:
        self._state.change(owners)
        for owner in owners - of_kind(owners, "library", "file"):
            owner.parts.update(values)

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        state = self._state
        for alias in node.names:
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            is_partial = isinstance(node, ast.Import) and not alias.asname and "." in path
            name = path.partition(".")[0] if is_partial else alias.asname or alias.name
            # A module that the run wrote or was given may do anything.
            if any(f"{part}.py" in state.files for part in path.split(".")):
                state.read(state.all_files)
                path = f"<own>.{path}"
            if name == "*" or path.startswith(("<own>", "__future__")):
                state.change([state.settings])
            library = name if is_partial and "<" not in path else path
            self._bind(name, frozenset([Value("library", library)]), adds=is_partial)

    def _define(self, node: Function | ast.ClassDef) -> Values:
        """A function's body is read at each call, since that is when it looks its globals up."""
        value = Value("code", code=node)
        if isinstance(node, ast.ClassDef):
            self._scopes.append({})
            self._execute_all(node.body)
            value.parts.update(*self._scopes.pop().values(), self._evaluate_all(node.bases))
        else:
            value.parts.update(self._evaluate_all([node.args, getattr(node, "returns", None)]))
        decorators = self._evaluate_all(getattr(node, "decorator_list", ()))
        self._run_all(decorators, NOTHING)
        return frozenset([value])

    def _evaluate_all(self, nodes: Iterable[ast.AST | None]) -> Values:
        return union(map(self._evaluate, nodes))

    def _evaluate(self, node: ast.AST | None) -> Values:
        """The values that an expression may be. A value that is new, and has no parts, is left out."""
        match node:
            case None:
                return NOTHING
            case ast.Name(name):
                return self._load(name)
            case ast.Constant(str(text)):
                return self._state.files_in(text)
            case ast.Call():
                return self._call(node, is_used=True)
            case ast.Attribute(owner, name):
                values = self._evaluate(owner)
                libraries = of_kind(values, "library")
                return items_of(values - libraries) | {
                    Value("library", f"{each.name}.{name}") for each in libraries
                }
            case ast.Subscript(owner, index):
                values = items_of(self._evaluate(owner))
                self._evaluate(index)
                return NOTHING if _is_a_selection(index) else values
            case ast.Lambda():
                return self._define(node)
            case ast.NamedExpr(target, value):
                values = self._evaluate(value)
                self._declared_global.update([target.id] * (len(self._scopes) == 2))
                with self._branch():
                    self._assign(target, values)
                return values
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self._comprehension(node)
            case ast.BinOp(left, ast.Div(), right):  # the end of a path
                self._evaluate(left)
                return of_kind(self._evaluate(right), "file")
        values = self._evaluate_all(ast.iter_child_nodes(node))
        match node:
            case ast.List() | ast.Tuple() | ast.Set() | ast.Dict():
                return frozenset([Value(parts=set(values))])
            case ast.BinOp(op=ast.Add()) if parts := {part for value in values for part in value.parts}:
                return frozenset([Value(parts=parts)])
            case ast.JoinedStr() | ast.BinOp() | ast.Compare() | ast.UnaryOp():
                self._state.read(values)
                return NOTHING
        return values

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> Values:
        self._scopes.append({})
        for generator in node.generators:
            self._assign(generator.target, items_of(self._evaluate(generator.iter)))
            self._evaluate_all(generator.ifs)
        parts = self._evaluate_all([node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt])
        self._scopes.pop()
        return frozenset(
            [Value("stream" if isinstance(node, ast.GeneratorExp) else "data", parts=set(parts))]
        )

    def _run_all(self, values: Iterable[Value], arguments: Values) -> Values:
        """Go through the run's own functions among these, with each parameter standing for every argument."""
        results: set[Value] = set()
        for value in values:
            function = value.code
            if function is None or isinstance(function, ast.ClassDef):
                continue
            given = frozenset(
                each for each in arguments | value.parts if each.code is None or each in arguments
            )
            if (function, given) not in self._results and len(self._scopes) < MAX_DEPTH:
                outer, self._returned = self._returned, self._results.setdefault((function, given), set())
                self._scopes.append(
                    {each.arg: given for each in ast.walk(function.args) if isinstance(each, ast.arg)}
                )
                with self._branch():
                    self._execute_all(
                        [ast.Return(function.body)] if isinstance(function, ast.Lambda) else function.body
                    )
                self._scopes.pop()
                self._returned = outer
            results.update(self._results.get((function, given), ()))
        return frozenset(results)

    def _call(self, node: ast.Call, *, is_used: bool) -> Values:
        function = node.func
        if isinstance(function, ast.Attribute):
            owners, callee, name = self._evaluate(function.value), NOTHING, function.attr
            paths = [f"{each.name}.{name}" for each in of_kind(owners, "library")]
        else:
            owners, callee, name = NOTHING, self._evaluate(function), getattr(function, "id", "")
            paths = [each.name for each in of_kind(callee, "library")]
        path = min(paths, default="")
        arguments = self._evaluate_all([*node.args, *node.keywords])
        owners, arguments = (values - of_kind(values, "library") for values in (owners, arguments))

        classes = [each for each in reachable(owners | callee) if isinstance(each.code, ast.ClassDef)]
        wanted = name if owners else "__init__"
        methods = [
            part for each in classes for part in each.parts if getattr(part.code, "name", "") == wanted
        ]
        if methods or of_kind(callee, "code"):
            made = frozenset([Value("object", parts={*classes, *arguments})] if classes and callee else [])
            return made | self._run_all([*methods, *callee], owners | arguments | made)
        call = LibraryCall(node, path.rpartition(".")[2] or name, path, owners, arguments, is_used)
        callbacks = arguments if is_used else arguments | owners  # a thread has its function from before
        self._run_all(callbacks, items_of(owners | arguments - of_kind(arguments, "code")))
        self._read_names_in_strings(call)
        return call.apply(self._state, self._is_certain)

    def _read_names_in_strings(self, call: LibraryCall) -> None:
        state = self._state
        if known.EVALUATES.fullmatch(call.name):
            for word in re.findall(r"\w+", " ".join(call.texts)):
                self._load(word)
        if known.SEES_ALL_VARIABLES.fullmatch(call.name) and isinstance(call.node.func, ast.Name):
            state.read(union(map(self._load, list(state.variables))) | {*state.all_files})
            state.change([state.settings] if call.name != "vars" else [])


def _is_a_selection(index: ast.expr) -> bool:
    """Whether a subscript picks rows or columns of a table, which gives a copy."""
    return isinstance(index, ast.Compare | ast.List) or isinstance(
        getattr(index, "op", None), ast.Invert | ast.BitAnd
    )
