import io
import re
import sqlite3
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import anyio
import duckdb
import pandas as pd
import pytest

from roundpen import (
    Agent,
    Database,
    LocalCodeExecToolProvider,
    RoundpenWarning,
    SetupError,
    ToolContext,
    ToolError,
    load_config,
)
from roundpen.testing import ScriptedClient
from roundpen.testing import call as scripted_call
from roundpen.tools.database import queries
from roundpen.tools.database.schema import Table, summarise
from tests.support import databases
from tests.support.agents import tree_of
from tests.support.cli import roundpen
from tests.support.databases import PASSWORD
from tests.support.model_server import ModelServer, call
from tests.support.waiting import until

TABLES = [
    "create table customers (id integer primary key, name varchar(20))",
    "insert into customers values (1, 'Zoë'), (2, '50% :off')",
    "create table orders (id bigint, customer integer, price decimal(8, 2), foreign key (customer) references "
    "customers (id))",
    "insert into orders values (9007199254740993, 1, 0.10), (null, 2, 19.99)",
]
DIGITS = " union all ".join(f"select {digit} d" for digit in range(10))


def rows(power):
    return f"select t0.d from {', '.join(f'({DIGITS}) t{n}' for n in range(power))}"


@dataclass
class Shop:
    url: str
    folder: Path
    admin: Any = None


@pytest.fixture(scope="module")
def sqlite(tmp_path_factory):
    path = tmp_path_factory.mktemp("sqlite") / "my shop#1.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(";".join(TABLES))
    return Shop(f"sqlite:///{path}", path.parent)


@pytest.fixture(scope="module")
def duck(tmp_path_factory):
    path = tmp_path_factory.mktemp("duckdb") / "shop.db"
    with duckdb.connect(path) as connection:
        connection.execute(";".join(TABLES))
    return Shop(str(path), path.parent)


@pytest.fixture(scope="module")
def postgres(tmp_path_factory):
    with databases.postgresql() as (address, admin):
        admin.execute(";".join([*TABLES, 'create schema hr; create view hr."Pay" as select 1 as "user"']))
        yield Shop(f"postgresql://writer:{PASSWORD}@{address}", tmp_path_factory.mktemp("postgres"), admin)


@pytest.fixture(scope="module")
def maria(tmp_path_factory):
    with databases.mariadb() as (address, root):
        for statement in TABLES:
            root.execute(statement)
        yield Shop(f"mysql://reader:{quote(PASSWORD, '')}@{address}", tmp_path_factory.mktemp("maria"), root)


@pytest.fixture(params=["sqlite", "duck", "postgres", pytest.param("maria", marks=pytest.mark.interop)])
def shop(request):
    return request.getfixturevalue(request.param)


@asynccontextmanager
async def opened(url, **options):
    """Yields a function that runs a query as code in the sandbox does."""
    context = ToolContext(sandbox=None, agent_path="agent", budget=None, from_code=True)
    async with Database(url, **options).open_tools(context) as (sql, _):

        async def run(query):
            return (await sql.execute(sql.validate({"query": query}), context)).value

        yield run


async def test_a_result_keeps_its_values_and_its_repeated_names(shop):
    async with opened(shop.url) as sql:
        frame = await sql(
            "select o.id, c.id, name, price from orders o join customers c on c.id = customer "
            "where name like '%o%' and name != ':x' order by 2; "
        )
        empty = await sql("select name from customers where id = 0")
    assert frame.to_dict("list") == {
        "id": [9007199254740993, None],
        "id_2": [1, 2],
        "name": ["Zoë", "50% :off"],
        "price": [0.1, 19.99],
    }
    assert (list(empty.columns), len(empty)) == (["name"], 0)


