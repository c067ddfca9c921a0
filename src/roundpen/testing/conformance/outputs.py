"""Files from a sandbox to the host."""

import os
import shlex
import shutil

import anyio
import pytest

from roundpen.testing.conformance.support import (
    make_tree,
    output_of,
    read_tree,
    run_past_timeout,
    running,
    write_files,
)


class Outputs:
    async def test_outputs_keep_their_relative_paths(self, sandbox, tmp_path):
        files = {"a/r.csv": b"a", "b/r.csv": b"b", "plots/deep/x.png": b"x", "one.md": b"1"}
        await write_files(sandbox, files | {"unnamed.txt": b""})
        named = ["a/r.csv", f"{sandbox.workspace}/b/r.csv", "./plots/", "*.md", "one.md"]
        transfer = await sandbox.save_output_files(named, tmp_path / "new/out")
        assert read_tree(tmp_path / "new/out") == files
        assert transfer.paths == [str(tmp_path / "new/out" / name) for name in files]
        assert (transfer.omitted, transfer.renamed) == ({}, {})

    async def test_an_output_from_outside_the_workspace_stays_inside_the_folder(self, sandbox, tmp_path):
        folder = (await output_of(sandbox, 'd=$(mktemp -d); echo x >"$d/far.txt"; echo "$d"')).strip()
        await sandbox.save_output_files(
            os.path.relpath(f"{folder}/far.txt", sandbox.workspace), tmp_path / "out"
        )
        await output_of(sandbox, f"rm -r {shlex.quote(folder)}")
        assert read_tree(tmp_path) == {"out/far.txt": b"x\n"}

    async def test_a_missing_output_is_an_error_that_names_it(self, sandbox, tmp_path):
        with pytest.raises(FileNotFoundError, match=r"report\.md"):
            await sandbox.save_output_files(["report.md"], tmp_path)

    async def test_outputs_belong_to_the_caller_whatever_their_owner_and_mode(self, sandbox, tmp_path):
        await output_of(
            sandbox, "umask 077; mkdir -p out/d; echo x >out/d/f; chmod 4500 out/d/f; chmod 500 out/d"
        )
        await sandbox.write_file_bytes("out/g", b"y")
        await sandbox.save_output_files("out", tmp_path)
        assert read_tree(tmp_path) == {"out/d/f": b"x\n", "out/g": b"y"}
        statuses = [path.stat() for path in tmp_path.rglob("*")]
        assert {(status.st_uid, status.st_mode & 0o7600) for status in statuses} == {(os.geteuid(), 0o600)}
        shutil.rmtree(tmp_path / "out")

    async def test_special_files_and_links_that_lead_out_are_reported_and_not_followed(
        self, sandbox, tmp_path
    ):
        make_tree(tmp_path, {"secret": b"secret"})
        links = f"ln -s {shlex.quote(str(tmp_path))}/secret host; ln -s /bin/sh system; ln -s /bin bin; ln -s r inner"
        await output_of(sandbox, f"mkdir a; cd a; echo r >r; mkfifo pipe; ln -s . loop; {links}")
        transfer = await sandbox.save_output_files(["a", "a/bin/sh"], tmp_path / "out")
        assert read_tree(tmp_path / "out") == {"a/r": b"r\n", "a/inner": b"r\n"}
        assert set(transfer.omitted) == {"a/pipe", "a/loop", "a/host", "a/system", "a/bin", "a/bin/sh"}
        assert not any(path.is_symlink() for path in tmp_path.rglob("*"))

    async def test_a_link_in_the_output_folder_is_not_written_through(self, sandbox, tmp_path):
        make_tree(tmp_path, {"elsewhere/f": b"mine", "out/old": b"old"})
        (tmp_path / "out/d").symlink_to("../elsewhere")
        (tmp_path / "out/f").symlink_to("../elsewhere/f")
        await write_files(sandbox, {"d/f": b"new", "f": b"new", "old": b"new"})
        transfer = await sandbox.save_output_files(".", tmp_path / "out")
        assert read_tree(tmp_path / "elsewhere") == {"f": b"mine"}
        assert "d/f" in transfer.omitted
        assert (tmp_path / "out/old").read_bytes() == b"new"

    async def test_an_output_that_cannot_be_saved_is_reported_and_costs_no_other(self, sandbox, tmp_path):
        await write_files(sandbox, {"a": b"a", "b": b"b", "c": b"c"})
        make_tree(tmp_path, {"b": b"mine", ".roundpen-replaced": b"in the way of moving b aside"})
        before = read_tree(tmp_path)
        transfer = await sandbox.save_output_files(["a", "b", "c"], tmp_path)
        assert read_tree(tmp_path) == before | {"a": b"a", "c": b"c"}
        assert [os.path.basename(path) for path in transfer.omitted] == ["b"]

    async def test_an_output_replaces_neither_an_input_nor_anything_under_git(self, sandbox, tmp_path):
        originals = {"data.csv": b"original", ".git/config": b"original"}
        await sandbox.upload_files(make_tree(tmp_path, originals) / "data.csv")
        await write_files(
            sandbox, {"data.csv": b"cleaned", ".git/config": b"changed", ".git/hooks/x": b"hook"}
        )
        transfer = await sandbox.save_output_files(["data.csv", ".git"], tmp_path)
        saved = {name: (tmp_path / new_name).read_bytes() for name, new_name in transfer.renamed.items()}
        assert saved == {"data.csv": b"cleaned", ".git/config": b"changed", ".git/hooks/x": b"hook"}
        assert (tmp_path / "data.csv").read_bytes() == b"original"
        assert read_tree(tmp_path / ".git") == {"config": b"original"}

    async def test_outputs_are_saved_after_a_timeout_and_a_dead_kernel(self, sandbox, tmp_path):
        await run_past_timeout(sandbox.run_command, "mkdir -p a b; echo a >a/r.csv; echo stage1; sleep 60")
        await sandbox.run_python("import os; os.system('echo b >b/r.csv'); os._exit(1)")
        await sandbox.save_output_files(".", tmp_path)
        assert read_tree(tmp_path) == {"a/r.csv": b"a\n", "b/r.csv": b"b\n"}

    async def test_a_file_that_keeps_growing_does_not_hold_the_transfer(self, sandbox, tmp_path):
        await output_of(sandbox, "echo line >log; while :; do echo line; done >>log &")
        with anyio.fail_after(60):
            await sandbox.save_output_files("log", tmp_path)
        assert set((tmp_path / "log").read_text().splitlines()[:-1]) <= {"line"}
        assert (tmp_path / "log").stat().st_size >= 5

    async def test_a_cancelled_download_leaves_the_old_file_and_no_part_of_the_new(self, sandbox, tmp_path):
        make_tree(tmp_path, {"huge": b"old"})
        await output_of(sandbox, "dd of=huge bs=1048576 seek=4096 count=0 2>/dev/null")  # a hole of 4 GiB
        async with running(sandbox.save_output_files, "huge", tmp_path):
            with anyio.fail_after(60):
                while len(os.listdir(tmp_path)) == 1:
                    await anyio.sleep(0.002)
            assert await output_of(sandbox, "echo not held up") == "not held up\n"
        assert read_tree(tmp_path) == {"huge": b"old"}
