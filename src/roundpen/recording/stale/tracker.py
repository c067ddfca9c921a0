"""Following a recorded run call by call, to see which calls and files would carry over the old data's results."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from roundpen.core.events import MessageAdded, RunStarted
from roundpen.core.messages import Message, ToolCall, ToolMessage, UserMessage
from roundpen.recording.stale.copied import OldFigures
from roundpen.recording.stale.effects import FILE_TOOLS, Effects, effects_of, names_any, text_of
from roundpen.recording.stale.names import OldNames
from roundpen.runs.bundle import RunBundle
from roundpen.runs.transcript import TaskRun, Transcript
from roundpen.runs.typed import PHRASE, TypedText
from roundpen.tools.base import ToolResult

#: No model types more than this into one file.
MAX_TYPED = 1024**2
#: Programs and their settings are typed by nature, and say nothing of the data unless they hold a copied figure.
SETTINGS = (".toml", ".yaml", ".yml", ".ini", ".cfg")
PROGRAMS = (".py", ".sh", ".sql", ".r", ".js", ".css", ".j2", *SETTINGS)


@dataclass(frozen=True)
class OldContent:
    """What a call itself holds of the old data: the `figures` and `names` it copied, and the files it `typed`."""

    figures: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    typed: dict[str, str] = field(default_factory=dict)

    @property
    def copied(self) -> list[str]:
        return [*self.figures, *self.names]

    def __bool__(self) -> bool:
        return bool(self.copied or self.typed)


class OldResults:
    """What the model of a recorded run has seen of its data so far. Making one blocks."""

    def __init__(self, bundle: RunBundle, root: Transcript) -> None:
        given = [each.content for run in root.runs for each in messages_from_user(root, run)]
        given += [each.instructions or "" for each in root.walk()]
        self.figures, self._names = OldFigures("\n".join(given)), OldNames("\n".join(given))
        calls = (call.request for agent in root.walk() for call in agent.calls)
        self._code = "\n".join(
            text_of(call) for call in calls if call.name in ("python", "shell", *FILE_TOOLS)
        )
        self._texts: list[tuple[str, str]] = []
        for output in (*bundle.manifest.earlier_outputs, *bundle.manifest.outputs):
            if output.size <= MAX_TYPED and (found := bundle.artifact(output)):
                self._texts.append((output.path, found.path.read_text("utf-8", errors="replace")))

    def add(self, recorded: ToolMessage, now: ToolResult) -> None:
        """A call has run again."""
        self.figures.add(recorded.content, now.text)
        if not (recorded.is_error or now.is_error):
            self._names.add(recorded.content, now.text)

    def add_unrepeated(self, call: ToolCall, output: str) -> None:
        """For a call with no current output. Only what the recorded one repeated from its code still holds."""
        self.figures.add(output, text_of(call))
        self._names.add_unrepeated(output, text_of(call))

    def held_by(self, call: ToolCall) -> OldContent:
        typed = {
            path: text for path, text in self._typed_by(call).items() if not self._is_program(path, call)
        }
        return OldContent(self.figures.copied_into(call), self._names.copied_into(call), typed)

    def _is_program(self, path: str, writer: ToolCall) -> bool:
        """A file in a format for settings holds findings instead, if no other call names it."""
        name = posixpath.basename(path)
        if name.lower().endswith(SETTINGS):
            return self._code.count(name) > text_of(writer).count(name)
        return name.lower().endswith(PROGRAMS)

    def _typed_by(self, call: ToolCall) -> dict[str, str]:
        """A file tool types its file. So does a call that spells out all of an output, or names it and a figure in it.

        A text that is very short is in many calls by chance, so those have to name the file too.
        """
        text = text_of(call)
        if call.name in FILE_TOOLS:
            return {str(call.arguments.get("path")): text}
        typed, spelled = TypedText([call]), _words(text)

        def is_typed(path: str, content: str) -> bool:
            is_named = posixpath.basename(path) in text
            lines = re.finditer(r"\w.*", content)
            if re.search(r"\w", content) and all(_words(line[0]) in spelled for line in lines):
                return is_named or len(content.split()) >= PHRASE
            return is_named and any(map(self.figures.may_be_a_result, typed.figures_in(path, content)))

        return {path: content for path, content in self._texts if is_typed(path, content)}


@dataclass
class Dependencies:
    """Some variables of one kernel and some files, and whether a call depends on them."""

    variables: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    _modules: set[str] = field(default_factory=set)
    _later: dict[str, Effects] = field(default_factory=dict)

    def effects_of(self, call: ToolCall) -> Effects:
        """A call's effects, with those of the functions and paths from earlier calls that it uses."""
        effects, followed = effects_of(call), set[str]()
        while names := (effects.reads & self._later.keys()) - followed:
            followed |= names
            for name in names:
                effects.include(self._later[name])
        for name in effects.binds:
            self._later.pop(name, None)
        self._later |= effects.later
        # A cell's figures are closed when it ends, so `plt.title(...)` leaves nothing in `plt`.
        effects.changes -= self._modules | effects.imports
        return effects

    def are_used_by(self, effects: Effects) -> bool:
        return bool(effects.reads & self.variables) or names_any(effects.words, self.files)

    def add(self, effects: Effects, files: Iterable[str]) -> None:
        self.variables |= effects.binds | effects.changes
        self.files.update(files)

    def add_missing_imports(self, effects: Effects) -> None:
        """For a call that is not run."""
        self.variables |= effects.imports - self._modules

    def note_run(self, effects: Effects) -> None:
        """A call has run, so the variables that it binds no longer have their earlier values."""
        self.variables -= effects.binds | effects.imports
        self._modules |= effects.imports


def messages_from_user(root: Transcript, run: TaskRun) -> list[Message]:
    """A task's own messages, and those that were sent while it ran."""
    messages, is_within = [], False
    for item in root.timeline:
        if isinstance(item, RunStarted):
            is_within = item is run.start
        elif is_within and isinstance(item, MessageAdded) and (item.is_task or item.is_sent):
            messages.append(item.message)
    return messages or [UserMessage(content=run.start.task)]


def _words(text: str) -> str:
    """A text's words with a space on each side, so that it reads the same in a file and quoted in code."""
    return " {} ".format(" ".join(re.findall(r"\w+", re.sub(r"\\[nrt]", " ", text))))
