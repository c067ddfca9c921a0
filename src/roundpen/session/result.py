"""How a run ended."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from roundpen.core.claims import Claim
from roundpen.core.events import Status
from roundpen.core.messages import Message
from roundpen.core.usage import Usage
from roundpen.sandbox.files.plans import TransferPlan


@dataclass(frozen=True)
class Ending:
    """Why the loop stopped. `paths` are the outputs that the model named, and `outputs` their plan, if it is made."""

    status: Status
    answer: str | None = None
    finish_params: Any = None
    paths: tuple[str, ...] = ()
    error: str | None = None
    exception: Exception | None = None
    outputs: TransferPlan | None = None
    output: Any = None
    claims: tuple[Claim, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """What one run did. It also unpacks as `finish_params, history, metadata`.

    Attributes:
        status: "finished", "max_turns", "budget_exceeded", "cancelled" or "error". More may be added. If an output
            did not arrive whole, or the answer did not pass `check_answer`, it is "error".
        answer: The model's answer, as text.
        output: The validated result of an agent that has an `output_type`. None if the run did not finish.
        claims: Each figure in the answer, with its source, and then each that the model typed into a text output.
        error: What went wrong, or which budget ran out.
        exception: The exception behind `error`, if there is one.
        finish_params: The finish tool's validated arguments, or None if the run did not finish.
        files: The outputs on the host.
        omitted: Each path that is not among the outputs, with the reason.
        renamed: The new name of each output whose own name belongs to an input, a folder or `.git`.
        moved_aside: Where each of your files went, if an output took its name.
        run_dir: The folder of the run's record, if the session keeps one.
        usage: Tokens and cost of this run, including its sub-agents and summaries.
        usage_by_agent: The same for each agent, by its path, such as "lead/plotter-1".
        history: The conversation so far, as one list of messages for each stretch between summaries.
        metadata: For each tool that was called, the metadata that its calls returned. `token_usage` is `usage`.
    """

    status: Status
    answer: str | None
    error: str | None
    files: list[Path]
    omitted: dict[str, str]
    renamed: dict[str, str]
    usage: Usage
    usage_by_agent: dict[str, Usage]
    finish_params: Any
    exception: Exception | None = field(repr=False)
    history: list[list[Message]] = field(repr=False)
    metadata: dict[str, Any] = field(repr=False)
    run_dir: Path | None = None
    moved_aside: dict[str, str] = field(default_factory=dict)
    output: Any = field(default=None, repr=False)
    claims: list[Claim] = field(default_factory=list, repr=False)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.finish_params, self.history, self.metadata))

    def _repr_html_(self) -> str:
        """Jupyter shows this: the answer, and the tables and charts among the outputs."""
        from roundpen.report.jupyter import render_result

        return render_result(self.status, self.answer, self.error, self.files, self.claims)
