"""The variables and files that a call reads and writes, as far as its text shows."""

import ast
import posixpath
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from roundpen.core.messages import ToolCall

FILE_TOOLS = ("write_file", "edit_file")
#: Functions whose first argument is a file that they replace.
_SAVES = re.compile(r"to_(?!datetime|numeric)\w+|save\w*|write_\w+")
#: Methods that leave their object as it is.
_ONLY_LOOKS = re.compile(
    rf"{_SAVES.pattern}|plot|hist|boxplot|head|tail|sample|info|describe|summary|show|sum|mean|median|min|max"
    r"|std|count|corr|value_counts|nunique|unique|round|sort_values"
)
_MAGIC = re.compile(r"^(\s*)[!%].*", re.MULTILINE)
_REDIRECTION = re.compile(r"(?<!>)>[ \t]*[\"']?([^\s\"';|&>]+)")


@dataclass
class Effects:
    """`reads` are the variables that a call takes from earlier ones. A variable of the shell starts with "$".

    `binds` are those that it gives a new value, and `changes` those whose value it alters. `words` may be the names
    of files that it reads, and `saves` are files that it replaces. `functions` has the effects of calling each.
    """

    reads: set[str] = field(default_factory=set)
    binds: set[str] = field(default_factory=set)
    changes: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    saves: set[str] = field(default_factory=set)
    functions: dict[str, "Effects"] = field(default_factory=dict)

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
        """A method whose result is not used is called for what it does to its object."""
        if isinstance(call := node.value, ast.Call) and isinstance(call.func, ast.Attribute):
            is_in_place = any(keyword.arg == "inplace" for keyword in call.keywords)
            names = (call.func.attr, getattr(call.func.value, "attr", ""))
            if is_in_place or not any(map(_ONLY_LOOKS.fullmatch, names)):
                self._change(call.func)
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        texts = [each.value for each in node.args[:2] if isinstance(each, ast.Constant)]
        is_opened_anew = called(node) == "open" and len(texts) == 2 and str(texts[1]).startswith("w")
        is_saved = _SAVES.fullmatch(called(node)) and called(node) not in ("write_text", "write_bytes")
        if texts and isinstance(node.args[0], ast.Constant) and (is_opened_anew or is_saved):
            self.effects.saves.add(str(texts[0]))
            self._visit_all(node.func, *node.args[1:], *node.keywords)
        else:
            self.generic_visit(node)

    def visit_For(self, node: ast.For) -> None:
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
        self.effects.functions[node.name] = inner = self.read(node.body, _parameters(node.args))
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

    def _change(self, node: ast.expr) -> None:
        while isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        if isinstance(node, ast.Name):
            self.visit(ast.Name(node.id, ast.Load()))
            self.effects.changes.add(node.id)


def _parameters(arguments: ast.arguments) -> set[str]:
    return {each.arg for each in ast.walk(arguments) if isinstance(each, ast.arg)}
