"""The program that profiles tables. It runs in the sandbox, on Python 3.8 or later, and needs pandas.

It imports nothing else of Roundpen's. A module in `formats` finds the tables in a file, `columns` decides how each
column should be read, `loading` writes and runs the load line, and `summary` describes what that line gave.
"""
