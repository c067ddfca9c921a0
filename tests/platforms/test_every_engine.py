"""What has to hold on every engine."""

import pytest

from roundpen.testing import SandboxConformance


class TestConformance(SandboxConformance):
    isolated = True

    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls, engine):
        return engine.provider()
