"""The sandbox of an agent that was given no tools."""

import logging
import sys
from functools import cache

from roundpen.backends.local.provider import LocalCodeExecToolProvider
from roundpen.backends.provider import CodeExecToolProvider


def usual_sandbox() -> CodeExecToolProvider:
    """The local sandbox on Linux, and Docker elsewhere. Nothing is tried out, so this is quick."""
    if sys.platform == "linux":
        return LocalCodeExecToolProvider()
    from roundpen.backends.docker.provider import DockerCodeExecToolProvider

    say_why_docker()
    return DockerCodeExecToolProvider()


@cache  # once is enough
def say_why_docker() -> None:
    logging.getLogger("roundpen").warning("The local sandbox needs Linux, so code will run in Docker.")
