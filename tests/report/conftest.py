import pytest

from tests.report.recorded import record_analysis


@pytest.fixture(scope="session")
def analysis(tmp_path_factory):
    """The bundle of one real run, with a plot, tables, a failed cell and a sub-agent. Tests only read it."""
    return record_analysis(tmp_path_factory.mktemp("analysis"))
