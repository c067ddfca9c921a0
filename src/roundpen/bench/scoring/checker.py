"""The program that tests an answer's code. It runs in a sandbox, on Python 3.8's standard library.

The answer runs in a child process, and the tests in this one. Data is copied between them, and any other object of
the answer's stays in the child. So the answer cannot read the tests, change them, end them early, or return an object
that equals everything.

The request is JSON on standard input. The program prints `ready` just before the answer's code first runs, and the
request's `password` if the tests pass. Otherwise it exits with one of the statuses below.
"""

import builtins
import contextlib
import ctypes
import io
import json
import marshal
import operator
import os
import pickle
import re
import sys
import textwrap
import traceback
import warnings
from collections import Counter, OrderedDict, deque, namedtuple
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import partialmethod
from multiprocessing import Pipe
from types import FunctionType, ModuleType
from typing import Any

TESTS_FAILED, NO_FUNCTION, TESTS_UNUSABLE = 10, 11, 12
PR_SET_DUMPABLE = 4

SCALARS: Any = (int, float, complex, str, bytes)
#: The types that are copied by the arguments that make them, and those that are copied by their items.
VALUES = (Decimal, Fraction, date, datetime, time, timedelta, timezone, range, bytearray, Counter)
COLLECTIONS = (tuple, set, frozenset, deque, OrderedDict, dict)


def new_module(name: str) -> Any:
    """Return the globals of an empty module. A dataclass looks its module up by name."""
    sys.modules[name] = ModuleType(name)
    return vars(sys.modules[name])


def load(starter: str, code: str, name: str) -> Any:
    """Return the function. `code` is a whole program, or the body that `starter` lacks."""
    scope = new_module("solution")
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
    return bool(re.search(rf"^( *(def|class) {name}\b|{name} *= *lambda\b)", code, re.MULTILINE))


def compiles(source: str) -> bool:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return bool(compile(source, "<answer>", "exec"))
    return False


def completed(starter: str) -> str:
    return starter if compiles(starter) else f"{starter}\n    pass"


class Answer:
    """The child's end of the pipe. It gets pickles, and sends only what `pack` makes, since it is not trusted."""

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        self.objects: dict[int, Any] = {}

    def serve(self) -> Any:
        """Run what the tests send, until they send the result of one of their own functions."""
        while True:
            unpickler = Unpickler(io.BytesIO(self.pipe.recv_bytes()), self)
            function, arguments, keywords, wants_output = unpickler.load()
            if function is None:
                return arguments
            try:
                output = io.StringIO()
                with contextlib.redirect_stdout(output if wants_output else sys.__stdout__):
                    result = function(*arguments, **keywords)
                changed = [each if type(each) in (list, dict, set) else None for each in arguments]
                self.send("return", result, changed, output.getvalue())
            except Exception as error:
                self.send("raise", [each.__name__ for each in type(error).__mro__], str(error))

    def call_back(self, key: int, *arguments: Any, **keywords: Any) -> Any:
        self.send("call", key, arguments, keywords)
        result, error = self.serve()
        if error:
            raise error
        return result

    def send(self, *message: Any) -> None:
        self.pipe.send_bytes(marshal.dumps(self.pack(list(message))))

    def pack(self, value: Any) -> Any:
        """Turn a value into scalars, lists, and pairs of a type's name and its arguments. An array becomes a list."""
        if value is None or type(value) is bool:
            return value
        for scalar in SCALARS:
            if isinstance(value, scalar):
                return scalar(value)
        if isinstance(value, list):
            return [self.pack(each) for each in value]
        if type(value) in VALUES:
            return type(value).__name__, self.pack(list(value.__reduce_ex__(4)[1]))
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "namedtuple", self.pack([value._fields, list(value)])
        for kind in COLLECTIONS:
            if isinstance(value, kind):
                return kind.__name__, [self.pack(list(value.items() if isinstance(value, dict) else value))]
        if hasattr(type(value), "tolist"):
            return self.pack(value.tolist())
        self.objects[id(value)] = value
        return "object", [id(value)]


class Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, answer: Answer) -> None:
        super().__init__(file)
        self.answer = answer

    def persistent_load(self, reference: Any) -> Any:
        kind, key = reference
        if kind == "object":
            return self.answer.objects[key]
        return lambda *arguments, **keywords: self.answer.call_back(key, *arguments, **keywords)


class Pickler(pickle.Pickler):
    def __init__(self, file: Any, tests: "Tests") -> None:
        super().__init__(file)
        self.tests = tests

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, AnswerObject):
            return "object", value._key
        if isinstance(value, FunctionType) and value.__module__ == "tests":
            self.tests.functions[id(value)] = value
            return "function", id(value)
        refuse_own_class(value)
        return None


