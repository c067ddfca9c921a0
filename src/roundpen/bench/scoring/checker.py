"""The program that tests an answer's code. It runs in a sandbox, on Python 3.8's standard library.

The answer runs in a child process, and the tests in this one. Only arguments and plain data pass between them. So
the answer cannot read the tests, change them, end them early, or return an object that equals everything.

The request is JSON on standard input. The program prints `ready` just before the answer's code first runs, and the
request's `password` if the tests pass. Otherwise it exits with one of the statuses below.
"""

import builtins
import contextlib
import ctypes
import json
import marshal
import numbers
import os
import pickle
import re
import sys
import textwrap
import traceback
import warnings
from collections.abc import Iterator
from multiprocessing import Pipe
from typing import Any

TESTS_FAILED, NO_FUNCTION, TESTS_UNUSABLE = 10, 11, 12
PR_SET_DUMPABLE = 4


def load(starter: str, code: str, name: str) -> Any:
    """Return the function. `code` is a whole program, or the body that `starter` lacks."""
    scope: dict[str, Any] = {"__name__": "solution"}
    if defines(code, name):
        exec(completed(starter), scope)
        scope.pop(name, None)
        programs = [code, textwrap.dedent(code)]
    else:  # an answer often loses the indentation of its first line, or of all its lines
        bodies = [code] if code[:1].isspace() else ["    " + code, textwrap.indent(code, "    ")]
        programs = [f"{starter}\n{body}" for body in bodies]
    exec(next(filter(compiles, programs), programs[0]), scope)
    return scope[name]


def defines(code: str, name: str) -> bool:
    return bool(re.search(rf"^( *def {name}\b|{name} *= *lambda\b)", code, re.MULTILINE))


def compiles(source: str) -> bool:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return bool(compile(source, "<answer>", "exec"))
    return False


def completed(starter: str) -> str:
    return starter if compiles(starter) else f"{starter}\n    pass"


def plain(value: Any) -> Any:
    """Copy a value into Python's built-in types. A generator becomes a list, and so does an array."""
    if value is None or type(value) in (bool, int, float, complex, str, bytes):
        return value
    if isinstance(value, dict):
        return {plain(key): plain(each) for key, each in value.items()}
    for kind in (list, tuple, set, frozenset):
        if isinstance(value, kind):
            return kind(map(plain, value))
    if isinstance(value, (Iterator, range)):
        return [plain(each) for each in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, numbers.Number):
        return float(value)  # type: ignore[arg-type]
    raise TypeError(f"the function returned a {type(value).__name__}, which is not plain data")


def serve(pipe: Any) -> None:
    """In the child: load the function, and call it for each request. A reply is `(error's type, message, data)`."""
    function = None
    while True:
        request = pipe.recv()
        try:
            if function is None:
                function, data = load(*request), None
            else:
                arguments, keywords = request
                result = plain(function(*arguments, **keywords))
                data = result, [plain(each) if type(each) in (list, dict) else None for each in arguments]
            reply: Any = None, "", data
        except Exception as error:
            kind = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
            reply = kind.__name__, str(error), None
        pipe.send_bytes(marshal.dumps(reply))


class Candidate:
    """Stands for the answer's function in the tests."""

    def __init__(self, pipe: Any) -> None:
        self.pipe, self.calls = pipe, 0

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.calls += 1
        result, changed = self.ask((arguments, keywords))
        for index, argument in enumerate(arguments):  # the function may work in place
            now = changed[index]
            if type(argument) is list and argument != now:
                argument[:] = now
            elif type(argument) is dict and argument != now:
                argument.clear()
                argument.update(now)
        return result

    def ask(self, request: Any) -> Any:
        try:
            self.pipe.send(request)
            name, message, data = marshal.loads(self.pipe.recv_bytes())
        except (pickle.PicklingError, AttributeError) as error:
            stop(TESTS_UNUSABLE, f"The tests pass an argument that is not data: {error}")
        except (EOFError, OSError):
            stop(TESTS_FAILED, "The answer's code exited before the tests had ended.")
        if name is None:
            return data
        kind = getattr(builtins, name)  # StopIteration would end a loop in the tests, and not fail them
        raise (
            kind(message)
            if issubclass(kind, Exception) and kind is not StopIteration
            else RuntimeError(message)
        )


def stop(status: int, message: str) -> None:
    """Exit in a way that no `except` in the tests can catch."""
    print(message, file=sys.stderr, flush=True)
    os._exit(status)


def failure(error: BaseException, tests: str) -> str:
    lines = [
        each.lineno or 1 for each in traceback.extract_tb(error.__traceback__) if each.filename == "<tests>"
    ]
    where = [tests.split("\n")[line - 1].strip() for line in lines[-1:]]
    return "\n".join([*where, traceback.format_exception_only(type(error), error)[-1].strip()])


def main() -> None:
    # Keep the child out of this process's memory and descriptors. It starts before the tests are read.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
    ours, theirs = Pipe()
    if os.fork() == 0:
        ours.close()
        for descriptor in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        serve(theirs)
    theirs.close()
    request, candidate = json.load(sys.stdin), Candidate(ours)
    starter, name, tests = request["starter"], request["entry_point"], request["tests"]
    scope: dict[str, Any] = {"__name__": "tests"}
    exec(completed(starter), scope)
    program, scope[name] = compile(tests, "<tests>", "exec"), candidate
    print("ready", flush=True)
    try:
        candidate.ask((starter, request["code"], name))
    except Exception as error:
        stop(NO_FUNCTION, f"The answer does not define {name}. {failure(error, tests)}")
    try:
        exec(program, scope)
        if "check" in scope and name != "check":
            scope["check"](candidate)
    except Exception as error:
        stop(TESTS_FAILED if candidate.calls else TESTS_UNUSABLE, failure(error, tests))
    if not candidate.calls:
        stop(TESTS_UNUSABLE, f"The tests never call {name}.")
    print(f"\n{request['password']}", flush=True)


if __name__ == "__main__":
    main()
