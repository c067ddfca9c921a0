import os

from roundpen import LocalCodeExecToolProvider


def provider(**settings):
    assert os.geteuid() != 0
    return LocalCodeExecToolProvider(**settings)
