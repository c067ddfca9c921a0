"""How each kind of database is held to reading, and how a query is stopped. Everything here blocks.

No query is inspected. The database itself refuses a write, and a connection is either new or rolled back, so that
one query cannot loosen the rules for the next.
"""

import math
import re
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any, ClassVar

import sqlalchemy
from sqlalchemy import URL, Engine, NullPool

from roundpen.core.errors import SetupError
from roundpen.tools.database.schema import Table, reflect
from roundpen.tools.database.urls import file_of

CONNECT_SECONDS = 10


class Dialect(ABC):
    """A session's way to one database. `warning` says what the database cannot enforce, and what role would."""

    title: ClassVar[str]
    engine: Engine
    warning: str | None = None

    @abstractmethod
    def cursor(self) -> AbstractContextManager[Any]:
        """Open a DB-API cursor that can only read, and that fetches rows as they are asked for."""

    @abstractmethod
    def interrupt(self, cursor: Any) -> None:
        """Stop the cursor's query, from another thread."""

    def tables(self) -> list[Table]:
        return reflect(self.engine)

    def close(self) -> None:
        self.engine.dispose()


class PostgreSQL(Dialect):
    title = "PostgreSQL"
    POWERS = """
        select current_user, current_setting('is_superuser') = 'on', to_regrole('pg_read_all_data') is not null,
            exists(select from pg_roles where pg_has_role(oid, 'member') and (rolsuper or rolname in (
                'pg_read_server_files', 'pg_write_server_files', 'pg_execute_server_program')))"""

    def __init__(self, url: URL, timeout: float) -> None:
        url = url.set(
            drivername="postgresql+psycopg", query={"connect_timeout": str(CONNECT_SECONDS), **url.query}
        )
        self.engine = sqlalchemy.create_engine(url, pool_pre_ping=True)
        # The server's own timeout ends a query whose harness was killed.
        self._begin = (
            f"set transaction read only; set local statement_timeout = {math.ceil(timeout + 1) * 1000}"
        )
        self._begin += "; set local cursor_tuple_fraction = 1"
        with self.engine.connect() as connection:
            user, is_superuser, has_reader, reaches_files = connection.exec_driver_sql(self.POWERS).one()
        if is_superuser and has_reader:
            # This stops a careless query, though not one that takes the role back. With row security off, rows that
            # the lesser role cannot see are an error, and do not go missing.
            self._begin += "; set local role pg_read_all_data; set local row_security = off"
        if reaches_files:
            self.warning = (
                f"PostgreSQL cannot keep the role {user} from the files of its machine, even in a read-only "
                "transaction. Connect as a role that can only read: "
                "CREATE ROLE reader LOGIN PASSWORD '...' IN ROLE pg_read_all_data"
            )

    @contextmanager
    def cursor(self) -> Iterator[Any]:
        """A named cursor takes one SELECT and nothing else, so no COMMIT can end the read-only transaction."""
        from psycopg.types.string import TextLoader

        with closing(self.engine.raw_connection()) as pooled:
            connection: Any = pooled.driver_connection
            connection.execute(self._begin, prepare=False)
            with connection.cursor("roundpen") as cursor:
                for kind in "json", "jsonb":  # parsing it would round its numbers
                    cursor.adapters.register_loader(kind, TextLoader)
                yield cursor
            connection.execute("select pg_advisory_unlock_all()")  # these outlast a rollback

    def interrupt(self, cursor: Any) -> None:
        cursor.connection.cancel_safe(timeout=CONNECT_SECONDS)

    def tables(self) -> list[Table]:
        return reflect(self.engine, sqlalchemy.inspect(self.engine).get_schema_names())


