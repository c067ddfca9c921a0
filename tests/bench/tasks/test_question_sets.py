import csv
import gzip
import json

import pytest

from roundpen import SetupError
from roundpen.bench import Question, load_tasks
from roundpen.bench.digests import FileDigests, digest_of

GSM8K = [{"question": "How many?", "answer": "9 * 120 = <<9*120=1080>>1080\n#### 1,080"}]
MMLU = [
    {"question": "Which?", "subject": "sums", "choices": ["1", "0", "it's 2, or 3", 'a "b"\\'], "answer": 0},
    {"question": "And?", "subject": "sums", "choices": ["w", "x", "y", "z"], "answer": 3},
]
MMLU_PRO = [
    {"question_id": 70, "question": "Which?", "options": list("qrstuvwxyz"), "answer": "I", "answer_index": 8}
]
MMMLU = [{"Question": "Où?", "A": "1", "B": "", "C": "3", "D": "4", "Answer": "B", "Subject": "sums"}]
HUMANEVAL = [
    {
        "task_id": "Code/0",
        "prompt": '\n\ndef twice(n):\n    """Double n."""\n',
        "canonical_solution": "    return 2 * n\n",
        "test": "def check(candidate):\n    assert candidate(2) == 4\n",
        "entry_point": "twice",
    }
]
DABSTEP = [
    {"task_id": "5", "question": "Where?", "guidelines": "Give a code.", "level": "easy", "answer": "NL"},
    {"task_id": "6", "question": "When?", "guidelines": "Give a day.", "level": "hard", "answer": ""},
]
ASK = 'End your answer with the line "Answer: X", where X is the letter of one choice.'


def save(path, rows, write_list=json.dumps):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            cells = (
                [write_list(each) if isinstance(each, list) else each for each in row.values()]
                for row in rows
            )
            csv.writer(file).writerows([rows[0], *cells])
    else:
        text = json.dumps(rows, indent=2) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


@pytest.fixture(params=["jsonl", "jsonl.gz", "json", "csv", "parquet"])
def read(request, tmp_path):
    return lambda rows, **options: load_tasks(save(tmp_path / f"tasks/set.{request.param}", rows), **options)


def test_gsm8k_expects_the_number_after_the_worked_solution(read):
    assert read(GSM8K) == [Question("set-1", "How many?", "1080", scorer="numeric")]


def test_mmlu_shows_lettered_choices_and_counts_from_0(read):
    first, second = read(MMLU)
    assert first.prompt == f'Which?\n\nA) 1\nB) 0\nC) it\'s 2, or 3\nD) a "b"\\\n\n{ASK}'
    assert (first.answer, second.answer, first.scorer, first.metadata) == (
        "A",
        "D",
        "choice",
        {"subject": "sums"},
    )
    assert not first.warnings()


def test_mmlu_pro_and_mmmlu_go_by_letter(read):
    [pro], [multilingual] = read(MMLU_PRO), read(MMMLU)
    assert (pro.id, pro.answer, len(pro.choices)) == ("70", "I", 10)
    assert (multilingual.answer, multilingual.choices) == ("B", ("1", "", "3", "4"))


def test_humaneval_shows_the_code_and_hides_the_tests(read):
    [question] = read(HUMANEVAL)
    assert question.prompt.endswith('```python\ndef twice(n):\n    """Double n."""\n```')
    assert (question.id, question.answer, question.metadata) == ("Code/0", "    return 2 * n\n", {})
    assert (question.scorer.starter, question.scorer.entry_point) == (HUMANEVAL[0]["prompt"], "twice")


def test_dabstep_gets_its_guidelines_and_files_and_says_what_it_leaves_out(read, tmp_path):
    assert "context is not beside it" in read(DABSTEP)[0].warnings()[-1]
    (tmp_path / "context").mkdir()
    [question] = read(DABSTEP)
    assert (question.id, question.prompt, question.scorer) == (
        "5",
        "Where?\n\nGuidelines: Give a code.",
        "dabstep",
    )
    assert question.files == (tmp_path / "context",)
    assert "1 of its 2 rows have no answer" in question.warnings()[0]
    with pytest.raises(SetupError, match="has no answers"):
        read(DABSTEP[1:])


@pytest.mark.parametrize(
    "write_list", [repr, lambda items: "[" + "\n ".join(map(repr, items)) + "]", "|".join]
)
def test_a_list_in_csv_reads_as_python_numpy_or_a_person_writes_it(tmp_path, write_list):
    first, _ = load_tasks(save(tmp_path / "set.csv", MMLU, write_list))
    assert (list(first.choices), first.answer) == (MMLU[0]["choices"], "A")


@pytest.mark.parametrize(
    ("name", "text", "answer", "more"),
    [
        ("s.csv", '"Sum, please",1,2,3,4,C\n', "C", {"choices": ("1", "2", "3", "4")}),
        ("s.csv", "question,choices,answer\nq,[10 20 30],20\n", "B", {}),
        ("s.csv", "question,choices,answer\nq,1|2|3,1\nr,1|2|3,3\n", "A", {}),
        ("s.csv", "question,answers\nq,NYC|New York\n", "NYC", {"alternatives": ("New York",)}),
        ("s.csv", "question;answer;tolerance\nq;12,4;0,05\n", "12,4", {"tolerance": "0,05"}),
        pytest.param(
            "s.csv", f"question,answer\n{'q' * 200_000},1\n", "1", {"prompt": "q" * 200_000}, id="long"
        ),
        ("s.jsonl", '{"question": "q", "choices": ["1", "2", "3"], "answer": "1"}', "A", {}),
        ("s.jsonl", '{"question": "q", "choices": ["1", "2", "3"], "answer": 1}', "B", {}),
        ("s.jsonl", '{"question": "q", "choices": {"B": "x", "A": "y"}, "answer": "x"}', "B", {}),
        ("s.jsonl", '{"question": "q", "answer": [1, "one"]}', "1", {"alternatives": ("one",)}),
        ("s.jsonl", '{"question": "q", "context": "c", "answer": 1}', "1", {"prompt": "Context:\nc\n\nq"}),
        ("s.json", '{"question": "q", "answer": 1}\n{"question": "r", "answer": 2}', "1", {}),
        ("s.json", '{"version": 1, "data": [{"question": "q", "answer": 1}]}', "1", {}),
    ],
)
def test_an_ordinary_file_is_read(tmp_path, name, text, answer, more):
    (tmp_path / name).write_text(text)
    question = load_tasks(tmp_path / name)[0]
    assert (question.answer, {key: getattr(question, key) for key in more}) == (answer, more)


