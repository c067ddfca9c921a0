"""Tests that run beside an engine of scripts/platforms/run. Without one, none is collected.

Each engine has a module here, named as the engine is with `_` for `-`, whose `provider(**settings)` makes a
provider for it. The tests in `test_every_engine.py` run on all of them, and `test_NAME*.py` on that engine alone.
"""

import os
from importlib import import_module

import pytest

ENGINE = os.environ.get("ROUNDPEN_PLATFORM", "").replace("-", "_")


def pytest_ignore_collect(collection_path):
    wanted = ENGINE and collection_path.name.startswith(("test_every_engine", f"test_{ENGINE}"))
    return None if wanted else True


@pytest.fixture(scope="session")
def engine():
    return import_module(f"tests.platforms.{ENGINE}")