async def test_no_query_changes_the_database_or_reaches_a_file(shop, tmp_path):
    (secret := tmp_path / "secret.csv").write_text("a\n1\n")
    sqlite3.connect(other := tmp_path / "other.db").close()
    before, new = tree_of(shop.folder), shop.folder / "new"
    attempts = [
        "delete from orders",
        "delete from orders returning id",
        "drop table orders",
        "create table copied as select * from orders",
        "create temp view orders_2 as select 1; delete from orders",
        "select 1; commit; delete from orders; commit",
        "with gone as (delete from orders returning id) select * from gone",
        "select * into copied from orders",
        "set transaction read write",
        "select set_config('transaction_read_only', 'off', false)",
        "pragma query_only = off",
        "pragma hard_heap_limit = 1",
        "set enable_external_access = true",
        f"attach '{other}' as other",
        f"vacuum into '{new}'",
        f"copy orders to '{new}'",
        f"copy orders to '{shop.url}.tmp' (partition_by customer)",
        f"copy orders to '{shop.url}' (use_tmp_file false)",
        f"use memory; detach data; copy (select 1) to '{shop.url}' (use_tmp_file false)",
        f"select * from orders into outfile '{new}'",
        f"load data local infile '{secret}' into table orders",
        f"select * from read_csv('{secret}')",
        f"select * from '{secret}'",
        f"select pg_read_file('{secret}')",
        "select * from attempts",  # DuckDB can read Python's variables
    ]
    async with opened(shop.url) as sql:
        for query in attempts:
            with pytest.raises(ToolError):
                await sql(query)
        assert len(await sql("select * from orders")) == 2
    assert tree_of(shop.folder) == before


async def test_a_result_past_a_limit_is_an_error_and_the_next_query_works(shop, monkeypatch):
    async with opened(shop.url, max_rows=100) as sql:
        with pytest.raises(ToolError, match="more than 100 rows"):
            await sql(rows(12))
        assert len(await sql(rows(2))) == 100
        monkeypatch.setattr(queries, "MAX_BYTES", 1024)
        with pytest.raises(ToolError, match=r"larger than 1\.0 KiB"):
            await sql(rows(2))


async def test_a_slow_query_is_stopped_in_the_database(shop, monkeypatch):
    ended, fetch = [], queries.Query._fetch

    def watched(query):
        try:
            return fetch(query)
        finally:
            ended.append(query)

    monkeypatch.setattr(queries.Query, "_fetch", watched)
    slow = f"select sum(d) from ({rows(14)}) t"
    async with opened(shop.url, timeout=0.2) as sql:
        with pytest.raises(ToolError, match=r"stopped after 0\.2 s"):
            await sql(slow)
    async with opened(shop.url, timeout=3600) as sql:
        with anyio.move_on_after(0.2):
            await sql(slow)
        await until(lambda: len(ended) == 2)


async def test_postgresql_types_become_ones_that_pandas_and_parquet_can_use(postgres):
    query = """select sum(id) total, 10::numeric ^ 30 big, 123456789012345678901234567890 exact, 'NaN'::numeric nan,
        '9999-12-31'::date last, '2026-01-02 03:04+02'::timestamptz moment, '{"a": [1]}'::jsonb doc, array[1] list,
        '10.0.0.1'::inet ip, interval '1 day' wait, 'ab'::bytea raw, null nothing, '12:00+02'::timetz noon,
        9007199254740993.00 account, '[0.12345678901234567890]'::json digits, 'true'::jsonb yes from orders"""
    async with opened(postgres.url) as sql:
        [row] = pd.read_parquet(io.BytesIO((await sql(query)).to_parquet())).to_dict("records")
    assert pd.isna([row.pop("nan"), row.pop("nothing")]).all()
    assert row == {
        "total": 9007199254740993,
        "big": str(10**30),
        "exact": "123456789012345678901234567890",
        "last": pd.Timestamp("9999-12-31"),
        "moment": pd.Timestamp("2026-01-02 01:04Z"),
        "doc": '{"a": [1]}',
        "list": "[1]",
        "ip": "10.0.0.1",
        "wait": pd.Timedelta(days=1),
        "raw": b"ab",
        "noon": "12:00:00+02:00",
        "account": 9007199254740993,
        "digits": "[0.12345678901234567890]",
        "yes": "true",
    }


