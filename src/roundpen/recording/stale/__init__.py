"""Finding what new data does not bring up to date.

`copied` finds old figures in a call, `names` old names and dates, and `effects` what the call reads and writes.
`tracker` follows a run with them, for a repair and for `files`, which judges the outputs of a replay.
"""
