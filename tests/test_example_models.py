"""Providers shut models down, so every example names a model from one list that is easy to bring up to date."""

import re
from pathlib import Path

from typer.main import get_command

from roundpen.cli.app import COMMANDS, app
from roundpen.clients.prices import find_listing
from roundpen.clients.registry import EXAMPLE_MODELS

ROOT = Path(__file__).parents[1]
NAMES = {name.rpartition("/")[2] for name in EXAMPLE_MODELS.values()}
HOSTED_MODEL = r"\b((?:gpt|gemini|claude(?:-[a-z]+)?)-\d(?:[\w.-]*\w)?)"


def other_names(pattern, *globs):
    files = [path for glob in globs for path in ROOT.glob(glob)]
    found = [(path.name, name) for path in files for name in re.findall(pattern, path.read_text())]
    assert found
    return [(file, name) for file, name in found if name not in NAMES]


def test_the_docs_and_examples_name_only_the_example_models():
    assert other_names(HOSTED_MODEL, "*.md", "docs/**/*.md", "examples/**/*.py", "examples/**/*.yaml") == []


def test_messages_and_docstrings_suggest_only_the_example_models():
    assert other_names(rf"(?:[Ss]uch as \S*?|openai/|anthropic/){HOSTED_MODEL}", "src/**/*.py") == []


def test_the_help_texts_name_only_the_example_models():
    commands = [get_command(app).get_command(None, name) for name in COMMANDS]
    texts = [getattr(each, "help", None) or "" for command in commands for each in (command, *command.params)]
    found = set(re.findall(HOSTED_MODEL, " ".join(texts)))
    assert found
    assert found <= NAMES


def test_each_example_model_has_a_price_and_a_window():
    listings = {name: find_listing(name, url=None) for name in NAMES}
    assert [
        name for name, listing in listings.items() if not (listing and listing.model.context_window)
    ] == []
