"""The tests that every sandbox backend has to pass. Importing this needs pytest."""

import pkgutil

import pytest

# Without this, a failed assertion in an installed package shows no values.
pytest.register_assert_rewrite(*(module.name for module in pkgutil.iter_modules(__path__, f"{__name__}.")))
