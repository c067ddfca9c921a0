"""Letting a sandbox with no network reach a list of hosts, through a proxy on the host."""
