"""The folders that a wheel carries inside the package, and a checkout keeps at its root."""

from pathlib import Path
from typing import Literal


def shipped(name: Literal["images", "sandboxes"]) -> Path:
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parents[1] / name
