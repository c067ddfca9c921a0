"""The kinds of solver. The public API and the stored files call every solver an agent.

    load.py     Turns the `agents` of `run_job` into solvers.
    agent.py    Roundpen's own agents, given as objects or as configs.
    script.py   The base of solvers that have no session, with the oracle and the one that does nothing.
    command.py  `CommandAgent`: a shell command in the sandbox.
    install.py  Installs such an agent in its sandboxes.
    programs.py Tells a command that never ran from an agent that failed.
    metered.py  Runs a command with a model behind the gateway.

To add a kind, subclass `Solver` in a new module, or `ScriptSolver` to have its run bundle written for it.
`run_job` takes any `Solver` object. If users should be able to give it by name, add it to `BY_NAME` in load.py.
"""
