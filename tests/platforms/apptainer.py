import os
from pathlib import Path

from roundpen import ApptainerCodeExecToolProvider

FOLDER = Path(os.environ["ROUNDPEN_PLATFORM_FOLDER"], "home/image")
SIF = FOLDER.with_suffix(".sif")


def provider(**settings):
    assert os.geteuid() != 0
    return ApptainerCodeExecToolProvider(**{"image": FOLDER, **settings})