class MySQL(Dialect):
    title = "MySQL"
    HARMLESS_GRANT = re.compile(r"GRANT ((USAGE|SELECT|SHOW VIEW|SHOW DATABASES)( \([^)]*\))?(, | ))+ON ")

    def __init__(self, url: URL, timeout: float) -> None:
        if not url.database:
            raise SetupError("Name the database in the URL: mysql://USER@HOST/DATABASE")
        options = {
            "connect_timeout": CONNECT_SECONDS,
            "init_command": "set session transaction read only",
            "local_infile": False,  # it would read the host's files
        }
        url = url.set(drivername="mysql+pymysql").difference_update_query(["client_flag"])
        self.engine = sqlalchemy.create_engine(url, poolclass=NullPool, connect_args=options)
        with self.engine.connect() as connection:
            grants = connection.exec_driver_sql("show grants").scalars().all()
        # The server's own timeout ends a query whose harness was killed.
        seconds, is_mariadb = math.ceil(timeout + 1), getattr(self.engine.dialect, "is_mariadb", False)
        self._limit = (
            f"max_statement_time = {seconds}" if is_mariadb else f"max_execution_time = {seconds}000"
        )
        if not all(map(self.HARMLESS_GRANT.match, grants)):
            self.warning = (
                f"MySQL cannot hold the user {url.username} to reading, since a query can use any right that the "
                f"user has. Connect as one that has only this: GRANT SELECT ON {url.database}.* TO reader"
            )

    @contextmanager
    def cursor(self) -> Iterator[Any]:
        from pymysql.cursors import SSCursor

        pooled = self.engine.raw_connection()
        cursor = pooled.cursor(SSCursor)
        try:
            cursor.execute(f"set {self._limit}")
            yield cursor
        finally:
            # An orderly close would first read all the rows that are left, and there may be no end to them.
            if result := getattr(cursor.connection, "_result", None):
                result.unbuffered_active = False
            pooled.invalidate()

    def interrupt(self, cursor: Any) -> None:
        with self.engine.connect() as connection:
            connection.exec_driver_sql(f"kill query {cursor.connection.thread_id():d}")


class SQLite(Dialect):
    title = "SQLite"
    HARMLESS_PRAGMAS = re.compile(
        r"(table|index)_(x?info|list)|foreign_key_list|database_list|data_version|read_uncommitted"
    )

    def __init__(self, path: Path) -> None:
        self._uri = f"{path.as_uri()}?mode=ro"
        self.engine = sqlalchemy.create_engine("sqlite://", creator=self._connect, poolclass=NullPool)

    @contextmanager
    def cursor(self) -> Iterator[Any]:
        with closing(self._connect()) as connection:
            yield connection.cursor()

    def interrupt(self, cursor: Any) -> None:
        cursor.connection.interrupt()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._uri, uri=True)
        connection.execute("pragma query_only = on")  # for temporary tables
        connection.set_authorizer(self._authorize)
        return connection

    def _authorize(self, action: int, name: str | None, *_: str | None) -> int:
        """ATTACH, which VACUUM INTO uses too, reaches other files. Some pragmas change the whole process."""
        is_unsafe = action == sqlite3.SQLITE_PRAGMA and not self.HARMLESS_PRAGMAS.fullmatch(str(name).lower())
        return sqlite3.SQLITE_DENY if is_unsafe or action == sqlite3.SQLITE_ATTACH else sqlite3.SQLITE_OK


class DuckDB(Dialect):
    """SQLAlchemy has no dialect for DuckDB, and the one from a third party cannot list its tables."""

    title = "DuckDB"
    COLUMNS = """
        create temp macro spell(name) as
            if(regexp_full_match(name, '[A-Za-z_][A-Za-z0-9_]*'), name, '"' || replace(name, '"', '""') || '"');
        select if(table_schema = 'main', '', spell(table_schema) || '.') || spell(table_name),
            list(spell(column_name) order by ordinal_position), list(data_type order by ordinal_position)
        from information_schema.columns where table_catalog = current_database() group by 1 order by 1"""
    NO_FILES = """
        set temp_directory = ''; set enable_external_access = false; set disabled_filesystems = 'LocalFileSystem';
        set lock_configuration = true"""

    def __init__(self, path: Path) -> None:
        self._path = path

    @contextmanager
    def cursor(self) -> Iterator[Any]:
        import duckdb

        # An instance of its own, since connections to one file share their settings.
        with duckdb.connect(":memory:") as connection:
            path = str(self._path).replace("'", "''")
            connection.execute(f"attach '{path}' as data (read_only); use data; {self.NO_FILES}")
            yield connection

    def interrupt(self, cursor: Any) -> None:
        cursor.interrupt()

    def tables(self) -> list[Table]:
        with self.cursor() as cursor:
            found = cursor.execute(self.COLUMNS).fetchall()
        return [Table(name, dict(zip(columns, types, strict=True))) for name, columns, types in found]

    def close(self) -> None:
        """No connection outlasts its query."""


def connect(url: str, password: str | None, timeout: float) -> Dialect:
    if (name := file_of(url)) is not None:
        with (path := Path(name)).open("rb") as file:
            return DuckDB(path) if file.read(12).endswith(b"DUCK") else SQLite(path)
    address, mark, options = url.partition("?")
    parsed = sqlalchemy.make_url(address + mark + options.replace("@", "%40"))  # or it would start a host
    kind = PostgreSQL if parsed.get_backend_name().startswith("postgres") else MySQL
    return kind(parsed.set(password=password), timeout)
