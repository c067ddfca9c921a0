import pytest

from roundpen.clients.thinking import AnswerStream, split_thinking

CASES = [
    ("\n<think>a</think>\n\nb", "a", "b"),
    ("<think></think><thinking>a</thinking>b", "a", "b"),
    ("<think>cut of", "cut of", ""),
    ("<table> has a <think>tag</think>", None, "<table> has a <think>tag</think>"),
    ("```\n</think>\n```", None, "```\n</think>\n```"),
]


@pytest.mark.parametrize(("text", "thinking", "answer"), [*CASES, ("a\n</think>\n\nb", "a", "b")])
def test_only_leading_thinking_is_split_off(text, thinking, answer):
    assert split_thinking(text) == (thinking, answer)


@pytest.mark.parametrize(("text", "thinking", "answer"), CASES)
def test_a_stream_gives_the_same_answer_however_it_is_cut(text, thinking, answer):
    for size in range(1, len(text) + 1):
        pieces = []
        stream = AnswerStream(pieces.append)
        for start in range(0, len(text), size):
            stream(text[start : start + size])
        assert "".join(pieces) == answer


def test_leading_white_space_is_not_held_to_be_scanned_again():
    pieces = []
    stream = AnswerStream(pieces.append)
    for piece in [" "] * 100 + ["<think>Hm</think>"] + ["\n"] * 100:
        stream(piece)
        assert stream._held == ""
    stream(" Hi")
    assert pieces == ["Hi"]
