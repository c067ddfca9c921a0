"""Tools that a cell calls."""

from roundpen.core.events import Stub
from roundpen.sandbox.bridge import Answer, Bridge
from roundpen.sandbox.values import decode_arguments, encode_result
from roundpen.testing.conformance.support import value_of

ECHO = Stub(name="echo", doc="Return the value.", parameters=(("value", "", None),), returns="")


class Echo(Bridge):
    def accept(self, requests):
        def job_for(request):
            async def job():
                value = decode_arguments(request.arguments)["value"]
                return Answer.error("Not that.") if value is None else Answer.value(encode_result(value))

            return job

        return list(map(job_for, requests))


class CellCalls:
    async def test_a_cell_and_its_threads_call_the_host(self, sandbox):
        code = """
import os
from concurrent.futures import ThreadPoolExecutor
values = [os.urandom(3_000_000), {"a": [1.5, "売上"]}, *range(50)]
list(ThreadPoolExecutor(8).map(tools.echo, values)) == values, tools.map(tools.echo, [1, None])
"""
        assert await value_of(sandbox.with_bridge(Echo([ECHO])), code) == "(True, [1, Error('Not that.')])"

    async def test_a_cell_that_calls_for_ever_times_out_and_keeps_its_variables(self, sandbox):
        calling = sandbox.with_bridge(Echo([ECHO]))
        await value_of(calling, "kept = tools.echo(7)")
        assert (await calling.run_python("while True: tools.echo(1)", timeout=0.2)).timed_out
        assert await value_of(calling, "tools.echo(kept)") == "7"
