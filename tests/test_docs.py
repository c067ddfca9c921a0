"""The examples in the manual and in docstrings run, against a scripted model on loopback.

A page's examples run in order, in a folder that holds `sales.csv`. A `python` block has to print what the `text`
block right after it shows, or nothing if there is none. A `py` block only has to compile. In a `console`
block, each command after a `$` has to print the lines below it.
"""

import ast
import importlib
import inspect
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest

import roundpen
from roundpen.bench import run_job
from tests.examples.manual_model import reply_to
from tests.support.model_server import ModelServer

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/roundpen"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
PYTHON = re.compile(r"(?ms)^```(python|py)\n(.*?)^```$(?:\n\n```text\n(.*?)^```$)?")
CONSOLE = re.compile(r"(?ms)^```console\n(.*?)^```$")
COMMAND = re.compile(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)")
#: What differs between two runs of a command: times, token counts, costs and the run's name.
VARYING = re.compile(r"[\d.]+ s\b|[\d,]+ tokens|\$[\d.]+|\d{8}-\d{6}-\w{6}")
SHOWN_FOLDER = "/home/you/sales"


def each_page(pattern=""):
    pages = [page for page in PAGES if re.search(pattern, page.read_text())]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def docstring_examples():
    for path in sorted(SOURCE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                for source in re.findall(r"(?ms)^ +```python\n(.*?)^ +```$", ast.get_docstring(node) or ""):
                    yield pytest.param(textwrap.dedent(source), id=f"{path.stem}.{node.name}")


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """The globals for examples. They run beside `sales.csv`, and every model is the scripted one."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples/sales.csv", tmp_path)
    monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))
    create_client = roundpen.create_client
    with ModelServer(default=reply_to) as server:

        def create_scripted(name, **options):
            create_client(name, **options)  # to check the name and the options; it connects to nothing
            return server.client()

        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        for provider in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{provider}_API_KEY", "not-a-real-key")
        monkeypatch.setattr(roundpen, "create_client", create_scripted)
        yield vars(module)


def compiled(source):
    return compile(source, "<example>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


async def run(code, namespace):
    if inspect.iscoroutine(running := eval(code, namespace)):
        await running


@each_page(PYTHON)
async def test_the_python_examples_print_what_is_shown(page, namespace, capsys):
    for language, source, shown in PYTHON.findall(page.read_text()):
        code = compiled(source)
        if language == "python":
            await run(code, namespace)
            assert capsys.readouterr().out == shown


@each_page(CONSOLE)
@pytest.mark.usefixtures("namespace")
def test_the_commands_print_what_is_shown(page, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    commands = COMMAND.findall("".join(CONSOLE.findall(page.read_text())))
    assert commands
    for command, shown in commands:
        printed = subprocess.check_output(command, shell=True, stderr=subprocess.STDOUT, text=True)
        assert VARYING.sub("…", printed.replace(os.getcwd(), SHOWN_FOLDER)) == VARYING.sub("…", shown)


@pytest.mark.parametrize("source", list(docstring_examples()))
async def test_the_docstring_examples_run(source, namespace):
    """An example may take an `agent`, a question set and some finished jobs for granted."""
    code = compiled(source)
    if "my-agent" in source:  # a program of the reader's own
        return
    namespace["agent"] = roundpen.Agent(roundpen.create_client("openai/gpt-6.1-sol"), "analyst")
    Path("questions.csv").write_text("prompt,answer,level\nWhat is 6 times 7?,42,easy\n")
    if "run_job" not in source:
        for job in re.findall(r'"(jobs/\w+)"', source):
            await run_job("questions.csv", ["oracle"], job)
    await run(code, namespace)


@each_page()
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@each_page(r"`\w+/[\w/]+\.py`")
def test_the_source_files_that_a_page_names_exist(page):
    names = re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text())
    assert [name for name in names if not ((SOURCE / name).exists() or (ROOT / name).exists())] == []


@pytest.mark.parametrize("package", ["roundpen", "roundpen.bench", "roundpen.testing"])
def test_the_reference_has_every_exported_name(package):
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/api/*.md"))
    listed = re.findall(rf"(?m)^::: {package}\.(\w+)$", pages)
    exported = set(importlib.import_module(package).__all__) - set(roundpen.events.__all__)
    assert set(listed) == exported
