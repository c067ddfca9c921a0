"""Deciding whether an answer is right. Scoring needs only the answer and the output files, and no solver.

To add a built-in scorer, write it in scorers.py and give it a name in `BUILT_IN` there.
"""
