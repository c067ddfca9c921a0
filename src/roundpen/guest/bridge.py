"""The object `tools` in a kernel, whose functions call the host's tools.

Each request has a socket of its own, whose other end is passed to the guest. So threads and forked processes share
nothing, and a call that is interrupted leaves nothing behind. `relay.py` is the guest's side.

Stored checkpoints name `tools`, `stubs` and `rebuild_error`, so none of them can be renamed.
"""

from __future__ import annotations

import _socket  # its objects are several times quicker to make than those of `socket`
import ast
import builtins
import difflib
import hashlib
import inspect
import json
import os
import shutil
import struct
import sys
import threading
from contextlib import ExitStack
from importlib import import_module
from importlib.machinery import ModuleSpec
from typing import Any, Callable, Iterable, Iterator, Sequence

from . import tables, values, wire

#: A request of this size fits in any socket's buffer.
SMALL_REQUEST = 4096
NO_ANSWER = (
    "The call got no answer. Tools can be called only while one of the agent's cells runs, and by at most "
    f"{wire.MAX_CALLERS} threads at once."
)


class Error(Exception):
    """A tool failed, or was not run."""

    status = "error"  # as in a sub-agent's result, beside which it may stand in a list

    def __reduce__(self) -> Any:
        return rebuild_error, (str(self),)


class NoSuchTool(Error, AttributeError):
    pass


class WrongArguments(Error, TypeError):
    pass


for _kind in (Error, NoSuchTool, WrongArguments):  # a traceback shows the name that code can catch
    _kind.__module__, _kind.__name__, _kind.__qualname__ = "builtins", "Error", "tools.Error"


def rebuild_error(message: str) -> Error:
    return Error(message)


class Tools:
    """The host's tools, as functions. See `help(tools.name)` for each. A failure raises `tools.Error`."""

    Error = Error

    def __init__(self) -> None:
        self._offered: dict[str, dict[str, Any]] = {}
        self._repl: Any = None
        self._copies: Any = None
        self._pid = os.getpid()

    def map(self, function: Callable[..., Any], arguments: Iterable[Any]) -> list[Any]:
        """Call a tool once for each dict of arguments, and return the results in the same order.

        Sub-agents and parallel tools run at once. A call that fails gives a `tools.Error` as its item.
        """
        name = function if isinstance(function, str) else getattr(function, "__name__", "")
        if name not in self._offered or function not in (name, getattr(stubs, name)):
            raise WrongArguments(f"tools.map takes one of the tools first. They are: {self._names()}.")
        if isinstance(arguments, (str, bytes, dict)) or hasattr(arguments, "columns"):
            raise WrongArguments("tools.map takes a list with a dict of arguments for each call.")
        calls = [each if isinstance(each, dict) else _by_name(name, [each], {}) for each in arguments]
        return _call_all(name, calls)

    def __getattr__(self, name: str) -> Any:
        if name in self._offered:
            return getattr(stubs, name)
        meant = "".join(
            f" Did you mean {each}?" for each in difflib.get_close_matches(name, self._offered, 1)
        )
        raise NoSuchTool(
            f"There is no tool {name!r} for code to call.{meant} The tools are: {self._names()}."
        )

    def __dir__(self) -> list[str]:
        return [*self._offered, "map", "Error"]

    def __repr__(self) -> str:
        return f"<tools: {self._names()}>"

    def __reduce__(self) -> str:
        return "tools"

    def _names(self) -> str:
        return ", ".join(self._offered) or "none"


class Stubs:
    """Has a function for any name. Pickle finds one here, even in a kernel that has not been offered it yet."""

    def __getattr__(self, name: str) -> Any:
        def stub(*positional: Any, **named: Any) -> Any:
            (result,) = _call_all(name, [_by_name(name, positional, named)])
            if isinstance(result, Error):
                raise result
            return result

        stub.__name__, stub.__qualname__ = name, f"stubs.{name}"
        return vars(self).setdefault(name, stub)


