import re
from dataclasses import dataclass

import pandas as pd
import pytest

from roundpen import LocalCodeExecToolProvider
from roundpen.session.inputs import profile, profiling


@dataclass
class Described:
    text: str

    def entry(self, name):
        """The lines on the table whose heading starts with `name`."""
        found = re.search(rf"^- {re.escape(name)}.*\n(  .*\n)+", self.text, re.MULTILINE)
        assert found, self.text
        return found[0]

    def load(self, name):
        """What the table's load line gives, by column, with None for a missing value."""
        names = {"pd": pd}
        assert "  Load: " in self.entry(name), self.text
        exec(self.entry(name).partition("  Load: ")[2], names)
        return {
            column: [None if pd.isna(cell) else cell for cell in cells]
            for column, cells in names["df"].items()
        }


@pytest.fixture
def describe(tmp_path, monkeypatch):
    """Writes files, and describes them and all others in the current folder, in a real sandbox."""
    (folder := tmp_path / "inputs").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(profiling, "PROCESSOR_SECONDS", 60)
    monkeypatch.setattr(profiling, "TIMEOUT", 100)

    async def describe(files=None, mode="values", **settings):
        for name, content in (files or {}).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        async with LocalCodeExecToolProvider(**settings).open() as sandbox:
            inputs = await sandbox.upload_files(*folder.iterdir())
            listing = await sandbox.run_command("find . | sort")
            text = await profile.describe_inputs(inputs, sandbox, mode)
            assert (await sandbox.run_command("find . | sort")).stdout == listing.stdout
        return Described(text)

    return describe
