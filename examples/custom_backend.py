"""A sandbox backend from any command that passes standard input and output on to somewhere else.

    python examples/custom_backend.py ssh -T build-box
    python examples/custom_backend.py kubectl exec -i my-pod --
    python examples/custom_backend.py apptainer exec --containall python.sif

The far end needs Python 3.8 or later and nothing of Roundpen's. It is as isolated as the command makes it.
"""

import asyncio
import shlex
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from roundpen import CodeExecToolProvider, Connection, connect_process


@dataclass(frozen=True, kw_only=True)
class CommandBackend(CodeExecToolProvider):
    """Names nothing in `enforces`, so `network="none"` and the limits are refused, not ignored."""

    prefix: Sequence[str]

    @asynccontextmanager
    async def launch(self) -> AsyncIterator[Connection]:
        guest = self.guest_command("python3")
        if Path(self.prefix[0]).name == "ssh":  # it hands its arguments to a shell, as one line
            guest = [shlex.join(guest)]
        async with connect_process([*self.prefix, *guest]) as connection:
            # A link that is cut may never close. With a lease, the guest then ends by itself.
            yield replace(connection, lease=60)


async def main(prefix: Sequence[str]) -> None:
    # An agent takes it like any other: Agent(client, "analyst", tools=[CommandBackend(prefix=prefix)])
    async with CommandBackend(prefix=prefix).open() as sandbox:
        await sandbox.write_file_bytes("numbers.txt", b"3\n4\n5\n")
        print((await sandbox.run_command("wc -l <numbers.txt")).stdout.strip(), "lines")
        print("sum:", (await sandbox.run_python("sum(map(int, open('numbers.txt')))")).value)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or sys.exit(__doc__)))
