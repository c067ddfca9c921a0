"""The model gateway: it lets another project's agent call a model from a sandbox that has no network and no key.

gateway.py   One run's gateway: its routes, its budget, and when the run has to stop.
server.py    HTTP, over a connection from the sandbox.
policy.py    What a request may hold.
dialects/    The three APIs: how to read their requests and replies.
upstream.py  The model's server: the key, retries, and whose fault a failure is.
call.py      One call, and what it used.
relay.py     One attempt at a call: the server's response is read, counted and sent on.
journal.py   The calls as the events of a run.
"""
