"""Recognising Python that a model sent as something else."""

import ast
import re
import warnings

#: Python reads `cat > a.py <<EOF` as a comparison and a shift, and the document as more statements.
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*['"A-Za-z_]""")


def python_statements(text: str) -> list[ast.stmt]:
    """The statements of a text, or none if it is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text.strip()).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def is_python_not_shell(text: str) -> bool:
    """Many commands, such as `ls -l`, are valid Python too. Python with a call, such as `print(x)`, is no command."""
    if _HERE_DOCUMENT.search(text) or not re.search(r"\w\(", text):
        return False
    nodes = (node for statement in python_statements(text) for node in ast.walk(statement))
    return any(isinstance(node, ast.Call) for node in nodes)
