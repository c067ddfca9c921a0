import pytest

from tests.support.docker import pytest_runtest_setup  # noqa: F401
from tests.support.local import pytest_configure  # noqa: F401


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"
