"""The class to subclass, and its fixtures."""

import shlex

import pytest

from roundpen.testing.conformance.cell_calls import CellCalls
from roundpen.testing.conformance.commands import Commands
from roundpen.testing.conformance.files import Files
from roundpen.testing.conformance.inputs import Inputs
from roundpen.testing.conformance.kernel import Kernel
from roundpen.testing.conformance.outputs import Outputs
from roundpen.testing.conformance.settings import Settings
from roundpen.testing.conformance.support import output_of
from roundpen.testing.conformance.survival import Survival
from roundpen.testing.conformance.timing import Timing


@pytest.mark.anyio
@pytest.mark.filterwarnings("ignore::roundpen.RoundpenWarning")  # the tests make variants of the provider
class SandboxConformance(Commands, Timing, Kernel, CellCalls, Files, Inputs, Outputs, Settings, Survival):
    """Subclass this in a pytest module, with a `provider` fixture of class scope or wider.

        class TestMyBackend(SandboxConformance):
            isolated = True

            @pytest.fixture(scope="class")
            @classmethod
            def provider(cls):
                return MyBackend()

    The workspace has to start empty. At most three sandboxes are open at a time.
    """

    #: Set this only where the sandbox has processes and files of its own. The tests then include ones that
    #: kill every process in reach, and that exhaust the limits.
    isolated = False

    @pytest.fixture(scope="class")
    @classmethod
    def anyio_backend(cls):
        return "asyncio"

    @pytest.fixture(scope="class")
    @classmethod
    async def first_sandbox(cls, provider):
        async with provider.open() as sandbox:
            yield await _found_empty(sandbox)

    @pytest.fixture(scope="class")
    @classmethod
    async def second_sandbox(cls, provider):
        async with provider.open() as sandbox:
            yield await _found_empty(sandbox)

    @pytest.fixture
    async def sandbox(self, first_sandbox):
        """As good as new, and much quicker: no files, no processes, and a shell and kernel of its own."""
        async with (await _emptied(first_sandbox)).attach() as sandbox:
            yield sandbox

    @pytest.fixture
    async def other(self, second_sandbox):
        return await _emptied(second_sandbox)

    @pytest.fixture
    def isolation(self):
        if not self.isolated:
            pytest.skip("needs an isolated sandbox")


async def _found_empty(sandbox):
    """A backend might work in a folder that holds somebody's files, which the tests must not remove."""
    if await output_of(sandbox, "ls -A"):
        pytest.fail(f"The tests need a workspace that starts empty, and {sandbox.workspace} does not.")
    return sandbox


async def _emptied(sandbox):
    await sandbox.end_processes()
    folder = shlex.quote(sandbox.workspace)
    await output_of(sandbox, f"chmod -R u+rwx {folder} 2>/dev/null; rm -rf {folder}/* {folder}/.[!.]*")
    return sandbox
