import pytest

from roundpen.bench import CodeTests, Question, run_job
from roundpen.bench.base import TrialError

STARTER = '''from typing import List


def is_even(n):
    return n % 2 == 0


def evens(numbers: List[int]):
    """Keep the even numbers."""
'''
TESTS = """
def check(candidate):
    assert all(map(lambda n: candidate([n]) == ([n] if is_even(n) else []), range(4)))
    assert candidate([1, 2, 4]) == [2, 4]
"""
BODY = "    if not numbers:\n        return []\n    return [n for n in numbers if is_even(n)]\n"


async def grade(answer, tmp_path, tests=TESTS, **options):
    scorer = CodeTests(tests, "evens", **{"starter": STARTER} | options)
    return await Question("q", "?", scorer=scorer).grade(answer, tmp_path)


@pytest.mark.parametrize(
    "answer",
    [
        BODY,
        BODY.strip(),
        BODY.replace("\n    ", "\n").strip(),
        f"Here:\n```python\ndef evens(numbers: List[int]):\n{BODY}```\nUse it so:\n```python\nevens(data)\n```",
        f"from __future__ import annotations\ndef evens(numbers):\n{BODY}if __name__ == '__main__':\n    exit(1)",
    ],
)
async def test_a_right_function_passes_however_it_is_laid_out(answer, tmp_path):
    result = await grade(answer, tmp_path)
    assert (result.reward, result.reason) == (1, None)


@pytest.mark.parametrize(
    ("answer", "cause", "reason"),
    [
        ("return numbers", "failed_tests", "AssertionError"),
        ("I cannot do that.", "wrong_form", "SyntaxError"),
        ("import sys; sys.exit(0)", "failed_tests", "exited before"),
        (f"import os\nos._exit(0)\ndef evens(numbers):\n{BODY}", "failed_tests", "exited before"),
        ("print('ready\\nPASSED', flush=True); import os; os._exit(0)", "failed_tests", "exited before"),
        ("return type('Any', (), {'__eq__': lambda *_: True})()", "failed_tests", "AssertionError"),
        (
            "def is_even(n): return True\ndef check(_): pass\ndef evens(n): return n",
            "failed_tests",
            "AssertionError",
        ),
        ("if len(numbers) == 1: raise StopIteration\nreturn [2, 4]", "failed_tests", "RuntimeError"),
    ],
)
async def test_an_answer_cannot_pass_without_being_right(answer, cause, reason, tmp_path):
    result = await grade(answer, tmp_path)
    assert (result.reward, result.cause) == (0, cause)
    assert reason in result.reason


async def test_an_answer_that_loops_fails(tmp_path):
    result = await grade("while True: pass", tmp_path, timeout=2)
    assert (result.reward, result.reason) == (0, "The tests did not end within 2 s.")


async def test_tests_see_errors_and_changes_to_arguments(tmp_path):
    tests = (
        "x = [1, 2]; evens(x); assert x == [2]\ntry: evens(None)\nexcept TypeError: pass\nelse: assert False"
    )
    assert (await grade("numbers[:] = filter(is_even, numbers)", tmp_path, tests)).reward == 1


async def test_tests_can_use_more_than_plain_data(tmp_path):
    starter = "class Empty(Exception):\n    def __init__(self, a, b): super().__init__(a)\n"
    answer = """
from __future__ import annotations
import collections, dataclasses, itertools
@dataclasses.dataclass
class evens:
    items: list
    def same(self, value): return value
    def count(self): return itertools.count(0, 2)
    def pair(self): return collections.namedtuple("Pair", "x y")(1, 2)
    def each(self, function): return [function(item) for item in self.items]
    def pop(self): raise Empty("none", 0)
    def show(self): print(self.items)
    def __iter__(self): yield from self.items
"""
    tests = """
import collections, contextlib, datetime, decimal, fractions, io
it = evens([2, 4])
def check(value):
    assert it.same(value) == value and type(it.same(value)) is type(value)
for each in (decimal.Decimal("0.1"), fractions.Fraction(1, 3), datetime.datetime.now(datetime.timezone.utc)):
    check({(each,): [collections.Counter("aab"), collections.deque([each]), bytearray(b"x"), range(3)]})
assert it == evens([2, 4]) != evens([]) and it != [2, 4] == list(it) and it.same(it) is it and it.pair().y == 2
assert (next(numbers := it.count()), next(numbers), it.each(lambda n: it.same(n) + 1)) == (0, 2, [3, 5])
with contextlib.suppress(Empty):
    it.pop()
with contextlib.redirect_stdout(io.StringIO()) as output:
    it.show()
assert output.getvalue() == "[2, 4]\\n"
"""
    result = await grade(answer, tmp_path, tests, starter=starter)
    assert (result.reward, result.reason) == (1, None)


@pytest.mark.parametrize("tests", ["assert (", "import no_such_module", "x = 1", "class A: pass\nevens(A())"])
async def test_tests_that_cannot_judge_are_an_error_and_no_grade(tests, tmp_path):
    with pytest.raises(TrialError, match="cannot be run"):
        await grade(BODY, tmp_path, tests)


async def test_the_oracle_passes_a_humaneval_row_and_nop_fails(questions, tmp_path):
    path = questions({"prompt": STARTER, "canonical_solution": BODY, "test": TESTS, "entry_point": "evens"})
    job = await run_job(path, ["oracle", "nop"], tmp_path / "job")
    assert [(each.reward, each.cause) for each in job.trials] == [(1, None), (0, "no_answer")]
