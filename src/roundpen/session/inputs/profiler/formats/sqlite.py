"""SQLite databases."""

from __future__ import annotations

import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from typing import Iterator
from urllib.parse import quote

from ..tables import Note, Source, Table, Unreadable

BYTES_PER_CELL = 20
MAX_COPIED = MAX_COUNTED = 128 * 1024**2


def tables(source: Source, budget: int, shows_values: bool) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as folder, closing(_connect(source, folder)) as database:
        query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite~_%' ESCAPE '~'"
        names = [name for (name,) in database.execute(query)]
        for name in names:
            yield _table(source, database, name, budget // len(names))


def _connect(source: Source, folder: str) -> sqlite3.Connection:
    """Even a read-only connection writes beside a database that has a log, so such a database is copied."""
    log = source.path + "-wal"
    has_log = os.path.exists(log) and os.path.getsize(log) > 0
    if not (source.opener or has_log):
        return sqlite3.connect(f"file:{quote(source.path)}?immutable=1", uri=True)
    data = source.open().read(MAX_COPIED + 1)
    if len(data) > MAX_COPIED:
        raise Unreadable("it is too large to copy, and is packed or has a write-ahead log")
    with open(f"{folder}/copy", "wb") as copy:
        copy.write(data)
    if has_log:
        shutil.copyfile(log, f"{folder}/copy-wal")
    return sqlite3.connect(f"{folder}/copy")


def _table(source: Source, database: sqlite3.Connection, name: str, budget: int) -> Table:
    identifier = '"' + name.replace('"', '""') + '"'
    query = f"SELECT * FROM {identifier}"
    limit = max(budget // BYTES_PER_CELL // len(database.execute(f"{query} LIMIT 0").description), 200)
    connection = "sqlite3.connect(f.name)" if source.opener else f"sqlite3.connect({source.code})"
    table = Table(f"pd.read_sql({query!r}, {connection}", part=name, sample=database)
    table.stand_ins = {f"{query!r}, {connection}": f"{f'{query} LIMIT {limit}'!r}, sample"}
    if source.opener:
        table.setup = f"f = tempfile.NamedTemporaryFile(); f.write({source.opener}.read()); f.flush(); "
        table.stand_ins[table.setup] = ""
    table.is_sampled = bool(database.execute(f"{query} LIMIT 1 OFFSET {limit}").fetchall())
    table.is_estimate = (source.size or 0) > MAX_COUNTED
    try:
        count = "max(rowid) - (SELECT min(rowid) FROM {0}) + 1" if table.is_estimate else "count(*)"
        (table.rows,) = database.execute(f"SELECT {count} FROM {{0}}".format(identifier)).fetchone()
    except sqlite3.OperationalError:  # a table without row ids
        table.rows = None
    for _, _, other, column, key, *_ in database.execute(f"PRAGMA foreign_key_list({identifier})"):
        table.notes.append(Note(f"a foreign key to {other}" + f".{key}" * bool(key), column=column))
    return table
