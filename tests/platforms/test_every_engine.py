"""What has to hold on every engine."""

import pytest

from roundpen.testing import SandboxConformance
from tests.platforms.analysis import assert_resumes, start_and_kill


class TestConformance(SandboxConformance):
    isolated = True

    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls, engine):
        return engine.provider()


def test_the_demos_analysis_with_a_sub_agent_is_killed_and_resumed(engine, tmp_path):
    run_dir = start_and_kill(tmp_path, engine.__name__)
    assert_resumes(run_dir, engine.provider(), tmp_path / "out")
