"""Deciding whether an answer is right. Scoring needs only the answer and the output files, and no solver.

scorers.py       What the kinds of scorer have in common, and the user's own functions.
matchers.py      The scorers that compare texts. A new one goes here, with a name in `MATCHERS`.
numbers.py       Reads the numbers in an answer.
choices.py       Reads which choice an answer picks.
judge.py         `Judge`: a model grades the answer.
code_tests.py    `CodeTests`: tests grade the answer's code, in a sandbox that runs checker.py.
"""
