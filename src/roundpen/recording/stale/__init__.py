"""Finding what new data does not bring up to date.

`copied` finds old figures in a call, and `effects` what a call reads and writes. `tracker` follows a run with both,
for a repair and for `files`, which judges the outputs of a replay.
"""
