"""The host's side of a running sandbox, which is the same for every backend. Start at `sandbox.py`."""
