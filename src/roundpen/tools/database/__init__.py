"""A SQL database as tools. It is reached from the host, so neither a network nor a password enters the sandbox.

provider.py  `Database` and its tools. It imports the others only when a session opens.
urls.py      Taking the password out of a URL, and making a file's path absolute.
dialects.py  How each kind of database is held to reading, and how a query is stopped.
queries.py   Running one query within its limits, into a DataFrame.
schema.py    The tables and their columns, in words.
"""
