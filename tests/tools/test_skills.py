import re

import pytest

from roundpen import Agent, LocalCodeExecToolProvider, SetupError, Skills
from roundpen.testing import ScriptedClient, call
from tests.support.tools import results_of

SKILL = "---\nname: pdf\ndescription: >\n  Reads PDFs.\n  Use: often.\nlicense: MIT\n---\n\nRun count.sh.\n"


def make(folder, text=SKILL, name="SKILL.md"):
    folder.mkdir(parents=True)
    (folder / name).write_bytes(text.encode())
    return folder


async def test_only_the_index_is_in_the_prompt_and_the_files_are_in_the_sandbox(tmp_path):
    script = make(tmp_path / "skills/pdf [1]") / "count.sh"
    script.write_text("#!/bin/sh\necho 7 pages")
    script.chmod(0o755)
    make(tmp_path / "skills/csv", "---\ndescription: Reads tables.\n---")

    def run_the_script(request):
        folder = re.search("files are in (.*)", request.messages[-1].content)[1]
        return call("shell", command=f"'{folder}/count.sh'")

    client = ScriptedClient(
        [call("read_skill", name="pdf"), run_the_script, lambda r: r.messages[-1].content]
    )
    agent = Agent(client, "agent", tools=[LocalCodeExecToolProvider(), Skills(tmp_path / "skills")])
    async with agent.session(output_dir=tmp_path / "out") as session:
        result = await session.run("Count.")
    assert (result.answer, result.files) == ("7 pages", [])
    prompt = session.messages[0].content
    assert "- csv: Reads tables.\n- pdf: Reads PDFs. Use: often." in prompt
    assert "count.sh" not in prompt


async def test_a_skill_saved_on_windows_works_and_needs_no_sandbox(tmp_path):
    skills = Skills(make(tmp_path / "pdf", "\ufeff" + SKILL.replace("\n", "\r\n"), "Skill.md"))
    found, missing = await results_of([skills], call("read_skill", name="pdf"), call("read_skill", name="x"))
    assert found.content == "Run count.sh."
    assert missing.content == "There is no skill 'x'. The skills are: pdf."


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# PDFs", "must start with its name"),
        ("---\nname: a\n---", "needs a description"),
        ("---\nname: a\ndescription: Use: often\n---", "not valid YAML.*line 3"),
        ('---\nname: "a\\nb"\ndescription: c\n---', "A skill's name"),
        pytest.param(f"---\ndescription: {'a' * 1025}\n---", "1,024 characters", id="wordy"),
        pytest.param(SKILL + "a" * 2**17, "128 KiB at most", id="large"),
    ],
)
def test_a_faulty_skill_is_named(tmp_path, text, message):
    with pytest.raises(SetupError, match=f"pdf/SKILL.md: .*{message}"):
        Skills(make(tmp_path / "pdf", text))


def test_no_skill_and_two_of_one_name_are_errors(tmp_path):
    with pytest.raises(SetupError, match=r"no SKILL\.md"):
        Skills(tmp_path)
    with pytest.raises(SetupError, match="both named 'pdf'"):
        Skills(make(tmp_path / "a"), make(tmp_path / "b"))