@pytest.mark.parametrize(
    "row",
    [
        {"task_id": "t", "answers": "x", "a": "1", "b": "2", "options": "fast", "rubric": "r", "test": "yes"},
        {"answer": "#### 5", "scorer": "exact", "choices": ["x", "y"]},
    ],
)
async def test_a_file_that_was_read_rightly_keeps_its_ids_and_digests(questions, row):
    row = {"question": "q", "answer": "5"} | row
    [question] = load_tasks(questions(row))
    assert (question.id, await question.digest(FileDigests())) == (
        "set-1",
        digest_of(["q", row["answer"], "exact", None, {}]),
    )
    assert "does not see the column" in question.warnings()[0]


def test_columns_a_template_and_shared_files_serve_any_other_file(read, tmp_path):
    (tmp_path / "shared.txt").touch()
    [question] = read(
        [{"Problem": "{solution}?", "Solution": "7", "answer": "old", "Unit name": "kg", "hint": "h"}],
        columns={"prompt": "Problem", "answer": "solution"},
        prompt_template=r"{prompt} In {Unit name}, as \boxed{} or {{x}}.",
        files=tmp_path / "*.txt",
        scorer="numeric",
    )
    assert (question.prompt, question.answer) == (r"{solution}? In kg, as \boxed{} or {x}.", "7")
    assert (question.scorer, question.files) == ("numeric", (tmp_path / "shared.txt",))
    assert question.warnings()[0].endswith("The model does not see the columns answer, hint.")


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"input": "q", "target": "a"}], {}, "has input, target. Use --map prompt=COLUMN"),
        (GSM8K, {"columns": {"answer": "solution"}}, "no column 'solution'. It has question, answer"),
        (GSM8K, {"columns": {"promt": "question"}}, "no field 'promt'"),
        (GSM8K, {"prompt_template": "{question} {hint}"}, "no column 'hint'"),
        (GSM8K, {"prompt_template": "{question} {answer}"}, "would show the model the answer"),
        (GSM8K, {"prompt_template": "Solve it."}, "has no {column}"),
        (GSM8K, {"scorer": "tests"}, "needs the fields 'test' and 'entry_point'"),
        ([MMLU[1] | {"answer": 4}], {}, "line 1: .* an index from 0 to 3"),
        ([MMLU[0], MMLU[1] | {"answer": "D"}], {}, "line 1: the answer '0' could be A or B"),
        ([MMLU[1] | {"choices": "w, x"}], {}, "not a list"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused(questions, rows, options, message):
    with pytest.raises(SetupError, match=message):
        load_tasks(questions(*rows), **options)


def test_shared_files_may_not_hold_the_answers(questions, tmp_path):
    with pytest.raises(SetupError, match="the agent would get the answers"):
        load_tasks(questions(*GSM8K), files=tmp_path)


@pytest.mark.parametrize(
    ("name", "message"), [("s.parquet", "as Parquet"), ("s.jsonl.gz", "not a whole gzip")]
)
def test_a_download_that_was_cut_short_is_refused(tmp_path, name, message):
    path = save(tmp_path / name, MMLU)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(SetupError, match=message):
        load_tasks(path)


def test_tasks_are_found_at_any_depth(harbor_task, tmp_path):
    for name in ("top", "a/b/c/d/e/deep"):
        harbor_task(name, image=lambda: "any")
    (tmp_path / "tasks/a/circle").symlink_to(tmp_path / "tasks")
    assert [task.id for task in load_tasks(tmp_path / "tasks")] == ["deep", "top"]
    with pytest.raises(SetupError, match="are for question sets"):
        load_tasks(tmp_path / "tasks", scorer="numeric")


def test_a_dry_run_shows_the_prompts_and_needs_no_model_or_folder(questions, roundpen, tmp_path):
    path = questions({"problem": "Two\nlines \x1b[2J", "solution": "secret", "hint": "h"})
    done = roundpen(
        "bench",
        path.name,
        "--map",
        "prompt=problem",
        "--map",
        "answer=solution",
        "--scorer",
        "judge",
        "--dry-run",
    )
    assert done.stdout.splitlines()[:5] == [
        "--- set-1 (scorer: judge)",
        "Two",
        r"lines \x1b[2J",
        "",
        "Columns of set.jsonl that the model will not see: solution, hint",
    ], done.stderr
    assert list(tmp_path.iterdir()) == [path]


def test_a_choice_in_mmlus_own_csv_is_not_taken_for_a_header(tmp_path):
    (tmp_path / "set.csv").write_text("First?,w,x,y,z,A\nWhat is a cue?,Prompt,x,y,z,A\nLast?,w,x,y,z,D\n")
    assert [each.answer for each in load_tasks(tmp_path / "set.csv")] == ["A", "A", "D"]