async def test_a_column_of_mixed_types_loses_no_value(sqlite):
    async with opened(sqlite.url) as sql:
        assert list((await sql("select 1 a union all select 'n/a'")).a) == ["1", "n/a"]
        assert list((await sql("select 1 a union all select 2.5")).a) == [1, 2.5]


async def test_a_superuser_is_told_which_role_to_use_and_cannot_read_a_file_by_accident(postgres):
    with pytest.warns(RoundpenWarning, match="CREATE ROLE reader"):  # noqa: PT031
        async with opened(postgres.url.replace("writer", "admin")) as sql:
            assert len(await sql("select * from orders")) == 2
            with pytest.raises(ToolError, match="permission denied"):
                await sql("select pg_read_file('PG_VERSION')")


@pytest.mark.interop
async def test_a_mysql_user_who_may_write_is_told_which_grant_to_use(maria):
    with pytest.warns(RoundpenWarning, match=r"GRANT SELECT ON shop\.\*"):  # noqa: PT031
        async with opened(maria.url.replace("reader", "writer")) as sql:
            for query in "delete from orders", "drop table orders":
                with pytest.raises(ToolError, match="READ ONLY"):
                    await sql(query)


async def test_the_model_is_shown_the_schema_and_the_first_rows_and_gets_all_as_a_file(postgres, tmp_path):
    query = "select n, n / 3.0 third, repeat('x', 300) note from generate_series(1, 25) n"
    script = [
        scripted_call("shop_sql", query=query),
        scripted_call("shop_tables", containing="PRICE"),
        "Done.",
    ]
    tools = [LocalCodeExecToolProvider(), Database(postgres.url, name="shop")]
    async with Agent(ScriptedClient(script), "agent", tools=tools).session(output_dir=tmp_path) as session:
        await session.run("Go.")
        shown, listed = (each.content for each in session.messages if each.role == "tool")
        saved = await session.sandbox.read_file_bytes(re.search(r"read_parquet\('(.*)'", shown)[1])
    orders = "orders(id BIGINT, customer INTEGER -> customers.id, price NUMERIC(8, 2))"
    schema = f'customers(id INTEGER KEY, name VARCHAR(20))\n{orders}\nhr."Pay"("user" INTEGER)'
    assert f"`shop_sql` reads this PostgreSQL database:\n{schema}" in session.messages[0].content
    assert shown.splitlines()[:3] == [
        "25 rows of 3 columns. The first 20:",
        "n,third,note",
        f"1,0.3333333333333333,{'x' * 200}...",
    ]
    assert listed == orders
    assert list(pd.read_parquet(io.BytesIO(saved)).n) == list(range(1, 26))


def test_a_large_schema_keeps_to_its_budget_and_says_what_is_left_out():
    tables = [Table(f"table_{n}", {f"column_{m}": "TEXT" for m in range(10)}) for n in range(1000)]
    text = summarise(tables, 4000)
    assert len(text) < 4100
    assert text.startswith(str(tables[0]))
    assert len(re.findall(r"table_\d+", text)) + int(re.search(r"and (\d+) more", text)[1]) == 1000


def test_the_password_is_in_no_output_no_request_and_no_record(postgres, tmp_path):
    script = [call("sql", query="select count(*) from orders"), call("sql", query="nonsense"), "There are 2."]
    with ModelServer(script) as server:
        flags = ["--db", postgres.url, "-m", "m", "--base-url", server.url]
        stopped = roundpen("run", "Count.", *flags, "--max-turns", 1, cwd=tmp_path)
        bare = roundpen("resume", "last", "--max-turns", 2, cwd=tmp_path)
        resumed = roundpen("resume", "last", *flags, "--max-turns", 2, cwd=tmp_path)
    assert "ROUNDPEN_DB_PASSWORD is not set" in bare.stderr
    assert "writer:PASSWORD@" in resumed.stderr
    assert any("count\n2\n" in (each["content"] or "") for each in server.requests[1]["messages"])
    assert "s3cr" not in repr([stopped.stderr, resumed.stderr, server.requests, tree_of(tmp_path)])


