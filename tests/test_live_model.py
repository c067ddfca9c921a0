"""Against a real model, when ROUNDPEN_LIVE_URL names its server.

ROUNDPEN_LIVE_MODEL, ROUNDPEN_LIVE_KEY and ROUNDPEN_LIVE_TOOL_CALLING (native or text) are optional.
"""

import os

import pytest

from roundpen import Agent, ChatCompletionsClient


@pytest.mark.live
@pytest.mark.timeout(1800)
@pytest.mark.skipif("ROUNDPEN_LIVE_URL" not in os.environ, reason="ROUNDPEN_LIVE_URL names no server")
def test_a_real_model_computes_an_answer_from_a_file(tmp_path):
    weights = [401 + 7 * number for number in range(40)]
    (tmp_path / "horses.csv").write_text("weight\n" + "\n".join(map(str, weights)))
    client = ChatCompletionsClient(
        os.environ.get("ROUNDPEN_LIVE_MODEL", "default"),
        base_url=os.environ["ROUNDPEN_LIVE_URL"],
        api_key=os.environ.get("ROUNDPEN_LIVE_KEY"),
        tool_calling=os.environ.get("ROUNDPEN_LIVE_TOOL_CALLING", "text"),
    )
    result = Agent(client, "analyst", max_turns=6).run_sync(
        "What is the sum of the weight column?",
        input_files=tmp_path / "horses.csv",
        output_dir=tmp_path / "out",
    )
    assert str(sum(weights)) in result.answer.replace(",", "")
