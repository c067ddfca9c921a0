"""The one suite, on every backend."""

import pytest

from roundpen import DockerCodeExecToolProvider, LocalCodeExecToolProvider, RoundpenWarning
from roundpen.testing import SandboxConformance
from tests.support.docker import base_image, no_python_image, non_root_image
from tests.support.e2b_stand_in import Account


class TestLocal(SandboxConformance):
    isolated = True

    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls):
        return LocalCodeExecToolProvider()


class TestLocalWithoutIsolation(SandboxConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls):
        with pytest.warns(RoundpenWarning):
            return LocalCodeExecToolProvider(isolation="none")


@pytest.mark.docker
class OnDocker(SandboxConformance):
    isolated = True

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
class TestE2B(SandboxConformance):
    isolated = True

    @pytest.fixture(scope="class")
    @classmethod
    def provider(cls):
        return Account().provider()

    # At E2B the limit is the size of the machine, which the stand-in does not imitate.
    test_running_out_of_memory_costs_one_call = None
