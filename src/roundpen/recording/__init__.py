"""Writing a session's record, and going back to one. The formats on disk are in `roundpen.runs`.

`recorder` writes a run bundle through the session's hooks, and `checkpointer` saves the sandbox in it. `resume`
goes on from a bundle, and `replay` runs one again to compare. Both use `inputs` and `rerun`. `branch` resumes a
copy of a bundle's first turns. On new data, `stale` finds the old results, and `repair` has a model replace them.
"""
