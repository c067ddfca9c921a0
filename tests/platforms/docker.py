"""DOCKER_HOST names the engine. Sandboxes get the last of the images that were copied into it."""

import os

from roundpen import DockerCodeExecToolProvider

IMAGE = os.environ.get("PLATFORM_IMAGES", "roundpen-minimal:latest").split()[-1]


def provider(**settings):
    return DockerCodeExecToolProvider(**{"image": IMAGE, **settings})
