import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundpen import AssistantMessage, Request, SystemMessage, ToolCall, ToolMessage, ToolSpec, UserMessage
from roundpen.clients.text_calls import as_text_request, read_text_calls, recover_calls


def spec(name, /, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    return ToolSpec(
        name=name, description=f"About {name}.", parameters={"type": "object", "properties": properties}
    )


BUILT_IN = [
    spec("shell", command="string", timeout="number"),
    spec("python", code="string"),
    spec("read_file", path="string"),
    spec("finish", answer="string", paths="array"),
]
TOOLS = [*BUILT_IN, spec("plotter", task="string", input_files="array")]
PWD = '{"name":"shell","arguments":{"command":"pwd"}}'


def calls(read, text, tools=TOOLS):
    message = read(AssistantMessage(content=text), tools)
    return [(c.name, "malformed" if c.malformed is not None else c.arguments) for c in message.tool_calls]


@pytest.mark.parametrize(
    "text",
    [
        f"<tool_call>{PWD}</tool_call>",
        f"I will look.\n<tool_call>\n{PWD}\n</tool_call>\n",
        f"I will look. <tool_call>\n{PWD}\n</tool_call>",
        f"I will look.<tool_call>{PWD}</tool_call>",
        f"<tool_call>[{PWD}]",
        f"[TOOL_CALLS] [{PWD}]",
        PWD,
        f"```json\n{PWD}\n```",
        '{"type": "function", "function": {"name": "shell", "arguments": "{\\"command\\": \\"pwd\\"}"}}',
        '{"name": "shell", "parameters": {"command": "pwd"}}',
        '<function=shell>{"command": "pwd"}</function>',
        "<tool_call>\n<function=shell>\n<parameter=command>\npwd\n</parameter>\n</function>\n</tool_call>",
    ],
)
def test_a_call_written_as_text_is_recovered(text):
    assert calls(recover_calls, text) == [("shell", {"command": "pwd"})]


@pytest.mark.parametrize(
    "text",
    [
        f"A call looks like <tool_call>{PWD}</tool_call>",
        f"For example: <tool_call>{PWD}</tool_call>",
        f"Write `<tool_call>{PWD}</tool_call>` to call it.",
        f"An example:\n<tool_call>{PWD}</tool_call>\nThat is the format.",
        f"An example:\n```xml\n<tool_call>{PWD}</tool_call>\n```",
        f"An example:\n```json\n{PWD}\n```",
        f"{PWD} is how a call looks.",
        '{"name": "Ada", "arguments": ["a", "b"]}',
        '{"name": "python", "version": 3}',
        "```python\nprint(1)\n```",
    ],
)
def test_prose_and_data_are_left_alone(text):
    message = AssistantMessage(content=text)
    assert recover_calls(message, TOOLS) is message


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "shell", "arguments": {"command": "rm -r a',
        '<tool_call>{"name": "shell", "arguments": {command: pwd}}</tool_call>',
        '{"name": "shell", "arguments": {"command": "rm -r a',
        "<function=shell><parameter=command>rm -r a",
        "<function=shell><parameter=command>ls<parameter=timeout>5</parameter></function>",
    ],
)
def test_a_broken_attempt_is_malformed(text):
    assert calls(recover_calls, text) == [("shell", "malformed")]


def test_tag_values_take_the_types_of_their_parameters():
    text = (
        '<function=plotter><parameter=task>12</parameter><parameter=input_files>["a"]</parameter></function>'
    )
    assert calls(recover_calls, text * 2) == [("plotter", {"task": "12", "input_files": ["a"]})] * 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "```py\nx = 1\n```\nThen:\n```Bash\nls\n```",
            [("python", {"code": "x = 1"}), ("shell", {"command": "ls"})],
        ),
        (
            "1. Run:\r\n   ```python\r\n   if x:\r\n       y\r\n   ```\r\n",
            [("python", {"code": "if x:\n    y"})],
        ),
        ("Let me look: ```python\nx = 1\n```", [("python", {"code": "x = 1"})]),
        ("```python\nprint('```')```", [("python", {"code": "print('```')"})]),
        ('```tool\n{"name": "plotter", "arguments": {"task": "t"}}\n```', [("plotter", {"task": "t"})]),
        ("```bash\nrm -r /workspace/t", [("shell", "malformed")]),
        ("The table:\n```\na b\n```", []),
        ("````markdown\n```python\nx\n```\n````", []),
        ("Use ```python blocks``` for code.", []),
    ],
)
def test_fenced_blocks_are_calls(text, expected):
    assert calls(read_text_calls, text) == expected


def test_a_block_calls_only_a_tool_that_is_offered():
    assert calls(read_text_calls, "```python\nx\n```", BUILT_IN[:1]) == []


def test_made_up_output_is_dropped():
    message = read_text_calls(AssistantMessage(content="Count.\n```python\nlen(df)\n```\nOutput: 42"), TOOLS)
    assert as_text_request(Request([message])).messages[0].content == "Count.\n```python\nlen(df)\n```"


@settings(deadline=None, max_examples=60, database=None)
@given(st.lists(st.sampled_from(["`", "```", "\n", " ", "x", "python", "~"])).map("".join).filter(str.strip))
def test_any_code_survives_being_shown_and_read(code):
    message = AssistantMessage(tool_calls=[ToolCall(name="python", arguments={"code": code})])
    shown = as_text_request(Request([message])).messages[0].content
    assert calls(read_text_calls, shown) == [("python", {"code": code})]


def test_results_go_back_in_one_user_message():
    made = [
        ToolCall(name="shell", arguments={"command": "ls"}),
        ToolCall(name="plotter", arguments={"task": "t"}),
    ]
    results = [ToolMessage(call_id=call.id, name=call.name, content="ok") for call in made]
    history = [
        SystemMessage(content="Rules"),
        UserMessage(content="Go"),
        AssistantMessage(tool_calls=made),
        *results,
    ]
    request = as_text_request(Request(history, tools=TOOLS))
    assert [message.role for message in request.messages] == ["system", "user", "assistant", "user"]
    assert request.messages[-1].content == "Output:\nok\n\nResult of plotter:\nok"
    assert request.tools == ()


def test_the_instruction_names_only_what_code_cannot_do():
    def instruction(tools):
        return as_text_request(Request([], tools=tools)).messages[0].content

    assert len(instruction(BUILT_IN)) < 200
    assert "About" not in instruction(BUILT_IN)
    custom = instruction([*BUILT_IN[:3], spec("finish", score="integer")])
    assert "About finish." in custom
    assert "plain text" not in custom


@pytest.mark.parametrize("label", ["bash", "sh"])
@pytest.mark.parametrize("code", ["import pandas as pd\ndf = pd.read_csv('a.csv')", "print(df.head())"])
def test_python_in_a_shell_block_is_run_as_python(label, code):
    assert calls(read_text_calls, f"```{label}\n{code}\n```") == [("python", {"code": code})]


@pytest.mark.parametrize(
    "command",
    [
        "ls -la",
        "n=(1)",
        "time (ls)",
        "python -c 'print(1)'",
        "python - <<E\nprint(1)\nE",
        "f() { ls; }",
        "cat > a.py << 'EOF'\nprint(1)\nEOF",
        "python3 <<EOF\nprint(1)\nEOF",
    ],
)
def test_a_command_that_looks_like_python_stays_a_command(command):
    assert calls(read_text_calls, f"```bash\n{command}\n```") == [("shell", {"command": command})]
