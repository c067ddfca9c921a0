"""What a script takes as arguments: the run's input files, and the variables that were passed to it."""

import ast
import io
import pickle
from collections.abc import Iterator
from contextlib import suppress

from roundpen.core.errors import SetupError, describe
from roundpen.core.events import UserAction
from roundpen.guest import values
from roundpen.recording.inputs import top_of
from roundpen.runs.bundle import VARIABLES, RunBundle, sha256_of
from roundpen.runs.input_names import given_names

#: A value with a longer repr than this goes in a file.
MAX_LITERAL = 2000


class ScriptInputs:
    """`names` has the user's name for each input, by the code's. `stored` are files of variables, to go beside it."""

    def __init__(self, bundle: RunBundle) -> None:
        self._bundle, manifest = bundle, bundle.manifest
        self._turns: dict[str, int] = {}
        for file in (*manifest.inputs, *manifest.empty_input_folders):
            self._turns.setdefault(top_of(file.path), file.after_turns)
        self.names = given_names(manifest)
        self.stored: dict[str, bytes] = {}

    def added_after(self, turns: int) -> list[str]:
        return [name for name, after in self._turns.items() if after == turns]

    def definitions(self, action: UserAction, workspace: str) -> str:
        """The code that defines the variables of this action."""
        return "\n".join(self._definitions(action, workspace))

    def _definitions(self, action: UserAction, workspace: str) -> Iterator[str]:
        for name, value in self._read(action).items():
            if _is_literal(value):
                yield f"{name} = {value!r}"
                continue
            suffix, content = _as_file(value)
            stem = name
            while stem + suffix in (*self.stored, *self.names):
                stem += "_"
            self.stored[stem + suffix] = content
            yield f"{name} = {workspace}.load({stem + suffix!r})"

    def _read(self, action: UserAction) -> dict[str, object]:
        problem = f"These variables of the run cannot be read from its record: {', '.join(action.names)}."
        path = self._bundle.file(f"{VARIABLES}/{action.sha256}")
        if path is None or sha256_of(path) != action.sha256:
            raise SetupError(f"{problem} They held an API key, or the record is damaged.")
        try:
            variables = dict(values.decode(path.read_bytes(), is_trusted=False))
            if not all(name.isidentifier() for name in variables):
                raise ValueError("one has no valid name")
        except Exception as error:  # damaged data raises any kind
            raise SetupError(f"{problem} {describe(error)}") from None
        return variables


def _is_literal(value: object) -> bool:
    if type(value).__module__ == "builtins" and len(text := repr(value)) <= MAX_LITERAL:
        with suppress(ValueError, SyntaxError):
            return bool(ast.literal_eval(text) == value)
    return False


def _as_file(value: object) -> tuple[str, bytes]:
    """A pandas table as Parquet, which any program can make anew, and any other value as a pickle."""
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_parquet"):
        with suppress(Exception):  # such as for a column of mixed types
            value.to_parquet(file := io.BytesIO())
            return ".parquet", file.getvalue()
    return ".pickle", pickle.dumps(value, protocol=4)
