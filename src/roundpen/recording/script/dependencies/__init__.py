"""Which earlier statements each statement of a run needs, found by reading the code.

The code is read, not run, so that a step which does nothing to today's data still counts: a `dropna` that drops no
row is a change. Each variable stands for the `Value`s that it may refer to. A statement needs those that bound the
variables it reads, and those that changed their values. Files, the open figures, the random generator and the
libraries' settings are values too.
"""
