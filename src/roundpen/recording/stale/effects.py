"""The variables and files that a call reads and writes, as far as its text shows."""

import ast
import posixpath
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from roundpen.core.messages import ToolCall
from roundpen.recording import known_calls as known

FILE_TOOLS = ("write_file", "edit_file")
#: Calls that leave their object and their arguments as they are.
_ONLY_LOOKS = (known.PURE, known.VIEWS, known.PRINTS, known.PLOTS, known.REPLACES)
_MAGIC = re.compile(r"^(\s*)[!%].*", re.MULTILINE)
_REDIRECTION = re.compile(r"(?<!>)>[ \t]*[\"']?([^\s\"';|&>]+)")


@dataclass
class Effects:
    """`reads` are the variables that a call takes from earlier ones. A variable of the shell starts with "$".

    `binds` are those that it gives a new value, and `changes` those whose value it alters. `words` may be the names
    of files that it reads, and `saves` are files that it replaces. `later` has the effects of using a variable
    that holds a function or a path.
    """

    reads: set[str] = field(default_factory=set)
    binds: set[str] = field(default_factory=set)
    changes: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    saves: set[str] = field(default_factory=set)
    later: dict[str, "Effects"] = field(default_factory=dict)

    def include(self, inner: "Effects") -> None:
        """Add the effects of a scope inside this one, whose own variables are of no concern here."""
        self.reads |= inner.reads - self.binds - self.imports
        self.changes |= inner.changes - inner.binds
        self.words |= inner.words
        self.saves |= inner.saves


def effects_of(call: ToolCall) -> Effects:
    text = text_of(call)
    if call.name == "python" and (tree := parse(text)):
        effects = _Reader.read(tree.body)
        effects.words |= _words(" ".join(match[0] for match in _MAGIC.finditer(text)))
        return effects
    if call.name in FILE_TOOLS:
        path = str(call.arguments.get("path"))
        return Effects(saves={path}, words={path} if call.name == "edit_file" else set())
    return Effects(
        reads={f"${name}" for name in re.findall(r"\$\{?(\w+)", text)},
        binds={f"${name}" for name in re.findall(r"(?<![\w-])(\w+)=", text)},
        words=_words(_REDIRECTION.sub(" ", text)),
        saves=set(_REDIRECTION.findall(text)) - {"/dev/null"},
    )


def text_of(call: ToolCall) -> str:
    """What the model wrote in a call: its code, its command, or the text that it puts in a file."""
    skipped = ("path", "old") if call.name in FILE_TOOLS else ("timeout",)
    values = (value for name, value in call.arguments.items() if not name.startswith(skipped))
    return "\n".join(map(str, values))


def parse(code: str) -> ast.Module | None:
    """A cell's syntax tree, without its lines for the shell. None if it is not Python."""
    for text in (code, _MAGIC.sub(r"\1pass", code)):
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(text)
            ast.dump(tree)  # a tree that is too deep for this is too deep for a visitor
            return tree
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            pass
    return None


def python_in(call: ToolCall) -> ast.Module | None:
    """The syntax tree of a cell, or of a program that a file tool writes."""
    is_python = call.name == "python" or str(call.arguments.get("path")).endswith(".py")
    return parse(text_of(call)) if is_python else None


def called(node: ast.Call) -> str:
    """The name of the function or method."""
    return getattr(node.func, "attr", None) or getattr(node.func, "id", "")


def names_any(words: Iterable[str], paths: Iterable[str]) -> bool:
    """Whether any of the words names one of the files: by its own name, by its folder's, or as a pattern."""
    parts = {
        part for path in paths for part in (path.split("/")[-1:] if path[:1] == "/" else path.split("/"))
    }
    names = {posixpath.basename(word.rstrip("/")) for word in words} - {"", ".", ".."}
    patterns = [name for name in names if "*" in name and "." in name]
    return bool(names & parts) or any(fnmatchcase(part, each) for each in patterns for part in parts)


def _words(text: str) -> set[str]:
    """The words of a text, and what it has in quotes, as a file's name may hold spaces."""
    return {*re.findall(r"[^\s\"'=;|&<>(),\[\]]+", text), *re.findall(r"[\"']([^\"'\n]+)[\"']", text)}


