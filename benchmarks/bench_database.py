"""Reading a million rows from a PostgreSQL server on loopback into a session's kernel."""

import tempfile

import pandas as pd
import sqlalchemy

from benchmarks.measure import Figure, medians
from roundpen import Agent, Database, LocalCodeExecToolProvider
from roundpen.testing import ScriptedClient, call
from tests.support.databases import PASSWORD, postgresql

QUERY = "select * from orders"
CREATE = """create table orders as select n id, random() weight, (random() * 100)::numeric(8, 2) price,
    'customer ' || n % 100000 customer, timestamp '2026-01-01' + n * interval '1 second' moment
    from generate_series(1, 1000000) n"""
CELL = f"assert len(tools.sql(query={QUERY!r})) == 1_000_000"


async def figures():
    with postgresql() as (address, admin), tempfile.TemporaryDirectory() as folder:
        admin.execute(CREATE)
        url = f"postgresql+psycopg://writer@{address}"
        engine = sqlalchemy.create_engine(url, connect_args={"password": PASSWORD})
        client = ScriptedClient([call("python", code=CELL), "Done."] * 6)
        tools = [LocalCodeExecToolProvider(), Database(url, password=PASSWORD)]
        agent = Agent(client, "analyst", tools=tools, call_from_code=True)
        async with agent.session(runs_dir=folder, checkpoints=False) as session:
            floor, ours = await medians(
                lambda: pd.read_sql(QUERY, engine), lambda: session.run("Read."), samples=5, warm_up=1
            )
        assert not any(message.is_error for message in session.messages if message.role == "tool")
        engine.dispose()
    name = "A million rows from PostgreSQL into the kernel, on record"
    yield Figure(name, ours, "pandas.read_sql on the host", floor, at_most=1.5)
