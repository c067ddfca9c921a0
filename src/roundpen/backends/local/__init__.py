"""Sandboxes on this machine, isolated by bubblewrap."""
