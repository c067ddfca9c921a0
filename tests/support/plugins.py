"""Installing a plug-in package where only the current test sees it."""

import secrets


def install_plugin(folder, monkeypatch, group, name, source):
    """Lay a package out as an installer does. Its entry point `name` is the `make` that `source` defines."""
    module = f"plugin_{secrets.token_hex(4)}"
    (folder / f"{module}.py").write_text(source)
    record = folder / f"{module}-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}:make\n")
    monkeypatch.syspath_prepend(folder)
    return module
