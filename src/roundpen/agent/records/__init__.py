"""Keeping a session's record, and going back to one.

The loop knows only the hooks of `recorder`. `recording` fills them in to write a run bundle, with `facts` for
its manifest, `provenance` for who wrote each output, and `checkpointing`. `resuming` goes on from a bundle,
with `resumption` to put the conversation back, and `replaying` runs one again to compare. Both find the
recorded `inputs` again, and share the `redoing` of calls. The formats on disk are in `roundpen.runs`.
"""
