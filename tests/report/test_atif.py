import json
from pathlib import Path

import pytest

from tests.report.recorded import TOTALS, agent, killed, python, record, roundpen


def export(bundle, folder):
    return json.loads(Path(roundpen("export", bundle, "--format", "atif", "-o", folder)).read_text())


def test_a_turn_is_one_step_with_its_calls_results_and_metrics(analysis, tmp_path):
    steps = export(analysis, tmp_path)["steps"]
    assert [step["step_id"] for step in steps] == list(range(1, len(steps) + 1))
    assert [step["source"] for step in steps] == ["system", "user"] + ["agent"] * 6
    assert steps[1]["message"] == "Add up the sales."
    (call,), (result,) = steps[2]["tool_calls"], steps[2]["observation"]["results"]
    assert (call["function_name"], call["arguments"]) == ("python", {"code": TOTALS})
    assert (result["source_call_id"], result["content"]) == (
        call["tool_call_id"],
        "{'North': 150, 'South': 80}",
    )
    assert (
        steps[2]["metrics"].items()
        >= {"prompt_tokens": 1000, "cached_tokens": 400, "cost_usd": 0.002}.items()
    )


def test_a_sub_agent_is_embedded_referred_to_and_counted(analysis, tmp_path):
    trajectory = export(analysis, tmp_path)
    (child,), (result,) = (
        trajectory["subagent_trajectories"],
        trajectory["steps"][5]["observation"]["results"],
    )
    assert result["subagent_trajectory_ref"] == [{"trajectory_id": child["trajectory_id"]}]
    assert child["steps"][-1]["message"] == "It has 3 lines."
    assert trajectory["final_metrics"]["total_cost_usd"] == pytest.approx(0.016)


def test_an_image_is_a_file_beside_the_trajectory(analysis, tmp_path):
    _, image = export(analysis, tmp_path)["steps"][4]["observation"]["results"][0]["content"]
    assert (tmp_path / image["source"]["path"]).read_bytes() == (
        analysis / "artifacts/figures/figure-1.png"
    ).read_bytes()


def test_a_killed_run_ends_with_a_call_that_has_no_result(analysis, tmp_path):
    trajectory = export(killed(analysis, tmp_path, after="plt.bar"), tmp_path)
    assert trajectory["extra"] == {"status": "interrupted"}
    assert "tool_calls" in trajectory["steps"][-1]
    assert "observation" not in trajectory["steps"][-1]


def test_summaries_are_steps_so_that_the_metrics_add_up(tmp_path):
    script = [python(f"print({n}, 'x' * 3000)") for n in range(5)]
    lead = agent([*script, "Done."], summary="Lines of x.", context_window=2200)
    trajectory = export(record(tmp_path, lead), tmp_path)
    steps = trajectory["steps"]
    assert {step["message"] for step in steps if step.get("extra") == {"purpose": "summary"}} == {
        "Lines of x."
    }
    tokens = sum(step["metrics"]["prompt_tokens"] for step in steps if "metrics" in step)
    assert tokens == trajectory["final_metrics"]["total_prompt_tokens"] > 6000
