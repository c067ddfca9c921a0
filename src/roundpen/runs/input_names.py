"""What a run's inputs were called where they came from."""

import posixpath

from roundpen.runs.manifest import Manifest


def given_names(manifest: Manifest) -> dict[str, str]:
    """The name of each input file or folder on the host, by its name in the workspace.

    The two differ in a repaired run, where June's file stands in for May's under May's name.
    """
    names: dict[str, str] = {}
    for file in (*manifest.inputs, *manifest.empty_input_folders):
        top = file.path.partition("/")[0]
        on_host = (file.source or "").removesuffix(file.path.removeprefix(top))
        names.setdefault(top, posixpath.basename(on_host) or top)
    return names
