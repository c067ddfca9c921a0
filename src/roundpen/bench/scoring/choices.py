"""Reads which choice of a multiple-choice question an answer picks. An answer that hedges picks none."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

LETTERS = ascii_uppercase
#: An answer may state a choice, and then correct itself. With more choices than this, it is hedging.
MOST_STATED = 2

_MARKUP = re.compile(r"\\(?:text\w*|math\w+)|[*`$]")
#: "Answer: B" and its like. The group is what follows, up to the end of the sentence or the start of a reason.
_STATEMENT = re.compile(
    r"""
    (?: (?i: \b(?:answer|correct\ (?:choice|option))\b (?:\ (?:is|would\ be)\b\ ?:?|"?\ ?[:=]) ) | \\boxed )
    \s*+
    ( (?: (?! \.\ (?!\W{0,4}(?:[A-Z](?:\W\W|\W?$)|(?i:or)\b)) | \b(?:because|since)\b | \b\W{1,4}not\b ) . )++ )
    """,
    re.VERBOSE | re.MULTILINE,
)
#: A capital letter that stands alone, unless it is the word "A" or "I".
_LETTER = re.compile(r"(?<![\w'\u2019])(?![AI](?:['\u2019]| (?!(?:is|or|and|seems)\b)[a-z]))[A-Z](?!\w)")
_DENIED = re.compile(r"(?i:\bnot|n't(?: be)?) \(?[A-Z]\b|\b[A-Z]\)? is(?: not|n't| wrong| incorrect)\b")
_ANSWER_LINE = re.compile(r"^\W{0,8}(?i:(?:final )?answer): ?\(?([A-Z])[^\w\n]*$", re.MULTILINE)
_LONE_LETTER = re.compile(r"^[^\w\n]*([A-Z])[^\w\n]*$", re.MULTILINE)
_LIST_OF_LETTERS = re.compile(r"((?:^|:)[^\w\n]{0,8}[A-Z])\W{0,8}\n\W{0,8}(?=[A-Z][^\w\n]*$)", re.MULTILINE)


def lettered(choices: Sequence[str]) -> str:
    return "\n".join(f"{letter}) {choice}" for letter, choice in zip(LETTERS, choices, strict=False))


def picked(answer: str, choices: Sequence[str]) -> str | None:
    """Return the letter that an answer picks. Without `choices`, any letter counts as one."""
    texts = {letter: _MARKUP.sub("", text).strip() for letter, text in zip(LETTERS, choices, strict=False)}
    answer = _MARKUP.sub("", answer).strip()
    for letter, text in texts.items():  # a choice's own text may name others, as in "D) Both A and B"
        answer = re.sub(
            rf"\b(?:{letter}|{letter.lower()}(?=\)))[().:\s-]{{1,4}}{re.escape(text)}(?!\w)",
            f"{letter})",
            answer,
        )
    lines = list(_ANSWER_LINE.finditer(answer))
    if len(lines) == 1 and lines[0].end() == len(answer):  # as the prompt asks, whatever it weighed before
        answer = lines[0][1]
    statements = [] if _is(answer, texts) else _STATEMENT.findall(_LIST_OF_LETTERS.sub(r"\1, ", answer))
    stated = [named for each in statements if (named := _named(each, texts, is_statement=True))]
    if not stated:
        named = _named(answer, texts)
        stated = [named if len(named) == 1 else named.intersection(_LONE_LETTER.findall(answer))]
    return stated[-1].pop() if len(stated[-1]) == 1 and len(set().union(*stated)) <= MOST_STATED else None


def _is(text: str, texts: dict[str, str]) -> set[str]:
    """Return the choices whose letter or text is the whole of a text."""
    if (bare := _bare(text)).upper() in set(texts or LETTERS):
        return {bare.upper()}
    return {letter for letter, each in texts.items() if bare and bare == _bare(each)}


def _named(text: str, texts: dict[str, str], *, is_statement: bool = False) -> set[str]:
    """Return the choices that a text is, or else those whose letters it has. A statement may start with "A"."""
    letters = _LETTER.findall(_DENIED.sub("", text)) + re.findall("^A(?= )", text) * is_statement
    return _is(text, texts) or set(texts or LETTERS).intersection(letters)


def _bare(text: str) -> str:
    return " ".join(text.casefold().split()).lstrip("([{\"' ").rstrip(")]}\"'.! ")
