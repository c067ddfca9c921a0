"""Agents, their sessions, and the loop. Start reading at `loop.py`."""
