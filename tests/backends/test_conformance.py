"""The one suite, on every backend."""

import subprocess
import sys

import pytest

from roundpen import DockerCodeExecToolProvider, LocalCodeExecToolProvider, RoundpenWarning
from roundpen.testing import SandboxConformance
from tests.support.docker import base_image, no_python_image, non_root_image
from tests.support.e2b_stand_in import Account
from tests.support.pythons import find_python


def test_the_rest_of_the_testing_package_needs_no_pytest():
    code = "import sys; from roundpen.testing import ScriptedClient; print('pytest' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


class Isolated(SandboxConformance):
    isolated = True

    async def test_the_workspace_has_the_same_path_everywhere(self, sandbox):
        assert sandbox.workspace == "/workspace"


class TestLocal(Isolated):
    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls):
        return LocalCodeExecToolProvider()


class TestLocalOnTheOldestPython(Isolated):
    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls):
        return LocalCodeExecToolProvider(python=find_python(8) or pytest.skip("This needs Python 3.8."))


class OnCondasPython(LocalCodeExecToolProvider):
    """Its guest cannot ask `posix_spawnp` for a new session."""

    @staticmethod
    def guest_command(*python):
        *command, code = LocalCodeExecToolProvider.guest_command(*python)
        refusal = "import os\ndef refuse(*_, **__): raise NotImplementedError\nos.posix_spawnp = refuse\n"
        return [*command, refusal + code]


class TestLocalOnCondasPython(Isolated):
    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls):
        return OnCondasPython()


class TestLocalWithoutIsolation(SandboxConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls):
        with pytest.warns(RoundpenWarning):
            return LocalCodeExecToolProvider(isolation="none")


@pytest.mark.docker
class OnDocker(Isolated):
    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls):
        return DockerCodeExecToolProvider(cls.image())


class TestDockerAsRoot(OnDocker):
    image = staticmethod(base_image)


class TestDockerAsAUser(OnDocker):
    image = staticmethod(non_root_image)


class TestDockerWithoutPython(OnDocker):
    image = staticmethod(no_python_image)


@pytest.mark.docker
class TestE2B(Isolated):
    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls):
        return Account().provider()

    async def test_running_out_of_memory_costs_one_call(self, provider):
        Account().needs_memory_limits()
        await super().test_running_out_of_memory_costs_one_call(provider)
