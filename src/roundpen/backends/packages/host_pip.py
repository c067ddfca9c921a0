"""Runs the host's pip, with the user's configuration, as if it were in a sandbox's environment.

pip's own options choose wheels for another Python. But they leave it comparing environment markers with the host,
and counting the host's packages as installed. The first two arguments replace those: the markers as JSON, and a
folder that holds the metadata of the sandbox's packages. The other arguments are pip's.
"""

import json
import os
import site
import sys
from importlib import import_module
from typing import Any

#: Stands for the sandbox's Python in the first line of the scripts that pip writes.
PYTHON = "/sandbox/python"
REFUSAL = "Roundpen lets pip start no program"


def refuse_programs(event: str, arguments: tuple[Any, ...]) -> None:
    """`--only-binary` does not stop pip from building a dependency that a wheel names by its URL."""
    if event == "subprocess.Popen" and os.path.basename(arguments[0]) != "keyring":
        raise PermissionError(REFUSAL)


if __name__ == "__main__":
    values, installed, *arguments = sys.argv[1:]
    markers: Any = import_module("pip._vendor.packaging.markers")
    environment = {**markers.default_environment(), **json.loads(values)}
    markers.default_environment = environment.copy
    sites = [*site.getsitepackages(), site.getusersitepackages()]
    first = next((index for index, path in enumerate(sys.path) if path in sites), len(sys.path))
    sys.path[first:] = [installed]
    sys.executable = PYTHON
    sys.addaudithook(refuse_programs)
    sys.exit(import_module("pip._internal.cli.main").main(arguments))
