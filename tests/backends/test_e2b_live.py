"""The conformance suite against E2B itself, which bills for it.

ROUNDPEN_LIVE_E2B_TEMPLATE=base E2B_API_KEY=... pytest tests/backends/test_e2b_live.py
"""

import os

import pytest

from roundpen import E2BCodeExecToolProvider
from roundpen.testing import SandboxConformance

TEMPLATE = os.environ.get("ROUNDPEN_LIVE_E2B_TEMPLATE")
if not TEMPLATE:
    pytest.skip("ROUNDPEN_LIVE_E2B_TEMPLATE names no template", allow_module_level=True)


@pytest.mark.live
@pytest.mark.timeout(600)
class TestLiveE2B(SandboxConformance):
    isolated = True
    memory_mb = 512  # the template has to come in this size

    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls):
        return E2BCodeExecToolProvider(template=TEMPLATE)
