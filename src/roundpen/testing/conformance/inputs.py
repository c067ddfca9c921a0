"""Files from the host into a sandbox."""

import os

import pytest

from roundpen.core.errors import SetupError
from roundpen.testing.conformance.support import (
    AWKWARD_NAMES,
    files_in,
    make_tree,
    output_of,
    read_tree,
    running,
    wait_until,
)


class Inputs:
    async def test_a_file_lands_under_its_name_and_a_folder_with_its_tree(self, sandbox, tmp_path):
        make_tree(tmp_path, {"deep/x.csv": b"x", "data/a.csv": b"aa", "data/sub/b.csv": b""})
        (tmp_path / "data/empty").mkdir()
        transfer = await sandbox.upload_files(tmp_path / "deep/x.csv", f"{tmp_path}/data/")
        sizes = {file.path: file.size for file in transfer.files}
        assert (sizes, transfer.omitted) == ({"x.csv": 1, "data/a.csv": 2, "data/sub/b.csv": 0}, {})
        assert await files_in(sandbox) == {"x.csv": b"x", "data/a.csv": b"aa", "data/sub/b.csv": b""}
        await output_of(sandbox, "[ -d data/empty ]")

    async def test_globs_are_expanded_and_a_name_that_exists_is_not_one(self, sandbox, tmp_path):
        make_tree(tmp_path, {"a.csv": b"a", "sub/b.csv": b"b", "c[1].txt": b"literal", "c1.txt": b"matched"})
        await sandbox.upload_files(tmp_path / "**/*.csv", tmp_path / "c[1].txt", dest_dir="in/put")
        assert await files_in(sandbox) == {
            "in/put/a.csv": b"a",
            "in/put/b.csv": b"b",
            "in/put/c[1].txt": b"literal",
        }

    async def test_bad_inputs_are_errors_before_anything_is_copied(self, sandbox, tmp_path):
        make_tree(tmp_path, {"a/r.csv": b"a", "b/r.csv": b"b"})
        os.mkfifo(tmp_path / "pipe")
        for second, error, message in [
            ("missing.csv", FileNotFoundError, "missing.csv"),
            ("*.xlsx", FileNotFoundError, "Nothing matches"),
            ("b/r.csv", SetupError, "both be named r.csv"),
            ("pipe", SetupError, "special file"),
        ]:
            with pytest.raises(error, match=message):
                await sandbox.upload_files(tmp_path / "a/r.csv", tmp_path / second)
        assert await files_in(sandbox) == {}

    async def test_an_input_named_twice_is_copied_once(self, sandbox, tmp_path):
        make_tree(tmp_path, {"a.csv": b"a"})
        assert (await sandbox.upload_files(tmp_path / "a.csv", tmp_path / "*.csv")).paths == ["a.csv"]

    async def test_an_input_that_cannot_be_written_is_an_error(self, sandbox, tmp_path):
        await output_of(sandbox, "mkdir taken")
        with pytest.raises(IsADirectoryError, match="taken"):
            await sandbox.upload_files(make_tree(tmp_path, {"taken": b"x"}) / "taken")

    async def test_a_folder_comes_without_clutter_and_secrets_and_says_so(self, sandbox, tmp_path):
        kept = {"data.csv": b"1", ".gitignore": b"*.csv", "keep.log": b"2"}
        left = [".git/HEAD", "env/pyvenv.cfg", "__pycache__/a.pyc", ".env", "sub/.env.local", "sub/a.log"]
        make_tree(
            tmp_path / "p", kept | dict.fromkeys(left, b"") | {".roundpenignore": b"*.log\n!keep.log\n"}
        )
        transfer = await sandbox.upload_files(tmp_path / "p")
        assert await files_in(sandbox) == {f"p/{name}": content for name, content in kept.items()}
        told = [".git", "env", "__pycache__", ".env", "sub/.env.local", "sub/a.log", ".roundpenignore"]
        assert set(transfer.omitted) == {f"p/{name}" for name in told}

    async def test_a_file_that_a_folder_would_leave_out_can_be_named(self, sandbox, tmp_path):
        await sandbox.upload_files(make_tree(tmp_path, {".env": b"A=1"}) / ".env")
        assert await files_in(sandbox) == {".env": b"A=1"}

    async def test_links_in_a_folder_are_followed_only_within_it(self, sandbox, tmp_path):
        make_tree(tmp_path, {"secret": b"secret", "p/real": b"real"})
        for name, target in {"inner": "real", "outer": "../secret", "loop": ".", "broken": "nothing"}.items():
            (tmp_path / "p" / name).symlink_to(target)
        transfer = await sandbox.upload_files(tmp_path / "p")
        assert await files_in(sandbox) == {"p/real": b"real", "p/inner": b"real"}
        assert set(transfer.omitted) == {"p/outer", "p/loop", "p/broken"}

    async def test_uploads_are_the_sandbox_users_own_copies(self, sandbox, tmp_path):
        files = {"p/locked": b"a", "p/run": b"#!/bin/sh\necho ran"}
        make_tree(tmp_path, files)
        (tmp_path / "p/locked").chmod(0o400)
        (tmp_path / "p/run").chmod(0o500)
        await sandbox.upload_files(tmp_path / "p")
        script = "[ -O p ] && [ -O p/locked ] && echo b >>p/locked && cat p/locked && p/run && rm -r p"
        assert await output_of(sandbox, script) == "ab\nran\n"
        assert read_tree(tmp_path) == files

    async def test_awkward_names_survive_the_way_in_and_out(self, sandbox, tmp_path):
        files = {name: name.encode() for name in AWKWARD_NAMES}
        make_tree(tmp_path / "in", files)
        transfer = await sandbox.upload_files(*(tmp_path / "in" / name for name in files))
        assert transfer.paths == list(files)
        assert await files_in(sandbox) == files
        await sandbox.save_output_files(files, tmp_path / "out")
        assert read_tree(tmp_path / "out") == files

    async def test_a_name_that_is_not_utf8_survives_the_way_in_and_out(self, sandbox, tmp_path):
        files = {os.fsdecode(b"p/caf\xe9.csv"): b"latin"}
        try:
            make_tree(tmp_path / "in", files)
        except OSError:
            pytest.skip("the host's file system has no such names")
        await sandbox.upload_files(tmp_path / "in/p")
        assert await output_of(sandbox, r"""cat "$(printf 'p/caf\351.csv')" """) == "latin"
        await sandbox.save_output_files("p", tmp_path / "out")
        assert read_tree(tmp_path / "out") == files

    async def test_many_small_files_survive_the_way_in_and_out(self, sandbox, tmp_path):
        files = {f"p/{number % 7}/{number}": os.urandom(number) for number in range(300)}
        await sandbox.upload_files(make_tree(tmp_path / "in", files) / "p")
        await sandbox.save_output_files("p", tmp_path / "out")
        assert read_tree(tmp_path / "out") == files

    async def test_a_cancelled_upload_leaves_the_old_file_and_no_part_of_the_new(self, sandbox, tmp_path):
        await sandbox.write_file_bytes("huge", b"old")
        with (tmp_path / "huge").open("wb") as file:
            file.truncate(4 * 1024**3)
        async with running(sandbox.upload_files, tmp_path / "huge"):
            await wait_until(sandbox, "find . -type f -size +1 | grep -q .")
        assert await output_of(sandbox, "ls -A; head -c 9 huge") == "huge\nold"
