import json

import pytest

from roundpen import SetupError
from roundpen.bench import load_tasks

CLEAN = 'id,prompt,answer,files,level\na,"Sum, please",007,data.csv,easy\nb,"Two\nlines",é,,hard\n'


def facts(path):
    return [(q.id, q.prompt, q.answer, [file.name for file in q.files], q.metadata) for q in load_tasks(path)]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "My questions\n\n" + CLEAN.replace("easy\n", "easy\n\n,,,,\n"),
        CLEAN.replace("id,prompt,answer,files,level", "ID, Question ,Expected Answer,Files,LEVEL"),
        'sep=;\nid;prompt;answer;files;level\na;Sum, please;007;data.csv;easy\nb;"Two\nlines";é;;hard',
        CLEAN.replace(",", "\t").replace("Sum\t", "Sum,"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "data.csv").touch()
    (tmp_path / "set.csv").write_bytes(text.encode())
    assert facts(tmp_path / "set.csv") == [
        ("a", "Sum, please", "007", ["data.csv"], {"level": "easy"}),
        ("b", "Two\nlines", "é", [], {"level": "hard"}),
    ]


def test_json_lines_keep_numbers_as_they_were_written(tmp_path):
    text = '\ufeff{"Prompt": "a\u2028b", "answer": 1.50}\r\n\r\n{"id": 0, "prompt": "c", "answer": false}'
    (tmp_path / "set.jsonl").write_bytes(text.encode())
    assert facts(tmp_path / "set.jsonl") == [
        ("set-1", "a\u2028b", "1.50", [], {}),
        ("0", "c", "false", [], {}),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.csv", b"prompt,answer\n\nSum, please,3\n", "line 3: 3 cells under 2 headers"),
        ("s.csv", b'prompt,answer\na,1\n"open,2\nb,3\n', "line 3: not valid CSV"),
        ("s.csv", b"prompt,answer\na,1\ncaf\xe9,2\n", "s.csv is not UTF-8 text, at line 3"),
        ("s.csv", b"task,answer\na,1\n", "line 1: no header has a column 'prompt'"),
        ("s.csv", b"prompt;answer;scorer\na;1,500;numeric\n", "line 2: .* could be 1500 or 1.500"),
        ("s.csv", b"prompt;answer;tolerance\na;2.500;0,5\n", "line 2: .* could be 2500 or 2.500"),
        ("s.csv", b"id,prompt,answer\nx,a,1\nx,b,2\n", "line 3: the id 'x' is on line 2 too"),
        ("s.csv", b"prompt,answer,Answer\na,1,2\n", "line 2: 'answer' is given twice"),
        ("s.csv", b"prompt,answer,tolerence\na,1,0.5\n", "line 2: .*'tolerence'.*'tolerance'"),
        ("s.csv", b"prompt,answer\n", "holds no questions"),
        ("s.jsonl", b'\n{"prompt": "a",}\n', "line 2: not valid JSON"),
        ("s.jsonl", b'{"prompt": "a"}\n', "line 1: 'answer' is missing"),
        (
            "s.jsonl",
            b'{"prompt": "a", "answer": "b", "files": "gone.csv"}',
            "line 1: no file matches 'gone.csv'",
        ),
        ("s.jsonl", b'{"prompt": "a", "answer": "b", "files": "*"}', "the agent would get the answers"),
        ("s.jsonl", b'{"prompt": "a", "answer": "b", "files": "."}', "the agent would get the answers"),
        ("s.jsonl", b'{"prompt": "a", "scorer": "gone.py:f"}', "line 1: cannot load the scorer"),
        ("s.xlsx", b"", "Save it as .jsonl or .csv"),
    ],
)
def test_a_faulty_set_is_refused_with_the_line_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SetupError, match=message):
        load_tasks(tmp_path / name)


def test_a_set_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(2**28 + 1)
    with pytest.raises(SetupError, match=r"big\.csv can be 256 MiB at most"):
        load_tasks(tmp_path / "big.csv")


def test_a_dabench_folder_loads_directly(tmp_path):
    question = {
        "id": 5,
        "question": "Mean?",
        "constraints": "Round.",
        "format": "@m[x]",
        "file_name": "t.csv",
    }
    (tmp_path / "da-dev-questions.jsonl").write_text(json.dumps(question | {"level": "easy"}))
    (tmp_path / "da-dev-labels.jsonl").write_text('{"id": 5, "common_answers": [["m", "1.50"], ["n", "2"]]}')
    (tmp_path / "da-dev-tables").mkdir()
    (tmp_path / "da-dev-tables/t.csv").touch()
    prompt = "Mean?\n\nConstraints: Round.\n\nAnswer format: @m[x]"
    assert facts(tmp_path) == [
        ("5", prompt, "@m[1.50] @n[2]", ["t.csv"], {"level": "easy", "file_name": "t.csv"})
    ]


@pytest.mark.parametrize(
    ("choice", "ids"),
    [
        ({"only": "level=EASY"}, "a1 b1"),
        ({"only": ["a*", "b1"]}, "a1 a2 b1"),
        ({"only": ["a*", "tags=x"]}, "a2"),
        ({"skip": "a1", "limit": 1}, "a2"),
    ],
)
def test_tasks_are_chosen_by_id_and_metadata(questions, choice, ids):
    rows = [{"id": "a1", "level": "easy"}, {"id": "a2", "tags": ["x", "y"]}, {"id": "b1", "level": "easy"}]
    path = questions(*({"prompt": "p", "answer": "a"} | row for row in rows))
    assert [task.id for task in load_tasks(path, **choice)] == ids.split()


def test_a_pattern_that_matches_nothing_is_refused(questions):
    with pytest.raises(SetupError, match="level is one of easy"):
        load_tasks(
            questions({"prompt": "p", "answer": "a", "level": "easy"}), only=["level=easy", "level=esy"]
        )
