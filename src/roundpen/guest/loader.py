"""The first code to run in a sandbox. It makes the bundle of modules that the host sent importable."""

from __future__ import annotations

import marshal
import sys
from _frozen_importlib_external import MAGIC_NUMBER  # importlib.util has it too, but is slow to import
from importlib.machinery import ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

PACKAGE = "roundpen_guest"


class BundleImporter:
    def __init__(self, bundle: dict[str, Any]) -> None:
        self.bundle = bundle

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.bundle["modules"]:
            return None
        return ModuleSpec(name, self, is_package=name == PACKAGE)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        source, bytecode = self.bundle["modules"][module.__name__]
        if self.bundle["magic"] == MAGIC_NUMBER:
            code = marshal.loads(bytecode)
        else:
            code = compile(source, f"<{module.__name__}>", "exec", dont_inherit=True)
        exec(code, vars(module))


def start(bundle: dict[str, Any], module: str, *arguments: object) -> None:
    sys.meta_path.insert(0, BundleImporter(bundle))
    __import__(f"{PACKAGE}.{module}", fromlist=["main"]).main(bundle, *arguments)
