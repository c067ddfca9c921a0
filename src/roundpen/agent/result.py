"""How a run ended."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from roundpen.core.messages import Message
from roundpen.core.usage import Usage

if TYPE_CHECKING:
    from roundpen.core.events import Status
    from roundpen.sandbox.plans import Plan


@dataclass(frozen=True)
class Ending:
    """Why the loop stopped. `paths` are the outputs that the model named, and `outputs` their plan, if it is made."""

    status: "Status"
    answer: str | None = None
    finish_params: Any = None
    paths: tuple[str, ...] = ()
    error: str | None = None
    exception: Exception | None = None
    outputs: "Plan | None" = None


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """What one run did. It also unpacks as `finish_params, history, metadata`.

    - `status`: "finished", "max_turns", "budget_exceeded", "cancelled" or "error"; more may be added.
    - `error`: what went wrong or which budget ran out, and `exception` the exception behind it, if any.
    - `finish_params`: the finish tool's validated arguments, or None if the run did not finish.
    - `files`: the outputs. `omitted` says why a path is not among them. `renamed` gives the new name of each
      whose own name belongs to an input, a folder or `.git`. `moved_aside` says where each different file went
      that was in an output's place. If an output did not arrive whole, the status is "error".
    - `run_dir`: the session's run bundle, if it keeps one.
    - `usage`: of this run, sub-agents and summaries included. `usage_by_agent` splits it by path in the tree.
    - `history`: the conversation so far, one list for each stretch between summaries.
    - `metadata`: for each tool that was called, the metadata that its calls returned; and `token_usage`.
    """

    status: "Status"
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

    def __iter__(self) -> Iterator[Any]:
        return iter((self.finish_params, self.history, self.metadata))
