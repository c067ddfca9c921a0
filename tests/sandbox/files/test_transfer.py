import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundpen import LocalCodeExecToolProvider
from roundpen.guest import archive, tree, wire

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=25)
names = st.one_of(
    st.text("aA .-*?[]'\"$\\\né売~", min_size=1, max_size=5).filter(lambda name: name not in (".", "..")),
    st.sampled_from([os.fsdecode(b"caf\xe9"), "x" * 255]),
)
sizes = st.sampled_from([wire.MAX_PAYLOAD - 5, wire.MAX_PAYLOAD, archive.BATCH + 1])
contents = st.binary(max_size=20) | sizes.map(lambda size: (b"d.!\0123" * size)[:size])
trees = st.recursive(contents, lambda below: st.dictionaries(names, below, max_size=4), max_leaves=8)


def write(path, node):
    if isinstance(node, bytes):
        path.write_bytes(node)
    else:
        path.mkdir()
        for name, child in node.items():
            write(path / name, child)


def read(path):
    return {child.name: read(child) for child in path.iterdir()} if path.is_dir() else path.read_bytes()


@pytest.fixture(scope="module")
async def sandboxes():
    provider = LocalCodeExecToolProvider()
    async with provider.open() as first, provider.open() as second:
        yield first, second


@seeded
@given(name=names, node=trees)
async def test_any_tree_survives_the_way_in_across_and_out(sandboxes, name, node):
    first, second = sandboxes
    for sandbox in sandboxes:
        await sandbox.run_command("find . -mindepth 1 -delete")
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "in"), {name: node})
        await first.upload_files(Path(folder, "in", name))
        await second.upload_files(name, source_env=first)
        saved = await second.save_output_files(name, Path(folder, "out"))
        assert (read(Path(folder, "out")), saved.omitted) == ({name: node}, {})


@settings(seeded, max_examples=60)
@given(st.lists(st.binary(max_size=30), min_size=1, max_size=4), st.integers(0, 150), st.integers(1, 20))
def test_a_stream_that_is_cut_anywhere_leaves_whole_files_and_names_the_rest(files, cut, step):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "in"), {str(index): data for index, data in enumerate(files)})
        write(Path(folder, "out"), {})
        stream = b"".join(archive.pack(f"{folder}/in/{index}" for index in range(len(files))))[:cut]
        entries = [tree.Entry(f"{folder}/out/{index}", "file") for index in range(len(files))]
        unpacker = archive.Unpacker(entries, atomic=True)
        for start in range(0, len(stream), step):
            unpacker.feed(stream[start : start + step])
        unpacker.close()
        whole = {str(index): data for index, data in enumerate(files) if index not in unpacker.missing}
        assert read(Path(folder, "out")) == whole