class ToolsImporter:
    """Makes `import tools` work too, unless there is a module of that name."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "tools" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> Tools:
        return tools

    def exec_module(self, module: Tools) -> None:
        pass


class Unquoted(str):
    def __repr__(self) -> str:
        return str(self)


tools, stubs = Tools(), Stubs()


def offer(described: list[dict[str, Any]], repl: Any = None, copies: Any = None) -> None:
    """Define `tools` with these functions. It is a builtin, so it is never listed or saved as a variable.

    `copies` has the `folder` and the `max_bytes` for the copies of the kernel that forks start from.
    """
    offered = {each["name"]: each for each in described}
    if offered == tools._offered and hasattr(builtins, "tools"):
        return
    if not hasattr(builtins, "tools"):
        vars(builtins)["tools"] = tools
        sys.meta_path.append(ToolsImporter())
    if repl:
        repl.settings.add_own_builtin("tools")
    tools._offered, tools._repl, tools._copies = offered, repl, copies
    for name, about in offered.items():
        stub = getattr(stubs, name)
        stub.__doc__, stub.__signature__ = about["doc"], _signature(about)
    signatures = [f"tools.{name}{getattr(stubs, name).__signature__}" for name in offered]
    tools.__doc__ = "\n".join([str(Tools.__doc__), "", *signatures, "tools.map(function, arguments) -> list"])


def _signature(about: dict[str, Any]) -> inspect.Signature:
    empty = inspect.Parameter.empty

    def annotation(text: str) -> Any:
        return vars(builtins).get(text, Unquoted(text)) if text else empty

    parameters = [
        inspect.Parameter(
            name,
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            annotation=annotation(kind),
            default=empty if default is None else ast.literal_eval(default),
        )
        for name, kind, default in about["parameters"]
    ]
    return inspect.Signature(parameters, return_annotation=annotation(about["returns"]))


def _by_name(name: str, positional: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    """The host checks the names, as it does for a model."""
    if not positional:
        return named
    signature = getattr(tools, name).__signature__
    given = dict(zip(signature.parameters, positional))
    if len(given) < len(positional) or given.keys() & named.keys():
        raise WrongArguments(f"Too many arguments for tools.{name}{signature}.")
    return {**given, **named}


def _call_all(name: str, calls: list[dict[str, Any]]) -> list[Any]:
    results: list[Any] = [None] * len(calls)
    places, fingerprints, encoded = [], [], []
    for place, arguments in enumerate(calls):
        try:
            arguments = _without_numpy_scalars(arguments)
            pieces, digest = values.encode(arguments), fingerprint([name, arguments])
        except (values.NotData, RecursionError) as error:
            results[place] = WrongArguments(f"An argument of {name} cannot be passed: {error}.")
        else:
            places.append(place)
            fingerprints.append(digest)
            encoded.append(pieces)
    for index, kind, data in exchange(name, fingerprints, encoded) if places else ():
        results[places[index]] = _result(name, kind, data)
    return results


def _result(name: str, kind: int, data: bytearray) -> Any:
    if kind != wire.VALUE:
        return (WrongArguments if kind == wire.INVALID else Error)(data.decode())
    try:
        return tables.as_pandas(values.decode(data, is_trusted=True))
    except ImportError as error:
        return Error(f"{name} ran, but its result needs {error.name}, which the sandbox does not have.")


def _without_numpy_scalars(value: Any) -> Any:
    """A number from a table is an ordinary one to a tool."""
    if isinstance(value, dict):
        return {_without_numpy_scalars(key): _without_numpy_scalars(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy_scalars, value))
    is_scalar = isinstance(value, getattr(sys.modules.get("numpy"), "generic", ()))
    return value.item() if is_scalar and value.dtype.kind in "biufU" else value


def fingerprint(value: Any) -> str:
    """A hash that equal values share, whatever their order in a dict or a set and their layout in memory."""
    return hashlib.sha256(json.dumps(_canonical(value)).encode()).hexdigest()


def _canonical(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, (list, tuple)):
        return [_canonical(each) for each in value]
    if isinstance(value, (dict, set, frozenset)):
        items = value.items() if isinstance(value, dict) else value
        return {"unordered": sorted(json.dumps(_canonical(each)) for each in items)}
    digest = hashlib.sha256()
    for piece in tables.contents_of(value) or values.encode(value):
        digest.update(piece)
    return {"sha256": digest.hexdigest()}


def exchange(
    name: str, fingerprints: list[str], calls: list[list[Any]]
) -> Iterator[tuple[int, int, bytearray]]:
    """Send encoded calls of one tool. Yields each one's index, kind of answer and answer, as they arrive."""
    sizes = [sum(memoryview(piece).nbytes for piece in pieces) for pieces in calls]
    if sum(sizes) > wire.MAX_REQUEST:
        raise Error(wire.TOO_LARGE)
    header = {
        "name": name,
        "calls": list(zip(fingerprints, sizes)),
        "is_main_thread": os.getpid() == tools._pid and threading.current_thread() is threading.main_thread(),
    }
    with ExitStack() as stack:
        if tools._offered.get(name, {}).get("is_fork"):
            header["kernel"] = _save_kernel(stack)
        pieces = [wire.message(header), *(piece for pieces in calls for piece in pieces)]
        ours, theirs = _socket.socketpair()
        stack.callback(ours.close)
        try:
            _send(pieces, len(pieces[0]) + sum(sizes), ours, theirs)
            for _ in calls:
                index, kind, size = wire.ANSWER.unpack(_read(ours, wire.ANSWER.size))
                if kind == wire.REJECTED:
                    raise Error(_read(ours, size).decode())
                yield index, kind, _read(ours, size)
        except ConnectionError:
            raise Error(NO_ANSWER) from None


def _send(pieces: list[Any], size: int, ours: _socket.socket, theirs: _socket.socket) -> None:
    """A small request is written before the guest gets the socket, so that it has to wake only once."""

    def write(pieces: list[Any]) -> None:
        for piece in pieces:
            ours.sendall(piece)
        ours.shutdown(_socket.SHUT_WR)

    guest = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM, 0, wire.CALLS_FD)
    try:
        for each in (ours, guest):
            each.settimeout(None)  # a cell may have set a default
        if size <= SMALL_REQUEST:
            write([b"".join(pieces)])
        guest.sendmsg([b"+"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", theirs.fileno()))])
    finally:
        guest.detach()
        theirs.close()
    if size > SMALL_REQUEST:
        write(pieces)


def _read(ours: _socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := ours.recv_into(rest)):
            raise ConnectionError
        rest = rest[count:]
    return data


def _save_kernel(stack: ExitStack) -> dict[str, Any]:
    """The host cannot ask a kernel that runs a cell for its variables, so a call of a fork brings them along."""
    folder = f"{tools._copies['folder']}-{os.urandom(4).hex()}"
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    saved = import_module(".variables", __package__).save(tools._repl, {**tools._copies, "folder": folder})
    return {"folder": folder, "saved": saved}
