"""Showing a run: live in a terminal, or afterwards as a page, a notebook or a trajectory."""