class Tests:
    """The tests' end of the pipe."""

    def __init__(self, pipe: Any, scope: Any) -> None:
        self.pipe, self.scope, self.requests = pipe, scope, 0
        self.functions: dict[int, Any] = {}
        self.objects: dict[int, AnswerObject] = {}
        self.types: dict[str, Any] = {
            **{kind.__name__: kind for kind in (*VALUES, *COLLECTIONS)},
            "namedtuple": lambda fields, items: namedtuple("Result", fields, rename=True)(*items),
            "object": lambda key: self.objects.setdefault(key, AnswerObject(self, key)),
        }

    def run(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Call a function in the child."""
        self.requests += 1
        kind, *reply = self.ask(function, arguments, keywords)
        while kind == "call":
            kind, *reply = self.ask(None, self.call_own(*reply), {})
        if kind == "raise":
            names, message = reply
            known = ({**vars(builtins), **self.scope}.get(name) for name in names)
            error = next(each for each in known if isinstance(each, type) and issubclass(each, Exception))
            if issubclass(error, StopIteration) and function is not next:  # it would end a loop in the tests
                error = RuntimeError
            raise error.__new__(error, message)
        result, changed, output = reply
        print(output, end="")
        for index, argument in enumerate(arguments):  # the function may work in place
            if type(argument) is list and argument != changed[index]:
                argument[:] = changed[index]
            elif type(argument) in (dict, set) and argument != changed[index]:
                argument.clear()
                argument.update(changed[index])
        return result

    def call_own(self, key: int, arguments: Any, keywords: Any) -> Any:
        try:
            return self.functions[key](*arguments, **keywords), None
        except Exception as error:
            return None, error

    def ask(self, *request: Any) -> Any:
        try:
            Pickler(file := io.BytesIO(), self).dump((*request, sys.stdout is not sys.__stdout__))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            stop(TESTS_UNUSABLE, f"The tests pass an argument that cannot be copied: {error}")
        try:
            self.pipe.send_bytes(file.getvalue())
            packed = marshal.loads(self.pipe.recv_bytes())
        except (EOFError, OSError):
            stop(TESTS_FAILED, "The answer's code exited before the tests had ended.")
        return self.unpack(packed)

    def unpack(self, packed: Any) -> Any:
        if isinstance(packed, tuple):
            return self.types[packed[0]](*self.unpack(packed[1]))
        return [self.unpack(each) for each in packed] if isinstance(packed, list) else packed


class AnswerObject:
    """Stands for an object in the child, such as a function, a generator or an instance. It equals no data."""

    def __init__(self, tests: Tests, key: int) -> None:
        vars(self).update(_tests=tests, _key=key)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._tests.run(self, *arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return self._tests.run(getattr, self, name)

    def __hash__(self) -> Any:
        return self._tests.run(hash, self)

    def _with(self, function: Any, other: Any) -> Any:
        refuse_own_class(other)
        return self._tests.run(function, self, other) if isinstance(other, AnswerObject) else NotImplemented

    def _apply(self, function: Any, *arguments: Any) -> Any:
        return self._tests.run(function, self, *arguments)


for function in (
    iter,
    next,
    len,
    bool,
    str,
    repr,
    setattr,
    operator.getitem,
    operator.setitem,
    operator.contains,
):
    setattr(AnswerObject, f"__{function.__name__}__", partialmethod(AnswerObject._apply, function))
for name in ("eq", "lt", "le", "add", "sub", "mul", "truediv"):
    setattr(AnswerObject, f"__{name}__", partialmethod(AnswerObject._with, getattr(operator, name)))


def refuse_own_class(value: Any) -> None:
    if (kind := value if isinstance(value, type) else type(value)).__module__ == "tests":
        stop(TESTS_UNUSABLE, f"The tests use their own class {kind.__name__} with the answer's code.")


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
        Answer(theirs).serve()
    theirs.close()
    request, scope = json.load(sys.stdin), new_module("tests")
    starter, name, tests = request["starter"], request["entry_point"], request["tests"]
    exec(completed(starter), scope)
    program, child = compile(tests, "<tests>", "exec"), Tests(ours, scope)
    print("ready", flush=True)
    try:
        scope[name] = candidate = child.run(load, starter, request["code"], name)
        if not isinstance(candidate, AnswerObject):
            raise TypeError("it is not a function")
    except Exception as error:
        stop(NO_FUNCTION, f"The answer does not define {name}. {failure(error, tests)}")
    child.requests = 0
    try:
        exec(program, scope)
        is_a_helper = child.requests and re.search(rf"(?<!def )\bcheck\((?!{name}\))", tests)
        if re.search(r"^def check\(", tests, re.MULTILINE) and not is_a_helper:
            scope["check"](candidate)
    except Exception as error:
        stop(TESTS_FAILED if child.requests else TESTS_UNUSABLE, failure(error, tests))
    if not child.requests:
        stop(TESTS_UNUSABLE, f"The tests never call {name}.")
    print(f"\n{request['password']}", flush=True)


if __name__ == "__main__":
    main()
