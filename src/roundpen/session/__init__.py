"""One conversation of an agent: its settings, its state, and the loop that runs it. Start at `loop.py`."""
