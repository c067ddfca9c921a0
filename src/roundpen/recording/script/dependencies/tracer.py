"""Following a run from step to step, and from agent to agent."""

from collections.abc import Iterable
from itertools import pairwise

from roundpen.recording.script.dependencies.commands import run_command
from roundpen.recording.script.dependencies.interpreter import Interpreter
from roundpen.recording.script.dependencies.state import State, Value, Variable
from roundpen.recording.script.steps import Statement, Step


def find_needs(steps: Iterable[Step], outputs: Iterable[str], inputs: Iterable[str]) -> set[Statement]:
    """Fill in each statement's `needs`. Returns the statements that write the outputs, or may."""
    steps, outputs = list(steps), list(outputs)
    tracer = _Tracer([*outputs, *inputs, *(path for step in steps for path in step.written)])
    for step in steps:
        tracer.trace(step)
    files = [tracer.any_file, *map(tracer.file, outputs)]
    return {statement for file in files for statement in file.changed_by}


class _Tracer(State):
    def __init__(self, paths: Iterable[str]) -> None:
        super().__init__(paths)
        #: For each sub-agent under way: the statement that started it, and its parent's variables.
        self._parents: list[tuple[Statement, dict[str, Variable]]] = []

    def trace(self, step: Step) -> None:
        self.step = step
        for statement in step.statements:
            self.begin(statement)
            statement.needs.update(start for start, _ in self._parents)
            self._trace_statement(statement)
        if step.kind == "python":
            self._end_cell(step)

    def _trace_statement(self, statement: Statement) -> None:
        step = self.step
        match step.kind:
            case "python" if statement.node:
                try:
                    Interpreter(self).interpret(statement.node)
                except RecursionError:
                    self.read(self.all_files)
                    statement.needs.update(*(each.bound_by for each in self.variables.values()))
                    self.change([self.any_file])
            case "shell":
                run_command(self, step.text)
            case "write":
                self.replace([self.file(step.text)], step.text)
                self.change([self.file(step.text)])
            case "edit":
                self.read([self.file(step.text)])
                self.change([self.file(step.text)])
            case "tool":
                self.change(map(self.file, step.written) if step.written else [self.any_file])
            case "start":
                self.read(self.all_files if step.paths else ())
                self._parents.append((statement, self.variables))
                self.variables = dict(self.variables) if step.text == "fork" else {}
                self.change_folder()
            case "end":
                start, self.variables = self._parents.pop()
                start.needs.add(statement)
                self.change_folder()
            case "setup":
                self.read(map(self.file, step.paths))
                self.change([self.any_file])

    def _end_cell(self, step: Step) -> None:
        calls = [each.start and each.start.fingerprint for each in step.call.cell_calls] if step.call else []
        if len({*calls}) < len(calls):  # equal calls of a tool get their recorded results in turn
            for earlier, later in pairwise(step.statements):
                later.needs.add(earlier)
        if step.save_figures:
            self.begin(step.save_figures)
            self.statement.needs.update(
                each for each in step.statements if each.draws and not each.has_failed
            )
            self.change(map(self.file, step.figures))
        if self.figure.changed_by:
            self.last_figure, self.figure = self.figure, Value("figure")
        if step.has_failed:
            return
        # The record knows of files that were written in ways that the code does not show.
        ours = {*step.statements, step.save_figures}
        unexplained = [
            file
            for file in map(self.file, step.written)
            if ours.isdisjoint(file.changed_by + self.any_file.changed_by)
        ]
        for statement in step.statements:
            self.statement = statement
            self.change(unexplained)
