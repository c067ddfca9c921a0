"""Making a run's script, and trying it until its outputs are the recorded ones."""

import logging
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from roundpen.backends.provider import CodeExecToolProvider
from roundpen.core.errors import SetupError
from roundpen.core.text import clip
from roundpen.core.validation import StrPath
from roundpen.recording.script.inputs import ScriptInputs
from roundpen.recording.script.selection import Selection, for_answer, for_outputs, with_results_printed
from roundpen.recording.script.source import header, program
from roundpen.recording.script.steps import Step, Steps
from roundpen.recording.script.trial import Trial, Trials
from roundpen.report.export import Export
from roundpen.runs.bundle import RunBundle
from roundpen.runs.numbers import literals_in
from roundpen.runs.transcript import Transcript

logger = logging.getLogger("roundpen")

#: How many trials may go to finding which of the other steps the outputs need.
SEARCH_TRIALS = 8
NAMED = 10
MAX_TASK = 1000


@dataclass(frozen=True)
class Attempt:
    """A script that has been tried. `problems` has a phrase for each way in which it differs from the record."""

    selection: Selection
    program: str
    trial: Trial
    problems: dict[str, str]

    def is_as_good_as(self, other: "Attempt") -> bool:
        return self.problems.keys() <= other.problems.keys()

    def describe(self) -> str:
        return f"it failed: {self.trial.error}" if self.trial.error else _some(self.problems.values())


