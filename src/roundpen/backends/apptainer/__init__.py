"""Sandboxes in Apptainer containers, which need neither root nor a daemon."""
