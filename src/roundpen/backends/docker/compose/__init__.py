"""Several containers that work together, started by the real Docker Compose, with a sandbox in one of them.

program.py     Finds Compose, and runs it.
config.py      Has Compose resolve a file, and says where its images come from.
consent.py     What a file may ask for without the user's consent.
references.py  The files that Compose reads on the host while it resolves a file.
confine.py     Changes a resolved config so that it keeps to a network policy, and can run many times at once.
project.py     Starts the containers, with the guest in one of them, and reaches the others.
cleanup.py     Removes a project, even if the process that started it is killed.
"""
