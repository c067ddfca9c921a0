"""`Database`, and the tools that it gives an agent."""

import hashlib
import os
import re
import warnings
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import KW_ONLY, dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import anyio
from pydantic import Field

from roundpen.core.errors import RoundpenWarning, SetupError, ToolError, missing_extra
from roundpen.core.record import Record
from roundpen.core.text import clip
from roundpen.core.validation import Count, Positive, StrPath, check_fields
from roundpen.tools.base import ResultWithFiles, Tool, ToolContext, ToolProvider, ToolResult, check_name
from roundpen.tools.database.urls import anchored, file_of, split_password

if TYPE_CHECKING:
    from roundpen.tools.database.dialects import Dialect

SERVERS = re.compile(r"(postgres(ql)?|mysql|mariadb)(\+\w+)?://")
QUERIES_AT_ONCE = 4
SCHEMA_CHARACTERS = 4000
ROWS_SHOWN = 20
LONG_CELL = re.compile(r"^(.{200}).+", re.DOTALL)


class Sql(Record):
    query: str


class Tables(Record):
    containing: str = Field(default="", description="Only tables with this in their name or a column's")


@dataclass(frozen=True)
class Database(ToolProvider):
    """Read-only access to a SQL database, as the tools `sql(query)` and `tables()`. It needs the `db` extra.

    Queries run from the host, so the sandbox needs no network and never has the password. The model is shown the
    schema. When it calls `sql`, it sees the first rows, and all of them are saved as Parquet in its workspace.
    Code that calls `tools.sql` gets a DataFrame.

    The database itself refuses writes, and access to files. If it cannot do that for the role that you connect
    as, a `RoundpenWarning` says which role to use.

    Args:
        url: A `postgresql://`, `mysql://`, `sqlite:///` or `duckdb:///` URL, or the path of a SQLite or DuckDB file.
        password: The password, if it is not in the URL.
        name: A prefix for an agent that has several databases. With "crm" the tools are `crm_sql` and `crm_tables`.
        max_rows: The most rows in one result. A larger result is an error, and is never cut short.
        timeout: Seconds after which a query is stopped.

    Raises:
        SetupError: An argument is wrong, or the extra is not installed. A session raises it if it cannot connect.

    Example:
        ```py
        from roundpen import Agent, Database, LocalCodeExecToolProvider

        tools = [LocalCodeExecToolProvider(), Database("postgresql://reader@localhost/shop")]
        agent = Agent(client, "analyst", tools=tools, call_from_code=True)
        ```
    """

    url: StrPath = field(repr=False)
    _: KW_ONLY
    password: str | None = field(default=None, repr=False)
    name: str | None = None
    max_rows: Count = 1_000_000
    timeout: Positive = 60.0
    _schema: str = field(default="", init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_fields(self, Database)
        check_name("tool", self._tool_name("tables"))
        url, password = split_password(str(self.url).strip())
        url = anchored(url)
        if not (SERVERS.match(url) or os.path.isfile(file_of(url) or "")):
            may_hold_password = re.search("[@=]", url)
            raise SetupError(
                f"{'That' if may_hold_password else url} is neither a SQLite or DuckDB file that exists, nor a "
                "postgresql:// or mysql:// URL."
            )
        if not all(map(find_spec, ["sqlalchemy", "pandas", "pyarrow"])):
            raise missing_extra("Database", "db")
        object.__setattr__(self, "url", url)
        object.__setattr__(self, "password", self.password or password)

    @asynccontextmanager
    async def open_tools(self, context: ToolContext) -> AsyncIterator[Sequence[Tool]]:
        """Connect, and read the schema.

        Args:
            context: The session's sandbox, agent and budget.

        Yields:
            The tools `sql` and `tables`.

        Raises:
            SetupError: The database cannot be reached or read.
        """
        dialect = await anyio.to_thread.run_sync(self._connect)
        try:
            if dialect.warning:
                warnings.warn(dialect.warning, RoundpenWarning, stacklevel=2)
            yield self._tools(dialect)
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(dialect.close)

    def instructions(self) -> str:
        """Describe the database to the model.

        Returns:
            Its tables as the latest session found them, within a budget of about 1,000 tokens.
        """
        return self._schema

    def _connect(self) -> "Dialect":
        from roundpen.tools.database.dialects import connect
        from roundpen.tools.database.schema import summarise

        try:
            dialect = connect(str(self.url), self.password, self.timeout)
            tables = summarise(dialect.tables(), SCHEMA_CHARACTERS)
        except ImportError as error:
            raise missing_extra(f"This database's driver, {error.name},", "db") from None
        except Exception as error:
            place = str(self.url).partition("?")[0]
            raise SetupError(f"Cannot open the database {place}. {self._reason(error)}") from None
        schema = f"`{self._tool_name('sql')}` reads this {dialect.title} database:\n{tables}"
        object.__setattr__(self, "_schema", schema)
        return dialect

    def _tools(self, dialect: "Dialect") -> list[Tool]:
        slots = anyio.Semaphore(QUERIES_AT_ONCE)

        async def sql(arguments: Sql, context: ToolContext) -> ToolResult:
            from roundpen.tools.database.queries import Query

            try:
                async with slots:
                    frame = await Query(dialect, arguments.query, self.max_rows).run(self.timeout)
            except Exception as error:  # each driver has errors of its own
                raise ToolError(self._reason(error)) from None
            size = f"{len(frame):,} rows of {len(frame.columns):,} columns"
            if context.from_code:
                return ToolResult(f"{size}.", value=frame)
            return await _show_and_save(frame, size, context)

        def tables(arguments: Tables) -> ToolResult:
            part = arguments.containing.lower()
            found = [
                table
                for table in dialect.tables()
                if any(part in name.lower() for name in (table.name, *table.columns))
            ]
            text = "\n".join(map(str, found)) or "There is no such table."
            return ToolResult(text, value={table.name: table.columns for table in found})

        about_sql = f"Run one read-only {dialect.title} SELECT. The result is a table."
        return [
            Tool(self._tool_name("sql"), about_sql, Sql, sql, parallel=True, returns="DataFrame"),
            Tool(
                self._tool_name("tables"),
                "List the database's tables and columns.",
                Tables,
                tables,
                returns=dict[str, dict[str, str]],
            ),
        ]

    def _tool_name(self, tool: str) -> str:
        return f"{self.name}_{tool}" if self.name else tool

    def _reason(self, error: Exception) -> str:
        """The driver's own words, without the wrapping of SQLAlchemy or of the cursor."""
        text = str(getattr(error, "orig", error)).replace('DECLARE "roundpen" CURSOR FOR ', "")
        return clip(text.strip(), 2000)


async def _show_and_save(frame: Any, size: str, context: ToolContext) -> ToolResult:
    first = frame.head(ROWS_SHOWN).copy()
    for name in first.columns[first.dtypes == "object"]:  # pandas would take bytes for UTF-8
        first[name] = first[name].map(str, na_action="ignore")
    first = first.astype("string").replace(LONG_CELL, r"\1...")
    heading = f"{size}. The first {ROWS_SHOWN}:" if len(frame) > ROWS_SHOWN else f"{size}:"
    lines = [heading, first.to_csv(index=False, na_rep="NULL").strip()]
    files = {}
    if context.sandbox:
        content = await anyio.to_thread.run_sync(frame.to_parquet)
        # The same query gives other rows later, or in another database, and must not replace these.
        path = f"queries/{hashlib.sha256(content).hexdigest()[:8]}.parquet"
        files[path] = content
        lines.append(f"[All rows: pd.read_parquet({path!r})]")
    return ResultWithFiles("\n".join(lines), {"rows": len(frame)}, files=files)
