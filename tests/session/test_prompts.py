import platform
from datetime import date

import pandas as pd
import pytest

from roundpen import Agent, LocalCodeExecToolProvider
from roundpen.testing import ScriptedClient
from roundpen.testing import call as scripted_call
from tests.support.agents import play
from tests.support.model_server import call


async def test_the_prompt_gives_the_real_conditions_and_the_inputs(tmp_path):
    (tmp_path / "t.csv").write_bytes(b"\xef\xbb\xbfa;b\r\n\r\n1;2\r\n3;4\r\n5;6\r\n")
    (tmp_path / "t.bin").write_bytes(b"PK\0\0" * 512)
    today = date.today()
    prompt = (await play(["ok"], out=tmp_path / "out", inputs=tmp_path / "t.*")).system_prompt
    assert f"Today is {today}." in prompt or f"Today is {date.today()}." in prompt
    assert f"Python {platform.python_version()} with pandas {pd.__version__.rpartition('.')[0]}, " in prompt
    assert "no network access" in prompt
    assert "- t.csv (25 B): 3 rows, 2 columns\n" in prompt
    assert "  Load: df = pd.read_csv('t.csv', sep=';')\n- t.bin (2.0 KiB)\n" in prompt


@pytest.mark.parametrize("mode", ["own", "fork"])
async def test_a_configs_stricter_profile_mode_holds_for_its_sub_agents(tmp_path, mode):
    (tmp_path / "t.csv").write_text("name,age\nAnn,41\nBob,52\n")
    child = Agent(ScriptedClient(["ok"]), "child").to_tool(sandbox=mode)
    script = [call("child", task="Look.", input_files=["t.csv"]), "ok"]
    played = await play(
        script,
        out=tmp_path / "out",
        inputs=tmp_path / "t.csv",
        tools=[LocalCodeExecToolProvider(), child],
        profile_inputs=Agent.from_config(
            {"profile_inputs": "schema"}, client=ScriptedClient([])
        ).profile_inputs,
    )
    messages = [event.message for event in played.events if event.type == "message_added"]
    prompts = [message.content for message in messages if message.role == "system"]
    assert [("age: int" in prompt, "Ann" in prompt) for prompt in prompts] == [(True, False)] * 2


async def test_an_open_network_is_told_as_such(tmp_path):
    played = await play(["ok"], out=tmp_path, tools=[LocalCodeExecToolProvider(network="open")])
    assert "and network access." in played.system_prompt


async def test_the_prompt_stays_short_for_ten_thousand_files(tmp_path):
    (tmp_path / "many").mkdir()
    for number in range(10_000):
        (tmp_path / "many" / f"{number}.txt").write_text("x" * 2000 * (number < 2000))
    played = await play(
        [call("shell", command="ls many | wc -l"), "ok"], out=tmp_path / "o", inputs=tmp_path / "many"
    )
    assert "9,970 more, of 10,000 files in all: 9,970 like many/*.txt" in played.system_prompt
    assert len(played.system_prompt) < 5000
    assert (played.results, played.result.files) == (["10000"], [])


async def test_ignored_files_stay_out_and_both_model_and_user_are_told(tmp_path):
    files = [
        ".git/config",
        ".env",
        "env/pyvenv.cfg",
        "__pycache__/a.pyc",
        "old/a.log",
        "data.csv",
        ".gitignore",
    ]
    for name in files:
        (tmp_path / "p" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "p" / name).write_text("data.csv")
    (tmp_path / "p" / ".roundpenignore").write_bytes(b"\xef\xbb\xbf*.log\r\n")
    played = await play(
        [call("shell", command="find p -type f | sort"), "ok"], out=tmp_path / "o", inputs=tmp_path / "p"
    )
    assert played.results == ["p/.gitignore\np/data.csv"]
    (notice,) = [event.text for event in played.events if event.type == "notice"]
    for text in (notice, played.system_prompt):
        assert "p/.env (may hold secrets)" in text
        assert "p/old/a.log (named in .roundpenignore)" in text


async def test_a_folder_that_ignores_all_of_itself_is_one_omission(tmp_path):
    (tmp_path / "p/run").mkdir(parents=True)
    for name in ("p/data.csv", "p/run/a", "p/run/b", "p/run/.roundpenignore"):
        (tmp_path / name).write_text("*\n")
    played = await play(["ok"], out=tmp_path / "o", inputs=tmp_path / "p")
    assert "Left out: p/run (its .roundpenignore names everything)\n" in played.system_prompt


@pytest.mark.parametrize(
    ("encoding", "city"), [("cp1252", "München"), ("utf-16", "München"), ("cp932", "東京都,大阪府")]
)
async def test_a_file_that_is_not_utf_8_is_previewed_and_fails_with_the_encoding_to_try(
    tmp_path, encoding, city
):
    (tmp_path / "t.txt").write_text(f"Stadt\n{city}\n", encoding=encoding)
    script = [call("python", code="open('t.txt').read()"), "ok"]
    played = await play(script, out=tmp_path / "o", inputs=tmp_path / "t.txt")
    assert f"[The file's encoding is {encoding!r}" in played.system_prompt
    assert f"    Stadt\n    {city}" in played.system_prompt
    assert f"[For 't.txt', try encoding={encoding!r}" in played.results[0]


def test_pandas_is_imported_ahead_only_for_a_table(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,2\n")
    look = scripted_call("python", code="import sys, pandas; 'roundpen_guest.ahead' in sys.modules")
    agent = Agent(ScriptedClient([look, lambda request: request.messages[-1].content]), "a")
    for inputs, seen in ((tmp_path / "t.csv", "True"), (None, "False")):
        assert agent.run_sync("Look.", input_files=inputs, output_dir=tmp_path / "out").answer == seen
