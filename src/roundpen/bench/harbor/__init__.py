"""Tasks in Harbor's folder format, which Terminal-Bench 2 uses."""
