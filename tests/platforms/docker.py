"""DOCKER_HOST names the engine."""

from roundpen import DockerCodeExecToolProvider


def provider(**settings):
    return DockerCodeExecToolProvider(**{"image": "roundpen-minimal:latest", **settings})
