"""The guest's code, in the form in which it travels."""

import marshal
import pkgutil
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER, find_spec
from pathlib import Path
from types import CodeType

#: What Python is started with. It reads the bundle and the guest's settings from standard input.
BOOTSTRAP = (
    "import marshal,sys;bundle,settings=map(marshal.loads,marshal.load(sys.stdin.buffer));"
    "exec(bundle['loader']);start(bundle,'main',settings)"
)
MARSHAL_VERSION = 4  # which every Python from 3.4 on reads


def boot_payload(greeting: bytes, lease: float | None) -> bytes:
    """What to send to a new guest. It answers with `greeting`."""
    settings = marshal.dumps({"greeting": greeting, "lease": lease}, MARSHAL_VERSION)
    return marshal.dumps((_bundle(), settings), MARSHAL_VERSION)


@cache
def _bundle() -> bytes:
    """Each module's source, and its bytecode for a guest whose Python reads the same as ours."""
    guest = _folder_of("roundpen.guest")
    paths = {
        f"roundpen_guest.{name}": guest / f"{name}.py" for _, name, _ in pkgutil.iter_modules([str(guest)])
    }
    paths["roundpen_guest"] = guest / "__init__.py"
    paths["roundpen_guest.cloudpickle"] = _folder_of("cloudpickle") / "cloudpickle.py"
    modules = {name: (path.read_bytes(), bytecode_of(name, path)) for name, path in paths.items()}
    bundle = {"loader": (guest / "loader.py").read_bytes(), "modules": modules, "magic": MAGIC_NUMBER}
    return marshal.dumps(bundle, MARSHAL_VERSION)


def _folder_of(package: str) -> Path:
    spec = find_spec(package)
    assert spec is not None and spec.origin is not None  # noqa: PT018
    return Path(spec.origin).parent


def bytecode_of(name: str, path: Path) -> bytes:
    def renamed(code: CodeType) -> CodeType:  # a sandbox is told no path of the host
        constants = tuple(renamed(each) if isinstance(each, CodeType) else each for each in code.co_consts)
        return code.replace(co_filename=f"<{name}>", co_consts=constants)

    code = SourceFileLoader(name, str(path)).get_code(name)
    assert code is not None
    return marshal.dumps(renamed(code))
