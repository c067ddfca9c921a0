"""The program that runs inside every sandbox.

Its source travels over the channel and runs there as the package `roundpen_guest`, so it imports itself
relatively, needs only the standard library of Python 3.8, and keeps slow imports off its start.
"""
