"""Sandboxes in E2B's cloud.

`provider` holds the settings, `machine` rents the virtual machine, and `stream` on the host and `relay`
inside it make a reliable byte stream of a background command.
"""