async def test_a_failed_connection_names_its_cause_and_not_the_password(postgres):
    url = postgres.url.replace("word", "wrong")
    with pytest.raises(SetupError, match="password authentication failed") as error:
        async with opened(url):
            pass
    assert "s3cr" not in repr([error.value, Database(url)])


@pytest.mark.parametrize(
    "url", ["missing.db", "sqlite://", "oracle://a:s3cr@b/c", "host=a password=s3cr", "a:s3cr@host/db", ""]
)
def test_what_is_no_database_is_refused_without_its_password(url):
    with pytest.raises(SetupError, match="is neither a SQLite or DuckDB file") as error:
        Database(url)
    assert "s3cr" not in str(error.value)


def test_a_config_holds_no_password_and_its_paths_start_beside_it(tmp_path):
    (config := tmp_path / "agent.yaml").write_text("database: sqlite:///data/shop.db")
    assert load_config(config).database.url == f"sqlite:///{tmp_path}/data/shop.db"
    for url in f"postgresql://a:{PASSWORD}@host/db", "postgresql://a@host/db?password=s3cr":
        with pytest.raises(SetupError, match="looks like a secret") as error:
            load_config({"database": url})
        assert "s3cr" not in str(error.value)


async def test_a_broken_view_hides_no_other_table(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "old.db")) as connection:
        connection.executescript("create table kept (a integer); create view broken as select b from gone")
    async with (database := Database(path)).open_tools(None):
        assert database.instructions().endswith("database:\nkept(a INTEGER)")


async def test_the_schema_spells_types_as_postgresql_does(postgres):
    postgres.admin.execute(
        "create schema odd; create type odd.mood as enum ('ok', 'sad');"
        "create table odd.t (a timestamptz, b timestamp, c int[], d odd.mood, e point)"
    )
    try:
        async with (database := Database(postgres.url)).open_tools(None):
            columns = "a TIMESTAMP WITH TIME ZONE, b TIMESTAMP, c INTEGER[], d ENUM('ok', 'sad'), e"
            assert f"odd.t({columns})" in database.instructions()
    finally:
        postgres.admin.execute("drop schema odd cascade")


async def test_the_model_is_shown_bytes_and_nulls_and_no_result_replaces_another(sqlite):
    context = ToolContext(sandbox=object(), agent_path="agent", budget=None)
    query = {"query": "select x'ff' a, null b, '' c, random() d"}
    async with Database(sqlite.url).open_tools(context) as (sql, _):
        first, second = [await sql.execute(sql.validate(query), context) for _ in range(2)]
    assert first.text.splitlines()[2].startswith(r"b'\xff',NULL,,")
    assert first.files.keys() != second.files.keys()


async def test_the_schema_quotes_names_as_a_duckdb_query_has_to(tmp_path):
    with duckdb.connect(path := tmp_path / "sheets.db") as connection:
        connection.execute('create table "Sheet 1" ("Unit Price" double, Total double)')
    async with (database := Database(path)).open_tools(None):
        assert database.instructions().endswith('"Sheet 1"("Unit Price" DOUBLE, Total DOUBLE)')


async def test_a_user_among_the_options_is_not_taken_for_a_password_and_a_host(postgres):
    postgres.admin.execute(f"""create role "a@b" login password '{PASSWORD}'""")
    address = postgres.url.rpartition("@")[2]
    async with opened(f"postgresql://{address}?user=a@b", password=PASSWORD) as sql:
        assert (await sql("select current_user::text who")).who[0] == "a@b"


async def test_a_lock_ends_with_its_query(postgres):
    async with opened(postgres.url) as sql:
        await sql("select pg_advisory_lock(7)")
        assert postgres.admin.execute("select pg_try_advisory_xact_lock(7)").fetchone() == (True,)