class ScriptExport:
    """The script of a run. `name` is the script's file name. Making one blocks, since it reads the record."""

    def __init__(self, bundle: RunBundle, root: Transcript, name: str) -> None:
        self._bundle, self._root, self._name = bundle, root, name
        self._inputs = ScriptInputs(bundle)
        self._steps = Steps(bundle, root, self._inputs)
        self._stored = {each: f"{name.removesuffix('.py')}-data/{each}" for each in self._inputs.stored}
        self._outputs = list(dict.fromkeys(file.path for file in bundle.manifest.outputs))
        self._needed = self._select()

    def _select(self) -> Selection:
        steps, outputs = self._steps.all, self._outputs
        answer = "\n\n".join(run.end.answer for run in self._root.runs if run.end and run.end.answer)
        needed = for_outputs(steps, outputs, list(self._inputs.names))
        written = {step.text for step in steps if step.kind == "write" and needed.of(step)}
        if {*outputs} - {*written, *self._typed(needed)}:
            return with_results_printed(needed, steps, answer)
        needed = for_answer(needed, steps, answer, has_outputs=bool(outputs))
        if not (outputs or (answer and needed.printed)):
            raise SetupError(
                "This run has no output, and no answer that its code printed, so a script would have nothing to do."
            )
        return needed

    def _typed(self, selection: Selection) -> list[str]:
        kept = (step.old.typed for step in self._steps.all if selection.of(step))
        return list(dict.fromkeys(path.removeprefix("/workspace/") for typed in kept for path in typed))

    async def make(
        self, provider: CodeExecToolProvider, input_files: StrPath | Iterable[StrPath] | None
    ) -> Export:
        stored = {path: self._inputs.stored[name] for name, path in self._stored.items()}
        recorded = sum(call.end.duration for call in self._root.calls if call.end)
        timeout = provider.timeout + 5 * recorded
        trials = Trials(
            self._bundle, provider, input_files, self._inputs.names, stored, self._steps.installs, timeout
        )
        best = first = await self._try(self._needed, trials)
        if first.problems:
            logger.info("With only the steps that seem needed, %s. Trying more of them.", first.describe())
            whole = await self._try(replace(self._needed.with_whole(self._steps.all), is_exact=True), trials)
            if not first.is_as_good_as(whole) and whole.is_as_good_as(first):
                best = await self._reduce(whole, trials)

        limits = list(self._limits(best.selection))
        failure = None
        if best.problems:
            failure = (
                f"The script does NOT do what the run did: in a fresh sandbox, {best.describe()}. Keeping every step "
                "did not help. The code may depend on chance, on the clock, or on something that is not on record."
            )
        paragraphs = [*self._about(), failure or self._verdict(), *limits]
        text = header(best.trial.requirements, paragraphs) + best.program
        notes = [self._what_was_added(first, best)] if best is not first else []
        return Export(text.encode(), stored, [*notes, *limits], failure)

    async def _try(self, selection: Selection, trials: Trials) -> Attempt:
        arguments = [repr(self._inputs.names), *([f"stored={self._stored!r}"] if self._stored else [])]
        code = program(self._steps, selection, arguments, self._outputs)
        logger.info("Running a script of %s in a fresh sandbox.", self._count(selection))
        trial = await trials.run(code)
        problems = {
            name: f"{name} was {verdict}"
            for name, verdict in trial.outputs.items()
            if verdict in ("different", "missing")
        }
        problems |= {
            f"/{text}": f"it did not print {clip(text, 80)}" for text in selection.not_printed(trial.printed)
        }
        return Attempt(selection, code, trial, problems | ({"/": trial.error} if trial.error else {}))

    async def _reduce(self, whole: Attempt, trials: Trials) -> Attempt:
        """From a script that has every step, try to leave out the added ones: all, then halves, then quarters."""
        plain = await self._try(replace(whole.selection, is_exact=False), trials)
        best = plain if plain.is_as_good_as(whole) else whole
        needed = replace(self._needed, is_exact=best is whole)
        extra = [step for step in self._steps.all if needed.with_whole([step]) != needed]
        groups, tried = [extra], {self._needed, best.selection}
        while groups and len(tried) < SEARCH_TRIALS + 2:
            group = groups.pop(0)
            rest = [step for step in extra if step not in group]
            if (selection := needed.with_whole(rest)) not in tried:
                tried.add(selection)
                if (attempt := await self._try(selection, trials)).is_as_good_as(whole):
                    best = attempt
            if selection == best.selection:
                extra = rest
            elif middle := len(group) // 2:
                groups += [group[:middle], group[middle:]]
        return best

    def _count(self, selection: Selection) -> str:
        calls = [step for step in self._steps.all if step.call]
        return f"{sum(bool(selection.of(step)) for step in calls)} of the {len(calls)} steps"

    def _what_was_added(self, first: Attempt, best: Attempt) -> str:
        added = [step for step in self._steps.all if best.selection.of(step) != first.selection.of(step)]
        what = [f"more steps are kept: {_titles(added)}"] if added else []
        what += (
            ["it has Roundpen's own code for showing pictures and tables"] if best.selection.is_exact else []
        )
        return f"With only the steps that seemed needed, {first.describe()}. So {', and '.join(what)}."

    def _about(self) -> Iterator[str]:
        manifest, names = self._bundle.manifest, list(self._inputs.names.values())
        yield from (
            run.start.task[:MAX_TASK] + " ..." * (len(run.start.task) > MAX_TASK) for run in self._root.runs
        )
        given = [*names[:NAMED], *(["..."] if names[NAMED:] else [])]
        yield f"    uv run {shlex.join([self._name, *given])} [-o DIR]"
        usage = "The outputs go to DIR, or else to the current folder."
        if names:
            usage = f"Give a path for each input, under any name, or none to read them from the current folder. {usage}"
        if self._stored:
            usage += f" Variables are read from {_some(self._stored.values())}, unless you give paths for them too."
        yield usage
        yield (
            f"{manifest.model} wrote the steps below, in Roundpen's run {manifest.run_id}. Here they have no sandbox, "
            "so read them first."
        )

    def _verdict(self) -> str:
        what = (
            "the same outputs as the run"
            if self._outputs
            else "the figures and words that the answer took from the run"
        )
        return f"In a fresh sandbox, on the run's inputs, this script gave {what}."

    def _limits(self, selection: Selection) -> Iterator[str]:
        """What a reader has to know before they trust the script on other data."""
        if (status := self._bundle.manifest.status) != "finished":
            yield f"The run did not finish (its status is {status}), so the script does only what it had done."
        if typed := self._typed(selection):
            yield f"The model typed the text of {_some(typed)}, which will not follow new data."
        for step in self._steps.all:
            code = "\n".join(each.source for each in selection.of(step))
            kept = {each.text for each in literals_in(code)} | {
                each for each in step.old.names if each in code
            }
            if not step.old.typed and (copied := [each for each in step.old.copied if each in kept]):
                yield f"{step.title} has {_some(copied)} copied from an earlier result, which will not follow new data."
        steps = (step for step in self._steps.all if step.results_of and selection.of(step))
        calls = (each for step in steps if (call := step.call) for each in call.cell_calls or [call])
        if tools := sorted({call.request.name for call in calls} - {"python"}):
            yield (
                f"The script has the recorded results of {_some(tools)}, which will not follow new data. "
                "A call with other arguments fails."
            )
        if self._root.start.settings.keys() & {"mounts", "env"}:
            yield "The run's sandbox had mounted folders or environment variables, which the script does not set up."
        yield from self._steps.notes


def _titles(steps: Sequence[Step]) -> str:
    return _some(dict.fromkeys(step.title[0].lower() + step.title[1:] for step in steps if step.title))


def _some(texts: Iterable[str]) -> str:
    texts = list(texts)
    return ", ".join(texts[:NAMED]) + (f" and {len(texts) - NAMED} more" if texts[NAMED:] else "")
