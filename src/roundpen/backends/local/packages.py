"""A writable layer for Python packages, in front of the host's environment, which stays as it is.

The layer is a small virtual environment that sees the host's packages, and only pip runs in it. The host's
Python finds the layer through a `sitecustomize`, so an environment that the agent makes is left alone.
"""

import os
from pathlib import Path
from shlex import quote

from roundpen.backends.local.interpreter import Interpreter
from roundpen.backends.packages.sandbox_pip import RUN_PIP

LAYER = ".packages"

SITECUSTOMIZE = """\
import os, site, sys

if os.path.realpath(sys.prefix) in {prefixes!r} and os.path.realpath(sys.executable) == {executable!r}:
    first = next((index for index, path in enumerate(sys.path) if path in {sites!r}), len(sys.path))
    behind = sys.path[first:]
    sys.path[first:] = [{front!r}]
    for folder in {added!r}:
        site.addsitedir(folder)
    sys.path += [path for path in behind if path not in sys.path]

# The environment may have a module of this name too.
here, whole, ours = os.path.dirname(__file__), sys.path[:], sys.modules.pop(__name__)
sys.path[:] = [path for path in whole if path != here]
try:
    import sitecustomize
except ImportError:
    sys.modules[__name__] = ours
"""
# Stands before the host's pip, if there is one, to catch `python -m pip` and pip's own scripts.
PIP_PACKAGE = """\
import os, pkgutil, sys

def run_in_layer():
    os.execv({pip!r}, ["pip", *sys.argv[1:]])

if os.path.basename(sys.argv[0]).rstrip("0123456789.") == "pip":
    run_in_layer()
__path__ = pkgutil.extend_path(__path__, __name__)
"""


def make_layer(folder: Path, inside: str, python: Interpreter, cached: list[str]) -> dict[str, str]:
    """Fill `folder`, which the sandbox knows as `inside`, and return the variables that put it to use.

    `cached` is where the sandbox sees the provider's `packages`. They come after the layer and before the host's.
    """
    real, own_site = os.path.realpath(python.executable), f"lib/{python.lib_name}/site-packages"
    user_site = [python.user_site] if python.user_site else []
    sites = [*user_site, *python.sites]
    behind = [*cached, *sites]
    # The host's Python again, for a command that sets a PYTHONPATH of its own.
    add_hook = f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{quote(inside)}/hook'
    run_python = f"{add_hook}\nexec {quote(python.executable)}"
    run_pip = f"exec {quote(inside)}/libexec/python {quote(inside)}/libexec/run_pip.py"
    scripts = {"python": run_python, "python3": run_python, "pip": run_pip, "pip3": run_pip}
    files = {
        "pyvenv.cfg": f"home = {os.path.dirname(real)}\ninclude-system-site-packages = false\n",
        "libexec/run_pip.py": RUN_PIP,
        "hook/sitecustomize.py": SITECUSTOMIZE.format(
            # A link on the way to the environment is a plain folder in an isolated sandbox.
            prefixes=(python.prefixes[0], os.path.realpath(python.prefixes[0])),
            executable=real,
            sites=sites,
            front=f"{inside}/front",
            added=[f"{inside}/{own_site}", *cached, *user_site],
        ),
        "front/pip/__init__.py": PIP_PACKAGE.format(pip=f"{inside}/bin/pip"),
        "front/pip/__main__.py": "from pip import run_in_layer\nrun_in_layer()\n",
        # As plain lines first, which is how pip knows to hide them from an isolated build.
        f"{own_site}/host.pth": "\n".join(
            [*behind, f"import site; list(map(site.addsitedir, {behind!a}))\n"]
        ),
        **{f"bin/{name}": f'#!/bin/sh\n{script} "$@"\n' for name, script in scripts.items()},
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(os.fsencode(text))
    for name in scripts:
        (folder / "bin" / name).chmod(0o755)
    (folder / "libexec/python").symlink_to(real)
    (folder / "lib64").symlink_to("lib")
    programs = ":".join(f"{each}/bin" for each in (inside, *cached))
    path = f"{programs}:{os.path.dirname(python.executable)}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
    return {"PATH": path, "PYTHONPATH": f"{inside}/hook"}