class _Reader(ast.NodeVisitor):
    """Visits code in the order in which it runs, so that it can tell a variable that is read before it is bound."""

    def __init__(self, own: Iterable[str] = ()) -> None:
        self.effects = Effects(binds=set(own))
        #: For each variable that holds a part of others, as `row` does in `for row in rows`, those others.
        self._wholes: dict[str, set[str]] = {}

    @classmethod
    def read(cls, nodes: Iterable[ast.AST], own: Iterable[str] = ()) -> Effects:
        reader = cls(own)
        reader._visit_all(*nodes)
        return reader.effects

    def visit_Name(self, node: ast.Name) -> None:
        if not isinstance(node.ctx, ast.Load):
            self.effects.binds.add(node.id)
        elif node.id not in self.effects.binds and node.id not in self.effects.imports:
            self.effects.reads.add(node.id)

    def visit_Constant(self, node: ast.Constant) -> None:
        if isinstance(node.value, str):
            self.effects.words |= {node.value, *_words(node.value)}

    def visit_Assign(self, node: ast.Assign) -> None:
        self._visit_all(node.value, *node.targets)
        for name in (each.id for each in node.targets if isinstance(each, ast.Name)):
            self._wholes[name] = self._parts_in(node.value)
            if _is_a_path(node.value):
                self.effects.later[name] = Effects(words=self.read([node.value]).words)

    def visit_AnnAssign(self, node: ast.AnnAssign | ast.NamedExpr) -> None:
        self._visit_all(node.value, node.target)

    visit_NamedExpr = visit_AnnAssign

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self._change(node.target)
        self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> None:
        if not isinstance(node.ctx, ast.Load):
            self._change(node)
        self.generic_visit(node)

    visit_Subscript = visit_Attribute

    def visit_Expr(self, node: ast.Expr) -> None:
        """A call whose result is not used is made for what it does to its object, or else to its arguments."""
        if isinstance(call := node.value, ast.Call):
            names = (called(call), getattr(getattr(call.func, "value", None), "attr", ""))
            if not any(_is_among(name, *_ONLY_LOOKS) for name in names):
                self._change(*([call.func] if isinstance(call.func, ast.Attribute) else call.args))
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        keywords = {each.arg: each.value for each in node.keywords}
        if "inplace" in keywords or (
            known.MUTATORS.fullmatch(called(node)) and not _is_among(called(node), *_ONLY_LOOKS)
        ):
            self._change(node.func)
        given = keywords.get("mode") or (node.args[1] if called(node) == "open" and node.args[1:] else None)
        mode = getattr(given, "value", "") if given or called(node) == "open" else "w"
        match node.args:
            case [ast.Constant(str(path)), *rest] if (
                known.REPLACES.fullmatch(called(node)) and str(mode)[:1] == "w"
            ):
                self.effects.saves.add(path)
                self._visit_all(node.func, *rest, *node.keywords)
            case _:
                self.generic_visit(node)

    def visit_For(self, node: ast.For) -> None:
        wholes = self._parts_in(node.iter)
        self._wholes |= {each.id: wholes for each in ast.walk(node.target) if isinstance(each, ast.Name)}
        self._visit_all(node.iter, node.target, *node.body, *node.orelse)

    def visit_comprehension(self, node: ast.comprehension) -> None:
        self._visit_all(node.iter, node.target, *node.ifs)

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> None:
        results = (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,)
        self.effects.include(self.read([*node.generators, *results]))

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        self.visit(node.args)
        self.effects.binds.add(node.name)
        self.effects.later[node.name] = inner = self.read(node.body, _parameters(node.args))
        self.effects.include(inner)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_Lambda(self, node: ast.Lambda) -> None:
        self.effects.include(self.read([node.args, node.body], _parameters(node.args)))

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self.effects.include(self.read(ast.iter_child_nodes(node)))
        self.effects.binds.add(node.name)

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        self.effects.imports |= {each.asname or each.name.partition(".")[0] for each in node.names}
        modules = [getattr(node, "module", None), *(each.name for each in node.names)]
        self.effects.words |= {f"{module.rpartition('.')[2]}.py" for module in modules if module}

    visit_ImportFrom = visit_Import

    def _visit_all(self, *nodes: ast.AST | None) -> None:
        for node in filter(None, nodes):
            self.visit(node)

    def _change(self, *nodes: ast.expr) -> None:
        for node in nodes:
            owner = node
            while isinstance(owner, ast.Attribute | ast.Subscript):
                owner = owner.value
            if isinstance(owner, ast.Name):
                self.visit(ast.Name(owner.id, ast.Load()))
                self.effects.changes |= self._parts_in(owner)

    def _parts_in(self, node: ast.expr) -> set[str]:
        """The variables whose value, or a part of it, an expression gives without a copy."""
        match node:
            case ast.Name(name):
                return {name, *self._wholes.get(name, ())}
            case ast.Attribute(owner) | ast.Subscript(owner, ast.Constant() | ast.Name()):
                return self._parts_in(owner)
            case ast.List(parts) | ast.Tuple(parts):
                return set().union(*map(self._parts_in, parts))
            case ast.Call(function, parts) if _is_among(called(node), known.VIEWS, known.STREAMS):
                return set().union(
                    *map(self._parts_in, parts if isinstance(function, ast.Name) else [function])
                )
        return set()


def _is_among(name: str, *kinds: re.Pattern[str]) -> bool:
    return any(kind.fullmatch(name) for kind in kinds)


def _is_a_path(node: ast.expr) -> bool:
    """Whether it may be one, by the way in which it is put together."""
    is_joined = isinstance(node, ast.Call) and called(node) in ("Path", "join")
    return is_joined or isinstance(node, ast.Constant | ast.JoinedStr | ast.BinOp)


def _parameters(arguments: ast.arguments) -> set[str]:
    return {each.arg for each in ast.walk(arguments) if isinstance(each, ast.arg)}
