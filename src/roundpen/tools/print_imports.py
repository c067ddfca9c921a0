"""Runs in a sandbox, on Python 3.8 or later, and prints the statements that import a name from the usual libraries."""

import re
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

SKLEARN = (
    "cluster", "decomposition", "ensemble", "impute", "linear_model", "metrics", "model_selection", "neighbors",
    "pipeline", "preprocessing", "svm", "tree",
)  # fmt: skip
MODULES = (
    "pandas",
    "numpy",
    "scipy.stats",
    "scipy.optimize",
    *(f"sklearn.{each}" for each in SKLEARN),
    "statsmodels.api",
    "statsmodels.formula.api",
    "statistics",
    "collections",
)


def mentions(module: str, name: str) -> bool:
    """Importing all of them would take seconds, so their source is searched first."""
    places = (Path(folder, *module.split(".")) for folder in sys.path)
    files = (file for place in places for file in (place / "__init__.py", place.with_suffix(".py")))
    source = next((file.read_bytes() for file in files if file.is_file()), b"")
    return bool(re.search(rb"\b%b\b" % name.encode(), source))


def main(name: str) -> None:
    for module in MODULES:
        with suppress(Exception):
            if mentions(module, name) and name in import_module(module).__all__:
                sys.stdout.write(f"from {module} import {name}\n")


if __name__ == "__main__":
    main(sys.argv[1])
