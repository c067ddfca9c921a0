import os
import shutil
import subprocess
import sys
import time

import gguf
import numpy as np
import psutil
import pytest

from roundpen import ContextOverflowError, Request, SetupError, UserMessage, create_client


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A one-layer model with random weights, which writes nonsense in lower-case letters."""
    path = tmp_path_factory.mktemp("model") / "tiny é.gguf"
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *"abcdefgh"]
    writer, width = gguf.GGUFWriter(path, "llama"), 32
    writer.add_block_count(1)
    writer.add_context_length(512)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * 8)
    writer.add_chat_template("{% for message in messages %}{{ message.content }}\n{% endfor %}")
    random = np.random.default_rng(0)
    letters = random.normal(size=(4, width))
    weights = {
        "token_embd": random.normal(size=(len(tokens), width)),
        "output": np.vstack([np.zeros((len(tokens) - 8, width)), letters, -letters]),
        **{name: np.ones(width) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")},
        **{f"blk.0.attn_{name}": np.eye(width) for name in ("q", "k", "v", "output")},
        **{f"blk.0.ffn_{name}": np.eye(width) for name in ("gate", "up", "down")},
    }
    for name, values in weights.items():
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def servers(pid=None):
    children = psutil.Process(pid).children(recursive=True)
    return [child for child in children if alive(child) and "llama_server" in " ".join(child.cmdline())]


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def test_the_model_answers_while_the_client_is_connected(model):
    client = create_client(f"gguf/{model}", max_tokens=4, temperature=0)
    async with client.connected():
        pieces = []
        reply = await client.generate(Request([UserMessage(content="Hello")], on_text=pieces.append))
        with pytest.raises(ContextOverflowError) as caught:
            await client.generate(Request([UserMessage(content="x" * 2000)]))
        listening = {link.laddr.ip for server in servers() for link in server.net_connections()}
    assert len(reply.message.content) == reply.usage.output_tokens == 4
    assert (reply.finish_reason, reply.usage.cost, "".join(pieces)) == ("length", 0, reply.message.content)
    assert client.context_window == caught.value.context_window == 512
    assert not client.supports_tools
    assert listening == {"127.0.0.1"}
    assert servers() == []


def test_a_model_from_the_hub_dies_with_a_killed_harness(model, tmp_path):
    cached = tmp_path / "models--someone--tiny"
    for folder in ("refs", "snapshots/abc"):
        (cached / folder).mkdir(parents=True)
    (cached / "refs/main").write_text("abc")
    shutil.copy(model, cached / "snapshots/abc/tiny.gguf")
    code = """if True:
        import anyio, roundpen
        async def main():
            async with roundpen.create_client("gguf/someone/tiny:tiny.gguf").connected():
                print("up", flush=True)
                await anyio.sleep_forever()
        anyio.run(main)"""
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, env=env) as harness:
        try:
            assert harness.stdout.readline() == b"up\n"
            started = servers(harness.pid)
        finally:
            harness.kill()
    deadline = time.monotonic() + 30
    while any(map(alive, started)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert list(map(alive, started)) == [False, False]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"version https://git-lfs", "not a GGUF file"),
        (b"GGUF\3\0\0\0cut", "could not load"),
    ],
)
async def test_a_bad_file_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "m.gguf").write_bytes(content)
    with pytest.raises(SetupError, match=message):
        async with create_client(f"gguf/{tmp_path}/m.gguf").connected():
            pass
    assert servers() == []


@pytest.mark.live
@pytest.mark.skipif("ROUNDPEN_TEST_GGUF" not in os.environ, reason="ROUNDPEN_TEST_GGUF names no model")
async def test_a_real_model_answers():
    client = create_client(
        f"gguf/{os.environ['ROUNDPEN_TEST_GGUF']}", max_tokens=12, temperature=0, context_window=512
    )
    reply = await client.generate(Request([UserMessage(content="What is the capital of France?")]))
    assert "Paris" in reply.message.content
