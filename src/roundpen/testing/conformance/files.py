"""Single files, and files between two sandboxes."""

import os
from contextlib import suppress

import pytest

from roundpen.testing.conformance.support import (
    AWKWARD_NAMES,
    files_in,
    make_tree,
    output_of,
    value_of,
    write_files,
)


class Files:
    @pytest.mark.parametrize("size", [0, 1, 11 * 1024**2])  # the last is past the limit on output
    async def test_bytes_come_back_exactly(self, sandbox, size):
        data = os.urandom(size)
        await sandbox.write_file_bytes("a/b/c.bin", data)
        assert int(await output_of(sandbox, "wc -c <a/b/c.bin")) == size
        same = await sandbox.read_file_bytes(f"{sandbox.workspace}/a/b/c.bin") == data
        assert same  # pytest would take minutes over the difference

    async def test_a_write_replaces_the_content_and_keeps_the_mode(self, sandbox):
        await output_of(sandbox, "echo 'echo a much longer script' >run; chmod +x run")
        await sandbox.write_file_bytes("run", b"#!/bin/sh\necho new")
        assert await output_of(sandbox, "./run") == "new\n"

    async def test_a_written_file_belongs_to_the_sandboxs_user(self, sandbox):
        await sandbox.write_file_bytes("d/f", b"a")
        assert await output_of(sandbox, "[ -O d ] && [ -O d/f ] && echo b >>d/f && cat d/f") == "ab\n"

    async def test_relative_paths_start_at_the_workspace_wherever_the_shell_and_kernel_went(self, sandbox):
        await output_of(sandbox, "mkdir d; cd d")
        await value_of(sandbox, "import os; os.chdir('d')")
        await sandbox.write_file_bytes("f", b"top")
        assert await files_in(sandbox) == {"f": b"top"}

    async def test_file_errors_are_pythons_own(self, sandbox):
        await sandbox.write_file_bytes("folder/file", b"12345")
        with pytest.raises(FileNotFoundError, match="missing"):
            await sandbox.read_file_bytes("missing")
        with pytest.raises(IsADirectoryError):
            await sandbox.read_file_bytes("folder")
        with pytest.raises(IsADirectoryError):
            await sandbox.write_file_bytes("folder", bytes(3_000_000))
        with pytest.raises(NotADirectoryError):
            await sandbox.write_file_bytes("folder/file/below", b"")
        with pytest.raises(OSError, match="too long"):
            await sandbox.write_file_bytes("n" * 300, b"")
        with pytest.raises(ValueError, match="NUL"):
            await sandbox.read_file_bytes("a\0b")
        with pytest.raises(OSError, match="limit of 4 bytes"):
            await sandbox.read_file_bytes("folder/file", max_bytes=4)
        assert await sandbox.read_file_bytes("folder/file", max_bytes=5) == b"12345"

    async def test_a_file_that_hides_its_size_is_held_to_the_limit_too(self, sandbox):
        if (await sandbox.run_command("[ -r /proc/version ]")).exit_code:
            pytest.skip("the sandbox has no /proc")
        assert (await sandbox.read_file_bytes("/proc/version")).startswith(b"Linux")
        with pytest.raises(OSError, match="limit of 4 bytes"):
            await sandbox.read_file_bytes("/proc/version", max_bytes=4)

    async def test_file_calls_have_the_rights_of_commands(self, sandbox):
        await output_of(sandbox, "echo secret >locked; chmod 0 locked")
        if (await sandbox.run_command("cat locked")).exit_code == 0:
            assert await sandbox.read_file_bytes("locked") == b"secret\n"
            return
        with pytest.raises(PermissionError):
            await sandbox.read_file_bytes("locked")
        with pytest.raises(PermissionError):
            await sandbox.write_file_bytes("locked", b"")

    async def test_user_is_honoured_or_refused_by_file_calls_too(self, sandbox, tmp_path):
        await output_of(sandbox, "mkdir -m 777 open; echo secret >private; chmod 600 private")
        with suppress(PermissionError):
            await sandbox.write_file_bytes("open/written", b"", user=4321)
            await sandbox.upload_files(
                make_tree(tmp_path, {"sent": b""}) / "sent", dest_dir="open", user=4321
            )
        assert await output_of(sandbox, "find open -type f ! -user 4321") == ""
        with pytest.raises(PermissionError):
            await sandbox.read_file_bytes("private", user=4321)
        with suppress(PermissionError, FileNotFoundError):  # that user may not even see the workspace
            assert (await sandbox.save_output_files("private", tmp_path / "out", user=4321)).files == []

    async def test_special_files_are_refused_without_a_wait(self, sandbox):
        await output_of(sandbox, "mkfifo pipe")
        for path in ("pipe", "/dev/zero"):
            with pytest.raises(OSError, match="regular file"):
                await sandbox.read_file_bytes(path)
        with pytest.raises(OSError, match="pipe"):
            await sandbox.write_file_bytes("pipe", b"x")

    async def test_awkward_names_are_written_and_read_as_they_are(self, sandbox):
        files = {name: name.encode() for name in AWKWARD_NAMES}
        await write_files(sandbox, files)
        assert await files_in(sandbox) == files

    async def test_two_sandboxes_share_no_files_or_state(self, sandbox, other):
        await output_of(sandbox, "touch mine; export MINE=1")
        assert await output_of(other, "ls; echo ${MINE-unset}") == "unset\n"

    async def test_files_are_taken_from_another_sandbox_under_their_own_names(self, sandbox, other):
        big = os.urandom(3_000_000)
        await write_files(
            other, {"deep/big.bin": big, "data/a/売上.csv": b"a", "x.txt": b"x", "left.csv": b""}
        )
        transfer = await sandbox.upload_files(
            "deep/big.bin", "data", "*.txt", dest_dir="in", source_env=other
        )
        assert transfer.paths == ["in/big.bin", "in/data/a/売上.csv", "in/x.txt"]
        assert await files_in(sandbox) == dict(zip(transfer.paths, [big, b"a", b"x"], strict=True))

    async def test_files_are_handed_to_another_sandbox_with_their_paths(self, sandbox, other):
        files = {f"a/{name}": name.encode() for name in AWKWARD_NAMES}
        await write_files(sandbox, files | {"b/run": b"#!/bin/sh\necho ran"})
        await output_of(sandbox, "chmod +x b/run; mkfifo a/pipe")
        transfer = await sandbox.save_output_files(["a", "b/run"], "child-1", dest_env=other)
        assert list(transfer.omitted) == ["a/pipe"]
        assert await output_of(other, "child-1/b/run && rm child-1/b/run") == "ran\n"
        assert await files_in(other) == {f"child-1/{name}": content for name, content in files.items()}

    async def test_a_missing_file_in_another_sandbox_is_an_error_and_nothing_is_copied(self, sandbox, other):
        await other.write_file_bytes("there", b"")
        with pytest.raises(FileNotFoundError, match="missing"):
            await sandbox.upload_files("there", "missing", source_env=other)
        assert await files_in(sandbox) == {}

    async def test_a_sandbox_copies_within_itself_even_onto_the_same_path(self, sandbox):
        data = os.urandom(5_000_000)
        await sandbox.write_file_bytes("big", data)
        await sandbox.upload_files("big", dest_dir="copy", source_env=sandbox)
        await sandbox.upload_files("big", source_env=sandbox)
        same = await files_in(sandbox) == {"big": data, "copy/big": data}
        assert same
